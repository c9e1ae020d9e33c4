"""Checks of ManiSkill, and of ManiSkill2's assets."""

import os
from importlib import metadata
from pathlib import Path

from pyrl.doctor.findings import Finding
from pyrl.doctor.probes import ProbeFailure, maniskill3_steps, run_probe, simulator_steps

_INSTALL = "Run `make setup`, or `pip install '.[maniskill2]'` in pyrl's folder, with Python 3.10 or 3.11."
# Where ManiSkill2's downloader puts the files of each task.
_ASSETS = {
    "PickSingleYCB": ("mani_skill2_ycb",),
    "PickSingleEGAD": ("mani_skill2_egad",),
    "PickClutterYCB": ("mani_skill2_ycb", "pick_clutter"),
    "AssemblingKits": ("assembling_kits",),
    "PandaAvoidObstacles": ("avoid_obstacles",),
    "Pinch": ("pinch",),
    "Write": ("write",),
    "the PartNet-Mobility tasks": ("partnet_mobility/dataset",),
}


def maniskill2_version() -> str | None:
    try:
        return metadata.version("mani_skill2")
    except metadata.PackageNotFoundError:
        return None


def check_simulator(version: str | None) -> Finding:
    if version is None:
        return Finding("ManiSkill2", "note", "Not installed. Gymnasium envs run without it.", _INSTALL)
    try:
        points = run_probe(simulator_steps, None)["points"]
    except ProbeFailure as failure:
        return Finding("ManiSkill2", "fault", f"{version} cannot step PickCube-v0: {failure}.", _INSTALL)
    return Finding("ManiSkill2", "ok", f"{version} stepped PickCube-v0, and Embree gave {points:,} points.")


def check_maniskill3(gpu: str | None) -> Finding:
    version = metadata.version("mani_skill")
    try:
        run_probe(maniskill3_steps, gpu)
    except ProbeFailure as failure:
        remedy = "Run `make setup-ms3`, which also sees to Vulkan."
        return Finding("ManiSkill3", "fault", f"{version} cannot step PickCube-v1: {failure}.", remedy)
    return Finding("ManiSkill3", "ok", f"{version} stepped PickCube-v1 on its CPU backend.")


def check_assets() -> Finding:
    named = os.environ.get("MS2_ASSET_DIR")
    root = Path("data" if named is None else named).absolute()
    if named and not os.path.isdir(root):  # noqa: PTH112 (Path.is_dir raises where access is denied.)
        remedy = "Point it at the folder that holds ManiSkill2's downloads, or unset it to use ./data."
        return Finding("Assets", "warning", f"MS2_ASSET_DIR is {root}, which is no folder.", remedy)
    missing = [task for task, names in _ASSETS.items() if not all(_has_files(root / name) for name in names)]
    if not missing:
        return Finding("Assets", "ok", f"{root} has files for every task.")
    return Finding(
        "Assets",
        "note",
        f"{root} has no files for {', '.join(missing)}. The other tasks need no download.",
        "For such a task, run `python -m mani_skill2.utils.download_asset ENV_NAME`, or set MS2_ASSET_DIR.",
    )


def _has_files(folder: Path) -> bool:
    try:
        return any(folder.iterdir())
    except OSError:
        return False
