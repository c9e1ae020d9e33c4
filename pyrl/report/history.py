"""A run's metrics.jsonl, read a line at a time, since a long run's file is large."""

import json
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Point(NamedTuple):
    step: float
    time: float
    value: float


@dataclass
class History:
    step: int = 0
    seconds: float = 0.0
    # Only for the metrics that were asked for.
    points: dict[str, list[Point]] = field(default_factory=lambda: defaultdict(list))
    names: set[str] = field(default_factory=set)
    phase_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # Cloning takes time but no steps, so it says nothing about what holds training back.
    cloning_seconds: float = 0.0
    damaged_lines: int = 0


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value)


def read_history(path: Path, metrics: Collection[str]) -> History:
    history = History()
    with path.open("rb") as file:
        # A live run may be in the middle of its last line.
        for line in (line for line in file if line.endswith(b"\n")):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict) and is_number(row.get("step")) and is_number(row.get("time")):
                _add(history, row, metrics)
            else:
                history.damaged_lines += 1
    return history


def _add(history: History, row: dict[str, Any], metrics: Collection[str]) -> None:
    history.step, history.seconds = int(row["step"]), row["time"]
    history.names.update(row)
    for name in metrics:
        if is_number(row.get(name)):
            history.points[name].append(Point(row["step"], row["time"], row[name]))
    for key, value in row.items():
        if key.startswith("time/") and key != "time/iteration" and is_number(value):
            if key == "time/update" and row.get("steps_per_second") == 0:
                history.cloning_seconds += value
            else:
                history.phase_seconds[key.removeprefix("time/")] += value
