"""Kills the processes of two-rank runs at random, resumes them, and checks that nothing was lost.

python -m tests.chaos --kills 200 --seed 0
"""

import argparse
import collections
import contextlib
import random
import tempfile
import time
from pathlib import Path

import psutil

from pyrl.engine.checkpoints import read_checkpoint
from tests import runs
from tests.toys import write_reach_demos

ITERATION = 40
VICTIMS = {"worker": 11, "rank": 1, "launcher": 1, "checkpoint": 1}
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
            "env_cfg.delay": 0.01,
            "agent_cfg.demo_replay_cfg": demos,
            "train_cfg": dict(total_steps=self.last_step, n_steps=ITERATION, n_checkpoint=2 * ITERATION),
            "train_cfg.n_eval": self.last_step // 2,
            "rollout_cfg": dict(num_procs=2, max_restarts=1000),
            "eval_cfg": runs.EVALUATION,
        }
        self.config = runs.write_config(folder, changes)
        self.shared_memory = set(Path("/dev/shm").iterdir())
        self.launch()

    def launch(self):
        self.trigger.unlink(missing_ok=True)
        flags = ("--work-dir", "run", "--gpu-ids", 0, 1, "--device", "cpu", "--auto-resume")
        self.process = runs.start(self.config, *flags, cwd=self.folder, env={"PYRL_CHAOS": str(self.trigger)})

    def family(self):
        """Found by their environment, since an orphan has lost its parent."""
        processes = psutil.process_iter(["environ"])
        return [p for p in processes if (p.info["environ"] or {}).get("PYRL_CHAOS") == str(self.trigger)]

    def has_ended(self):
        return self.process.poll() is not None

    def strike(self, victim):
        """Returns whether the kill happened; the run may have finished first."""
        self.wait_for_a_moment(while_starting=victim != "checkpoint" and self.rng.random() < 0.15)
        if victim == "checkpoint":
            self.trigger.touch()
            runs.wait_until(self.has_ended, PATIENCE)
            if self.trigger.exists():
                return False
        else:
            found = runs.wait_until(lambda: self.has_ended() or self.find(victim), PATIENCE)
            if found is True:
                return False
            with contextlib.suppress(psutil.NoSuchProcess):
                self.rng.choice(found).kill()
        if victim != "worker":
            self.process.wait(60)
            self.check_what_is_left()
            self.launch()
        return True

    def wait_for_a_moment(self, while_starting):
        """Mostly until the run is making progress, so that the kill has something to destroy."""
        seen = len(runs.rows(self.work_dir))
        if not while_starting:
            runs.wait_until(lambda: self.has_ended() or len(runs.rows(self.work_dir)) > seen, PATIENCE)
        time.sleep(self.rng.uniform(0, 0.3))

    def find(self, victim):
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(self.process.pid)
            children = sorted(launcher.children(), key=lambda child: child.pid)
            if victim == "worker":
                workers = [worker for rank in children for worker in rank.children()]
                return [worker for worker in workers if worker.status() != psutil.STATUS_ZOMBIE]
            # A lone child is the simulator that checks the config.
            return [launcher] if victim == "launcher" else children if len(children) == 2 else []

    def check_what_is_left(self):
        assert runs.survivors(self.family()) == []
        # Other programs come and go there too, but what a run leaks stays.
        runs.wait_until(lambda: set(Path("/dev/shm").iterdir()) <= self.shared_memory, 120)
        for path in self.work_dir.glob("models/model_*.ckpt"):
            read_checkpoint(path)

    def finish(self):
        assert self.process.wait(PATIENCE) == 0, (self.folder / "output.txt").read_text()
        self.check_what_is_left()
        steps = [row["step"] for row in runs.rows(self.work_dir)]
        assert steps == list(range(ITERATION, self.last_step + 1, ITERATION))
        assert runs.checkpoint(self.work_dir)["progress"]["step"] == self.last_step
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
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    victims = rng.choices(list(VICTIMS), list(VICTIMS.values()), k=args.kills)
    folder = tempfile.mkdtemp(prefix="pyrl-chaos-")
    print(f"The runs are in {folder}.", flush=True)
    finished = run_chaos(folder, victims, 100, rng)
    print(f"{finished} runs finished, with nothing lost or orphaned: {dict(collections.Counter(victims))}")


if __name__ == "__main__":
    main()
