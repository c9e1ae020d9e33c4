"""`pyrl report`."""

import argparse

from pyrl.cli.demo_options import add_force, user_path
from pyrl.config.schema import format_bytes, parse_bytes


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "compare runs on one self-contained HTML page"
    parser = subparsers.add_parser("report", help=summary, description=f"C{summary[1:]}.")
    parser.set_defaults(handler=_report)
    parser.add_argument(
        "runs", nargs="+", type=user_path, metavar="RUN", help="a work dir, or a folder of them"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=user_path,
        default="report.html",
        metavar="OUT.html",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--max-video-size",
        default="20MB",
        metavar="SIZE",
        help="of all videos together; 0 for none (default: %(default)s)",
    )
    add_force(parser)
    parser.add_argument("--debug", action="store_true", help="show tracebacks")


def _report(args: argparse.Namespace) -> None:
    from pyrl.report.runs import read_runs
    from pyrl.utils.files import guarded_output, write_text

    video_bytes = 0 if args.max_video_size == "0" else parse_bytes(args.max_video_size, "--max-video-size")
    with guarded_output(args.output, [".html"], inputs=args.runs, settings=video_bytes, force=args.force):
        runs = read_runs(args.runs)
        # Only now, so that a mistake is reported without waiting for Matplotlib.
        from pyrl.report.page import render_page

        write_text(args.output, render_page(runs, video_bytes))
    print(f"Wrote {args.output}: {len(runs)} run(s), {format_bytes(args.output.stat().st_size)}.")
