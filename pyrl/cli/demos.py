"""`pyrl demos` and its commands. Handlers import what they need, so --help is instant."""

import argparse
import json
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pyrl.cli.demo_options import (
    convert_file,
    episode_limit,
    one_file,
    process_count,
    report,
    simulator_setup,
)
from pyrl.cli.demo_sets import (
    add_export,
    add_selection,
    import_source,
    one_episode,
    refuse_selection,
    selection_of,
)
from pyrl.cli.demo_tools import add_tools
from pyrl.cli.options import add_cfg_options, add_command, add_force, user_path
from pyrl.errors import InputError
from pyrl.utils.files import H5, guarded_output

if TYPE_CHECKING:
    from pyrl.data.formats.contents import DemoFile

_CONFIG_HELP = "a config file or a shipped config's name; only its env_cfg is used"


def add_parser(subparsers: Any) -> None:
    demos = subparsers.add_parser(
        "demos", help="record, convert, augment, inspect, merge and export demonstrations"
    )
    commands = demos.add_subparsers(dest="demos_command", metavar="COMMAND", required=True)

    parser = add_command(
        commands, "record", _record, "record raw demonstrations from a scripted expert or the motion planner"
    )
    parser.add_argument("output", type=user_path, metavar="OUT.h5")
    _add_simulator_options(parser)
    parser.add_argument("--num", type=int, required=True, help="how many successful episodes")
    parser.add_argument(
        "--expert", choices=["scripted", "planner"], default="scripted", help="who acts (default: scripted)"
    )
    parser.add_argument("--seed", type=int, default=0, help="the first episode's seed (default: 0)")
    parser.add_argument("--noise", type=float, help="on executed actions, as a share of half their range")
    parser.add_argument("--hold-steps", type=int, help="steps to go on for after the first success")
    parser.add_argument("--push", type=float, default=0.0, help="like --noise, but held for several steps")
    parser.add_argument(
        "--push-steps", type=int, default=50, help="the step at which pushes end (default: 50)"
    )
    parser.add_argument("--ready", action="store_true", help="write a training-ready file, not a raw one")

    parser = add_command(
        commands,
        "convert",
        _convert,
        "replay raw demonstrations, or import a data set, into a training-ready file",
    )
    parser.add_argument(
        "source", metavar="SRC", help="with no --config: LeRobot, RLDS, CALVIN, zarr, D4RL, robomimic"
    )
    parser.add_argument("output", type=user_path, metavar="OUT.h5")
    _add_simulator_options(parser, needs_config=False)
    add_selection(parser)
    parser.add_argument("--num", type=int, default=-1, help="convert only the first episodes")
    parser.add_argument("--keep-failed", action="store_true", help="keep episodes that do not succeed")

    parser = add_command(
        commands, "augment", _augment, "retrace raw demonstrations, faster, with noise and from new starts"
    )
    parser.add_argument("source", metavar="SRC.h5")
    parser.add_argument("output", type=user_path, metavar="OUT.h5")
    _add_simulator_options(parser)
    parser.add_argument(
        "--copies", type=int, help="tries for each episode, the first from its own start (default: 1)"
    )
    parser.add_argument("--tries", type=int, help="in place of --copies: at least so many tries in all")
    parser.add_argument("--noise", type=float, default=0.2, help="on executed actions (default: 0.2)")
    parser.add_argument(
        "--misjudge", type=float, default=0.0, help="the share of tries that first aim askew (default: 0)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the noise and the new starts (default: 0)")
    parser.add_argument("--num", type=int, default=-1, help="retrace only the first episodes")

    parser = add_command(commands, "inspect", _inspect, "show what a file or a data set holds")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--picture", type=user_path, metavar="OUT.png", help="render six steps of an episode")
    parser.add_argument("--video", type=user_path, metavar="OUT.mp4", help="record a video of an episode")
    parser.add_argument("--episode", type=int, default=0, help="which one, counted from 0 (default: 0)")
    parser.add_argument("--config", help="render with this config's simulator, not from stored observations")
    parser.add_argument("--num", type=int, default=-1, help="read only the first episodes")
    add_cfg_options(parser)
    add_force(parser)
    add_selection(parser)

    parser = add_command(commands, "merge", _merge, "join files of one layout")
    parser.add_argument("output", type=user_path, metavar="OUT.h5")
    parser.add_argument("sources", nargs="+", metavar="SRC", help="files, folders or patterns")
    add_force(parser)

    add_export(commands)
    add_tools(commands)


def _add_simulator_options(parser: argparse.ArgumentParser, needs_config: bool = True) -> None:
    parser.add_argument("--config", required=needs_config, help=_CONFIG_HELP)
    add_cfg_options(parser)
    parser.add_argument("--num-procs", type=int, help="worker processes (default: the usable cores)")
    add_force(parser)


def _from_flags(kind: Any, args: argparse.Namespace) -> Any:
    """A config section whose keys are given as flags."""
    from pyrl.config.schema import check_value, config_parameters

    return kind(
        **{
            name: check_value(getattr(args, name), parameter.annotation, f"--{name.replace('_', '-')}")
            for name, parameter in config_parameters(kind)[0].items()
        }
    )


def _record(args: argparse.Namespace) -> None:
    from pyrl.data.buffer_config import Recording
    from pyrl.data.formats.sidecar import sidecar_path
    from pyrl.demos.cache import source_of
    from pyrl.demos.parts import settings_hash
    from pyrl.demos.record import find_maker, record_raw, record_ready

    recording = _from_flags(Recording, args)
    num_procs, setup = process_count(args.num_procs), simulator_setup(args.config, args.cfg_options)
    raw = not args.ready and setup.backend.records_raw_demos
    companion = sidecar_path(args.output) if raw else None
    settings = settings_hash(
        setup, raw, recording, source_of(find_maker(recording, setup.env_cfg["env_name"]))
    )
    with guarded_output(
        args.output,
        H5,
        inputs=[],
        settings=settings,
        force=args.force,
        companion=companion,
        config=args.config,
    ):
        tally = (record_raw if raw else record_ready)(args.output, setup, recording, num_procs)
    report(args.output, tally)


def _convert(args: argparse.Namespace) -> None:
    from pyrl.data.data_sets.readers import format_of
    from pyrl.data.formats.scanning import scan
    from pyrl.demos.convert import Conversion

    path = one_file(args.source, "SRC", "Convert")
    if args.config is None:
        return import_source(path, args)
    if layout := format_of(path):
        raise InputError(
            f"{path} holds {layout.value} data, which is imported and not replayed. Leave out --config."
        )
    refuse_selection(args)
    conversion = Conversion(episode_limit(args.num, "--num"), args.keep_failed)
    convert_file(scan(path), args.output, simulator_setup(args.config, args.cfg_options), conversion, args)


def _augment(args: argparse.Namespace) -> None:
    from pyrl.data.buffer_config import Augmentation
    from pyrl.data.formats.agreement import warn_of
    from pyrl.data.formats.scanning import scan
    from pyrl.demos.augment import augment, check_retraceable
    from pyrl.demos.convert import replay_doubts
    from pyrl.demos.parts import settings_hash

    augmentation, limit = _from_flags(Augmentation, args), episode_limit(args.num, "--num")
    if args.copies and args.tries:
        raise InputError("--copies and --tries both say how many tries to make. Give one of them.")
    num_procs, file = process_count(args.num_procs), scan(one_file(args.source, "SRC", "Retrace"))
    setup = simulator_setup(args.config, args.cfg_options)
    check_retraceable(file, setup.env_cfg, limit)
    warn_of([file], lambda file: replay_doubts(file, setup.env_cfg))
    inputs, settings = [file.path, file.sidecar], settings_hash(setup, augmentation, limit)
    with guarded_output(
        args.output, H5, inputs=inputs, settings=settings, force=args.force, config=args.config
    ):
        tally = augment(file, args.output, setup, augmentation, num_procs, limit)
    report(args.output, tally)


def _merge(args: argparse.Namespace) -> None:
    from pyrl.data.formats.search import find_files
    from pyrl.demos.merge import merge

    report(args.output, merge(args.output, find_files(args.sources, "SRC"), force=args.force))


def _inspect(args: argparse.Namespace) -> None:
    from pyrl.data.formats.agreement import warn_of
    from pyrl.data.formats.contents import summarize
    from pyrl.data.formats.scanning import scan, select
    from pyrl.demos.from_minari import readable
    from pyrl.demos.importing import needs_import, open_source, summarize_data_set

    path, selection = one_file(args.file, "FILE", "Inspect"), selection_of(args)
    if needs_import(path, selection) or selection.obs_keys or selection.num > 0:
        selected = open_source(path, selection)
        summary = summarize_data_set(selected)
        if args.picture or args.video:
            with one_episode(selected, args.episode) as file:
                _render(file, 0, [path], args)
    else:
        file = select(scan(readable(path), selection.keys_map), selection.split, selection.episode_steps)
        warn_of([file], lambda _: iter(()))
        if args.picture or args.video:
            _render(file, args.episode, [file.path, file.sidecar], args)
        summary = summarize(file)
    print(json.dumps(summary, indent=2) if args.json else _as_text(summary))


def _render(file: "DemoFile", index: int, inputs: list[Any], args: argparse.Namespace) -> None:
    from pyrl.config.load import load_config
    from pyrl.demos import preview
    from pyrl.demos.convert import as_recorded

    if not 0 <= index < len(file.episodes):
        raise InputError(f"--episode is {index}, but {file.path} has 0 to {len(file.episodes) - 1}.")
    episode = file.episodes[index]

    def frames(steps: Any) -> Any:
        if args.config is None and preview.shows_itself(file):
            yield from preview.stored_frames(file, episode, steps)
            return
        states = preview.read_states(file, episode)
        config = args.config or {"env_cfg": {"env_name": file.task, "obs_mode": "state"}}
        with as_recorded(
            replace(file, episodes=(episode,)), simulator_setup(config, args.cfg_options)
        ) as setup:
            yield from preview.simulated_frames(file, episode, states[list(steps)], setup)

    env_cfg = args.config and load_config(args.config, args.cfg_options).get("env_cfg")
    settings = [args.episode, env_cfg or args.cfg_options]
    with ExitStack() as guards:
        for path, suffixes in ((args.picture, (".png", ".jpg")), (args.video, (".mp4",))):
            if path:
                guards.enter_context(
                    guarded_output(path, suffixes, inputs=inputs, settings=settings, force=args.force)
                )
        if args.picture:
            preview.write_picture(args.picture, frames(preview.picture_steps(episode)))
        if args.video:
            preview.write_video(args.video, frames(range(episode.length)))


def _as_text(summary: dict[str, Any]) -> str:
    from pyrl.config.schema import format_bytes

    def shape(entry: dict[str, Any]) -> str:
        return f"{tuple(entry['shape'])} {entry['dtype']}"

    lengths, successes = summary["lengths"], summary["successes"]
    sizes = (format_bytes(summary[key]) for key in ("file_bytes", "memory_bytes"))
    texts = summary["instructions"]
    optional = {
        "instructions": texts and f"{len(texts):,}, such as {texts[0]!r:.100}",
        "rate": summary["fps"] and f"{summary['fps']:g} Hz",
        "splits": ", ".join(
            f"{name} (shown)" if name == summary.get("split") else name for name in summary["splits"]
        ),
        "other entries": ", ".join(summary.get("other_entries", ())),
    }
    rows = {
        "file": summary["path"],
        "layout": summary["layout"] + (f" ({summary['origin']})" if summary["origin"] else ""),
        "task": summary["task"],
        "controller": summary["control_mode"],
        **summary["settings"],
        "episodes": f"{summary['episodes']:,}",
        "successful": None if successes is None else f"{successes:,} ({summary['success_rate']:.0%})",
        "steps": f"{summary['steps']:,} ({lengths['min']} to {lengths['max']}, mean {lengths['mean']:.1f})",
        "actions": shape(summary["actions"]),
        **({f"obs/{key}": shape(entry) for key, entry in summary["obs"].items()} or {"obs": "none"}),
        **{name: text for name, text in optional.items() if text},
        "states": "yes" if summary["has_states"] else "no",
        "size": "{} on disk, {} in memory".format(*sizes),
    }
    width = max(map(len, rows))
    return "\n".join(f"{k:<{width}}  {'not recorded' if v is None else v}" for k, v in rows.items())
