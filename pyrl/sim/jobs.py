"""Runs independent pieces of work, such as converting an episode, in supervised simulator processes."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any, TypeVar

from pyrl.sim.env import Env
from pyrl.sim.worker import Worker, WorkerFailure, WorkerSetup, started_workers, wait_for_any
from pyrl.spaces import EnvSpec

Item = TypeVar("Item")
Result = TypeVar("Result")

# How far workers may run ahead of the oldest unfinished item, which bounds the results held back.
_ITEMS_AHEAD_PER_WORKER = 4


class _JobRunner:
    def __init__(self, envs: list[Env]) -> None:
        self._env = envs[0]

    def run(self, function: Callable[[Env, Any], Any], item: Any) -> Any:
        return function(self._env, item)


def describe_env(setup: WorkerSetup) -> EnvSpec:
    """Build the env once in a child, where a crash cannot take the caller down."""
    with closing(Worker(setup, _JobRunner)) as worker:
        return worker.spec


def run_jobs(
    setup: WorkerSetup, function: Callable[[Env, Item], Result], items: Iterable[Item], num_procs: int
) -> Generator[Result, None, None]:
    """Yield `function(env, item)` in the order of `items`. An item whose worker fails is run again."""
    upcoming = enumerate(items)
    busy: dict[Worker, tuple[int, Item]] = {}
    finished: dict[int, Result] = {}
    next_index = 0
    with started_workers(setup, _JobRunner, num_procs) as workers:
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
                    worker.replace(failure, f"on episode {index}")
                    worker.send("run", function, item)
                else:
                    worker.forgive()
                    del busy[worker]
                    idle.append(worker)
            hand_out()
            while next_index in finished:
                yield finished.pop(next_index)
                next_index += 1
            hand_out()
