"""Reduces what the ranks saw in an iteration to one row of metrics."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from pyrl.errors import RunError
from pyrl.sim.vec.episodes import EpisodeStats

Row = dict[str, float]

# What a rank's time is divided into. Each is logged as "time/<phase>".
PHASES = (
    *("physics", "camera", "acting", "slowest_simulator"),
    *("demo_wait", "update", "all_reduce"),
    *("evaluation", "checkpoint"),
)


def mean_metrics(records: Iterable[Mapping[str, Any]], source: str = "") -> Row:
    """The mean of each key over the records that have it, read from the device once per key."""
    import torch

    columns, means = defaultdict(list), {}
    for record in records:
        for key, value in record.items():
            columns[key].append(value)
    for key, values in columns.items():
        try:
            is_tensor = isinstance(values[0], torch.Tensor)
            stacked = (
                torch.stack([torch.as_tensor(value).detach() for value in values]) if is_tensor else None
            )
            means[key] = fmean(values) if stacked is None else stacked.float().mean().item()
        except (TypeError, ValueError):
            raise RunError(
                f"{source} gives {values[0]!r:.80} as the metric {key!r}. Give a number."
            ) from None
    return means


def episode_metrics(episodes: EpisodeStats) -> Row:
    return {
        f"env/{key}_{reduction}": getattr(values, reduction)().item()
        for key, values in episodes.columns().items()
        for reduction in ("mean", "min", "max")
    }


def evaluation_metrics(summary: Mapping[str, Any], prefix: str = "test") -> Row:
    rates = ("success_rate", "success_at_end_rate", "strict_success_rate")
    keys = (*rates, "mean_reward", "std_reward", "mean_length", "std_length")
    row = {f"{prefix}/{key}": value for key in keys if isinstance(value := summary.get(key), (int, float))}
    for task, own in summary.get("tasks", {}).items():
        row |= evaluation_metrics(own, f"{prefix}/{task}")
    return row
