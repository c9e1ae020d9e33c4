"""Processes that only step the stock env, through the episodes and actions that a run has logged."""

import contextlib
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from pyrl.utils.processes import Child


@contextlib.contextmanager
def stock_replay(logs: Path, steps: int) -> Iterator[Callable[[], float]]:
    """A measure of seconds per step over the next `steps` of all logs together. Resets are not counted."""
    paths = list(logs.iterdir())
    children = [Child(_replay, (path, steps // len(paths)), {"OMP_NUM_THREADS": "1"}) for path in paths]

    def measure() -> float:
        for child in children:
            child.send(None)
        return max(child.channel.recv() for child in children) / steps

    try:
        yield measure
    finally:
        for child in children:
            child.end()


def _replay(channel: Connection, path: Path, steps: int) -> None:
    from benchmarks.bare import stock_env

    envs = defaultdict(stock_env)
    with path.open("rb") as log:
        while channel.recv() is None:
            seconds, left = 0.0, steps
            while left:
                key, kind, value = pickle.load(log)
                if kind == "reset":
                    envs[key].reset(seed=value[0], options={"reconfigure": value[1]})
                    continue
                action, started = np.frombuffer(value, np.float32), time.perf_counter()
                envs[key].step(action)
                seconds += time.perf_counter() - started
                left -= 1
            channel.send(seconds)
