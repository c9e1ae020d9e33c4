"""`pyrl configs`, and the shell completion that offers the same names and keys."""

import argparse
import difflib
import itertools
import shutil
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyrl.cli.options import add_cfg_options, add_command
from pyrl.errors import InputError


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    configs = add_command(
        subparsers, "configs", _configs, "list the shipped configs, show one, or explain a key"
    )
    configs.add_argument(
        "name",
        nargs="?",
        metavar="CONFIG|KEY",
        help="a config to show merged, or a key such as train_cfg.n_steps",
    )
    configs.add_argument(
        "key", nargs="?", metavar="KEY", help="with CONFIG: also show the value that it sets"
    )
    add_cfg_options(configs)

    completion = add_command(subparsers, "completion", _completion, "print the script for tab completion")
    completion.add_argument("shell", nargs="?", choices=["bash", "zsh", "fish"], default="bash")
    completion.epilog = 'Add this to your shell\'s start-up file: eval "$(pyrl completion bash)"'


def _configs(args: argparse.Namespace) -> None:
    from pyrl.config.load import find_config, load_config, shipped_names
    from pyrl.config.manual import look_up
    from pyrl.config.text import config_source, flatten

    width = shutil.get_terminal_size((120, 0)).columns
    if args.name is None:
        room = max(map(len, names := shipped_names())) + 2
        for name in names:
            print(
                f"{name:<{room}}{textwrap.shorten(_summary(name), max(20, width - room), placeholder='...')}"
            )
        print("\n`pyrl configs NAME` shows one in full, and `pyrl configs KEY` explains a key.")
        return
    try:
        find_config(args.name, Path.cwd())
    except InputError as error:
        if (
            args.key
            or args.cfg_options
            or "/" in args.name
            or args.name.endswith((".py", ".yaml", ".yml", ".json"))
        ):
            raise
        try:
            keys, values = look_up(args.name), {}
        except InputError as unknown:
            raise (
                error if difflib.get_close_matches(args.name, shipped_names(), cutoff=0.8) else unknown
            ) from None
    else:
        cfg = load_config(args.name, args.cfg_options)
        if args.key is None:
            print(config_source(cfg), end="")
            return
        keys, values = look_up(args.key), flatten(cfg)
    for key in keys:
        print(f"{key.name}  (default: {key.default})")
        print(textwrap.indent(textwrap.fill(f"{key.meaning.rstrip('.')}.", min(width, 100) - 4), "    "))
        print(f"    See {key.source}.")
    for name, value in values.items():
        if f".{args.key}." in f".{name}.":
            print(f"{args.name} sets {name} = {value!r}")


def _summary(name: str) -> str:
    """The first sentence of the comment that a config begins with."""
    from pyrl.config.load import shipped_folder

    lines = (shipped_folder() / f"{name}.py").read_text(encoding="utf-8").splitlines()
    comment = " ".join(
        line.lstrip("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines)
    )
    return comment.partition(". ")[0].rstrip(".")


def _completion(args: argparse.Namespace) -> None:
    import argcomplete

    print(argcomplete.shellcode(["pyrl"], shell=args.shell))


def complete(parser: argparse.ArgumentParser) -> None:
    """Answer the shell, and exit. No config is loaded for that, since a config is code."""
    import argcomplete

    completers = {"config": [_config_names, _files], "cfg_options": [_assignments], "grid": [_assignments]}
    for command, action in _actions(parser):
        sources = completers.get(action.dest, [])
        if command == "configs" and action.dest in ("name", "key"):
            sources = [_key_names] if action.dest == "key" else [_config_names, _key_names]
        if sources:
            action.completer = lambda prefix, sources=sources, **_: [  # type: ignore[attr-defined]
                name for source in sources for name in source(prefix)
            ]
    argcomplete.autocomplete(parser, always_complete_options=False)


def _actions(parser: argparse.ArgumentParser, command: str = "") -> Iterator[tuple[str, Any]]:
    for action in parser._actions:
        yield command, action
        for name, inner in action.choices.items() if isinstance(action, argparse._SubParsersAction) else ():
            yield from _actions(inner, name)


def _config_names(_: str) -> list[str]:
    from pyrl.config.load import shipped_names

    return shipped_names()


def _key_names(_: str) -> list[str]:
    from pyrl.config.manual import all_keys

    return sorted({key.name for key in all_keys() if "*" not in key.name})


def _assignments(prefix: str) -> list[str]:
    return [f"{name}=" for name in _key_names(prefix)]


def _files(prefix: str) -> list[str]:
    from argcomplete.completers import FilesCompleter

    with suppress(OSError):
        return list(FilesCompleter(["py", "yaml", "yml", "json"])(prefix))
    return []
