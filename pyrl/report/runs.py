"""Finds run folders, and reads what they hold. A damaged file costs only its own part of the page."""

import csv
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pyrl.config.schema import Count, Fraction, PositiveCount, check_value
from pyrl.config.text import read_saved_config
from pyrl.engine.plan import RankPlan
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError


class Metric(NamedTuple):
    title: str
    # Plotted only for runs that lack this better one.
    stands_in_for: str | None = None


METRICS = {
    "test/success_rate": Metric("Evaluation success"),
    "test/mean_reward": Metric("Evaluation reward", stands_in_for="test/success_rate"),
    "env/success_mean": Metric("Training success"),
    "env/rewards_mean": Metric("Training reward", stands_in_for="env/success_mean"),
    "bc/abs_err": Metric("Action error of BC"),
}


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
    """From metrics.jsonl, a line at a time, since a long run's file is large."""
    history = History()
    with path.open("rb") as file:
        # A live run may be in the middle of its last line.
        for line in (line for line in file if line.endswith(b"\n")):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict) and is_number(row.get("step")) and is_number(row.get("time")):
                _add_line(history, row, metrics)
            else:
                history.damaged_lines += 1
    return history


def _add_line(history: History, row: dict[str, Any], metrics: Collection[str]) -> None:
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


_DURING_TRAINING = re.compile(r"eval_[0-9]+")
_Interval = tuple[float, float]


@dataclass(frozen=True)
class Video:
    path: Path
    episode: int
    reward: float
    # None for a task that does not define success.
    succeeded: bool | None


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    step: int
    seed: int
    num: int
    success_rate: float | None
    success_interval: _Interval | None
    success_at_end_rate: float | None
    mean_reward: float
    std_reward: float
    mean_length: float
    changed_since_training: list[str] | None = None

    @property
    def during_training(self) -> bool:
        return _DURING_TRAINING.fullmatch(self.folder.name) is not None

    def videos(self) -> list[Video]:
        """Empty where statistics.csv does not say how the episodes ended."""
        recorded = {path.stem: path for path in self.folder.glob("videos/*.mp4")}
        try:
            with (self.folder / "statistics.csv").open(encoding="utf-8", newline="") as file:
                return [
                    Video(
                        recorded[row["episode"]],
                        int(row["episode"]),
                        float(row["reward"]),
                        None if self.success_rate is None else row["finish"] == "1",
                    )
                    for row in (csv.DictReader(file) if recorded else ())
                    if row["episode"] in recorded
                ]
        except (OSError, ValueError, KeyError, TypeError, csv.Error):
            return []


_SUMMARY_KEYS = {
    **dict.fromkeys(("step", "seed", "num"), Count),
    **dict.fromkeys(("success_rate", "success_at_end_rate"), Fraction | None),
    **dict.fromkeys(("mean_reward", "std_reward", "mean_length"), float),
    "success_interval": _Interval | None,
    "changed_since_training": list[str] | None,
}


def read_evaluation(path: Path) -> Evaluation:
    """From its summary.json. Raises ValueError if that is damaged."""
    try:
        summary = check_value(json.loads(path.read_bytes()), dict, "its content")
        values = {key: check_value(summary.get(key), kind, key) for key, kind in _SUMMARY_KEYS.items()}
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return Evaluation(path.parent, **values)


MAX_RUNS = 200
_DATED = re.compile(r"[0-9]{8}_[0-9]{6}(_[0-9]+)?")
_T = TypeVar("_T")


@dataclass(frozen=True)
class RunPlan:
    ranks: tuple[RankPlan, ...]
    total_steps: int


@dataclass
class Run:
    name: str
    path: Path
    config: dict[str, Any] | None = None
    plan: RunPlan | None = None
    history: History = field(default_factory=History)
    # Those of training by step, and then those of --evaluation by step.
    evaluations: list[Evaluation] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def seed(self) -> Any:
        seeds = (evaluation.seed for evaluation in self.evaluations if evaluation.during_training)
        return next(seeds, (self.config or {}).get("seed"))


def read_runs(paths: Sequence[Path], metrics: Collection[str] = tuple(METRICS)) -> list[Run]:
    """Each path is a run's folder, or a folder that holds such folders."""
    # A run that is named twice must not count as two seeds.
    folders = list(dict.fromkeys(folder.resolve() for path in paths for folder in _find(path)))
    if len(folders) > MAX_RUNS:
        raise InputError(f"That is {len(folders):,} runs, but at most {MAX_RUNS} fit together. Name fewer.")
    return [_read(Run(name, folder), metrics) for name, folder in zip(_names(folders), folders, strict=True)]


def _find(path: Path) -> list[Path]:
    remedy = "Name the work dir of a run, such as work_dirs/quickstart."
    try:
        folders = [path] if _is_run(path) else sorted(filter(_is_run, path.iterdir()))
    except OSError as error:
        raise InputError(f"{path} cannot be read as a folder: {error.strerror}. {remedy}") from None
    if not folders:
        raise InputError(f"{path} holds no pyrl run: there is no run.json or metrics.jsonl. {remedy}")
    for folder in folders:
        RunDir(folder).check_version()
    return folders


def _is_run(path: Path) -> bool:
    return RunDir(path).marker.is_file() or RunDir(path).metrics.is_file()


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart. A date alone says too little."""

    def name(folder: Path) -> str:
        length = 2 if _DATED.fullmatch(folder.name) else 1
        while any(other != folder and other.parts[-length:] == folder.parts[-length:] for other in folders):
            length += 1
        return str(Path(*folder.parts[-length:]))

    return list(map(name, folders))


def _read(run: Run, metrics: Collection[str]) -> Run:
    def attempt(path: Path, reader: Callable[[Path], _T]) -> _T | None:
        try:
            return reader(path) if path.is_file() else None
        except (OSError, ValueError, RecursionError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            run.problems.append(f"{path.relative_to(run.path)} is left out: {cause}.")
            return None

    folder = RunDir(run.path)
    run.config = attempt(folder.config, read_saved_config)
    run.plan = attempt(folder.plan, _read_plan)
    run.history = attempt(folder.metrics, lambda path: read_history(path, metrics)) or History()
    if run.history.damaged_lines:
        run.problems.append(f"{run.history.damaged_lines:,} damaged line(s) of metrics.jsonl are left out.")
    found = filter(None, [attempt(path, read_evaluation) for path in sorted(run.path.glob("*/summary.json"))])
    # A resumed run goes back to its checkpoint, and leaves later evaluations until it makes them again.
    current = [
        e for e in found if not (e.during_training and run.history.names and e.step > run.history.step)
    ]
    run.evaluations = sorted(current, key=lambda e: (not e.during_training, e.step))
    for evaluation in run.evaluations:
        if keys := evaluation.changed_since_training:
            run.problems.append(f"{evaluation.folder.name} was scored with another {', '.join(keys)}.")
    return run


def _read_plan(path: Path) -> RunPlan:
    plan = json.loads(path.read_bytes())
    try:
        ranks = tuple(
            RankPlan(
                **{
                    f.name: check_value(rank[f.name], f.type, f.name)
                    for f in fields(RankPlan)
                    if f.name in rank
                }
            )
            for rank in check_value(plan["ranks"] or None, list[dict[str, Any]], "ranks")
        )
        return RunPlan(ranks, check_value(plan["totals"]["total_steps"], PositiveCount, "total_steps"))
    except (InputError, KeyError, TypeError):
        raise ValueError("it is not a plan that pyrl wrote") from None
