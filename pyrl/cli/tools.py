"""`pyrl doctor`, `pyrl report` and `pyrl export`."""

import argparse
import json
import shutil
from dataclasses import asdict

from pyrl.cli.options import add_cfg_options, add_command, add_force, user_path
from pyrl.errors import InputError
from pyrl.utils.files import guarded_output, write_text


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    doctor = add_command(
        subparsers, "doctor", _doctor, "check this machine, and give a remedy for each fault"
    )
    doctor.add_argument("--json", action="store_true", help="print only JSON")

    report = add_command(subparsers, "report", _report, "compare runs on one self-contained HTML page")
    report.add_argument(
        "runs", nargs="+", type=user_path, metavar="RUN", help="a work dir, or a folder of them"
    )
    report.add_argument(
        "-o",
        "--output",
        type=user_path,
        default="report.html",
        metavar="OUT.html",
        help="default: %(default)s",
    )
    report.add_argument(
        "--max-video-size",
        default="20MB",
        metavar="SIZE",
        help="of all videos together; 0 for none (default: %(default)s)",
    )
    add_force(report)

    export = add_command(
        subparsers, "export", _export, "write a checkpoint's policy as a file that runs without pyrl"
    )
    export.add_argument("checkpoint", metavar="CKPT", type=user_path)
    export.add_argument(
        "output", metavar="OUT", type=user_path, help="NAME.onnx, or NAME.pt2 for torch.export"
    )
    export.add_argument("--config", help="for a ManiSkill2-Learn checkpoint, or networks of your own")
    add_cfg_options(export)
    add_force(export)


def _doctor(args: argparse.Namespace) -> int:
    from pyrl.doctor.checks import examine

    findings = []
    for finding in examine():
        findings.append(finding)
        if not args.json:
            print(finding.text(shutil.get_terminal_size((110, 0)).columns), flush=True)
    faults = [finding.check for finding in findings if finding.status == "fault"]
    if args.json:
        print(json.dumps({"ok": not faults, "checks": list(map(asdict, findings))}, indent=2))
    else:
        print(f"\nFaults in: {', '.join(faults)}." if faults else "\nNo faults: pyrl can run here.")
    return 1 if faults else 0


def _report(args: argparse.Namespace) -> None:
    from pyrl.config.schema import format_bytes, parse_bytes
    from pyrl.report.runs import read_runs

    video_bytes = 0 if args.max_video_size == "0" else parse_bytes(args.max_video_size, "--max-video-size")
    with guarded_output(args.output, [".html"], inputs=args.runs, settings=video_bytes, force=args.force):
        runs = read_runs(args.runs)
        # Only now, so that a mistake is reported without waiting for Matplotlib.
        from pyrl.report.page import render_page

        write_text(args.output, render_page(runs, video_bytes))
    print(f"Wrote {args.output}: {len(runs)} run(s), {format_bytes(args.output.stat().st_size)}.")


def _export(args: argparse.Namespace) -> None:
    from pyrl.config.load import load_config
    from pyrl.engine.restore import load_policy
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
