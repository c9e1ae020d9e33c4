"""The numbers behind a chart: each run's curve, and the band over a group's runs."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from pyrl.report.runs import Run
from pyrl.spaces import Array

Axis = Literal["step", "time"]
MAX_POINTS = 200


class Curve(NamedTuple):
    x: Array
    y: Array


class Band(NamedTuple):
    x: Array
    mean: Array
    low: Array
    high: Array


def curves_of(runs: Sequence[Run], metric: str, axis: Axis) -> list[Curve]:
    """One for each run that logged the metric. A long one is averaged over stretches of equal count."""
    curves = []
    for points in filter(None, (run.history.points.get(metric) for run in runs)):
        table = np.array(sorted((getattr(point, axis), point.value) for point in points), float)
        if len(table) > MAX_POINTS:
            table = np.stack([part.mean(axis=0) for part in np.array_split(table, MAX_POINTS)])
        curves.append(Curve(*table.T))
    return curves


def band_over(curves: Sequence[Curve]) -> Band:
    """Only where every run has data: a mean that lost its shorter runs on the way would jump."""
    first, last = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(first <= x) & (x <= last)]
    if len(x) > 2 * MAX_POINTS:
        x = np.linspace(first, last, 2 * MAX_POINTS)
    values = np.stack([np.interp(x, *curve) for curve in curves])
    return Band(x, values.mean(axis=0), values.min(axis=0), values.max(axis=0))
