"""Runs the benchmarks and prints their table."""

import argparse
import importlib
import os
import pkgutil
import platform
from pathlib import Path

from benchmarks.harness import Options, Row

_PREFIX = "bench_"


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = [module.name.removeprefix(_PREFIX) for module in modules if module.name.startswith(_PREFIX)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=Options.rounds)
    parser.add_argument("--device", default=Options.device, help="for the benchmarks that need no simulator")
    args = parser.parse_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    print(f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print("| Ratio | Median | Range | Target | Met | Behind it |\n|---|---|---|---|---|---|")
    for name in args.names or [name for name in names if args.device != "cpu" or not name.startswith("gpu")]:
        for row in importlib.import_module(f"benchmarks.{_PREFIX}{name}").run(
            Options(args.rounds, args.device)
        ):
            print(_format(row), flush=True)


def _format(row: Row) -> str:
    limits = {"≥": row.at_least, "≤": row.at_most}
    target = ", ".join(f"{sign} {limit:g}" for sign, limit in limits.items() if limit is not None)
    verdict = ("yes" if row.met else "NO") if target else ""
    spread = f"{min(row.ratios):.3g} to {max(row.ratios):.3g}"
    return f"| {row.name} | {row.median:.3g} | {spread} | {target} | {verdict} | {row.detail} |"


if __name__ == "__main__":
    main()
