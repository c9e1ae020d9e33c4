"""Finds run folders, and reads what they hold. A damaged file costs only its own part of the page."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from pyrl.config.schema import PositiveCount, check_value
from pyrl.engine.run_folder import RunFolder
from pyrl.engine.sizes import RankPlan
from pyrl.errors import InputError
from pyrl.report.evaluations import Evaluation, read_evaluation
from pyrl.report.history import History, read_history
from pyrl.report.metrics import METRICS
from pyrl.report.saved_config import read_saved_config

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
        RunFolder(folder).check_version()
    return folders


def _is_run(path: Path) -> bool:
    return RunFolder(path).marker.is_file() or RunFolder(path).metrics.is_file()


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

    folder = RunFolder(run.path)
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
