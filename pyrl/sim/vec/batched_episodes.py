"""The statistics of `episodes.py` for a batch of envs, kept on their device."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyrl.sim.vec.episodes import EpisodeTable, Reduction, not_a_number

_NEUTRAL = {"sum": 0.0, "mean": 0.0, "min": math.inf, "max": -math.inf}
_COMBINE = {"sum": torch.add, "mean": torch.add, "min": torch.minimum, "max": torch.maximum}
# The rows of a tally that come before those of the watched keys: length, return and best reward.
_OWN: tuple[Reduction, ...] = ("sum", "sum", "max")


class EndedEpisodes:
    """Their number is known at once. Their statistics leave the device only when they are fetched."""

    def __init__(self, totals: Tensor, reductions: Mapping[str, Reduction], seen: frozenset[str]) -> None:
        self._totals, self._reductions, self._seen = totals, reductions, seen

    def __len__(self) -> int:
        return self._totals.shape[1]

    def fetch(self) -> EpisodeTable:
        lengths, rewards, best, *watched = self._totals.cpu().double().numpy()
        info = {
            key: totals / lengths if reduction == "mean" else totals
            for (key, reduction), totals in zip(self._reductions.items(), watched, strict=True)
            if key in self._seen
        }
        return EpisodeTable(lengths.astype(int), rewards, best, info)


class BatchTally:
    def __init__(self, num_envs: int, device: torch.device, reductions: Mapping[str, Reduction]) -> None:
        self._reductions = reductions
        self._seen: frozenset[str] = frozenset()
        neutral = [[_NEUTRAL[reduction]] for reduction in (*_OWN, *reductions.values())]
        self._neutral = torch.tensor(neutral, device=device)
        self._totals = self._neutral.repeat(1, num_envs)
        self.lengths, self._returns, self._best, *self._watched = self._totals.unbind()

    def add(self, rewards: Tensor, info: Mapping[str, Any]) -> None:
        self.lengths += 1
        self._returns += rewards
        torch.maximum(self._best, rewards, out=self._best)
        for (key, reduction), total in zip(self._reductions.items(), self._watched, strict=True):
            if key in info:
                self._seen |= {key}
                try:
                    values = torch.as_tensor(info[key], dtype=total.dtype, device=total.device).reshape(-1)
                except (TypeError, ValueError):
                    raise not_a_number(key, info[key]) from None
                if len(values) not in (1, len(total)):
                    raise not_a_number(key, info[key])
                _COMBINE[reduction](total, values, out=total)  # type: ignore[operator]

    def take(self, rows: Tensor) -> EndedEpisodes:
        """The episodes in these rows, which then start afresh."""
        ended = EndedEpisodes(self._totals.index_select(1, rows), self._reductions, self._seen)
        self._totals.index_copy_(1, rows, self._neutral.expand(-1, len(rows)))
        return ended

    def clear(self) -> None:
        self._totals[:] = self._neutral
