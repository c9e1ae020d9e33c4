"""Runs independent jobs, such as converting an episode, in supervised simulator processes."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pyrl.sim.env import Env
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vec.worker import Worker, WorkerFailure, close_workers, wait_for_any
from pyrl.spaces import EnvSpec

Item = TypeVar("Item")
Result = TypeVar("Result")

# How far workers may run ahead of the oldest unfinished item, which bounds the results held back.
_ITEMS_AHEAD_PER_WORKER = 4


class _JobRunner:
    def __init__(self, pulse: int, envs: list[Env]) -> None:
        self._env, self._pulse = envs[0], pulse
        for name in ("reset", "step", "set_state"):
            setattr(self._env, name, partial(self._with_pulse, getattr(self._env, name)))

    def run(self, function: Callable[[Env, Any], Any], item: Any) -> Any:
        return function(self._env, item)

    def _with_pulse(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        os.eventfd_write(self._pulse, 1)
        return method(*arguments, **options)


class _JobWorker(Worker):
    """Its deadline holds for each step of a job, so a long episode passes and a freeze is seen as soon."""

    def __init__(self, setup: WorkerSetup, index: int, pulse: int) -> None:
        self._pulse = pulse
        super().__init__(setup, partial(_JobRunner, pulse), index, shared_fds=[pulse])

    def _is_overdue(self, seconds_waited: float) -> bool:
        with suppress(BlockingIOError):
            os.eventfd_read(self._pulse)
            self._waited = 0.0
        return super()._is_overdue(seconds_waited)


def describe_env(setup: WorkerSetup) -> EnvSpec:
    """Build the env once in a child, where a crash cannot take the caller down."""
    with closing(Worker(setup, list)) as worker:
        return worker.spec


def run_jobs(
    setup: WorkerSetup,
    function: Callable[[Env, Item], Result],
    items: Iterable[Item],
    num_procs: int,
    seed_of: Callable[[Item], object] | None = None,
) -> Generator[Result, None, None]:
    """Yield `function(env, item)` in the order of `items`. An item whose worker fails is run again."""
    # No rank's simulators run beside these.
    num_procs = replace(setup, ranks_per_gpu=1).capped(num_procs)
    upcoming = enumerate(items)
    busy: dict[Worker, tuple[int, Item]] = {}
    finished: dict[int, Result] = {}
    next_index = 0
    workers: list[Worker] = []
    with ExitStack() as stack:
        stack.callback(close_workers, workers)
        for index in range(num_procs):
            pulse = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, pulse)
            workers.append(_JobWorker(setup, index, pulse))
        idle = list(workers)

        def hand_out() -> None:
            while idle and len(finished) < _ITEMS_AHEAD_PER_WORKER * num_procs:
                if (job := next(upcoming, None)) is None:
                    return
                worker = idle.pop()
                busy[worker] = job
                worker.send("run", function, job[1])

        hand_out()
        while busy:
            for worker in wait_for_any(list(busy)):
                index, item = busy[worker]
                try:
                    finished[index] = worker.receive()
                except WorkerFailure as failure:
                    seed = f" (seed {seed_of(item)})" if seed_of else ""
                    worker.replace(failure, f"on episode {index}{seed}")
                    worker.send("run", function, item)
                else:
                    worker.reset_failures()
                    del busy[worker]
                    idle.append(worker)
            hand_out()
            while next_index in finished:
                yield finished.pop(next_index)
                next_index += 1
            hand_out()
