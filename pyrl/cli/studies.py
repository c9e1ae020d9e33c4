"""`pyrl sweep` and `pyrl eval`."""

import argparse
import json
import logging
import shlex
import sys
from contextlib import ExitStack, redirect_stdout
from typing import Any

from pyrl.cli.options import add_cfg_options, add_command, add_force, user_path
from pyrl.errors import InputError
from pyrl.launch.options import RunOptions
from pyrl.utils.files import guarded_output, short_path, write_text

logger = logging.getLogger(__name__)


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    sweep = add_command(
        subparsers, "sweep", _sweep, "train a grid of settings with several seeds, and report"
    )
    sweep.add_argument("config", metavar="CONFIG", help="a path, or a shipped config such as quickstart")
    sweep.add_argument(
        "--grid", nargs="+", action="extend", default=[], metavar="K=V1,V2", help="all combinations are run"
    )
    sweep.add_argument("--seeds", type=int, nargs="+", default=[0], metavar="S", help="default: 0")
    sweep.add_argument(
        "--work-dir", type=user_path, required=True, metavar="DIR", help="the same command continues there"
    )
    add_cfg_options(sweep)
    sweep.add_argument(
        "--jobs", type=int, metavar="N", help="runs at once; default: one a GPU, or else a core"
    )
    sweep.add_argument("--cores-per-run", type=int, metavar="N", help="default: an equal share")
    sweep.add_argument("--gpus-per-run", type=int, default=1, metavar="N", help="default: 1")
    _add_devices(sweep, "the GPUs to use; default: all that are visible")
    sweep.add_argument(
        "--redo-minutes",
        type=float,
        default=10.0,
        metavar="M",
        help="an interrupted run that cannot continue exactly starts again if it is younger (default: 10)",
    )
    sweep.add_argument("--dry-run", action="store_true", help="check everything, print the plan and stop")
    sweep.add_argument("--json", action="store_true", help="with --dry-run: print only the plan, as JSON")
    sweep.add_argument("--slurm", type=user_path, metavar="OUT.sh", help="a dry run that writes a job array")
    add_force(sweep)

    score = add_command(subparsers, "eval", _eval, "score runs with their own configs, and compare them")
    score.add_argument(
        "runs",
        nargs="+",
        type=user_path,
        metavar="RUN",
        help="a run, a folder of runs, or a run's checkpoint",
    )
    score.add_argument(
        "--checkpoints",
        nargs="+",
        default=["last"],
        metavar="C",
        help="all, last (default), final, best, a step",
    )
    add_cfg_options(score)
    score.add_argument("--num", type=int, metavar="N", help="episodes; default: the run's eval_cfg.num")
    score.add_argument("--seed", type=int, default=0, help="chooses the episodes (default: 0)")
    score.add_argument("--name", help="results go to RUN/test_<step>_NAME; default: after what was changed")
    score.add_argument(
        "--compare", action="store_true", help="compare each with the first, episode by episode"
    )
    _add_devices(score, "one rank on each of these GPUs")
    score.add_argument("--json", action="store_true", help="print only JSON")


def _add_devices(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--gpu-ids", type=int, nargs="+", metavar="I", help=meaning)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")


def _sweep(args: argparse.Namespace) -> None:
    from pyrl.study.packing import Resources
    from pyrl.study.slurm import array_script
    from pyrl.study.sweep import Sweep, SweepOptions

    is_dry = args.dry_run or args.slurm is not None
    if args.json and not is_dry:
        raise InputError("--json prints the plan. Add --dry-run; a sweep's results are in DIR/table.csv.")
    # A cluster's login node has none of the GPUs that its jobs will have.
    for_cluster = args.slurm is not None and args.device == "cuda"
    resources = Resources(args.jobs, args.cores_per_run, args.gpus_per_run, args.gpu_ids, args.device)
    own = {name: getattr(args, name) for name in ("config", "work_dir", "grid", "seeds", "cfg_options")}
    options = SweepOptions(
        **own,
        resources=Resources(args.jobs, args.cores_per_run, device="cpu") if for_cluster else resources,
        redo_minutes=args.redo_minutes,
        debug=getattr(args, "debug", False),
    )
    with ExitStack() as cleanup:
        if args.slurm is not None:
            inputs = dict(inputs=[], settings=[own, resources], force=args.force, config=args.config)
            cleanup.enter_context(guarded_output(args.slurm, [".sh", ".sbatch", ".slurm"], **inputs))
        # A config is code, and may print.
        with redirect_stdout(sys.stderr):
            sweep = Sweep(options, cleanup)
        if not is_dry and args.work_dir.is_dir():
            sweep.lock()
        sweep.check()
        if args.slurm is not None:
            write_text(args.slurm, array_script(sweep, resources))
        if is_dry:
            print(json.dumps(sweep.plan(), indent=2) if args.json else _plan_text(sweep.plan()))
        else:
            logger.info("%s", _packing_text(sweep.plan()))
            sweep.run()
    if args.slurm is not None:
        logger.info("Wrote %s. Next:", args.slurm)
        for command in (["sbatch", short_path(args.slurm)], ["pyrl", "report", short_path(args.work_dir)]):
            logger.info("  %s", shlex.join(command))


def _packing_text(plan: dict[str, Any]) -> str:
    gpus = " and ".join(",".join(map(str, each)) for each in plan["gpus"])
    where = f"on GPU {gpus}" if gpus else "on the CPU"
    cores = plan["cores_per_run"]
    return f"{len(plan['runs'])} run(s), {plan['jobs']} at once {where}, with {cores} core(s) each."


def _plan_text(plan: dict[str, Any]) -> str:
    from pyrl.report.table import aligned

    rows = [["Run", "State", "Steps", "Simulators"]]
    for run in plan["runs"]:
        totals = run["plan"] and run["plan"]["totals"]
        sizes = [totals["total_steps"], totals["num_envs"] or totals["num_procs"]] if totals else []
        rows.append([run["name"], run["state"], *([f"{size:,}" for size in sizes] or ["", ""])])
    return f"{aligned(rows, 2)}\n{_packing_text(plan)}"


def _eval(args: argparse.Namespace) -> None:
    from pyrl.engine.scores import headline
    from pyrl.study import scoring

    default = scoring.default_name(args.cfg_options, args.num, args.seed, list(args.checkpoints) == ["best"])
    name = default if args.name is None else args.name
    options = RunOptions(
        seed=args.seed, gpu_ids=args.gpu_ids, device=args.device, debug=getattr(args, "debug", False)
    )
    with redirect_stdout(sys.stderr):
        candidates = scoring.find_candidates(args.runs, args.checkpoints, args.cfg_options, args.num, name)
        first, *others = candidates
        why_not = next(filter(None, (scoring.why_not_paired(first, other) for other in others)), None)
        if args.compare and (why_not or not others):
            raise InputError(
                why_not or "--compare needs two policies. Name another run, or more --checkpoints."
            )
        scoring.check(candidates, options)
        summaries = []
        for number, candidate in enumerate(candidates, start=1):
            summaries.append(scoring.score(candidate, options))
            if others:
                logger.info(
                    "[%d/%d] %s: %s.", number, len(candidates), candidate.label, headline(summaries[-1])
                )
    has_success = all(summary["success_rate"] is not None for summary in summaries)
    pairs = {}
    for other in others if args.compare or (len(others) == 1 and not why_not) else ():
        try:
            pairs[other.label] = scoring.compare(first, other, has_success)
        except InputError:
            if args.compare:
                raise
    if args.json:
        results = [
            {"run": str(each.folder.path), "folder": str(each.results), **summary}
            for each, summary in zip(candidates, summaries, strict=True)
        ]
        print(json.dumps({"results": results, "comparisons": list(pairs.values())}, indent=2))
        return
    print(_scores_text(candidates, summaries))
    for label, pair in pairs.items():
        print(f"\n{label}\n  minus {first.label}:\n{_pair_text(pair)}")
    folders = [short_path(path.parent.parent if path.is_file() else path) for path in args.runs]
    owner = "each run" if len({each.run for each in candidates}) > 1 else short_path(first.folder.path)
    print(f"\nResults are in {_folders(candidates, name)} of {owner}. Next:")
    print(f"  {shlex.join(['pyrl', 'report', *dict.fromkeys(folders), '--test', *filter(None, [name])])}")


def _folders(candidates: list[Any], name: str) -> str:
    names = {each.test_name for each in candidates}
    return f"{names.pop() if len(names) == 1 else '_'.join(filter(None, ['test_<step>', name]))}/"


def _scores_text(candidates: list[Any], summaries: list[dict[str, Any]]) -> str:
    from pyrl.report.table import aligned

    rows = [["Run", "Step", "Episodes", "Success", "95% interval", "Reward"]]
    for each, summary in zip(candidates, summaries, strict=True):
        success = ["–", "–"]
        if summary["success_rate"] is not None:
            success = [
                f"{summary['success_rate']:.2f}",
                "{:.2f} to {:.2f}".format(*summary["success_interval"]),
            ]
        rows.append(
            [each.run, f"{each.step:,}", f"{summary['num']:,}", *success, f"{summary['mean_reward']:.2f}"]
        )
    return aligned(rows)


def _pair_text(pair: dict[str, Any]) -> str:
    low, high = pair["interval"]
    text = f"  {pair['metric']} {pair['difference']:+.2f} (paired 95% interval {low:+.2f} to {high:+.2f})"
    if "only_first" in pair:
        text += "\n  It gains {only_second} and loses {only_first} of the {num} episodes.".format(**pair)
    return text
