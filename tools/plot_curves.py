"""Draws the learning curves of labelled runs as one SVG file. `pyrl report -o OUT.svg` does more."""

import argparse
import sys
from pathlib import Path

# The checkout's own code, whether or not pyrl is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from pyrl.cli.main import run_handler
from pyrl.cli.options import add_force, user_path
from pyrl.errors import InputError, suggest
from pyrl.report.groups import Group
from pyrl.report.runs import read_runs
from pyrl.report.study import split_label
from pyrl.utils.files import guarded_output, write_text


def labelled(entry: str) -> tuple[str, Path]:
    if "=" not in entry[1:-1]:
        raise InputError(f"{entry!r} must be LABEL=RUN, as in PPO=work_dirs/ppo_state.")
    label, path = split_label(entry)
    return (label, path) if label else (entry.rpartition("=")[0], user_path(entry.rpartition("=")[2]))


def plot(args: argparse.Namespace) -> None:
    labels, folders = zip(*map(labelled, args.runs), strict=True)
    settings = [labels, args.metric, args.x, args.title]
    with guarded_output(args.output, [".svg"], inputs=folders, settings=settings, force=args.force):
        write_text(args.output, draw(args))
    print(f"Wrote {args.output}.")


def draw(args: argparse.Namespace) -> str:
    paths: dict[str, list[Path]] = {}
    for label, path in map(labelled, args.runs):
        paths.setdefault(label, []).append(path)
    groups = [Group(label, i, read_runs(own, [args.metric])) for i, (label, own) in enumerate(paths.items())]
    for run in (run for group in groups for run in group.runs):
        if args.metric not in run.history.points:
            remedy = suggest(args.metric, run.history.names - {args.metric}) if run.history.names else ""
            raise InputError(f"{run.path} has logged no {args.metric}. {remedy or 'Leave that run out.'}")
        for problem in run.problems:
            print(f"Warning: {run.path}: {problem}", file=sys.stderr)
    from pyrl.report.charts import chart

    axes = ["step", "time"] if args.x == "both" else [args.x]
    return chart(groups, [args.metric], axes, ".svg", "range", args.title, legend=True).decode()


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
