"""Statistics of an episode, gathered step by step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

from pyrl.errors import InputError
from pyrl.sim.demo_starts import DemoStart
from pyrl.spaces import Array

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


class EpisodeTable(NamedTuple):
    """The fields of many episodes, with a row for each. A batched env ends thousands in a collection."""

    length: Array
    reward: Array
    max_step_reward: Array
    info: dict[str, Array]


@dataclass
class EpisodeLog:
    """Episodes that have ended, in whichever form their simulators gave them."""

    singles: list[Episode] = field(default_factory=list)
    tables: list[EpisodeTable] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.singles) + sum(len(table.length) for table in self.tables)

    def __iter__(self) -> Iterator[Episode]:
        yield from self.singles
        for lengths, rewards, best, info in self.tables:
            for row, length in enumerate(lengths):
                own = {key: float(values[row]) for key, values in info.items()}
                yield Episode(int(length), float(rewards[row]), float(best[row]), own)

    def __add__(self, other: "EpisodeLog") -> "EpisodeLog":
        return EpisodeLog(self.singles + other.singles, self.tables + other.tables)

    def columns(self) -> dict[str, Array]:
        """Each statistic under its name in the log, over the episodes that began at an ordinary reset."""
        parts = defaultdict(list)
        ordinary: list[Episode | EpisodeTable] = [one for one in self.singles if one.start is None]
        ordinary += self.tables
        for each in ordinary:
            own = {"rewards": each.reward, "max_single_R": each.max_step_reward, "lens": each.length}
            for key, values in {**own, **each.info}.items():
                parts[key].append(values)
        return {key: np.hstack(values) for key, values in parts.items()}


def not_a_number(key: str, value: Any) -> InputError:
    return InputError(
        f"train_cfg.ep_stats_cfg.info_keys_mode.{key} needs one number for each env and step, but the env's "
        f"info[{key!r}] is {value!r:.100}. Remove the key, or have the env give a number."
    )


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
                try:
                    values.append(float(info[key]))
                except (TypeError, ValueError):
                    raise not_a_number(key, info[key]) from None

    @property
    def is_out_of_time(self) -> bool:
        return self._start is not None and len(self._rewards) >= self._start.step_limit

    def episode(self) -> Episode:
        info = {key: _REDUCE[self._reductions[key]](seen) for key, seen in self._watched.items() if seen}
        start = None if self._start is None else (self._start.demo, self._start.row)
        return Episode(len(self._rewards), sum(self._rewards), max(self._rewards), info, start)
