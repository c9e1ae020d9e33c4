"""A sweep that is killed midway against perfect packing, and the report of a hundred runs."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Options, Row
from benchmarks.paused import REPOSITORY
from pyrl.launch.cores import cpu_shares
from tests.report.browser import chromium_tab
from tests.report.folders import real_video, write_evaluation, write_run

PYRL = [sys.executable, "-m", "pyrl"]
CONFIG, KEY, VALUES, SEEDS = "gymnasium/ppo_cartpole", "agent_cfg.gamma", ("0.9", "0.99"), ("0", "1", "2")
CORES = 2
# A round is two studies, so there is only one. PYRL_SWEEP_STEPS tries another length of run.
STEPS = int(os.environ.get("PYRL_SWEEP_STEPS", 24_000))
CHANGES = [
    f"train_cfg.total_steps={STEPS}",
    f"train_cfg.n_checkpoint={STEPS // 6}",
    *("rollout_cfg.num_procs=1", "rollout_cfg.reset_each_iteration=True"),
    *("eval_cfg.num=20", "eval_cfg.save_video=False"),
]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(REPOSITORY)}


def run(options: Options) -> Iterable[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        yield from _report(Path(scratch), options.rounds)
        yield _packing(Path(scratch))


def _start(arguments: list[str], cpus: list[int], folder: Path) -> "subprocess.Popen[bytes]":
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cpus)), *PYRL, *arguments]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(pinned, cwd=folder, env=ENVIRONMENT, stdout=quiet, stderr=quiet)


def _seconds(arguments: list[str], cpus: list[int], folder: Path) -> float:
    started = time.perf_counter()
    if status := _start(arguments, cpus, folder).wait():
        raise RuntimeError(f"pyrl {' '.join(arguments)} exited with status {status}.")
    return time.perf_counter() - started


def _packing(folder: Path) -> Row:
    """Perfect packing is the summed time of the six runs, each by `pyrl run` on one core, over the cores."""
    cpus = cpu_shares([0])[0][:CORES]

    def one_setting(value: str, cpu: int) -> float:
        common = ["run", CONFIG, "--device", "cpu", "--cfg-options", *CHANGES, f"{KEY}={value}"]
        own = (["--seed", seed, "--work-dir", f"unbroken/gamma={value}_seed{seed}"] for seed in SEEDS)
        return sum(_seconds([*common, *each], [cpu], folder) for each in own)

    with ThreadPoolExecutor(CORES) as pool:
        perfect = sum(pool.map(one_setting, VALUES, cpus)) / CORES
    sweep = ["sweep", CONFIG, "--grid", f"{KEY}={','.join(VALUES)}", "--seeds", *SEEDS, "--device", "cpu"]
    sweep += ["--work-dir", "killed", "--cfg-options", *CHANGES]
    started, process = time.perf_counter(), _start(sweep, cpus, folder)
    middle = folder / f"killed/gamma={VALUES[0]}_seed{SEEDS[1]}/metrics.jsonl"
    # Between two checkpoints of the third run of six, so that some work is lost.
    while not (middle.exists() and _last_step(middle) > STEPS // 2):
        if process.poll() is not None:
            raise RuntimeError("The sweep ended before it could be killed.")
        time.sleep(0.05)
    process.kill()
    process.wait()
    broken = time.perf_counter() - started + _seconds(sweep, cpus, folder)
    scores = ["--metric", "test/mean_reward", "env/rewards_mean"]
    for name in ("unbroken", "killed"):
        _seconds(["report", name, *scores, "-o", f"{name}.csv"], cpus, folder)
    if (folder / "unbroken.csv").read_text() != (folder / "killed.csv").read_text():
        raise RuntimeError("The killed sweep's table differs from that of the unbroken runs.")
    return Row(
        "2 settings by 3 seeds, killed midway and run again, with its report / perfect packing",
        [broken / perfect],
        at_most=1.15,
        detail=f"{broken:.0f} s and {perfect:.0f} s; the tables are equal",
    )


def _last_step(metrics: Path) -> int:
    lines = metrics.read_text().split("\n")[:-1]
    return json.loads(lines[-1])["step"] if lines else 0


def _report(folder: Path, rounds: int) -> Iterable[Row]:
    write_study(folder / "hundred")
    cpus, made, opened = cpu_shares([0])[0][:CORES], [], []
    with chromium_tab(folder / "profile") as tab:
        tab.resize(1200)
        for _ in range(min(rounds, 3)):
            made.append(_seconds(["report", "hundred", "-o", "hundred.html", "--force"], cpus, folder))
            started = time.perf_counter()
            tab.open(folder / "hundred.html")
            tab.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
            opened.append(time.perf_counter() - started)
    detail = f"pyrl report {min(made):.1f} s, then Chromium {min(opened):.1f} s, at their fastest"
    both = [first + second for first, second in zip(made, opened, strict=True)]
    yield Row(
        "A hundred runs, from the command to the drawn page, in seconds", both, at_most=5, detail=detail
    )


def write_study(folder: Path, settings: int = 20, seeds: int = 5) -> None:
    """Each run is as long as a full-size one: 625 lines of 45 values, and five evaluations with videos."""
    video, rng = real_video(folder.with_suffix(".mp4")), random.Random(0)
    for setting in range(settings):
        for seed in range(seeds):
            run = write_run(folder / f"lr={setting + 1}e-05_seed{seed}", lr=(setting + 1) / 1e5)
            (run / "run.json").write_text(json.dumps({"format": "pyrl-run", "version": 1, "seed": seed}))
            pace, lines = (setting + 3) * rng.uniform(0.7, 1.3) / 2500, []
            for line in range(1, 626):
                success = 1 - (1 - pace) ** line
                row = {"step": 40_000 * line, "time": 30.0 * line, "time/physics": 18.0, "time/update": 9.0}
                row |= {f"ppo/value_{index}": rng.random() for index in range(40)}
                row["env/success_mean"] = min(1, success * rng.uniform(0.8, 1))
                if line % 125 == 0:
                    outcomes = [rng.random() < success for _ in range(100)]
                    row["test/success_rate"] = sum(outcomes) / 100
                    videos = write_evaluation(run, f"eval_{row['step']}", row["step"], outcomes) / "videos"
                    for episode in range(5):
                        (videos / f"{episode}.mp4").write_bytes(video)
                lines.append(f"{json.dumps(row)}\n")
            (run / "metrics.jsonl").write_text("".join(lines))
