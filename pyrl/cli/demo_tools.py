"""ManiSkill2-Learn's demonstration tools with their own flags. The scripts under tools/ lead here."""

import argparse
import logging
from pathlib import Path
from typing import Any

from pyrl.cli.demo_options import (
    convert_file,
    episode_limit,
    report,
    simulator_setup,
)
from pyrl.cli.options import add_command, add_force, user_path
from pyrl.errors import InputError

logger = logging.getLogger(__name__)


def add_tools(commands: Any) -> None:
    def tool(name: str, handler: Any, summary: str) -> argparse.ArgumentParser:
        parser = add_command(commands, name, handler, summary, prog=f"{name}.py")
        add_force(parser)
        return parser

    parser = tool("convert_state", _convert_state, "convert raw demonstrations, with flags for a config")
    parser.add_argument("--env-name", required=True)
    for flag in ("--traj-name", "--json-name", "--output-name"):
        parser.add_argument(flag, type=user_path, required=True)
    parser.add_argument("--num-procs", type=int, default=1)
    parser.add_argument("--max-num-traj", type=int, default=-1)
    parser.add_argument("--obs-mode", default="pointcloud")
    parser.add_argument("--control-mode", default="pd_joint_delta_pos")
    parser.add_argument("--reward-mode", default="dense")
    parser.add_argument("--n-points", type=int, default=1200)
    parser.add_argument("--n-goal-points", type=int, default=-1)
    parser.add_argument("--obs-frame", default="base")
    parser.add_argument("--enable-seg", action="store_true")
    parser.add_argument("--keep-failed", action="store_true", help="keep episodes that do not succeed")
    parser.add_argument("--with-next", action="store_true", help="not needed: every file gives next_obs")
    parser.add_argument("--render", action="store_true", help="not supported: see `pyrl demos inspect`")

    parser = tool("merge_h5", _merge_h5, "join every SOURCE_DIR/**/PATTERN.h5")
    parser.add_argument("--source-dir", type=user_path, required=True)
    parser.add_argument("--pattern", required=True)
    parser.add_argument("--output-file", type=user_path, required=True)

    parser = tool("merge_trajectory", _merge_trajectory, "join raw recordings and their .json files")
    parser.add_argument("-i", "--input-dirs", type=user_path, nargs="+", required=True)
    parser.add_argument("-o", "--output-path", type=user_path, required=True)
    parser.add_argument("-p", "--pattern", default="trajectory.h5")

    parser = tool("shuffle_demo", _shuffle_demo, "copy a file with its episodes in random order")
    parser.add_argument("--source-file", type=user_path, required=True)
    parser.add_argument("--target-file", type=user_path, required=True)
    parser.add_argument("--seed", type=int, help="default: a random one")


def _convert_state(args: argparse.Namespace) -> None:
    from pyrl.data.formats.scanning import scan
    from pyrl.data.formats.sidecar import read_sidecar
    from pyrl.demos.convert import Conversion
    from pyrl.sim.settings import EnvSettings
    from pyrl.spaces import task_arguments

    if args.render:
        raise InputError(
            "--render is not supported. Record a video of an episode with `pyrl demos inspect --video`."
        )
    if args.output_name.exists() and not args.force:
        logger.warning("%s exists, so nothing is done. Add --force to convert again.", args.output_name)
        return
    conversion = Conversion(episode_limit(args.max_num_traj, "--max-num-traj"), args.keep_failed)
    file = scan(args.traj_name, sidecar=args.json_name)
    flags = ("env_name", "obs_mode", "control_mode", "reward_mode", "n_points", "n_goal_points", "obs_frame")
    # With no config to choose them, the recording's cameras hold too.
    recorded = read_sidecar(file.sidecar).env_kwargs if file.sidecar else {}
    kept = {
        k: v for k, v in task_arguments(recorded).items() if k not in EnvSettings.own_keys() | {"shader_dir"}
    }
    env_cfg = {**kept, **{key: getattr(args, key) for key in flags}}
    if recorded.get("camera_cfgs"):
        env_cfg["camera_cfgs"] = recorded["camera_cfgs"]
    if args.enable_seg:
        env_cfg["camera_cfgs"] = {**(env_cfg.get("camera_cfgs") or {}), "add_segmentation": True}
    setup = simulator_setup({"env_cfg": env_cfg}, [])
    convert_file(file, args.output_name, setup, conversion, args)


def _merge_h5(args: argparse.Namespace) -> None:
    _merge_matches([args.source_dir], f"{args.pattern}.h5", args.output_file, args.force)


def _merge_trajectory(args: argparse.Namespace) -> None:
    _merge_matches(args.input_dirs, args.pattern, args.output_path, args.force)


def _merge_matches(folders: list[Path], pattern: str, output: Path, force: bool) -> None:
    from pyrl.data.formats.contents import is_cached
    from pyrl.demos.merge import merge

    if not pattern or Path(pattern).is_absolute():
        raise InputError(f"--pattern is {pattern!r}, but must match names within the folders.")
    sources = []
    for folder in folders:
        # An earlier output may lie among the inputs.
        matches = [
            path
            for path in sorted(folder.rglob(pattern))
            if path.resolve() != output.resolve() and not is_cached(path)
        ]
        visible = [p for p in matches if not any(part[0] == "." for part in p.relative_to(folder).parts)]
        if not visible:
            raise InputError(f"Nothing under {folder} matches {pattern}. Check the folder and --pattern.")
        sources += visible
    report(output, merge(output, sources, force=force))


def _shuffle_demo(args: argparse.Namespace) -> None:
    from pyrl.demos.merge import merge

    seed = None if args.seed is None else args.seed % 2**32
    report(
        args.target_file,
        merge(args.target_file, [args.source_file], force=args.force, shuffle=True, seed=seed),
    )
