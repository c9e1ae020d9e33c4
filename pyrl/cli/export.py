"""`pyrl export`."""

import argparse

from pyrl.cli.demo_options import add_force, user_path
from pyrl.cli.options import add_cfg_options
from pyrl.errors import InputError
from pyrl.utils.files import guarded_output


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "write a checkpoint's policy as a file that runs without pyrl"
    parser = subparsers.add_parser("export", help=summary, description=f"W{summary[1:]}.")
    parser.set_defaults(handler=_export)
    parser.add_argument("checkpoint", metavar="CKPT", type=user_path)
    parser.add_argument(
        "output", metavar="OUT", type=user_path, help="NAME.onnx, or NAME.pt2 for torch.export"
    )
    parser.add_argument("--config", help="for a ManiSkill2-Learn checkpoint, or networks of your own")
    add_cfg_options(parser)
    add_force(parser)
    parser.add_argument("--debug", action="store_true", help="show tracebacks")


def _export(args: argparse.Namespace) -> None:
    from pyrl.config.load import load_config
    from pyrl.engine.load_policy import load_policy
    from pyrl.policies.export import FORMATS, check_export_path, description_path, export_policy

    if args.cfg_options and args.config is None:
        raise InputError("--cfg-options changes a config. Name one with --config.")
    cfg = args.config and load_config(args.config, args.cfg_options)
    with guarded_output(
        args.output,
        list(FORMATS),
        inputs=[args.checkpoint],
        settings=cfg,
        force=args.force,
        companion=description_path(args.output),
        config=args.config,
    ):
        check_export_path(args.output)
        policy = load_policy(args.checkpoint, cfg)
        description = export_policy(policy, policy.spec, args.output)
    print(f"Wrote {args.output}. {description} describes its inputs.")
