"""Fills the page's template."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from pyrl.config.text import ABSENT, SECTION, config_source, differences
from pyrl.report.charts import chart_svg
from pyrl.report.evaluations import Evaluation
from pyrl.report.groups import Group, group_by_config, settings_of
from pyrl.report.metrics import METRICS
from pyrl.report.runs import Run
from pyrl.report.template import PAGE
from pyrl.report.text import duration, printable
from pyrl.report.timing import PHASES, bottleneck, time_shares
from pyrl.report.videos import choose_videos
from pyrl.version import __version__


class _Charts(NamedTuple):
    title: str
    groups: list[Group]
    by_step: bytes
    by_time: bytes


def render_page(runs: Sequence[Run], video_bytes: int) -> str:
    groups = group_by_config(runs)
    members = [(group, run) for group in groups for run in group.runs]
    videos, left_out = choose_videos([run for _, run in members], video_bytes)
    timed = [(run, shares) for _, run in members if (shares := time_shares(run))]
    configured = [group for group in groups if group.runs[0].config is not None]
    return _template().render(
        signature=f"drawn by pyrl {__version__}",
        groups=groups,
        members=members,
        charts=list(_charts(groups)),
        timed=timed,
        phases={name: phase for name, phase in PHASES.items() if any(shares[name] for _, shares in timed)},
        configured=configured,
        differences=differences(*(settings_of(group.runs[0]) or {} for group in configured)),
        videos=[(run, own) for (_, run), own in zip(members, videos, strict=True) if own],
        videos_left_out=left_out,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters |= {
        "base64": lambda content: Markup(base64.b64encode(content).decode()),
        "bottleneck": bottleneck,
        "count": "{:,}".format,
        "duration": duration,
        "headline": _headline,
        "rate": lambda rate: None if rate is None else f"{rate:.2f}",
        "setting": lambda value: value if value is ABSENT or value is SECTION else repr(value),
        "share": lambda share: None if not share else "<1%" if share < 0.005 else f"{share:.0%}",
        "source": config_source,
    }
    return environment.from_string(PAGE)


def _shown(value: Any) -> Any:
    if value is None:
        return "–"
    return value if isinstance(value, Markup) else printable(str(value))


def _charts(groups: Sequence[Group]) -> Iterator[_Charts]:
    for name, metric in METRICS.items():
        drawn = []
        for group in groups:
            runs = [r for r in group.runs if name in r.history.points]
            if runs and not any(metric.stands_in_for in run.history.points for run in runs):
                drawn.append(replace(group, runs=runs))
        if drawn:
            by_step, by_time = chart_svg(drawn, name, ["step"]), chart_svg(drawn, name, ["time"])
            yield _Charts(metric.title, drawn, by_step.encode(), by_time.encode())


def _headline(run: Run) -> list[Evaluation]:
    """The last of training, and all of --evaluation. The best of many would flatter the run."""
    training = [evaluation for evaluation in run.evaluations if evaluation.during_training]
    return [*training[-1:], *run.evaluations[len(training) :]]
