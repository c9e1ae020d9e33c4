"""Draws the learning curves of labelled runs as one SVG file, as `pyrl report` draws them."""

import argparse
import os.path
import sys
from pathlib import Path

# The checkout's own code, whether or not pyrl is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from pyrl.cli.main import run_handler
from pyrl.cli.options import add_force, user_path
from pyrl.errors import InputError, suggest
from pyrl.report.groups import Group
from pyrl.report.runs import read_runs
from pyrl.utils.files import guarded_output, write_text


def split_label(entry: str) -> tuple[str, Path]:
    """A label ("lr=3e-4") and a folder ("seed=1") may both hold "=", so the folder that exists decides."""
    splits = [(entry[:at], user_path(entry[at + 1 :])) for at in range(1, len(entry) - 1) if entry[at] == "="]
    if not splits:
        raise InputError(f"{entry!r} must be LABEL=RUN, as in PPO=work_dirs/ppo_state.")
    return next((split for split in splits if os.path.isdir(split[1])), splits[-1])  # noqa: PTH112


def plot(args: argparse.Namespace) -> None:
    labels, folders = zip(*map(split_label, args.runs), strict=True)
    settings = [labels, args.metric, args.x, args.title]
    with guarded_output(args.output, [".svg"], inputs=folders, settings=settings, force=args.force):
        write_text(args.output, draw(args))
    print(f"Wrote {args.output}.")


def draw(args: argparse.Namespace) -> str:
    paths: dict[str, list[Path]] = {}
    for label, path in map(split_label, args.runs):
        paths.setdefault(label, []).append(path)
    groups = [Group(label, i, read_runs(own, [args.metric])) for i, (label, own) in enumerate(paths.items())]
    for run in (run for group in groups for run in group.runs):
        if args.metric not in run.history.points:
            remedy = suggest(args.metric, run.history.names - {args.metric}) if run.history.names else ""
            raise InputError(f"{run.path} has logged no {args.metric}. {remedy or 'Leave that run out.'}")
        for problem in run.problems:
            print(f"Warning: {run.path}: {problem}", file=sys.stderr)
    from pyrl.report.charts import chart_svg

    axes = ["step", "time"] if args.x == "both" else [args.x]
    return chart_svg(groups, args.metric, axes, args.title, legend=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(handler=plot)
    parser.add_argument("output", type=user_path, metavar="OUT.svg")
    parser.add_argument("runs", nargs="+", metavar="LABEL=RUN", help="runs with one label share a band")
    parser.add_argument("--metric", default="test/success_rate", help="a key of metrics.jsonl (%(default)s)")
    parser.add_argument("--x", choices=["step", "time", "both"], default="both", help="the panels (both)")
    parser.add_argument("--title", default="")
    add_force(parser)
    parser.add_argument("--debug", action="store_true", help="show tracebacks")
    return run_handler(parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
