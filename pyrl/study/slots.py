"""The processes that do a sweep's work, each on its own cores and GPUs.

A slot loads torch once, and forks for each task. So a run starts at once, and yet inherits nothing from the
run before it.
"""

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from pyrl.config.schema import Cfg
from pyrl.engine.plan import learner_threads
from pyrl.errors import PyrlError, RunError, Stopped
from pyrl.launch.options import RunOptions
from pyrl.launch.run import checked_job, run
from pyrl.launch.session import open_session
from pyrl.utils import progress
from pyrl.utils.background import background
from pyrl.utils.processes import Child, describe_exit, first_imports

_SECONDS_BETWEEN_NEWS = 0.5
# As in `open_session`, which in a slot would come too late for torch.
_BRIEF_SPINNING = {"GOMP_SPINCOUNT": "1000"}


@dataclass(frozen=True)
class Task:
    work: Callable[[Cfg, RunOptions], Any]
    config: Cfg
    options: RunOptions
    cpus: Sequence[int]
    # Where its output goes. None drops it.
    log: Path | None = None


class Checked(NamedTuple):
    plan: dict[str, Any]
    memory: float
    lacks_demos: bool
    resumes_exactly: bool
    # The messages of the check, with their levels.
    messages: list[tuple[int, str]]


class Outcome(NamedTuple):
    result: Any = None
    error: PyrlError | Stopped | None = None


class Slot:
    def __init__(self) -> None:
        self._child = Child(
            _serve, (), {} if "OMP_WAIT_POLICY" in os.environ else _BRIEF_SPINNING | os.environ
        )
        self.channel = self._child.channel
        self.status: progress.Status | None = None
        self._pid: int | None = None
        self._outcome: Outcome | None = None

    @property
    def is_alive(self) -> bool:
        return not self.channel.closed

    def start(self, task: Task) -> None:
        self.status = self._outcome = None
        self._child.send(task)

    def receive(self) -> Outcome | None:
        """Take one message. The outcome is returned once the task's process has ended."""
        try:
            kind, value = self.channel.recv()
        except (EOFError, OSError):
            self._pid = None
            return Outcome(error=RunError(f"Its process {self._child.cause_of_death()}."))
        if kind == "pid":
            self._pid = value
        elif kind == "status":
            self.status = value
        elif kind == "outcome":
            self._outcome = value
        else:
            self._pid = None
            return self._outcome or Outcome(error=RunError(f"Its process {describe_exit(value)}."))
        return None

    def stop(self) -> bool:
        """Ask the task to save and end. False if none has begun."""
        with suppress(ProcessLookupError):
            if self._pid is not None:
                os.kill(self._pid, signal.SIGTERM)
        return self._pid is not None

    def close(self) -> None:
        self._child.end()


def train(config: Cfg, options: RunOptions) -> None:
    run(config, options)


def check(config: Cfg, options: RunOptions) -> Checked:
    """As --dry-run does."""
    from pyrl.launch.data import memory_of_a_rank, prepare_data

    with open_session(replace(options, dry_run=True)) as session, _overheard() as messages:
        job, _ = checked_job(config, session)
        parsed, rank = job.config, job.plan.ranks[0]
        data = session.agree(lambda: prepare_data(job, len(session.placements), dry_run=True))
        envs = rank.count_envs(parsed)
        resets = (
            parsed.runner == "on_policy"
            and parsed.rollout is not None
            and parsed.rollout.resets_each_iteration(rank.n_steps / envs, job.spec.horizon)
        )
        is_exact = parsed.runner == "offline" or resets or parsed.resumes_at_checkpoints
        fills_replay = parsed.replay is not None and bool(
            parsed.replay.record or parsed.replay.buffer_filenames
        )
        lacks_demos = (parsed.demos is not None and not data.demos) or (fills_replay and not data.replay)
        memory = sum(memory_of_a_rank(job, data.demos).values()) * job.plan.world_size
        return Checked(job.plan.to_dict(), memory, lacks_demos, is_exact, messages)


def make_demos(config: Cfg, options: RunOptions) -> None:
    """Fill the cache, which all runs then share."""
    from pyrl.launch.data import prepare_data

    with open_session(replace(options, dry_run=True)) as session:
        job, _ = checked_job(config, session)
        session.agree(lambda: prepare_data(job, len(session.placements), dry_run=False))


@contextmanager
def _overheard() -> Iterator[list[tuple[int, str]]]:
    messages: list[tuple[int, str]] = []
    handler, logger = logging.Handler(logging.INFO), logging.getLogger("pyrl")
    handler.emit = lambda record: messages.append((record.levelno, record.getMessage()))  # type: ignore[method-assign]
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


def _serve(channel: Connection) -> None:
    # Only imports: a process that has used CUDA or OpenMP's threads cannot fork.
    with first_imports():
        import pyrl.launch.ranks  # noqa: F401
        import pyrl.launch.work_dir  # noqa: F401
    while True:
        task: Task = channel.recv()
        if (pid := os.fork()) == 0:
            try:
                channel.send(("outcome", _do(task, channel)))
            finally:
                os._exit(0)
        channel.send(("exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _do(task: Task, channel: Connection) -> Outcome:
    import torch

    is_over = threading.Event()

    def tell_status() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_NEWS):
            channel.send(("status", progress.status()))

    try:
        channel.send(("pid", os.getpid()))
        os.sched_setaffinity(0, task.cpus)
        torch.set_num_threads(learner_threads(len(task.cpus)))
        output = os.open(task.log or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        with background(tell_status):
            try:
                return Outcome(task.work(task.config, task.options))
            finally:
                is_over.set()
    except (PyrlError, Stopped) as error:
        traceback.print_exc() if task.options.debug else print(error, file=sys.stderr)
        return Outcome(error=error)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return Outcome(error=RunError(f"{type(error).__name__}: {error}"))
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
