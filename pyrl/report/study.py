"""From run folders and a user's choices to a report in any of its formats."""

import os.path
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pyrl.config.load import TEACHER
from pyrl.config.text import read_saved_config
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError, suggest
from pyrl.report import table
from pyrl.report.groups import Group, group_by_config, require_one_task
from pyrl.report.runs import METRICS, Axis, Run, find_runs, read_runs
from pyrl.report.statistics import Spread

TABLES = {".md": table.as_markdown, ".csv": table.as_csv, ".tex": table.as_latex}
FIGURES = (".pdf", ".svg", ".png")
SUFFIXES = (".html", *TABLES, *FIGURES)
MAX_METRICS = 12


@dataclass(frozen=True)
class ReportOptions:
    metrics: Sequence[str] = ()
    axes: Sequence[Axis] = ("step",)
    # The step, or with the time axis alone the second, at which the table is read.
    at: float | None = None
    # The name of the results of `pyrl eval` that take the place of training's evaluations.
    test: str | None = None
    group_by: Sequence[str] = ()
    band: Spread = "interval"
    title: str = ""
    video_bytes: int = 20_000_000


def split_label(entry: str) -> tuple[str | None, Path]:
    """A label ("lr=3e-4") and a folder ("seed=1") may both hold "=", so the folder that exists decides."""
    splits = [
        (None, entry),
        *((entry[:at], entry[at + 1 :]) for at in range(1, len(entry) - 1) if entry[at] == "="),
    ]
    paths = [(label, Path(os.path.expanduser(path))) for label, path in splits]  # noqa: PTH111
    return next((split for split in paths if os.path.isdir(split[1])), paths[0])  # noqa: PTH112


def _teachers(sources: Sequence[tuple[str | None, Path]]) -> list[tuple[str | None, Path]]:
    """A student's earlier stage is shown beside it, unless the user has named that too."""
    runs = {run: label for label, path in sources for run in find_runs([path])}
    return [
        (label and f"{label}, teacher", teacher.path)
        for run, label in runs.items()
        if (teacher := RunDir(run).teacher).metrics.is_file()
        and teacher.path not in runs
        and _is_student(RunDir(run))
    ]


def _is_student(run: RunDir) -> bool:
    """A folder that was used again may still hold an earlier run's teacher."""
    with suppress(ValueError, OSError):
        return bool(read_saved_config(run.merged_config()).get(TEACHER))
    return False


class Study:
    def __init__(self, sources: Sequence[tuple[str | None, Path]], options: ReportOptions) -> None:
        """Each source is a run or a folder of runs, with the label of their group, if the user gave one."""
        if len(options.metrics) > MAX_METRICS:
            raise InputError(f"--metric names {len(options.metrics)} metrics. Name at most {MAX_METRICS}.")
        self.options, sources = options, [*sources, *_teachers(sources)]
        self.runs = read_runs([path for _, path in sources], [*METRICS, *options.metrics])
        labels: dict[Path, str] = {}
        for label, folder in ((label, run) for label, path in sources if label for run in find_runs([path])):
            if labels.setdefault(folder, label) != label:
                raise InputError(
                    f"{folder} is labelled both {labels[folder]} and {label}. Give it one label."
                )
        self.groups = group_by_config(self.runs, options.group_by, labels)
        require_one_task(self.groups)
        self.scored = self.groups if options.test is None else self._tested(options.test)
        self._require_metrics()

    @property
    def test_names(self) -> list[str]:
        return sorted({e.test_name for run in self.runs for e in run.evaluations if e.test_name is not None})

    def table(self, test: str | None = None) -> table.Table:
        """With `test`, of those results, and only of the groups that have some."""
        groups = self.scored if test is None else self._tested(test)
        metrics = [name for name in self.options.metrics if test is None or name.startswith("test/")]
        runs = [run for group in groups for run in group.runs]
        metrics = metrics or _best_metrics(runs, only_tests=test is not None or self.options.test is not None)
        if test is not None:
            groups = [g for g in groups if any(run.history.points.get(m) for run in g.runs for m in metrics)]
        at = self.options.at if test is None else None
        return table.make_table(groups, metrics, self.options.axes[0], at)

    def render(self, suffix: str) -> bytes:
        if suffix == ".html":
            # Only now, so that a mistake is reported without waiting for Matplotlib.
            from pyrl.report.page import render_page

            return render_page(self).encode()
        scores = self.table()
        if not any(map(any, scores.estimates)):
            raise InputError(
                "These runs have logged no success or reward to compare. Name a key of their metrics.jsonl "
                "with --metric, or score them with `pyrl eval` and add --test."
            )
        if suffix in TABLES:
            return TABLES[suffix](scores).encode()
        from pyrl.report.charts import chart

        options = self.options
        return chart(
            self.scored, scores.metrics, options.axes, suffix, options.band, options.title, legend=True
        )

    def _tested(self, name: str) -> list[Group]:
        if name not in self.test_names:
            known = [each for each in self.test_names if each]
            remedy = f"{suggest(name, known)} Or score" if known else "Score"
            named = f" named {name!r}" if name else ""
            raise InputError(f"No run has test results{named}. {remedy} them with `pyrl eval`.")
        return [replace(group, runs=[run.as_tested(name) for run in group.runs]) for group in self.groups]

    def _require_metrics(self) -> None:
        runs = [run for group in self.scored for run in group.runs]
        for metric in self.options.metrics:
            lacking = [run for run in runs if not run.history.points.get(metric)]
            if len(lacking) == len(runs):
                names = set().union(*(run.history.names for run in runs)) - {metric}
                raise InputError(f"No run has logged {metric}. {suggest(metric, names)}")
            # Beside another metric, it gets a dash.
            for run in lacking:
                if run.is_finished and not any(map(run.history.points.get, self.options.metrics)):
                    raise InputError(
                        f"{run.path} cannot be compared with the others, as it has logged no {metric}. "
                        "Leave it out, or choose another --metric."
                    )
        if (at := self.options.at) is not None and not any(map(any, self.table().estimates)):
            raise InputError(f"--at is {at:g}, but no run has come that far with a score. Choose another.")


def _best_metrics(runs: Sequence[Run], only_tests: bool) -> list[str]:
    """The first that all finished runs have. Failing that, each run's own first."""
    offered = [name for name in METRICS if name.startswith("test/") or not only_tests]
    scored = [run for run in runs if any(map(run.history.points.get, offered))]
    counted = [run for run in scored if run.is_finished] or scored
    own = [[name for name in offered if run.history.points.get(name)] for run in counted]
    shared = [name for name in METRICS if own and all(name in names for names in own)]
    return shared[:1] or [name for name in METRICS if any(names[0] == name for names in own)]
