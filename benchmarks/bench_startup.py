"""Seconds until --help has printed, and until a state run takes its first step."""

import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

from benchmarks.harness import Options, Row, interleave, milliseconds, timed
from benchmarks.paused import REPOSITORY, PausedRun, pyrl_command, run_quietly

# What any program that trains on ManiSkill2 must load. The first line only lets SAPIEN load with no Vulkan.
BARE_IMPORTS = """
from pyrl.sim.maniskill2.linking import prepare_sapien_import; prepare_sapien_import()
import torch, mmengine, mani_skill2.envs
"""


def run(options: Options) -> Iterable[Row]:
    times = interleave(
        {
            "help": timed(lambda: run_quietly([sys.executable, "tools/run_rl.py", "--help"])),
            "imports": timed(lambda: run_quietly([sys.executable, "-c", BARE_IMPORTS])),
            "first step": _seconds_to_first_step,
        },
        options.rounds,
    )
    yield Row("--help, in seconds", times["help"], at_most=0.5)
    yield Row(
        "A state run's first step, in seconds after the bare imports",
        [step - imports for step, imports in zip(times["first step"], times["imports"], strict=True)],
        at_most=2,
        detail=f"{milliseconds(times['first step'])} and {milliseconds(times['imports'])}",
    )


def _seconds_to_first_step() -> float:
    logged = {"custom_imports": {"imports": ["benchmarks.action_log"], "paths": [str(REPOSITORY)]}}
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, PYRL_ACTION_LOGS=scratch):
        folder, started = Path(scratch, "run"), time.perf_counter()
        command = [*pyrl_command("ppo_state", logged), "--work-dir", str(folder)]
        with closing(PausedRun(command, folder / "metrics.jsonl", steps=1, cores=2)) as run:
            while not any(map(_has_a_step, Path(scratch).glob("[0-9]*"))):
                run.wait_a_moment()
            return time.perf_counter() - started


def _has_a_step(path: Path) -> bool:
    with path.open("rb") as log, suppress(EOFError):
        while pickle.load(log)[1] != "step":
            pass
        return True
    return False
