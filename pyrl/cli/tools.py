"""`pyrl doctor`, `pyrl report` and `pyrl export`."""

import argparse
import json
import logging
import math
import shutil
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from pyrl.cli.options import add_cfg_options, add_command, add_force, user_path
from pyrl.errors import InputError
from pyrl.utils.files import guarded_output, write_bytes

logger = logging.getLogger(__name__)


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    doctor = add_command(
        subparsers, "doctor", _doctor, "check this machine, and give a remedy for each fault"
    )
    doctor.add_argument("--json", action="store_true", help="print only JSON")

    report = add_command(subparsers, "report", _report, "compare runs on a page, in a table or in a figure")
    report.add_argument(
        "runs", nargs="+", metavar="[LABEL=]RUN", help="a work dir or a folder of them; a label makes a group"
    )
    report.add_argument(
        "-o",
        "--output",
        type=user_path,
        action="append",
        metavar="OUT",
        help="a page (.html), a table (.md, .csv, .tex) or a figure (.pdf, .svg, .png); may be repeated "
        "(default: report.html)",
    )
    report.add_argument(
        "--metric", nargs="+", action="extend", default=[], metavar="KEY", help="keys of metrics.jsonl"
    )
    report.add_argument("--x", choices=["step", "time", "both"], default="step", help="a figure's panels")
    report.add_argument("--at", type=float, metavar="X", help="read the table at this step, or second")
    report.add_argument(
        "--test", nargs="?", const="", metavar="NAME", help="use the results of `pyrl eval`, not training's"
    )
    report.add_argument("--group-by", nargs="+", default=[], metavar="KEY", help="only these keys count")
    report.add_argument("--band", choices=["interval", "std", "range"], default="interval")
    report.add_argument("--title", default="")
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
    export.add_argument(
        "--raw", action="store_true", help="take ManiSkill's own observation, and preprocess it"
    )
    export.add_argument(
        "--cameras", nargs="+", default=[], metavar="NAME", help="the same for these real RGB-D cameras"
    )
    export.add_argument("--ground-height", type=float, metavar="Z", help="drop the points up to this height")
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
    from pyrl.report.study import SUFFIXES, ReportOptions, Study, split_label
    from pyrl.report.table import as_text

    options = ReportOptions(
        metrics=list(dict.fromkeys(args.metric)),
        axes=("step", "time") if args.x == "both" else (args.x,),
        video_bytes=0 if args.max_video_size == "0" else parse_bytes(args.max_video_size, "--max-video-size"),
        **{name: getattr(args, name) for name in ("at", "test", "group_by", "band", "title")},
    )
    sources, outputs = (
        list(map(split_label, args.runs)),
        list(dict.fromkeys(args.output or [Path("report.html")])),
    )
    labels, folders = zip(*sources, strict=True)
    is_plain = not any(labels) and options == ReportOptions([], group_by=[], video_bytes=options.video_bytes)
    # A plain report is known as earlier releases knew it, so that it still replaces theirs.
    settings = options.video_bytes if is_plain else [labels, asdict(options)]
    with ExitStack() as guards:
        for path in outputs:
            if path.name == "statistics.csv" and path.with_name("summary.json").exists():
                raise InputError(f"{path} belongs to an evaluation, which reports read. Choose another name.")
            guards.enter_context(
                guarded_output(path, SUFFIXES, inputs=folders, settings=settings, force=args.force)
            )
        study = Study(sources, options)
        for path, content in [(path, study.render(path.suffix)) for path in outputs]:
            write_bytes(path, content)
    if any(map(any, (table := study.table()).estimates)):
        print(as_text(table))
    for run in study.runs if not any(path.suffix == ".html" for path in outputs) else ():
        for problem in run.problems:
            logger.warning("%s: %s", run.name, problem)
    for path in outputs:
        print(f"Wrote {path}: {len(study.runs)} run(s), {format_bytes(path.stat().st_size)}.")


def _export(args: argparse.Namespace) -> None:
    from pyrl.config.load import load_config
    from pyrl.engine.restore import load_policy
    from pyrl.policies.export import FORMATS, check_export_path, description_path, export_policy
    from pyrl.policies.raw_inputs import RawInputs

    if args.cfg_options and args.config is None:
        raise InputError("--cfg-options changes a config. Name one with --config.")
    is_raw = args.raw or bool(args.cameras)
    if args.ground_height is not None and not (is_raw and math.isfinite(args.ground_height)):
        raise InputError("--ground-height must be a number of metres, and needs --raw or --cameras.")
    if len(set(args.cameras)) < len(args.cameras) or not all(map(str.isidentifier, args.cameras)):
        raise InputError("--cameras must be distinct names of letters, digits and underscores. Rename them.")
    cfg = args.config and load_config(args.config, args.cfg_options)
    with guarded_output(
        args.output,
        list(FORMATS),
        inputs=[args.checkpoint],
        settings=[cfg, args.cameras, args.ground_height] if is_raw else cfg,
        force=args.force,
        companion=description_path(args.output),
        config=args.config,
    ):
        check_export_path(args.output)
        policy = load_policy(args.checkpoint, cfg)
        raw = RawInputs(policy, args.cameras, args.ground_height) if is_raw else None
        description = export_policy(policy, policy.spec, args.output, raw)
    print(f"Wrote {args.output}. {description} describes its inputs.")
    if not is_raw and policy.spec.identity.get("obs_mode", "state") != "state":
        print("It takes what policy.preprocess gives. With --raw or --cameras, it does that step itself.")
