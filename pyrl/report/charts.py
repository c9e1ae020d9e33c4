"""Learning curves: each run's points, the band over a group's runs, and their chart."""

import io
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubplotParams
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from pyrl.report.groups import COLOURS, Group
from pyrl.report.runs import Axis, Point, Run, metric_title
from pyrl.report.statistics import Spread, spread_over_runs
from pyrl.report.text import printable
from pyrl.spaces import Array

MAX_POINTS = 200


class Curve(NamedTuple):
    x: Array
    y: Array


class Band(NamedTuple):
    x: Array
    mean: Array
    low: Array
    high: Array


def curves_of(runs: Sequence[Run], metric: str, axis: Axis) -> list[Curve]:
    """One for each run that logged the metric. A long one is averaged over stretches of equal count."""
    curves = []
    for points in filter(None, (run.history.points.get(metric) for run in runs)):
        columns = dict(zip(Point._fields, zip(*points, strict=True), strict=True))
        table = np.array([columns[axis], columns["value"]], float).T
        table = table[table[:, 0].argsort(kind="stable")]
        if len(table) > MAX_POINTS:
            edges = np.arange(MAX_POINTS + 1) * len(table) // MAX_POINTS
            table = np.add.reduceat(table, edges[:-1]) / np.diff(edges)[:, None]
        curves.append(Curve(*table.T))
    return curves


def band_over(curves: Sequence[Curve], spread: Spread = "range") -> Band:
    """Only where every run has data: a mean that lost its shorter runs on the way would jump."""
    first, last = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(first <= x) & (x <= last)]
    if len(x) > 2 * MAX_POINTS:
        x = np.linspace(first, last, 2 * MAX_POINTS)
    values = np.stack([np.interp(x, *curve) for curve in curves])
    return Band(x, values.mean(axis=0), *spread_over_runs(values, spread))


_STYLE: dict[Any, Any] = {
    # Labels stay text, whatever dollar signs they hold, and equal data gives an equal file.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "pyrl",
    # Publishers refuse Matplotlib's usual Type 3 fonts.
    "pdf.fonttype": 42,
    "font.size": 10,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), "#1c1c1c"),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_ON_DARK = {"#ffffff": "#16181c", "#1c1c1c": "#e4e4e4", "#e6e6e6": "#33363c", **COLOURS}
# A date would make each file differ from the last.
_METADATA: dict[str, Any] = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}, ".png": {}}
_SPREADS = {"interval": "95% interval", "std": "standard deviation", "range": "range"}
# More than this many thin lines hide the means.
_MOST_SINGLE_RUNS = 24
_PANEL_INCHES = (5.4, 3.2)
_MOST_MARKERS = 40
_LEGEND_ROW_INCHES = 0.22


def chart(
    groups: Sequence[Group],
    metrics: Sequence[str],
    axes: Sequence[Axis],
    suffix: str = ".svg",
    spread: Spread = "interval",
    title: str = "",
    legend: bool = False,
) -> bytes:
    """A row of panels for each of `metrics`, and a column for each of `axes`, on opaque white."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        if suffix == ".svg":
            # The viewer's fonts draw the text, so it does not matter what Matplotlib's lack.
            warnings.filterwarnings("ignore", "Glyph .* missing")
        size = _PANEL_INCHES[0] * len(axes), _PANEL_INCHES[1] * len(metrics)
        if legend or title or len(metrics) * len(axes) > 1:
            figure = Figure(size, layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.1))
        else:
            # Finding the margins would draw it twice.
            figure = Figure(size, subplotpars=SubplotParams(left=0.145, bottom=0.16, right=0.97, top=0.94))
        for row, metric in zip(figure.subplots(len(metrics), len(axes), squeeze=False), metrics, strict=True):
            for panel, axis in zip(row, axes, strict=True):
                _plot_panel(panel, groups, metric, axis, spread)
        if title:
            figure.suptitle(textwrap.fill(printable(title), 55 * len(axes)))
        if legend:
            _add_legend(figure, groups, metrics, len(axes), spread)
        content, metadata = io.BytesIO(), {"Creator": "drawn by pyrl", **_METADATA[suffix]}
        figure.savefig(content, format=suffix[1:], metadata=metadata, dpi=200)
    return content.getvalue()


def following_the_page(svg: bytes) -> bytes:
    """The same chart, which turns dark with the page that shows it."""
    names = {colour: f"--c{index}" for index, colour in enumerate(_ON_DARK)}

    def variables(style: re.Match[str]) -> str:
        return re.sub("#[0-9a-f]{6}", lambda c: f"var({names.get(c[0], '--none')}, {c[0]})", style[0])

    dark = "; ".join(f"{names[colour]}: {other}" for colour, other in _ON_DARK.items())
    text = re.sub("<[^<>]* style=[^<>]*>", variables, svg.decode())
    return text.replace(
        "</style>", f"@media (prefers-color-scheme: dark) {{ :root {{ {dark} }} }}</style>", 1
    ).encode()


def _plot_panel(panel: Axes, groups: Sequence[Group], metric: str, axis: Axis, spread: Spread) -> None:
    curves = [
        curves_of(_plotted(group), metric, axis) or curves_of(group.runs, metric, axis) for group in groups
    ]
    longest = max(curve.x[-1] for own in curves for curve in own)
    shows_runs = sum(map(len, curves)) <= _MOST_SINGLE_RUNS
    name, unit = ("Steps", 1) if axis == "step" else _time_unit(longest)
    for group, own in zip(groups, curves, strict=True):
        if own:
            _plot_group(panel, group, [Curve(curve.x / unit, curve.y) for curve in own], spread, shows_runs)
    panel.set(xlabel=name, ylabel=printable(metric_title(metric)))
    panel.set_xlim(0, 1.02 * longest / unit or 1)
    if "success" in metric and all(0 <= c.y.min() <= c.y.max() <= 1 for own in curves for c in own):
        panel.set_ylim(-0.03, 1.03)
    if axis == "step":
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 5, 10]))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def _plotted(group: Group) -> list[Run]:
    """A run that failed early would cut the whole group's curve short."""
    return [run for run in group.runs if run.is_finished] or list(group.runs)


def _time_unit(seconds: float) -> tuple[str, int]:
    name, unit = ("hours", 3600) if seconds >= 7200 else ("minutes", 60) if seconds >= 120 else ("seconds", 1)
    return f"Wall time ({name})", unit


def _plot_group(panel: Axes, group: Group, curves: Sequence[Curve], spread: Spread, shows_runs: bool) -> None:
    def plot(curve: Curve, **look: Any) -> None:
        panel.plot(*curve, color=group.colour, linestyle=group.line, markersize=3.5, clip_on=False, **look)

    band = band_over(curves, spread)
    if len(curves) > 1:
        panel.fill_between(band.x, band.low, band.high, color=group.colour, alpha=0.18, linewidth=0)
        if len(band.x) == 1:
            panel.vlines(band.x, band.low, band.high, color=group.colour, alpha=0.35, linewidth=5)
        for curve in curves if shows_runs or not len(band.x) else ():
            plot(curve, linewidth=0.7, alpha=0.55, marker="o" if len(curve.x) == 1 else "")
    # Markers show measurements, so a mean between the runs' own points gets none.
    is_marked = len(band.x) <= _MOST_MARKERS and all(set(band.x) <= set(curve.x) for curve in curves)
    plot(Curve(band.x, band.mean), linewidth=1.9, marker="o" if is_marked else "")


def _add_legend(
    figure: Figure, groups: Sequence[Group], metrics: Sequence[str], panels: int, spread: Spread
) -> None:
    groups = [g for g in groups if any(run.history.points.get(m) for run in g.runs for m in metrics)]
    labels = []
    for group in groups:
        count = sum(any(map(run.history.points.get, metrics)) for run in _plotted(group))
        label = f"{group.label} (mean and {_SPREADS[spread]} of {count} runs)" if count > 1 else group.label
        labels.append(textwrap.fill(printable(label), 55 * panels))
    columns = max(1, min(len(labels), 62 * panels // (max(map(len, labels)) + 8)))
    rows = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * rows)
    lines = [Line2D([], [], color=group.colour, linestyle=group.line, linewidth=1.9) for group in groups]
    # The texts are set afterwards, as some versions drop a label that begins with an underscore.
    legend = figure.legend(lines, [" "] * len(lines), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
