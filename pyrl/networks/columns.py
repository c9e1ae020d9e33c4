"""Names for the numbers of an MLP's input, so that a choice among them survives a change of widths."""

import math
import re
from collections.abc import Mapping, Sequence

from pyrl.errors import InputError, suggest
from pyrl.spaces import STATE, EnvSpec

FEATURES, ACTION = "features", "action"
_CHOICE = re.compile(r"(.+?)(?:\[ *(-?[0-9]{1,9})? *(:)? *(-?[0-9]{1,9})? *\])?", re.DOTALL)

Layout = dict[str, range]


def input_layout(widths: Mapping[str, int], spec: EnvSpec | None) -> Layout:
    """For these entries side by side. What `state` has beyond the env's width is a Q function's action."""
    layout, start = {}, 0
    for key, width in widths.items():
        layout[key], start = range(start, start + width), start + width
    if STATE in layout and spec is not None:
        whole, own = layout[STATE], math.prod(spec.obs[STATE].shape) if STATE in spec.obs else 0
        parts = {name: whole[first:stop] for name, (first, stop) in spec.state_names.items()}
        layout = {ACTION: whole[own:]} | parts | layout | {STATE: whole[:own]}
    return {name: columns for name, columns in layout.items() if columns}


def find_columns(choices: Sequence[int | str], layout: Layout, where: str) -> list[int]:
    """A choice is a column's number, or a name with an optional index or slice, as in "agent/qpos[7:9]"."""
    columns: list[int] = []
    for choice in choices:
        columns += [choice] if isinstance(choice, int) else _named(choice, layout, where)
    return columns


def _named(choice: str, layout: Layout, where: str) -> range:
    match = _CHOICE.fullmatch(choice)
    name, first, colon, stop = match.groups() if match else (choice, None, None, None)
    if name not in layout:
        hint = suggest(name, layout) if layout else "Names serve a backbone, or a Visuomotor's mlp_cfg."
        raise InputError(f"{where} names {name!r}, which is no part of this network's input. {hint}")
    whole, ends = layout[name], [None if end is None else int(end) for end in (first, stop)]
    if not colon and ends[0] is not None:
        ends[1] = ends[0] + 1 or None
    chosen = whole[ends[0] : ends[1]]
    if not chosen or any(abs(end or 0) > len(whole) for end in ends):
        raise InputError(f"{where} names {choice!r}, but {name} has {len(whole)} numbers, counted from 0.")
    return chosen


def describe_columns(columns: Sequence[int], layout: Layout) -> str:
    """Columns under the narrowest names that hold them, in the form that `find_columns` takes."""
    narrowest = {
        column: name for name in sorted(layout, key=lambda n: -len(layout[n])) for column in layout[name]
    }
    runs: list[tuple[str, int, int]] = []
    for column in columns:
        name = narrowest[column]
        at = layout[name].index(column)
        start = runs.pop()[1] if runs and (runs[-1][0], runs[-1][2]) == (name, at) else at
        runs.append((name, start, at + 1))
    return ", ".join(
        name if stop - start == len(layout[name]) else f"{name}[{start}:{stop}]" for name, start, stop in runs
    )
