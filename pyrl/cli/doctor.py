"""`pyrl doctor`."""

import argparse
import json
import shutil
from dataclasses import asdict


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "check this machine, and give a remedy for each fault"
    parser = subparsers.add_parser("doctor", help=summary, description=summary.capitalize() + ".")
    parser.set_defaults(handler=_doctor)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--debug", action="store_true", help="show tracebacks")


def _doctor(args: argparse.Namespace) -> int:
    from pyrl.doctor.examine import examine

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
