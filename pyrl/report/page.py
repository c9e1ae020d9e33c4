"""The page of a report: where the time went, which videos it shows, and the filling of its template."""

import base64
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from pyrl.config.text import ABSENT, SECTION, config_source, differences
from pyrl.engine.hooks.diagnosis import diagnose
from pyrl.report.charts import chart, following_the_page
from pyrl.report.groups import COLOURS, Group, settings_of
from pyrl.report.runs import METRICS, Evaluation, Metric, Run, Video
from pyrl.report.study import Study
from pyrl.report.template import PAGE
from pyrl.report.text import printable
from pyrl.version import __version__


class Phase(NamedTuple):
    title: str
    colour: str


# Collecting is blue, learning is orange, and the rest is grey.
PHASES = {
    "physics": Phase("Physics", "#08519c"),
    "camera": Phase("Camera", "#3f8fc9"),
    "slowest_simulator": Phase("Slowest simulator", "#86bedd"),
    "acting": Phase("Acting", "#c6dbef"),
    "cloning": Phase("Cloning", "#8c2d04"),
    "update": Phase("Update", "#e6600d"),
    "demo_wait": Phase("Waiting for demonstrations", "#fd9f56"),
    "all_reduce": Phase("All-reduce", "#fdd0a2"),
    "evaluation": Phase("Evaluation", "#555555"),
    "checkpoint": Phase("Checkpoints", "#999999"),
    "other": Phase("Other", "#d4d4d4"),
}


def time_shares(run: Run) -> dict[str, float]:
    """Fractions that add up to one, for each of PHASES; none for a run that has logged no time."""
    history = run.history
    logged = {**history.phase_seconds, "cloning": history.cloning_seconds}
    seconds = {name: max(0.0, logged.get(name, 0.0)) for name in PHASES}
    seconds["other"] += max(0.0, history.seconds - sum(seconds.values()))
    total = sum(seconds.values())
    return {name: value / total for name, value in seconds.items()} if total else {}


def bottleneck(run: Run) -> str:
    if run.plan is None or not run.history.step or not run.history.phase_seconds:
        return ""
    verdict = diagnose(run.history.phase_seconds, run.plan.ranks[0])
    return f"{verdict} This leaves out cloning." if run.history.cloning_seconds else verdict


PER_OUTCOME = 2
# A browser takes its time over each player.
_MOST_FILMED_RUNS = 12
_MOST_TEST_TABLES = 8


class EmbeddedVideo(NamedTuple):
    video: Video
    evaluation: Evaluation
    content: bytes


def choose_videos(runs: Sequence[Run], budget: int) -> tuple[list[list[EmbeddedVideo]], int]:
    """Each run's videos, and how many did not fit. Runs take turns, so that the first cannot use up all."""
    chosen: list[list[EmbeddedVideo]] = [[] for _ in runs]
    left_out = 0
    for turn in itertools.zip_longest(*map(_candidates, runs)):
        for videos, candidate in zip(chosen, turn, strict=True):
            if candidate is None:
                continue
            video, evaluation = candidate
            try:
                content = video.path.read_bytes() if video.path.stat().st_size <= budget else None
            except OSError:
                # A live run replaces the files of an evaluation that it makes again.
                continue
            if content is None:
                left_out += 1
            # Pages are passed around, so a link named like a video must not bring another file along.
            elif content[4:8] == b"ftyp":
                videos.append(EmbeddedVideo(video, evaluation, content))
                budget -= len(content)
    return [sorted(videos, key=lambda shown: not shown.video.succeeded) for videos in chosen], left_out


def _candidates(run: Run) -> Iterator[tuple[Video, Evaluation]]:
    """The newest of each outcome, a success and a failure before the second of either."""
    counts: Counter[bool | None] = Counter()
    ranked = []
    for evaluation in sorted(run.evaluations, key=lambda e: (-e.step, e.during_training)):
        for video in evaluation.videos():
            counts[video.succeeded] += 1
            if counts[video.succeeded] <= PER_OUTCOME and video.path.is_file():
                ranked.append((counts[video.succeeded], video, evaluation))
        if min(counts[True], counts[False]) >= PER_OUTCOME:
            break
    return ((video, evaluation) for _, video, evaluation in sorted(ranked, key=lambda entry: entry[0]))


class _Charts(NamedTuple):
    title: str
    groups: list[Group]
    by_step: bytes
    by_time: bytes


def render_page(study: Study) -> str:
    groups, options = study.groups, study.options
    members = [(group, run) for group in groups for run in group.runs]
    # Each group's first run comes before any group's second.
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*(group.runs for group in groups))))
    chosen = list(itertools.islice(filter(_has_videos, in_turn), _MOST_FILMED_RUNS))
    filmed = [run for _, run in members if run in chosen]
    videos, left_out = choose_videos(filmed, options.video_bytes)
    others = [name for name in study.test_names if name != options.test][:_MOST_TEST_TABLES]
    tables = [(options.test, study.table()), *((name, study.table(name)) for name in others)]
    timed = [(run, shares) for _, run in members if (shares := time_shares(run))]
    configured = [group for group in groups if group.runs[0].config is not None]
    return _template().render(
        signature=f"drawn by pyrl {__version__}",
        options=options,
        colours=COLOURS,
        tables=[(name, table) for name, table in tables if any(map(any, table.estimates))],
        groups=groups,
        members=members,
        charts=list(_charts(study)),
        timed=timed,
        phases={name: phase for name, phase in PHASES.items() if any(shares[name] for _, shares in timed)},
        configured=configured,
        differences=differences(*(settings_of(group.runs[0]) or {} for group in configured)),
        videos=[(run, own) for run, own in zip(filmed, videos, strict=True) if own],
        videos_left_out=left_out,
    )


def _has_videos(run: Run) -> bool:
    return any(run.path.glob("*/videos/*.mp4"))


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


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))


def _shown(value: Any) -> Any:
    if value is None:
        return "–"
    return value if isinstance(value, Markup) else printable(str(value))


def _charts(study: Study) -> Iterator[_Charts]:
    chosen = {name: Metric(METRICS.get(name, Metric(name)).title) for name in study.options.metrics}
    for name, metric in (chosen or METRICS).items():
        plotted = []
        for group in study.scored:
            runs = [r for r in group.runs if name in r.history.points]
            if runs and not any(metric.stands_in_for in run.history.points for run in runs):
                plotted.append(replace(group, runs=runs))
        if plotted:
            by_step = chart(plotted, [name], ["step"], spread=study.options.band)
            by_time = chart(plotted, [name], ["time"], spread=study.options.band)
            yield _Charts(metric.title, plotted, following_the_page(by_step), following_the_page(by_time))


def _headline(run: Run) -> list[Evaluation]:
    """The last of training, and the last of each test. The best of many would flatter the run."""
    return list({(each.during_training, each.test_name): each for each in run.evaluations}.values())
