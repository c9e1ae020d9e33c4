"""Groups of runs: by default, those that differ only in their seed."""

import os.path
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyrl.config.text import ABSENT, SECTION, differences, flatten
from pyrl.errors import InputError, suggest
from pyrl.report.runs import DATED, Run
from pyrl.report.text import setting_text

# On white, and the same on a dark page.
COLOURS = {
    **{"#0072b2": "#4da6e8", "#d55e00": "#f0803c", "#009e73": "#2fc49a", "#cc79a7": "#de9ac0"},
    **{"#e69f00": "#f2bb40", "#56b4e9": "#a5dcf7", "#6a3d9a": "#a983d6", "#8c564b": "#c08d80"},
    **{"#6b8e23": "#9dbd54", "#444444": "#c4c4c4"},
}
_COLOURS = list(COLOURS)
# These change nothing that is learned.
_NOT_SETTINGS = ("seed", "log_level", "log_cfg", "work_dir")
_MOST_COLUMNS, _MOST_KEYS_IN_A_LABEL = 4, 2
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
    return flatten({key: value for key, value in run.config.items() if key not in _NOT_SETTINGS}) | ranks


def group_by_config(
    runs: Sequence[Run], keys: Sequence[str] = (), labels: Mapping[Path, str] | None = None
) -> list[Group]:
    """With `keys`, only those must agree. Runs with a label form its group, whatever their configs."""
    labels, settings = labels or {}, [settings_of(run) for run in runs]
    known = {key for each in settings for key in each or ()}
    if wrong := [key for key in keys if key not in known]:
        raise InputError(
            f"--group-by names {wrong[0]}, which no run's config sets. {suggest(wrong[0], known)}"
        )
    found: list[tuple[Any, Group]] = []
    for run, own in zip(runs, settings, strict=True):
        if own is not None and keys:
            own = {key: own.get(key, ABSENT) for key in keys}
        shared = labels.get(run.path, run.path if own is None else own)
        group = next((group for other, group in found if other == shared), None)
        if group is None:
            label = _label(own) if own and keys else run.name
            found.append((shared, group := Group(labels.get(run.path, label), len(found))))
        group.runs.append(run)
    _name([group for shared, group in found if isinstance(shared, dict) and not keys])
    return [group for _, group in found]


def telling_keys(groups: Sequence[Group]) -> dict[str, list[Any]]:
    """Each group's value of the keys that set the groups apart, if those are few enough for a table."""
    if any(run.config is None for group in groups for run in group.runs):
        return {}
    settings = [[settings_of(run) or {} for run in group.runs] for group in groups]
    mixed = {key for own in settings for key in differences(*own)}
    found = differences(*(own[0] for own in settings))
    found = {key: values for key, values in found.items() if key not in mixed and SECTION not in values}
    return (
        dict(zip(short_keys(list(found)), found.values(), strict=True)) if len(found) <= _MOST_COLUMNS else {}
    )


def short_keys(keys: Sequence[str]) -> list[str]:
    """The shortest ends of dotted keys that tell them apart. An index or a "type" alone says too little."""

    def short(key: str) -> str:
        parts = key.split(".")
        for start in reversed(range(len(parts))):
            end = ".".join(parts[start:])
            is_shared = any(other != key and f".{other}".endswith(f".{end}") for other in keys)
            if not (is_shared or parts[start].lstrip("-").isdecimal() or end in ("type", "num", "steps")):
                return end
        return key

    return list(map(short, keys))


def require_one_task(groups: Sequence[Group]) -> None:
    for group in groups:
        tasks = {
            str((settings_of(run) or {}).get("env_cfg.env_name")): run for run in group.runs if run.config
        }
        if len(tasks) > 1:
            (one, first), (other, second) = list(tasks.items())[:2]
            raise InputError(
                f"{first.name} and {second.name} cannot be averaged as {group.label}: one is on {one}, and "
                f"the other on {other}. Give them different labels, or add env_cfg.env_name to --group-by."
            )


def _name(groups: Sequence[Group]) -> None:
    """After their folders where those were named with care, and else after what sets them apart."""
    stems, keys = [_stem(group.runs) for group in groups], telling_keys(groups)
    are_telling = [bool(stem) and stems.count(stem) == 1 for stem in stems]
    for index, group in enumerate(groups):
        if 0 < len(keys) <= _MOST_KEYS_IN_A_LABEL and not all(are_telling):
            group.label = _label({key: values[index] for key, values in keys.items()})
        elif are_telling[index]:
            group.label = stems[index]
        elif len(group.runs) > 1:
            group.label = f"{group.label} and {len(group.runs) - 1} more"


def _label(settings: Mapping[str, Any]) -> str:
    pairs = zip(short_keys(list(settings)), settings.values(), strict=True)
    return ", ".join(f"{key}={setting_text(value)}" for key, value in pairs)


def _stem(runs: Sequence[Run]) -> str:
    """What is left of ppo_seed0 and ppo_seed1."""
    if runs[1:]:
        return _SEED_ENDING.sub("", os.path.commonprefix([run.name for run in runs]))
    return re.sub(rf"(?<=.)(_seed[0-9]+|/{DATED.pattern})$", "", runs[0].name)
