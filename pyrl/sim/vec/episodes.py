"""The statistics of finished episodes."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from pyrl.errors import InputError
from pyrl.spaces import Array

Reduction = Literal["sum", "mean", "min", "max"]
# The keys of an env's `info` that are logged, and how each is reduced over an episode.
InfoKeys = Mapping[str, Reduction]
# The demonstration and the step of an episode that began at an ordinary reset.
NO_START = (-1, -1)


class EpisodeStats:
    """Arrays with one entry for each episode.

    A row of `table` holds an episode's length, its return, its largest reward, the demonstration and the step
    that the curriculum started it from, and a number for each of `info_keys`: NaN if the env never gave it.
    """

    def __init__(self, table: Any = (), info_keys: Iterable[str] = ()) -> None:
        self._info_keys = tuple(info_keys)
        self._table = np.asarray(table, np.float64).reshape(-1, 5 + len(self._info_keys))
        lengths, self.returns, self.max_rewards = self._table[:, :3].T
        self.lengths: Array = lengths.astype(int)
        self.starts: Array = self._table[:, 3:5].astype(int)
        self.info: dict[str, Array] = dict(zip(self._info_keys, self._table[:, 5:].T, strict=True))

    def __len__(self) -> int:
        return len(self._table)

    def __add__(self, other: "EpisodeStats") -> "EpisodeStats":
        if not (self and other):
            return self or other
        return EpisodeStats(np.concatenate([self._table, other._table]), self._info_keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return EpisodeStats, (self._table, self._info_keys)

    def columns(self) -> dict[str, Array]:
        """Each statistic under its name in the log, over the episodes that began at an ordinary reset."""
        named = {"rewards": self.returns, "max_single_R": self.max_rewards, "lens": self.lengths, **self.info}
        ordinary = self.starts[:, 0] < 0
        columns = {name: values[ordinary & ~np.isnan(values)] for name, values in named.items()}
        return {name: values for name, values in columns.items() if len(values)}


def not_a_number(key: str, value: Any) -> InputError:
    return InputError(
        f"train_cfg.ep_stats_cfg.info_keys_mode.{key} needs one number for each env and step, but the env's "
        f"info[{key!r}] is {value!r:.100}. Remove the key, or have the env give a number."
    )
