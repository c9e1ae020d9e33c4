"""Where a run's wall time went."""

from typing import NamedTuple

from pyrl.engine.diagnosis import diagnose
from pyrl.report.runs import Run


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
