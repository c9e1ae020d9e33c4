"""A study's table: each group's score over its seeds, as Markdown, CSV and LaTeX."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pyrl.report.groups import Group, telling_keys
from pyrl.report.runs import Axis, Point, Run, metric_title
from pyrl.report.statistics import bootstrap_interval
from pyrl.report.text import printable, setting_text

# pdfLaTeX has Greek letters only as mathematics.
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's end, these would be read as its option and its star.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "-": "{-}",
    "±": r"$\pm$",
    "–": "--",
    "\ufffd": "?",
}


class Estimate(NamedTuple):
    runs: int
    first_step: int
    last_step: int
    mean: float
    # None for a single run.
    std: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass
class Table:
    groups: Sequence[Group]
    metrics: Sequence[str]
    # For each key on which the groups differ, their values.
    settings: dict[str, list[Any]]
    # For each group and metric; None where none of its runs has a value.
    estimates: list[list[Estimate | None]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def header(self) -> list[str]:
        scores = [name for metric in self.metrics for name in (metric_title(metric), "95% interval")]
        return ["Group", *self.settings, "Runs", "Step", *scores]

    def rows(self) -> list[list[str]]:
        """As people read them. The first `text_columns` hold the user's own text."""
        digits = [_digits([row[index] for row in self.estimates]) for index in range(len(self.metrics))]
        rows = []
        for index, estimates in enumerate(self.estimates):
            known = [each for each in estimates if each]
            counts = _span([each.runs for each in known])
            steps = _span([step for each in known for step in (each.first_step, each.last_step)])
            scores = [cell for pair in zip(estimates, digits, strict=True) for cell in _cells(*pair)]
            rows.append([*self.names(index), counts, steps, *scores])
        return rows

    def names(self, index: int) -> list[str]:
        values = (setting_text(values[index]) for values in self.settings.values())
        return [printable(text, lines=False) for text in (self.groups[index].label, *values)]

    @property
    def text_columns(self) -> int:
        return 1 + len(self.settings)


def make_table(
    groups: Sequence[Group], metrics: Sequence[str], axis: Axis = "step", at: float | None = None
) -> Table:
    table = Table(groups, metrics, telling_keys(groups))
    for group in groups:
        chosen = [_points_to_compare(group.runs, metric, axis, at) for metric in metrics]
        table.estimates.append([_estimate(list(points.values())) for points in chosen])
        counted = [run for run in group.runs if any(run.path in points for points in chosen)]
        if absent := [run.name for run in group.runs if run not in counted]:
            why = "unfinished, or without a score" if at is None else "without a score that late"
            table.notes.append(f"Left out, as {why}: {', '.join(absent)}.")
        if at is None and counted and not any(run.is_finished for run in counted):
            table.notes.append(
                f"No run of {group.label} has finished, so it is scored where all of them stand."
            )
        seeds = [run.seed for run in counted if run.seed is not None]
        if len(set(map(repr, seeds))) < len(seeds):
            table.notes.append(f"Runs of {group.label} share a seed, so its interval is too narrow.")
    table.notes += _unlike_tests([run for group in groups for run in group.runs if run.tested], at)
    return table


def _unlike_tests(runs: Sequence[Run], at: float | None) -> Iterator[str]:
    if at is None and (early := [run.name for run in runs if run.tested[-1].step < run.history.step]):
        yield f"Tested before their last step: {', '.join(early)}."
    tests = [test for run in runs for test in run.tested]
    if len({(test.num, test.seed) for test in tests}) > 1:
        yield "The tests differ in their episodes: in their number, or in their seed."
    if changed := sorted({key for test in tests for key in test.changed_since_training or ()}):
        yield f"Changed between training and a test: {', '.join(changed)}."


def _points_to_compare(runs: Sequence[Run], metric: str, axis: Axis, at: float | None) -> dict[Any, Point]:
    """Each finished run's last point. The best of many would flatter it, and a failed run's would not do."""
    runs = [run for run in runs if run.history.points.get(metric)]
    if at is None and any(run.is_finished for run in runs):
        return {run.path: run.history.points[metric][-1] for run in runs if run.is_finished}
    if at is None:
        axis, at = "step", min((run.history.points[metric][-1].step for run in runs), default=0)
    chosen = {}
    for run in runs:
        points = run.history.points[metric]
        reach = max(getattr(points[-1], axis), run.history.step if axis == "step" else run.history.seconds)
        if reach >= at and (earlier := [point for point in points if getattr(point, axis) <= at]):
            chosen[run.path] = earlier[-1]
    return chosen


def _estimate(points: Sequence[Point]) -> Estimate | None:
    if not points:
        return None
    values, steps = np.sort([float(point.value) for point in points]), [int(point.step) for point in points]
    alone = Estimate(len(points), min(steps), max(steps), float(values.mean()))
    if len(points) == 1:
        return alone
    low, high = (float(end[0]) for end in bootstrap_interval(values[:, None]))
    return alone._replace(std=float(values.std(ddof=1)), low=low, high=high)


def _digits(column: Sequence[Estimate | None]) -> int:
    """Two decimals for a rate, and about three figures of the column's largest mean otherwise."""
    largest = max((abs(each.mean) for each in column if each), default=0) or 1
    return 2 if 0.1 <= largest < 10 else min(12, max(0, 2 - math.floor(math.log10(largest))))


def _cells(estimate: Estimate | None, digits: int) -> list[str]:
    if estimate is None or estimate.std is None:
        return [f"{estimate.mean:.{digits}f}" if estimate else "–", "–"]
    mean, std, low, high = (f"{value:.{digits}f}" for value in estimate[3:])
    return [f"{mean} ± {std}", f"{low} to {high}"]


def _span(values: Sequence[int]) -> str:
    return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)})) if values else "–"


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        # An underscore within a word is no emphasis.
        return re.sub(
            r"[\\`*\[\]<>|&~$!#@:]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text, lines=False)
        )

    header = table.header()
    rule = "|---" * table.text_columns + "|--:" * (len(header) - table.text_columns) + "|"
    first, *others = (f"| {' | '.join(map(escaped, row))} |" for row in (header, *table.rows()))
    return "\n".join([first, rule, *others, *(f"\n{escaped(note)}" for note in table.notes), ""])


def as_csv(table: Table) -> str:
    """A line for each group and metric, with every digit."""

    def inert(text: str) -> str:
        # A spreadsheet would run it as a formula.
        is_number = re.fullmatch(r"[+-]?[0-9.]+(e[+-]?[0-9]+)?", text)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number else text

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    keys = (inert(printable(key, lines=False)) for key in table.settings)
    writer.writerow(["group", *keys, "metric", *Estimate._fields])
    for index, estimates in enumerate(table.estimates):
        for metric, estimate in zip(table.metrics, estimates, strict=True):
            numbers = estimate or [0, *[None] * (len(Estimate._fields) - 1)]
            writer.writerow([*map(inert, [*table.names(index), printable(metric, lines=False)]), *numbers])
    return text.getvalue()


def as_latex(table: Table) -> str:
    """A tabular to \\input, with the rules of booktabs."""

    def line(cells: Sequence[str], texts: int) -> str:
        escaped = ["".join(_LATEX.get(char, char) for char in printable(cell, lines=False)) for cell in cells]
        return (
            " & ".join([*escaped[:texts], *(cell.replace("{-}", "$-$") for cell in escaped[texts:])]) + r" \\"
        )

    header = table.header()
    columns = "l" * table.text_columns + "r" * (len(header) - table.text_columns)
    lines = [
        r"% Needs \usepackage{booktabs}. Mean and deviation over runs, and a 95% bootstrap interval.",
        *(f"% {printable(note, lines=False)}".replace("^", " ") for note in table.notes),
        *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(header, len(header)), r"\midrule"),
        *(line(row, table.text_columns) for row in table.rows()),
        *(r"\bottomrule", r"\end{tabular}", ""),
    ]
    return "\n".join(lines)


def as_text(table: Table) -> str:
    """For a terminal, where the groups' names stand for their settings."""
    rows = [[row[0], *row[table.text_columns :]] for row in (table.header(), *table.rows())]
    return "\n".join([aligned(rows), *(printable(note, lines=False) for note in table.notes)])


def aligned(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    cells = [[printable(cell, lines=False) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{'<>'[i >= text_columns]}{widths[i]}}" for i, cell in enumerate(row)).rstrip()
        for row in cells
    )
