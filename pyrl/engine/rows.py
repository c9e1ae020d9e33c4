"""Reduces what the ranks saw in an iteration to one row of metrics, and to one line for people."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import torch

from pyrl.agents.base import Metrics
from pyrl.engine.metrics import Row
from pyrl.engine.settings import TrainSettings
from pyrl.sim.vec.episodes import EpisodeStats


def mean_metrics(records: Iterable[Metrics]) -> Row:
    """The mean of each key over the records that have it, read from the device once per key."""
    columns = defaultdict(list)
    for record in records:
        for key, value in record.items():
            columns[key].append(value)
    return {key: _mean(values) for key, values in columns.items()}


def _mean(values: Sequence[torch.Tensor | float]) -> float:
    if isinstance(values[0], torch.Tensor):
        return torch.stack([torch.as_tensor(value).detach() for value in values]).float().mean().item()
    return fmean(values)


def episode_metrics(episodes: EpisodeStats) -> Row:
    row: Row = {}
    for key, values in episodes.columns().items():
        row |= {
            f"env/{key}_mean": values.mean().item(),
            f"env/{key}_min": values.min().item(),
            f"env/{key}_max": values.max().item(),
        }
    return row


def evaluation_metrics(summary: Mapping[str, object]) -> Row:
    rates = ("success_rate", "success_at_end_rate", "strict_success_rate")
    keys = (*rates, "mean_reward", "std_reward", "mean_length", "std_length")
    return {f"test/{key}": value for key in keys if isinstance(value := summary.get(key), (int, float))}


def console_note(row: Row, settings: TrainSettings) -> str:
    parts = [f"{row['steps_per_second']:,.0f} steps/s"]
    for key, (shown, _, detail) in settings.info_modes.items():
        if shown and f"env/{key}_mean" in row:
            extremes = (
                f" ({row[f'env/{key}_min']:.2f} to {row[f'env/{key}_max']:.2f})" if detail == "all" else ""
            )
            parts.append(f"{key} {row[f'env/{key}_mean']:.2f}{extremes}")
    for key, label in (
        ("env/rewards_mean", "reward"),
        ("ppo/approx_kl", "KL"),
        ("bc/abs_err", "action error"),
    ):
        if key in row:
            parts.append(f"{label} {row[key]:.4g}")
    return "  ".join(parts)
