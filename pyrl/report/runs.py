"""Finds run folders, and reads what they hold. A damaged file costs only its own part of the page."""

import csv
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic_core import from_json

from pyrl.config.schema import Count, Fraction, PositiveCount, check_value
from pyrl.config.text import read_saved_config
from pyrl.engine.metrics import PHASES, evaluation_metrics
from pyrl.engine.plan import RankPlan
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError
from pyrl.spaces import Array

Axis = Literal["step", "time"]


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


def metric_title(metric: str) -> str:
    return METRICS[metric].title if metric in METRICS else metric


class Point(NamedTuple):
    step: float
    time: float
    value: float


@dataclass
class History:
    step: int = 0
    seconds: float = 0.0
    # The step and the time of every line.
    clock: list[tuple[float, float]] = field(default_factory=list)
    # Only for the metrics that were asked for.
    points: dict[str, list[Point]] = field(default_factory=lambda: defaultdict(list))
    names: set[str] = field(default_factory=set)
    phase_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # Cloning takes time but no steps, so it says nothing about what holds training back.
    cloning_seconds: float = 0.0
    damaged_lines: int = 0


_BYTES_AT_A_TIME = 4_000_000
# A larger number's square would overflow.
_LARGEST = 1e150


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST


def read_history(path: Path, metrics: Collection[str]) -> History:
    """From metrics.jsonl, a part at a time, since a long run's file is large."""
    history = History()
    with path.open("rb") as file:
        while lines := file.readlines(_BYTES_AT_A_TIME):
            # A live run may be in the middle of its last line.
            _add_rows(history, [_parsed(line) for line in lines if line.endswith(b"\n")], metrics)
    return history


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return row if isinstance(row := from_json(line), dict) else {}
    except ValueError:
        return {}


def _add_rows(history: History, rows: list[dict[str, Any]], metrics: Collection[str]) -> None:
    """Column by column, which is what lets a hundred long runs be read in a second."""
    names = set[str]().union(*rows)

    def column(key: str) -> Array:
        """NaN where a row has no number."""
        values = [row.get(key) for row in rows] if key in names else [None] * len(rows)
        if not set(map(type, values)) <= {float, type(None)}:
            values = [value if is_number(value) else None for value in values]
        numbers = np.array(values, float)
        return np.where(np.abs(numbers) < _LARGEST, numbers, np.nan)

    steps, times = column("step"), column("time")
    is_whole = ~np.isnan(steps + times)
    history.damaged_lines += int((~is_whole).sum())
    if not is_whole.any():
        return
    history.names |= names
    history.clock += zip(steps[is_whole].tolist(), times[is_whole].tolist(), strict=True)
    history.step, history.seconds = int(history.clock[-1][0]), history.clock[-1][1]
    for name in names.intersection(metrics):
        table = np.stack([steps, times, column(name)], axis=1)
        if len(table := table[~np.isnan(table).any(axis=1)]):
            history.points[name] += map(Point._make, table.tolist())
    for phase in (phase for phase in PHASES if f"time/{phase}" in names):
        seconds = np.nan_to_num(column(f"time/{phase}")) * is_whole
        is_cloning = (column("steps_per_second") == 0) if phase == "update" else np.zeros(len(rows), bool)
        history.cloning_seconds += float(seconds[is_cloning].sum())
        if not is_cloning.all():
            history.phase_seconds[phase] += float(seconds[~is_cloning].sum())


_DURING_TRAINING = re.compile(r"eval_[0-9]+")
# As `pyrl eval` names its folders, and as a result is named that made way for a later one.
_TEST = re.compile(r"test(?:_[0-9]+(?:_(.+))?)?")
_SET_ASIDE = re.compile(r"(.+)\.[0-9]+")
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
    # The folder's name when it was written. It has another now if it made way for a later result.
    written_as: str | None = None
    # As training would have logged it.
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def during_training(self) -> bool:
        return _DURING_TRAINING.fullmatch(self.folder.name) is not None

    @cached_property
    def test_name(self) -> str | None:
        """What the results of several checkpoints and runs share. It is "" for `test` and `test_<step>`."""
        earlier = _SET_ASIDE.fullmatch(self.folder.name)
        is_set_aside = earlier and (
            earlier[1] == self.written_as if self.written_as else self.folder.with_name(earlier[1]).is_dir()
        )
        if self.during_training or is_set_aside:
            return None
        match = _TEST.fullmatch(self.folder.name)
        return (match[1] or "") if match else self.folder.name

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
    "written_as": str | None,
}


def read_evaluation(path: Path) -> Evaluation:
    """From its summary.json. Raises ValueError if that is damaged."""
    try:
        summary = check_value(json.loads(path.read_bytes()), dict, "its content")
        values = {key: check_value(summary.get(key), kind, key) for key, kind in _SUMMARY_KEYS.items()}
        metrics = {key: value for key, value in evaluation_metrics(summary).items() if is_number(value)}
    except (InputError, AttributeError) as error:
        raise ValueError(str(error).rstrip(".")) from None
    return Evaluation(path.parent, **values, metrics=metrics)


MAX_RUNS = 1000
# How many folders may lie between one that is named and its runs.
_DEPTH = 3
DATED = re.compile(r"[0-9]{8}_[0-9]{6}(_[0-9]+)?")
_T = TypeVar("_T")


@dataclass(frozen=True)
class RunPlan:
    ranks: tuple[RankPlan, ...]
    total_steps: int


@dataclass(eq=False)
class Run:
    name: str
    path: Path
    config: dict[str, Any] | None = None
    plan: RunPlan | None = None
    history: History = field(default_factory=History)
    # Those of training by step, and then those of --evaluation by step.
    evaluations: list[Evaluation] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    stored_seed: int | None = None
    # A hook may end a run before its total.
    has_final_checkpoint: bool = False
    # The results that `as_tested` has put in place of training's scores.
    tested: list[Evaluation] = field(default_factory=list)

    @property
    def seed(self) -> Any:
        seeds = (evaluation.seed for evaluation in self.evaluations if evaluation.during_training)
        return next(seeds, (self.config or {}).get("seed")) if self.stored_seed is None else self.stored_seed

    @property
    def is_finished(self) -> bool:
        return self.has_final_checkpoint or self.plan is None or self.history.step >= self.plan.total_steps

    def as_tested(self, name: str) -> "Run":
        """With the results of that name in place of the scores that training logged."""
        points = {key: own for key, own in self.history.points.items() if not key.startswith("test/")}
        by_step = {each.step: each for each in self.evaluations if each.test_name == name}
        steps, times = np.array(self.history.clock or [(0, 0)]).T
        for step, evaluation in by_step.items():
            time = float(np.interp(step, steps, times))
            for key, value in evaluation.metrics.items():
                points.setdefault(key, []).append(Point(step, time, value))
        return replace(
            self,
            history=replace(self.history, points=points, names={*self.history.names, *points}),
            tested=list(by_step.values()),
        )


def read_runs(paths: Sequence[Path], metrics: Collection[str] = tuple(METRICS)) -> list[Run]:
    folders, metrics = find_runs(paths), set(metrics)
    return [
        _read(Run(name, folder), metrics) for name, folder in zip(run_names(folders), folders, strict=True)
    ]


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Each path is a run's folder, or a folder that holds such folders."""
    # A run that is named twice must not count as two seeds.
    folders = list(dict.fromkeys(folder.resolve() for path in paths for folder in _find(path)))
    if len(folders) > MAX_RUNS:
        raise InputError(f"That is {len(folders):,} runs, but at most {MAX_RUNS} fit together. Name fewer.")
    return folders


def _find(path: Path) -> list[Path]:
    remedy = "Name the work dir of a run, such as work_dirs/quickstart."
    try:
        folders = [path] if _is_run(path) else _runs_within(path, _DEPTH)
    except OSError as error:
        raise InputError(f"{path} cannot be read as a folder: {error.strerror}. {remedy}") from None
    if not folders:
        raise InputError(f"{path} holds no pyrl run: there is no run.json or metrics.jsonl. {remedy}")
    for folder in folders:
        RunDir(folder).check_version()
    return folders


def _runs_within(folder: Path, depth: int) -> list[Path]:
    found = []
    for path in sorted(filter(os.path.isdir, folder.iterdir()), key=_by_value):
        with suppress(PermissionError):
            if _is_run(path):
                found.append(path)
            elif depth > 1 and not path.name.startswith("."):
                found += _runs_within(path, depth - 1)
    return found


def _by_value(path: Path) -> list[Any]:
    """So that lr=3e-5 comes before lr=0.001, and seed9 before seed10."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?)", path.name)
    return [[float(part) if index % 2 else part for index, part in enumerate(parts)], path.name]


def _is_run(path: Path) -> bool:
    return RunDir(path).marker.is_file() or RunDir(path).metrics.is_file()


def run_names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart. A date alone says too little."""
    ends = Counter(folder.parts[start:] for folder in set(folders) for start in range(len(folder.parts)))

    def name(folder: Path) -> str:
        length = 2 if DATED.fullmatch(folder.name) else 1
        while ends[folder.parts[-length:]] > 1:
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
    run.stored_seed, run.has_final_checkpoint = folder.described("seed"), folder.checkpoint("final").is_file()
    run.config = attempt(folder.merged_config(), read_saved_config)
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
