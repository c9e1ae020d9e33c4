"""Everything that needs a GPU, with one table at the end to paste into a report."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial

import torch

import pyrl
from benchmarks import bench_gpu_loop, bench_pointnet
from benchmarks.harness import Options, Row
from benchmarks.paused import REPOSITORY

# A line of the table: what was run, the result, and what lies behind it.
Line = tuple[str, str, str]

_DRY_QUICK_START = {
    "agent_cfg": {"batch_size": 10, "clone_cfg": {"steps": 5}, "demo_replay_cfg": {"record": {"num": 1}}},
    "train_cfg": {"total_steps": 20, "n_steps": 20},
    "rollout_cfg": {"num_procs": 1},
    "eval_cfg": {"num": 1, "env_cfg": {"horizon": 3}},
}


def main() -> int:
    steps: dict[str, Callable[[Options], Iterable[Line]]] = {
        "tests": _tests,
        "kernels": partial(_ratios, bench_pointnet.training_rows),
        "quickstart": _quick_start,
        "loop": partial(_ratios, bench_gpu_loop.run),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--dry", action="store_true", help="run every step on the CPU, at a tiny size")
    parser.add_argument("--only", nargs="+", choices=list(steps), default=list(steps))
    args = parser.parse_args()
    if not args.dry and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Run `pyrl doctor` for the cause, or add --dry to use the CPU.")
    options = Options(1, "cpu", dry=True) if args.dry else Options(3, "cuda")

    lines, failed, started = [], False, time.perf_counter()
    for name in args.only:
        try:
            for line in steps[name](options):
                lines.append(line)
                print(*line, sep="; ", file=sys.stderr, flush=True)
        except Exception as error:
            traceback.print_exc()
            lines.append((name, "FAILED", str(error).strip().rpartition("\n")[2][:200]))
            failed = True
    gpu = "No GPU (a dry run, whose figures mean nothing)" if args.dry else torch.cuda.get_device_name()
    print(
        f"\n{gpu}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}, pyrl {pyrl.__version__}; "
        f"{time.perf_counter() - started:.0f} s in all\n\n| Check | Result | Behind it |\n|---|---|---|"
    )
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return int(failed)


def _tests(options: Options) -> Iterable[Line]:
    # Without a GPU these are all collected, and skipped.
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu and not maniskill3", "--color=no"]
    done = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout)
    yield "The `gpu` tests", "passed", done.stdout.strip().rpartition("\n")[2]


def _quick_start(options: Options) -> Iterable[Line]:
    with tempfile.TemporaryDirectory(prefix="pyrl-gpu-check-") as folder:
        started, changes = time.perf_counter(), _DRY_QUICK_START if options.dry else {}
        result = pyrl.run("quickstart", work_dir=folder, seed=0, device=options.device, cfg_options=changes)
    score = result.evaluation or {}
    detail = f"success {score['success_rate']:.2f} on {score['num']} episodes"
    yield "The quick start", f"{time.perf_counter() - started:.0f} s", detail


def _ratios(benchmark: Callable[[Options], Iterable[Row]], options: Options) -> Iterable[Line]:
    for row in benchmark(options):
        yield row.name, f"{row.median:.3g}", row.detail


if __name__ == "__main__":
    # A fresh cache, so that the quick start's time includes recording.
    with tempfile.TemporaryDirectory(prefix="pyrl-gpu-check-") as cache:
        os.environ["PYRL_DEMO_DIR"] = cache
        sys.exit(main())
