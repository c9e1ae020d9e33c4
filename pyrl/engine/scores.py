"""What an evaluation reports."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

_Z_95 = statistics.NormalDist().inv_cdf(0.975)


class Score(NamedTuple):
    seed: int
    length: int
    reward: float
    # None for a task that does not define success.
    success_once: bool | None
    success_at_end: bool | None
    # None for a task that has no stricter rule.
    strict_success: bool | None = None


def wilson_interval(successes: int, count: int) -> list[float]:
    """The 95% interval of a rate. Unlike rate ± 2 errors, it stays honest near 0 and 1."""
    centre = (successes + _Z_95**2 / 2) / (count + _Z_95**2)
    radius = _Z_95 * math.sqrt(successes * (count - successes) / count + _Z_95**2 / 4) / (count + _Z_95**2)
    return [0.0 if successes == 0 else centre - radius, 1.0 if successes == count else centre + radius]


def summarize(scores: Sequence[Score]) -> dict[str, Any]:
    summary: dict[str, Any] = {"num": len(scores)}
    for name, outcomes in (
        ("success", [score.success_once for score in scores]),
        ("success_at_end", [score.success_at_end for score in scores]),
        ("strict_success", [score.strict_success for score in scores]),
    ):
        if any(outcome is not None for outcome in outcomes):
            summary[f"{name}_rate"] = outcomes.count(True) / len(scores)
            summary[f"{name}_interval"] = wilson_interval(outcomes.count(True), len(scores))
        elif name != "strict_success":
            summary[f"{name}_rate"] = summary[f"{name}_interval"] = None
    for name in ("reward", "length"):
        values = [getattr(score, name) for score in scores]
        summary[f"mean_{name}"], summary[f"std_{name}"] = statistics.fmean(values), statistics.pstdev(values)
    return {**summary, "seeds": [score.seed for score in scores]}


def summarize_tasks(scores: Sequence[Score], tasks: Sequence[str]) -> dict[str, Any]:
    """Of a run of several tasks, which seeds take in turn."""
    played = {task: [s for s in scores if tasks[s.seed % len(tasks)] == task] for task in tasks}
    return {"tasks": {task: summarize(own) for task, own in played.items() if own}} if tasks[1:] else {}


def statistics_csv(scores: Sequence[Score]) -> str:
    """The first three columns are those of ManiSkill2-Learn."""
    rows = [
        f"{s.length},{s.reward:.2f},{int(bool(s.success_once))},{int(bool(s.success_at_end))},{s.seed},{episode}\n"
        for episode, s in enumerate(scores)
    ]
    return "".join(["length,reward,finish,success_at_end,seed,episode\n", *rows])


def describe(summary: dict[str, Any]) -> str:
    text = (
        f"{summary['num']} episodes, reward {summary['mean_reward']:.2f} ± {summary['std_reward']:.2f}, "
        f"length {summary['mean_length']:.1f} ± {summary['std_length']:.1f}"
    )
    key = "mean_reward" if summary["success_rate"] is None else "success_rate"
    text += "".join(f"; {task} {own[key] or 0:.2f}" for task, own in summary.get("tasks", {}).items())
    if summary["success_rate"] is None:
        return text
    low, high = summary["success_interval"]
    if "strict_success_rate" in summary:
        text = f"strict success {summary['strict_success_rate']:.2f}, {text}"
    return (
        f"success {summary['success_rate']:.2f} (95% interval {low:.2f} to {high:.2f}; "
        f"{summary['success_at_end_rate']:.2f} at the end), {text}"
    )


def headline(summary: dict[str, Any]) -> str:
    if summary["success_rate"] is None:
        return (
            f"reward {summary['mean_reward']:.2f} ± {summary['std_reward']:.2f} in {summary['num']} episodes"
        )
    low, high = summary["success_interval"]
    return f"success {summary['success_rate']:.2f} ({low:.2f} to {high:.2f}) in {summary['num']} episodes"
