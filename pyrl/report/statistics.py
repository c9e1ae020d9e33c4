"""How far a mean over seeds, or a difference between two policies, can be trusted."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from pyrl.spaces import Array

Spread = Literal["interval", "std", "range"]

RESAMPLES = 2000
_TAILS = np.array([0.025, 0.975])
_Z_95 = NormalDist().inv_cdf(0.975)


class Difference(NamedTuple):
    mean: float
    low: float
    high: float


def spread_over_runs(values: Array, kind: Spread) -> tuple[Array, Array]:
    """The low and the high end for each column of (runs, points)."""
    if kind == "range" or len(values) == 1:
        return values.min(axis=0), values.max(axis=0)
    if kind == "std":
        mean, deviation = values.mean(axis=0), values.std(axis=0, ddof=1)
        return mean - deviation, mean + deviation
    return bootstrap_interval(values)


def bootstrap_interval(values: Array) -> tuple[Array, Array]:
    """The 95% percentile interval of each column's mean, the same in whichever order the runs come."""
    weights, shares = _resamples(len(values))
    means = np.sort(values, axis=0).T @ weights.T
    order = means.argsort(axis=1)
    places = (shares[order].cumsum(axis=1)[..., None] < _TAILS).sum(axis=1)
    low, high = np.take_along_axis(means, np.take_along_axis(order, places, 1), 1).T
    return low, high


@cache
def _resamples(count: int) -> tuple[Array, Array]:
    """Each distinct way to weigh the runs, and how often it was drawn. A few runs have only a few."""
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    distinct, repeats = np.unique(draws, axis=0, return_counts=True)
    return distinct / count, repeats / RESAMPLES


def paired_rate_difference(first: Sequence[bool], second: Sequence[bool]) -> Difference:
    """Of `second` over `first` on the same episodes, with the 95% interval of Agresti and Min.

    It adds half an episode of each of the four outcomes, and so keeps a width where the two never disagree.
    """
    pairs, count = list(zip(first, second, strict=True)), len(first) + 2
    gained, lost = pairs.count((False, True)), pairs.count((True, False))
    centre = (gained - lost) / count
    radius = _Z_95 * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / count) / count
    return Difference((gained - lost) / len(pairs), max(-1.0, centre - radius), min(1.0, centre + radius))


def paired_mean_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """The same for rewards, with Student's interval. It needs two episodes."""
    from scipy.special import stdtrit

    changes = np.subtract(second, first)
    mean = float(changes.mean())
    radius = float(stdtrit(len(changes) - 1, 0.975) * changes.std(ddof=1) / math.sqrt(len(changes)))
    return Difference(mean, mean - radius, mean + radius)
