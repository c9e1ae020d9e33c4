"""The `pyrl` command. Sub-commands import what they need when they run, so that --help is instant."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext

from pyrl.cli import configs, demos, new, run, studies, tools
from pyrl.errors import PyrlError, Stopped
from pyrl.utils.streams import forgiving_output
from pyrl.version import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pyrl", description="Train robot policies from demonstrations plus RL."
    )
    parser.add_argument("--version", action="version", version=f"pyrl {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, studies, demos, tools, configs, new):
        command.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:
        configs.complete(build_parser())
    with forgiving_output():
        args = build_parser().parse_args(argv)
    return run_handler(args)


def run_handler(args: argparse.Namespace) -> int:
    """Call `args.handler`, and turn its ending into a message and an exit status."""
    with forgiving_output() as output:
        status = _call_handler(args)
        output.flush()
        # A reader that closes its pipe has what it wanted, and a run's results are in its folder.
        is_wanted = args.handler is not run.handle or args.json
        if output.failure and is_wanted and not isinstance(output.failure, BrokenPipeError):
            print(f"Error: Standard output cannot be written: {output.failure.strerror}.", file=sys.stderr)
            return status or 1
        return status


def _call_handler(args: argparse.Namespace) -> int:
    from pyrl.launch.signals import StopGuard
    from pyrl.utils.logs import logging_to_console

    try:
        # `run` guards itself, since it has state to save.
        with logging_to_console(), nullcontext() if args.handler is run.handle else StopGuard():
            return args.handler(args) or 0
    except (PyrlError, Stopped) as error:
        if getattr(args, "debug", False):
            traceback.print_exc()
        print(error if isinstance(error, Stopped) else f"Error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
