"""Statistics of an episode, gathered step by step."""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any, Literal, NamedTuple

from pyrl.sim.demo_starts import DemoStart

Reduction = Literal["sum", "mean", "min", "max"]
_REDUCE: dict[str, Callable[[list[float]], float]] = {"sum": sum, "mean": fmean, "min": min, "max": max}


class Episode(NamedTuple):
    length: int
    reward: float
    max_step_reward: float
    # Each watched key of `info` that the env gave, reduced over the episode.
    info: dict[str, float]
    # The demonstration and the step of it that the episode began at, under a curriculum.
    start: tuple[int, int] | None = None


class EpisodeTally:
    def __init__(self, reductions: Mapping[str, Reduction], start: DemoStart | None = None) -> None:
        self._start = start
        self._reductions = reductions
        self._rewards: list[float] = []
        self._watched: dict[str, list[float]] = {key: [] for key in reductions}

    def add(self, reward: float, info: Mapping[str, Any]) -> None:
        self._rewards.append(reward)
        for key, values in self._watched.items():
            if key in info:
                values.append(float(info[key]))

    @property
    def is_out_of_time(self) -> bool:
        return self._start is not None and len(self._rewards) >= self._start.step_limit

    def episode(self) -> Episode:
        info = {key: _REDUCE[self._reductions[key]](seen) for key, seen in self._watched.items() if seen}
        start = None if self._start is None else (self._start.demo, self._start.row)
        return Episode(len(self._rewards), sum(self._rewards), max(self._rewards), info, start)
