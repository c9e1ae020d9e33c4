"""The runs of a sweep: every combination of a grid's values, with every seed."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyrl.config.load import load_config
from pyrl.config.overrides import parse_overrides, parse_value, split_values
from pyrl.config.schema import Count, check_value
from pyrl.errors import InputError
from pyrl.report.groups import short_keys
from pyrl.report.runs import MAX_RUNS

_LONGEST_NAME = 80


@dataclass(frozen=True, eq=False)
class Setting:
    name: str
    # As --cfg-options would take them: the sweep's own, and then one value of each key of the grid.
    overrides: Sequence[str]
    cfg: dict[str, Any]


@dataclass(frozen=True)
class Trial:
    setting: Setting
    seed: int

    @property
    def name(self) -> str:
        """It depends on no other trial, so a sweep that is given more values or seeds finds its runs."""
        return f"{self.setting.name}_seed{self.seed}".removeprefix("_" * (not self.setting.name))


def parse_grid(entries: Sequence[str]) -> dict[str, list[str]]:
    """Each key's values, still as text."""
    grid: dict[str, list[str]] = {}
    for entry in entries:
        key, _, text = (part.strip() for part in entry.partition("="))
        values = [value.strip() for value in split_values(text) or [""]]
        if not all(key.split(".")) or not all(values):
            raise InputError(
                f"--grid {entry!r:.200} is not of the form KEY=V1,V2, as in agent_cfg.gamma=0.9,0.99. "
                "Put no space in it, and close every bracket."
            )
        if key == "seed":
            raise InputError("--grid names seed. Give the seeds with --seeds.")
        if key in grid:
            raise InputError(f"--grid names {key} twice. List all its values at once.")
        try:
            parse_overrides([f"{key}={text}"])
        except InputError as error:
            raise InputError(str(error).replace("--cfg-options", "--grid")) from None
        grid[key] = values
    return grid


def make_trials(
    config: str, common: Sequence[str], grid: dict[str, list[str]], seeds: Sequence[int]
) -> list[Trial]:
    """Seed by seed, so that a sweep that is half done has some runs of every setting."""
    seeds = [check_value(seed, Count, "--seeds") for seed in seeds]
    if len(set(seeds)) < len(seeds):
        raise InputError("--seeds repeats a seed, whose runs would be the same. List each once.")
    if (count := math.prod(map(len, grid.values())) * len(seeds)) > MAX_RUNS:
        raise InputError(f"That is {count:,} runs, but a sweep takes at most {MAX_RUNS:,}. Split the grid.")
    settings: list[Setting] = []
    for values in itertools.product(*grid.values()):
        chosen = [f"{key}={value}" for key, value in zip(grid, values, strict=True)]
        try:
            cfg = load_config(config, [*common, *chosen])
        except InputError as error:
            raise InputError(
                f"With {' '.join(chosen):.200}: {error}".replace("--cfg-options", "--grid")
            ) from None
        setting = Setting(name_of(dict(zip(grid, values, strict=True))), [*common, *chosen], cfg)
        if same := next(
            (other for other in settings if other.cfg == cfg or other.name == setting.name), None
        ):
            raise InputError(
                f"--grid gives the same config twice, as {same.name} and as {setting.name}. Remove a "
                "repeated value, or a key that a later one overrides."
            )
        settings.append(setting)
    return [Trial(setting, seed) for seed in seeds for setting in settings]


def name_of(values: dict[str, str]) -> str:
    """A folder's name, which is safe in any shell. A hash stands for whatever had to be left out."""
    plain = {
        key: value if isinstance(value := parse_value(text, key), (int, float)) else text
        for key, text in values.items()
    }
    pairs = zip(short_keys(list(plain)), plain.values(), strict=True)
    full = ",".join(f"{key}={f'{value:.12g}' if isinstance(value, float) else value}" for key, value in pairs)
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]+", "-", full).strip(".,=+-")[:_LONGEST_NAME]
    digest = hashlib.blake2b(full.encode(errors="backslashreplace"), digest_size=3).hexdigest()
    return safe if safe == full else f"{safe}-{digest}".lstrip("-")
