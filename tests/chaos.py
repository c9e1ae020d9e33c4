"""Kills the processes of two-rank runs at random, resumes them, and checks that nothing was lost.

python -m tests.chaos --kills 1000 --seed 0
"""

import argparse
import collections
import contextlib
import csv
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil

from pyrl.engine.checkpoint import read_checkpoint
from tests import runs
from tests.toys import write_reach_demos

ITERATION = 40
CHECKPOINT = 2 * ITERATION
EVALUATION = 12 * ITERATION
# Any kill but a simulator's costs a restart, in which three processes load torch.
VICTIMS = {"worker": 90, "rank": 4, "launcher": 4, "checkpoint": 2}
PATIENCE = 600


class Chaos:
    """One run, which is started again with --auto-resume whenever it has been killed."""

    def __init__(self, folder, iterations, rng):
        self.folder, self.rng, self.work_dir = folder, rng, folder / "run"
        self.last_step = iterations * ITERATION
        self.trigger = folder / "die-in-checkpoint"
        demos = dict(type="ReplayMemory", buffer_filenames=write_reach_demos(folder / "d.h5"), capacity=24)
        changes = {
            "custom_imports.imports": ["tests.toys", "tests.die_in_checkpoint"],
            "scale_cfg": dict(sizes="total", schedule="total"),
            "env_cfg.delay": 0.005,
            "agent_cfg.demo_replay_cfg": demos,
            "train_cfg": dict(total_steps=self.last_step, n_steps=ITERATION, n_checkpoint=CHECKPOINT),
            "train_cfg.n_eval": EVALUATION,
            "rollout_cfg": dict(num_procs=2, max_restarts=1000),
            "eval_cfg": {**runs.EVALUATION, "save_video": True, "num_videos": 1, "video_size": 32},
        }
        self.config = runs.write_config(folder, changes)
        for made in (self.work_dir, folder / "tmp"):
            made.mkdir()
        (self.work_dir / "notes.txt").write_text("the user's own")
        theirs = (self.config, folder / "d.h5", self.work_dir / "notes.txt")
        self.users_files = {path: path.read_bytes() for path in theirs}
        self.shared_memory = set(Path("/dev/shm").iterdir())
        # What earlier lives of the run have made safe.
        self.checkpoints, self.safe_rows = set(), []
        self.victims, self.seconds_to_start = set(), 3.0
        self.launch()

    def launch(self):
        self.trigger.unlink(missing_ok=True)
        flags = ("--work-dir", "run", "--gpu-ids", 0, 1, "--device", "cpu", "--auto-resume")
        env = {"PYRL_CHAOS": str(self.trigger), "TMPDIR": str(self.folder / "tmp"), "OMP_NUM_THREADS": "1"}
        self.process = runs.start(self.config, *flags, cwd=self.folder, env=env)
        self.launched_at, self.is_training = time.monotonic(), False

    def family(self):
        """Found by their environment, since an orphan has lost its parent."""
        processes = psutil.process_iter(["environ"])
        return [p for p in processes if (p.info["environ"] or {}).get("PYRL_CHAOS") == str(self.trigger)]

    def has_ended(self):
        return self.process.poll() is not None

    def lines(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.work_dir / "metrics.jsonl").read_bytes().split(b"\n")[:-1]
        return []

    def output(self):
        return (self.folder / "output.txt").read_text()

    def strike(self, victim):
        """Returns whether the kill happened; the run may have finished first."""
        self.wait_for_a_moment()
        if victim == "checkpoint":
            self.trigger.touch()
            runs.wait_until(self.has_ended, PATIENCE)
            if self.trigger.exists():
                return False
        else:
            runs.wait_until(lambda: self.has_ended() or self.kill(victim), PATIENCE)
            if self.killed is None:
                return False
        if victim != "worker":
            self.check_ending(victim)
            self.launch()
        return True

    def wait_for_a_moment(self):
        """Often until the run has done new work, so that the kill has something to destroy."""
        self.killed, seen = None, set(self.lines())
        if self.rng.random() < 0.6:
            # While the run starts, or while it replaces the last victim.
            time.sleep(self.rng.uniform(0, 0.2 if self.is_training else self.seconds_to_start))
            return
        runs.wait_until(lambda: self.has_ended() or not seen.issuperset(self.lines()[-1:]), PATIENCE)
        if not self.is_training:
            self.is_training, self.seconds_to_start = True, time.monotonic() - self.launched_at
        time.sleep(self.rng.uniform(0, 0.2))

    def kill(self, victim):
        with contextlib.suppress(psutil.Error):
            launcher = psutil.Process(self.process.pid)
            family = [p for p in launcher.children(recursive=True) if p.status() != psutil.STATUS_ZOMBIE]
            # On a busy machine a victim takes a while to die, and must not count twice.
            family = [p for p in family if p not in self.victims]
            # The launcher's other child is the simulator that checks the config.
            ranks = [p for p in family if p.ppid() == launcher.pid and "GLOO_SOCKET_IFNAME" in p.environ()]
            workers = [p for p in family if p not in ranks and p.name().startswith("python")]
            if found := {"launcher": [launcher], "rank": ranks, "worker": workers}[victim]:
                (chosen := self.rng.choice(found)).kill()
                self.killed = chosen
                self.victims.add(chosen)
        return self.killed

    def check_ending(self, victim):
        status = self.process.wait(120)
        newest, rows = self.check_what_is_left(), runs.rows(self.work_dir)
        if status == 0:
            # The victim had already done its part.
            assert newest == self.last_step, self.output()
        elif victim == "launcher":
            assert status == -signal.SIGKILL, self.output()
        else:
            assert status == 1 and "was killed by SIGKILL" in self.output(), self.output()
        if self.is_training:
            # Rank 0 saves the last iteration if it lives. Otherwise only the last checkpoint's period goes.
            at_risk = 0 if "Rank 1 was killed" in self.output() else CHECKPOINT
            assert rows[-1]["step"] - newest <= at_risk, self.output()

    def check_what_is_left(self):
        """Returns the step of the newest checkpoint."""
        assert runs.survivors(self.family()) == []
        assert "Traceback" not in self.output(), self.output()
        # Other programs come and go there too, but what a run leaks stays.
        runs.wait_until(lambda: set(Path("/dev/shm").iterdir()) <= self.shared_memory, 120)
        assert list(self.folder.glob("tmp/pyrl*")) == []
        assert all(path.read_bytes() == content for path, content in self.users_files.items())
        paths = list(self.work_dir.glob("models/model_*.ckpt"))
        newest = max((read_checkpoint(path).progress.step for path in paths), default=0)
        # Rows that were computed again would have other times.
        rows = runs.rows(self.work_dir)
        assert self.checkpoints <= set(paths) and rows[: len(self.safe_rows)] == self.safe_rows
        self.checkpoints, self.safe_rows = set(paths), [row for row in rows if row["step"] < newest]
        return newest

    def finish(self):
        assert self.process.wait(PATIENCE) == 0, self.output()
        self.check_what_is_left()
        rows, end = runs.rows(self.work_dir), self.last_step + 1
        assert [row["step"] for row in rows] == list(range(ITERATION, end, ITERATION))
        assert runs.checkpoint(self.work_dir)["progress"]["step"] == self.last_step
        for step in range(CHECKPOINT, end, CHECKPOINT):
            assert self.work_dir / f"models/model_{step}.ckpt" in self.checkpoints
        for step in range(EVALUATION, end, EVALUATION):
            folder = self.work_dir / f"eval_{step}"
            summary = json.loads((folder / "summary.json").read_text())
            episodes = list(csv.DictReader((folder / "statistics.csv").read_text().splitlines()))
            assert summary["num"] == len(episodes) == runs.EVALUATION["num"]
            assert summary["success_rate"] == rows[step // ITERATION - 1]["test/success_rate"]
            assert (folder / "videos/0.mp4").stat().st_size > 0
        assert list(self.work_dir.rglob(".pyrl-partial-*")) == []


def run_chaos(folder, victims, iterations, rng):
    """Starts runs until every victim in the list has been killed. Returns how many runs that took."""
    left, finished = list(victims), 0
    while left:
        (own := Path(folder, str(finished))).mkdir()
        chaos = Chaos(own, iterations, rng)
        try:
            while left and chaos.strike(left[0]):
                left.pop(0)
            chaos.finish()
        finally:
            chaos.process.kill()
        finished += 1
        print(f"Run {finished} finished whole; {len(victims) - len(left)} kills so far.", flush=True)
    return finished


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    rng = random.Random(args.seed)
    victims = rng.choices(list(VICTIMS), list(VICTIMS.values()), k=args.kills)
    folder = tempfile.mkdtemp(prefix="pyrl-chaos-")
    print(f"The runs are in {folder}.", flush=True)
    finished = run_chaos(folder, victims, 60, rng)
    print(f"{finished} runs finished, with nothing lost or orphaned: {dict(collections.Counter(victims))}")


if __name__ == "__main__":
    main()
