"""`pyrl demos export`, and what `convert` and `inspect` do with other tools' data sets."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pyrl.cli.demo_options import episode_limit, one_file, process_count, report
from pyrl.cli.options import add_command, add_force, user_path
from pyrl.errors import InputError
from pyrl.utils.files import H5, guarded_output

if TYPE_CHECKING:
    from pyrl.data.data_sets.data_set import Selection
    from pyrl.data.data_sets.selection import Selected
    from pyrl.data.formats.contents import DemoFile

_FLAGS = ("split", "keys_map", "obs_keys", "episode_steps", "keep_last_step")


def add_export(commands: Any) -> None:
    parser = add_command(commands, "export", _export, "write any set that pyrl reads as LeRobot or RLDS")
    parser.add_argument("source", metavar="SRC")
    parser.add_argument("output", type=user_path, metavar="OUT", help="a new folder")
    parser.add_argument("--format", choices=["lerobot", "rlds"], required=True)
    parser.add_argument("--fps", type=float, help="LeRobot's steps a second (default: the source's, or 20)")
    parser.add_argument("--num", type=int, default=-1, help="export only the first episodes")
    parser.add_argument("--num-procs", type=int, help="worker processes (default: the usable cores)")
    add_force(parser)
    add_selection(parser)


def add_selection(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what is read of a data set")
    group.add_argument("--split", help="by its name, as inspect lists it")
    group.add_argument(
        "--keys-map",
        nargs="+",
        action="extend",
        metavar="OLD=NEW",
        help="rename entries, as in rel_actions=actions",
    )
    group.add_argument(
        "--obs-keys", nargs="+", action="extend", metavar="KEY", help="the entries to observe (default: all)"
    )
    group.add_argument("--episode-steps", type=int, help="D4RL: the step limit, for a table without timeouts")
    group.add_argument(
        "--keep-last-step", action="store_true", help="RLDS: the is_last step has a real action"
    )


def selection_of(args: argparse.Namespace) -> "Selection":
    from pyrl.config.schema import PositiveCount, check_value
    from pyrl.data.data_sets.data_set import Selection

    keys_map = {}
    for pair in args.keys_map or ():
        old, _, new = pair.rpartition("=")
        if not (old and new):
            raise InputError(f"--keys-map has {pair!r}. Write each as OLD=NEW.")
        keys_map[old] = new
    return Selection(
        args.split,
        keys_map,
        args.obs_keys and tuple(key for keys in args.obs_keys for key in keys.split(",") if key),
        episode_limit(args.num, "--num"),
        check_value(args.episode_steps, PositiveCount | None, "--episode-steps"),
        args.keep_last_step,
    )


def refuse_selection(args: argparse.Namespace) -> None:
    if given := [
        f"--{name.replace('_', '-')}" for name in _FLAGS if getattr(args, name) not in (None, False)
    ]:
        raise InputError(
            f"{given[0]} is for importing a data set, and --config for replaying. Give one of them."
        )


def import_source(path: Path, args: argparse.Namespace) -> None:
    from pyrl.demos.importing import import_data_set, open_source, recipe

    selected = open_source(path, selection_of(args))
    if selected.source.layout.is_raw or args.cfg_options:
        cause = "--cfg-options changes a config" if args.cfg_options else f"{path} is a raw recording"
        raise InputError(f"{cause}, so --config is needed. Name the config whose env_cfg is to replay it.")
    num_procs = _processes(selected, args)
    with guarded_output(args.output, H5, inputs=[path], settings=recipe(selected), force=args.force):
        tally = import_data_set(selected, args.output, num_procs)
    report(args.output, tally)


@contextmanager
def one_episode(selected: "Selected", index: int) -> Iterator["DemoFile"]:
    """As a temporary file of pyrl's, to be shown."""
    import h5py

    from pyrl.data.data_sets.pyrl_writer import write_part
    from pyrl.data.formats.scanning import scan

    if not 0 <= index < selected.count:
        raise InputError(f"--episode is {index}, but {selected.path} has 0 to {selected.count - 1}.")
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := write_part(selected, Path(folder), index), "r+") as part:
            if "episode" in part:
                part.move("episode", "traj_0")
        yield scan(path)


def _export(args: argparse.Namespace) -> None:
    from annotated_types import Interval

    from pyrl.config.schema import check_value
    from pyrl.demos.export import export_data_set
    from pyrl.demos.importing import open_source

    fps = check_value(args.fps, Annotated[float, Interval(ge=0.1, le=1000)] | None, "--fps")
    selected = open_source(one_file(args.source, "SRC", "Export"), selection_of(args))
    if not selected.obs and selected.source.layout.is_raw:
        raise InputError(
            f"{selected.path} holds no observations. Give it some first, with "
            "`pyrl demos convert SRC.h5 OUT.h5 --config CONFIG`."
        )
    tally = export_data_set(
        selected, args.output, args.format, fps=fps, num_procs=_processes(selected, args), force=args.force
    )
    report(args.output, tally)


def _processes(selected: "Selected", args: argparse.Namespace) -> int:
    from pyrl.demos.importing import processes_for

    count = process_count(args.num_procs)
    return count if args.num_procs else processes_for(selected, count)
