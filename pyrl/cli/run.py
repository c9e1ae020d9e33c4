"""`pyrl run`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import fields

from pyrl.cli.options import add_cfg_options
from pyrl.launch.options import RunOptions


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "train a policy, or score a checkpoint"
    parser = subparsers.add_parser("run", help=summary, description=summary.capitalize() + ".")
    parser.set_defaults(handler=handle)
    parser.add_argument("config", metavar="CONFIG", help="a path, or a shipped config such as quickstart")
    add_cfg_options(parser)
    parser.add_argument("--seed", type=int, help="default: random for training, 0 for --evaluation")
    parser.add_argument("--dry-run", action="store_true", help="check everything, print the plan and stop")
    parser.add_argument("--json", action="store_true", help="print only JSON: the plan, or a run's result")
    parser.add_argument("--debug", action="store_true", help="tracebacks, more logging, anomaly detection")
    parser.add_argument("--cudnn_benchmark", action="store_true", help="has no effect")

    devices = parser.add_argument_group("devices")
    devices.add_argument("--gpu-ids", type=int, nargs="+", metavar="I", help="one rank on each of these GPUs")
    devices.add_argument("--num-gpus", type=int, metavar="N", help="the first N visible GPUs")
    devices.add_argument("--sim-gpu-ids", type=int, nargs="+", metavar="I", help="GPUs to render on")
    devices.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")

    folder = parser.add_argument_group("folder")
    folder.add_argument("--work-dir", metavar="D", help="default: a new one under work_dirs/<config name>/")
    folder.add_argument("--with-agent-type", action="store_true", help="append /<agent type> to it")
    folder.add_argument(
        "--agent-type-first", action="store_true", help="default to work_dirs/<agent type>/..."
    )
    folder.add_argument("--dev", action="store_true", help="append /<date and time> to --work-dir")
    folder.add_argument("--clean-up", action="store_true", help="first delete what pyrl wrote there")

    start = parser.add_argument_group("checkpoints")
    start.add_argument("--auto-resume", action="store_true", help="continue the run from its newest one")
    start.add_argument("--resume-from", nargs="+", metavar="F", help="start a new count from this one")
    start.add_argument(
        "--resume-keys-map",
        nargs="+",
        default=(),
        metavar="PAT=NEW",
        help="rename its keys; PAT=None drops them",
    )
    start.add_argument("--evaluation", "--eval", action="store_true", help="score one instead of training")
    start.add_argument("--test-name", default="test", metavar="N", help="the folder for that score")
    start.add_argument("--reg-loss", action="store_true", help="also report its loss on the demonstrations")


def options_of(args: argparse.Namespace) -> RunOptions:
    names = {option.name for option in fields(RunOptions)}
    return RunOptions(**{name: value for name, value in vars(args).items() if name in names})


def handle(args: argparse.Namespace) -> None:
    from pyrl.launch.run import run
    from pyrl.launch.session import global_rank

    # A config is code, and may print.
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        result = run(args.config, options_of(args))
    if args.json and global_rank() == 0:
        outcome = {"work_dir": str(result.work_dir), "step": result.step, "evaluation": result.evaluation}
        print(json.dumps(result.plan if args.dry_run else outcome, indent=2))
