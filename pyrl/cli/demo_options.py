"""Flags and messages that the demonstration commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyrl.errors import InputError
from pyrl.utils.files import H5, guarded_output

if TYPE_CHECKING:
    from pyrl.data.formats.contents import DemoFile
    from pyrl.demos.convert import Conversion
    from pyrl.demos.parts import Tally
    from pyrl.sim.vec.setup import WorkerSetup


def episode_limit(value: int, flag: str) -> int:
    from pyrl.config.schema import CountOrAll, check_value

    if value == 0:
        raise InputError(f"{flag} is 0. Give a positive number, or -1 for all episodes.")
    return check_value(value, CountOrAll, flag)


def process_count(requested: int | None) -> int:
    from pyrl.config.schema import PositiveCount, check_value
    from pyrl.launch.cores import usable_cores

    return usable_cores() if requested is None else check_value(requested, PositiveCount, "--num-procs")


def simulator_setup(config: Any, overrides: list[str]) -> "WorkerSetup":
    from pyrl.config.load import load_config
    from pyrl.launch.simulators import worker_setup

    setup = worker_setup(load_config(config, overrides))
    if len(tasks := setup.settings.tasks) > 1:
        raise InputError(
            f"env_cfg.env_name lists {len(tasks)} tasks, but a file holds one. Choose it, as in "
            f"--cfg-options env_cfg.env_name={tasks[0]}."
        )
    return setup


def one_file(name: str, where: str, verb: str) -> Path:
    from pyrl.data.formats.search import find_files

    paths = find_files(name, where)
    if len(paths) > 1:
        raise InputError(f"{name} matches {len(paths)} files, such as {paths[0]}. {verb} one at a time.")
    return paths[0]


def convert_file(
    file: "DemoFile", output: Path, setup: "WorkerSetup", conversion: "Conversion", args: argparse.Namespace
) -> None:
    from pyrl.data.formats.agreement import warn_of
    from pyrl.demos.convert import convert, replay_doubts
    from pyrl.demos.parts import settings_hash

    warn_of([file], lambda file: replay_doubts(file, setup.env_cfg))
    settings = settings_hash(setup, conversion)
    with guarded_output(output, H5, inputs=[file.path, file.sidecar], settings=settings, force=args.force):
        tally = convert(file, output, setup, conversion, process_count(args.num_procs))
    report(output, tally)


def report(output: Path, tally: "Tally") -> None:
    from pyrl.config.schema import format_bytes

    files = [path for path in output.rglob("*") if path.is_file()] if output.is_dir() else [output]
    size = format_bytes(sum(path.stat().st_size for path in files))
    print(f"{output}: {tally.kept:,} episodes kept, {tally.dropped:,} dropped; {tally.steps:,} steps, {size}")
