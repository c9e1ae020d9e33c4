"""Runs that differ only in their seed."""

import os.path
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pyrl.config.text import flatten
from pyrl.report.runs import Run

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#6a3d9a", "#8c564b", "#6b8e23", "#444444"),
)
_LINES = ("solid", "dashed", "dotted")
_SEED_ENDING = re.compile(r"([-_./= ]+(seed|s)?|^seed)[-_= ]*[0-9_]*$")


@dataclass
class Group:
    label: str
    # Its place among the groups, which keeps its look the same in every chart.
    index: int
    runs: list[Run] = field(default_factory=list)

    @property
    def colour(self) -> str:
        return _COLOURS[self.index % len(_COLOURS)]

    @property
    def line(self) -> str:
        return _LINES[self.index // len(_COLOURS) % len(_LINES)]


def settings_of(run: Run) -> dict[str, Any] | None:
    """The config without its seed. The same config on more ranks is another experiment."""
    if run.config is None:
        return None
    ranks = {"(number of ranks)": len(run.plan.ranks)} if run.plan else {}
    return flatten({key: value for key, value in run.config.items() if key != "seed"}) | ranks


def group_by_config(runs: Sequence[Run]) -> list[Group]:
    found: list[tuple[dict[str, Any] | None, Group]] = []
    for run in runs:
        settings = settings_of(run)
        group = next((group for other, group in found if settings is not None and other == settings), None)
        if group is None:
            found.append((settings, group := Group(run.name, len(found))))
        group.runs.append(run)
    groups = [group for _, group in found]
    stems = [_stem(group.runs) for group in groups]
    for group, stem in zip(groups, stems, strict=True):
        if len(group.runs) > 1:
            is_telling = stem and stems.count(stem) == 1
            group.label = stem if is_telling else f"{group.label} and {len(group.runs) - 1} more"
    return groups


def _stem(runs: Sequence[Run]) -> str:
    """What is left of ppo_seed0 and ppo_seed1."""
    return (
        runs[0].name if len(runs) == 1 else _SEED_ENDING.sub("", os.path.commonprefix([r.name for r in runs]))
    )
