"""Flags that several commands share."""

import argparse
import os.path
from collections.abc import Callable
from pathlib import Path
from typing import Any


def add_command(
    commands: Any,
    name: str,
    handler: Callable[[argparse.Namespace], int | None],
    summary: str,
    prog: str = "",
) -> argparse.ArgumentParser:
    """A command with its own `prog` is reached through a script, and is left out of the list in --help."""
    shown = {"prog": prog} if prog else {"help": summary}
    parser = commands.add_parser(name, description=f"{summary[0].upper()}{summary[1:]}.", **shown)
    parser.set_defaults(handler=handler)
    # With no default, it cannot overwrite a --debug given before the command.
    parser.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help="show tracebacks")
    return parser


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="replace an output that was not made from the same inputs"
    )


def user_path(text: str) -> Path:
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        "--opt",
        nargs="+",
        action="extend",
        default=[],
        metavar="K=V",
        help="override config keys, as in train_cfg.n_steps=2e4; the last of a repeated key wins",
    )
