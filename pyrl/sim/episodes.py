"""Statistics of an episode, gathered step by step."""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any, Literal, NamedTuple

Reduction = Literal["sum", "mean", "min", "max"]
_REDUCE: dict[str, Callable[[list[float]], float]] = {"sum": sum, "mean": fmean, "min": min, "max": max}


class Episode(NamedTuple):
    length: int
    reward: float
    max_step_reward: float
    # Each watched key of `info` that the env gave, reduced over the episode.
    info: dict[str, float]


class EpisodeTally:
    def __init__(self, reductions: Mapping[str, Reduction]) -> None:
        self._reductions = reductions
        self._rewards: list[float] = []
        self._watched: dict[str, list[float]] = {key: [] for key in reductions}

    def add(self, reward: float, info: Mapping[str, Any]) -> None:
        self._rewards.append(reward)
        for key, values in self._watched.items():
            if key in info:
                values.append(float(info[key]))

    def episode(self) -> Episode:
        info = {key: _REDUCE[self._reductions[key]](seen) for key, seen in self._watched.items() if seen}
        return Episode(len(self._rewards), sum(self._rewards), max(self._rewards), info)
