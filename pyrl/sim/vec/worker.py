"""A simulator process as its parent sees it: calls with deadlines, and replacement when it fails."""

import logging
import os
import pickle
import select
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

from pyrl.config.schema import format_bytes
from pyrl.errors import InputError, RunError
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vec.worker_main import Outcome, serve
from pyrl.spaces import EnvSpec
from pyrl.utils.processes import Child, memory_file
from pyrl.utils.pulse import pulse

logger = logging.getLogger(__name__)
# What simulators have warned of so far. Each of them would say the same.
logged_warnings: set[str] = set()

_START_SECONDS = 600.0
_CHECK_SECONDS = 0.5
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class WorkerFailure(Exception):
    """The process raised, died, froze or grew too large. It has been ended."""


class Worker:
    """Builds `num_envs` envs and `program(envs)` in a child, and calls that object's methods in order."""

    _spec: EnvSpec | None
    # For each unanswered call, the seconds that it may take; and how long the oldest has been waited for.
    _timeouts: deque[float]
    _waited: float

    def __init__(
        self,
        setup: WorkerSetup,
        program: Callable[..., Any],
        index: int = 0,
        num_envs: int = 1,
        shared_fds: Sequence[int] = (),
    ) -> None:
        self.index = index
        self._setup, self._limits = setup, setup.rollout
        self._arguments = (setup.env_cfg, setup.imports, num_envs, program)
        self._shared_fds = shared_fds
        self._failures: list[str] = []
        self._has_started = False
        # The child writes its stack here when it crashes, or when asked to.
        self._stack_fd = memory_file("pyrl-stack")
        self._spawn()

    @property
    def spec(self) -> EnvSpec:
        """Waits until the envs are built. Raises what stopped that."""
        while self._spec is None:
            try:
                self._spec = self.receive()
            except WorkerFailure as failure:
                self.replace(failure, "while starting")
        self._has_started = True
        return self._spec

    def send(self, method: str, *arguments: Any) -> None:
        if self._spec is None:
            _ = self.spec
        self._timeouts.append(self._limits.timeout)
        self._child.send((method, arguments))

    def receive(self) -> Any:
        """The result of the oldest unanswered call. After a WorkerFailure, call `replace`."""
        pulse.beat()
        while not self._poller.poll(_CHECK_SECONDS * 1000) and not self._is_overdue(_CHECK_SECONDS):
            pass
        if self._waited > self._timeouts[0]:
            raise self._frozen()
        if self._is_too_large():
            self._child.end()
            limit = format_bytes(self._limits.max_memory or 0)
            raise WorkerFailure(f"outgrew rollout_cfg.max_memory ({limit}).")
        try:
            if not self._poller.poll(0):
                raise EOFError
            outcome, value, *warnings = pickle.loads(self._child.channel.recv_bytes())
        except (EOFError, OSError):
            raise WorkerFailure(f"{self._child.cause_of_death()}.{self._stack()}") from None
        self._timeouts.popleft()
        self._waited = 0.0
        for text in warnings:
            if text not in logged_warnings:
                logged_warnings.add(text)
                logger.warning("%s", text)
        if outcome == Outcome.RETURNED:
            return value
        if outcome == Outcome.REFUSED:
            raise InputError(value)
        self._child.end()
        if not self._has_started:
            raise RunError(f"The simulator could not start:\n{value}")
        raise WorkerFailure(f"raised an error:\n{value}")

    def replace(self, failure: WorkerFailure, activity: str) -> None:
        """Start a new process, whose calls begin afresh; or give up if failures keep coming."""
        self._failures.append(f"Simulator {self.index} (pid {self._child.pid}), {activity}, {failure}")
        if len(self._failures) > self._limits.max_restarts:
            raise RunError(
                f"A simulator failed {len(self._failures)} times running, which is more than "
                f"rollout_cfg.max_restarts allows. The first failure:\n{self._failures[0]}"
            ) from None
        logger.warning("%s\nIt is being replaced.", self._failures[-1])
        self._spawn()

    def reset_failures(self) -> None:
        """The process has done real work, so earlier failures no longer count against it."""
        self._failures.clear()

    def close(self) -> None:
        if self._stack_fd >= 0:
            # An idle child closes its envs and exits as soon as its channel closes.
            self._child.end(patience=0.0 if self._timeouts else 2.0)
            os.close(self._stack_fd)
            self._stack_fd = -1

    def _spawn(self) -> None:
        gpus = self._setup.gpus
        environment = {
            **_ONE_THREAD,
            "CUDA_VISIBLE_DEVICES": gpus[self.index % len(gpus)] if gpus else "",
            # With a display, Vulkan starts only on the GPU that drives it.
            "DISPLAY": None,
        }
        os.ftruncate(self._stack_fd, 0)
        os.lseek(self._stack_fd, 0, os.SEEK_SET)
        self._child = Child(
            serve,
            (*self._arguments, self._stack_fd),
            environment,
            inherited_fds=[self._stack_fd, *self._shared_fds],
        )
        self._poller = select.poll()
        self._poller.register(self._child.channel, select.POLLIN)
        self._spec = None
        self._timeouts = deque([max(_START_SECONDS, self._limits.timeout)])
        self._waited = 0.0
        self._memory_checked = time.monotonic()

    def _is_overdue(self, seconds_waited: float) -> bool:
        """Time is counted in waits, not by the clock, so that a suspended job does not look frozen."""
        # A wait that has a deadline of its own is no sign of a stuck rank.
        pulse.beat()
        self._waited += seconds_waited
        return self._waited > self._timeouts[0] or not self._child.is_alive() or self._is_too_large()

    def _is_too_large(self) -> bool:
        if self._limits.max_memory is None or time.monotonic() - self._memory_checked < _CHECK_SECONDS:
            return False
        try:
            if psutil.Process(self._child.pid).memory_info().rss > self._limits.max_memory:
                return True
        except psutil.NoSuchProcess:
            return False
        self._memory_checked = time.monotonic()
        return False

    def _frozen(self) -> WorkerFailure:
        self._child.signal(signal.SIGUSR2)
        time.sleep(0.3)
        self._child.end()
        return WorkerFailure(
            f"froze: no answer within {self._timeouts[0]:g} s (rollout_cfg.timeout).{self._stack()}"
        )

    def _stack(self) -> str:
        stack = os.pread(self._stack_fd, 4000, 0).decode(errors="replace").partition("Extension modules")[0]
        return f"\n{stack.strip()}" if stack.strip() else ""


@contextmanager
def started_workers(setup: WorkerSetup, program: Callable[..., Any], count: int) -> Iterator[list[Worker]]:
    workers: list[Worker] = []
    try:
        workers.extend(
            Worker(setup, program, index) for index in range(setup.capped(count, records_video=True))
        )
        yield workers
    finally:
        close_workers(workers)


def close_workers(workers: Sequence[Worker]) -> None:
    """Let them all wind down at once, instead of waiting for each in turn."""
    for worker in workers:
        worker._child.channel.close()
    for worker in workers:
        worker.close()


def wait_for_any(workers: Sequence[Worker]) -> list[Worker]:
    """Block until some of these busy workers can `receive` without waiting, and return those."""
    while True:
        poller = select.poll()
        for worker in workers:
            poller.register(worker._child.channel, select.POLLIN)
        started = time.monotonic()
        answered = {descriptor for descriptor, _ in poller.poll(_CHECK_SECONDS * 1000)}
        waited = min(time.monotonic() - started, _CHECK_SECONDS)
        ready = [w for w in workers if w._child.channel.fileno() in answered or w._is_overdue(waited)]
        if ready:
            return ready
