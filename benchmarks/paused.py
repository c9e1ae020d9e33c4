"""Whole training commands, taking turns: each is suspended except while one of its iterations is timed."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

REPOSITORY = Path(__file__).resolve().parent.parent
_POLL_SECONDS = 0.01
_ENDLESS = {
    "scale_cfg.schedule": "total",
    "train_cfg.total_steps": 10**9,
    "train_cfg.n_eval": None,
    "train_cfg.n_checkpoint": None,
}


def first_cores(count: int) -> list[int]:
    return sorted(os.sched_getaffinity(0))[:count]


class PausedRun:
    """A command that adds a line to `progress` after every `steps` trained steps."""

    def __init__(self, command: Sequence[str], progress: Path, steps: int, cores: int) -> None:
        self._progress, self._steps = progress, steps
        self._output = progress.parent.with_suffix(".out")
        variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        with self._output.open("w") as output:
            self._process = psutil.Popen(command, cwd=REPOSITORY, env=variables, stdout=output, stderr=output)
        self._process.cpu_affinity(first_cores(cores))
        self._family: list[psutil.Process] = []

    def seconds_per_step(self) -> float:
        """The wall time of its next iteration, with everything that it does, divided by the steps."""
        done, started = self._lines(), time.perf_counter()
        self._signal(signal.SIGCONT)
        while self._lines() == done:
            self.wait_a_moment()
        self._family = self._family or [self._process, *self._process.children(recursive=True)]
        self._signal(signal.SIGSTOP)
        return (time.perf_counter() - started) / (self._steps * (self._lines() - done))

    def wait_a_moment(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"A benchmarked run ended:\n{self._output.read_text()}")
        time.sleep(_POLL_SECONDS)

    def memory(self) -> int:
        """Bytes held by all of its processes, with shared pages counted once."""
        return sum(process.memory_full_info().pss for process in self._family)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        if self._process.poll() is None:
            self._process.kill()
        self._process.wait()

    def _lines(self) -> int:
        return self._progress.read_bytes().count(b"\n") if self._progress.exists() else 0

    def _signal(self, number: int) -> None:
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@contextlib.contextmanager
def paused_run(command: Sequence[str], steps: int, cores: int = 2) -> Iterator[PausedRun]:
    """The command gets a --work-dir to write metrics.jsonl in. Start-up and one iteration are not timed."""
    with tempfile.TemporaryDirectory(prefix="pyrl-benchmark-") as scratch:
        folder = Path(scratch, "run")
        full = [*command, "--work-dir", str(folder)]
        with contextlib.closing(PausedRun(full, folder / "metrics.jsonl", steps, cores)) as run:
            run.seconds_per_step()
            yield run


def pyrl_command(config: str, changes: Mapping[str, Any], *flags: str) -> list[str]:
    """A user's command for a run with no end, evaluation or checkpoint."""
    options = [f"{key}={value!r}" for key, value in {**_ENDLESS, **changes}.items()]
    script = str(REPOSITORY / "tools" / "run_rl.py")
    return [sys.executable, script, config, "--seed=0", "--device=cpu", *flags, "--cfg-options", *options]


def run_quietly(command: Sequence[str]) -> None:
    subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True)
