"""Checks of Python, the cores and shared memory."""

import os
import platform
import shutil
import sys
from pathlib import Path

from pyrl.config.schema import format_bytes
from pyrl.doctor.findings import Finding
from pyrl.launch.cores import usable_cores
from pyrl.version import __version__

_NEWEST_PYTHON = (3, 12)
# One for the learner and one for a simulator.
_CORES_PER_CARD = 2
_NCCL_BYTES = 1e9


def check_python() -> Finding:
    detail = f"{platform.python_version()} at {sys.executable}, with pyrl {__version__}."
    if sys.version_info[:2] > _NEWEST_PYTHON:
        remedy = "Use Python 3.10 to 3.12; ManiSkill2 needs 3.10 or 3.11."
        return Finding("Python", "warning", f"{detail} pyrl does not support this Python.", remedy)
    return Finding("Python", "ok", detail)


def check_cores(cards: int) -> Finding:
    usable, present = usable_cores(), os.cpu_count() or 1
    detail = f"{usable} usable of {present}."
    if usable < present:
        detail += " The affinity mask, a cgroup quota or SLURM sets that limit."
    if usable < _CORES_PER_CARD * cards:
        remedy = "Ask for more cores (--cpus-per-task in SLURM, --cpus in Docker), or use fewer cards."
        return Finding("Cores", "warning", f"{detail} That cannot keep {cards} card(s) busy.", remedy)
    return Finding("Cores", "ok", detail)


def check_shared_memory(cards: int, folder: Path = Path("/dev/shm")) -> Finding:
    try:
        size, _, free = shutil.disk_usage(folder)
        detail = f"{format_bytes(free)} of {format_bytes(size)} are free in {folder}."
    except OSError:
        free, detail = 0, f"There is no {folder}."
    if free >= _NCCL_BYTES:
        return Finding("Shared memory", "ok", detail)
    if cards < 2:
        return Finding("Shared memory", "ok", f"{detail} Only runs on several GPUs need room there.")
    remedy = f"Give it 1 GB or more (--shm-size=1g in Docker), or clear old files from {folder}."
    return Finding("Shared memory", "warning", f"{detail} NCCL may fail on several GPUs.", remedy)
