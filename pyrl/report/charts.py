"""Learning curves: each run's points, the band over a group's runs, and their chart as SVG."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from pyrl.report.groups import Group
from pyrl.report.runs import METRICS, Run
from pyrl.spaces import Array

Axis = Literal["step", "time"]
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
        table = np.array(sorted((getattr(point, axis), point.value) for point in points), float)
        if len(table) > MAX_POINTS:
            table = np.stack([part.mean(axis=0) for part in np.array_split(table, MAX_POINTS)])
        curves.append(Curve(*table.T))
    return curves


def band_over(curves: Sequence[Curve]) -> Band:
    """Only where every run has data: a mean that lost its shorter runs on the way would jump."""
    first, last = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(first <= x) & (x <= last)]
    if len(x) > 2 * MAX_POINTS:
        x = np.linspace(first, last, 2 * MAX_POINTS)
    values = np.stack([np.interp(x, *curve) for curve in curves])
    return Band(x, values.mean(axis=0), values.min(axis=0), values.max(axis=0))


_STYLE: dict[Any, Any] = {
    # Labels stay text, whatever dollar signs they hold, and equal data gives an equal file.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "pyrl",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_PANEL_INCHES = (5.4, 3.2)
_MOST_MARKERS = 40
_LEGEND_ROW_INCHES = 0.22


def chart_svg(
    groups: Sequence[Group], metric: str, axes: Sequence[Axis], title: str = "", legend: bool = False
) -> str:
    """A panel for each of `axes`, side by side, on opaque white."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The viewer's fonts draw the text, so it does not matter what Matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        width, height = _PANEL_INCHES
        figure = Figure((width * len(axes), height), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.1))
        for panel, axis in zip(figure.subplots(1, len(axes), squeeze=False)[0], axes, strict=True):
            _plot_panel(panel, groups, metric, axis)
        if title:
            figure.suptitle(textwrap.fill(printable(title), 55 * len(axes)))
        if legend:
            _add_legend(figure, groups, metric, len(axes))
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": "drawn by pyrl"})
    return svg.getvalue()


def _plot_panel(panel: Axes, groups: Sequence[Group], metric: str, axis: Axis) -> None:
    curves = [curves_of(group.runs, metric, axis) for group in groups]
    longest = max(curve.x[-1] for own in curves for curve in own)
    name, unit = ("Steps", 1) if axis == "step" else _time_unit(longest)
    for group, own in zip(groups, curves, strict=True):
        if own:
            _plot_group(panel, group, [Curve(curve.x / unit, curve.y) for curve in own])
    panel.set(xlabel=name, ylabel=METRICS[metric].title if metric in METRICS else printable(metric))
    panel.set_xlim(0, 1.02 * longest / unit or 1)
    if "success" in metric and all(0 <= c.y.min() <= c.y.max() <= 1 for own in curves for c in own):
        panel.set_ylim(-0.03, 1.03)
    if axis == "step":
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 5, 10]))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def printable(text: str) -> str:
    """A file name may hold control characters and undecodable bytes, which XML and UTF-8 cannot."""
    return "".join(char if char.isprintable() or char == "\n" else "\ufffd" for char in text)


def _time_unit(seconds: float) -> tuple[str, int]:
    name, unit = ("hours", 3600) if seconds >= 7200 else ("minutes", 60) if seconds >= 120 else ("seconds", 1)
    return f"Wall time ({name})", unit


def _plot_group(panel: Axes, group: Group, curves: Sequence[Curve]) -> None:
    def plot(curve: Curve, **look: Any) -> None:
        panel.plot(*curve, color=group.colour, linestyle=group.line, markersize=3.5, clip_on=False, **look)

    band = band_over(curves)
    if len(curves) > 1:
        panel.fill_between(band.x, band.low, band.high, color=group.colour, alpha=0.18, linewidth=0)
        for curve in curves:
            plot(curve, linewidth=0.7, alpha=0.55, marker="o" if len(curve.x) == 1 else "")
    # Markers show measurements, so a mean between the runs' own points gets none.
    is_marked = len(band.x) <= _MOST_MARKERS and all(set(band.x) <= set(curve.x) for curve in curves)
    plot(Curve(band.x, band.mean), linewidth=1.9, marker="o" if is_marked else "")


def _add_legend(figure: Figure, groups: Sequence[Group], metric: str, panels: int) -> None:
    labels = []
    for group in groups:
        count = sum(bool(run.history.points.get(metric)) for run in group.runs)
        label = f"{group.label} (mean and range of {count} runs)" if count > 1 else group.label
        labels.append(textwrap.fill(printable(label), 55 * panels))
    columns = max(1, min(len(labels), 62 * panels // (max(map(len, labels)) + 8)))
    rows = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * rows)
    lines = [Line2D([], [], color=group.colour, linestyle=group.line, linewidth=1.9) for group in groups]
    # The texts are set afterwards, as some versions drop a label that begins with an underscore.
    legend = figure.legend(lines, [" "] * len(lines), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
