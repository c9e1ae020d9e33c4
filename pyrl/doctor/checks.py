"""The checks of `pyrl doctor`. Each gives a finding, with a remedy unless all is well."""

import os
import platform
import shutil
import sys
import textwrap
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import pynvml

from pyrl.config.schema import format_bytes
from pyrl.doctor.probes import (
    ProbeFailure,
    gpu_computes,
    maniskill3_steps,
    run_probe,
    simulator_steps,
    torch_build,
)
from pyrl.launch.cores import usable_cores
from pyrl.launch.devices import Gpu, installed_gpus, visible_gpus
from pyrl.sim.vulkan.choice import (
    INSTALL_LAVAPIPE,
    SHARED_BUS,
    choose_camera_backend,
    has_maniskill3,
    probe_vulkan,
)
from pyrl.version import __version__

# A note is something optional that is absent. With a warning pyrl runs, but worse; with a fault it does not.
Status = Literal["ok", "note", "warning", "fault"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    remedy: str = ""

    def text(self, width: int) -> str:
        heading = f"{self.status.upper() if self.status == 'fault' else self.status:<9}{self.check:<15} "
        indent = " " * len(heading)
        # Paths and commands stay whole, so that they can be copied.
        wrapper = textwrap.TextWrapper(
            max(width, 60), heading, indent, break_long_words=False, break_on_hyphens=False
        )
        lines = wrapper.wrap(self.detail)
        wrapper.initial_indent = indent
        return "\n".join([*lines, *wrapper.wrap(self.remedy and f"Remedy: {self.remedy}")])


def examine() -> Iterator[Finding]:
    """Only children compute or render, and each sees at most one of the visible GPUs."""
    installed = installed_gpus()
    visible = visible_gpus(installed)
    yield check_python()
    has_cuda = yield from check_torch(visible)
    yield from check_driver(installed, visible)
    if has_cuda:
        yield from (check_gpu(gpu_id, gpu) for gpu_id, gpu in enumerate(visible))
    yield check_cores(len(visible))
    yield check_shared_memory(len(visible))
    if has_maniskill3():
        yield check_maniskill3(visible[0].token if visible else None)
    else:
        yield check_simulator(maniskill2_version())
        yield check_assets()
    yield from check_vulkan(installed, visible)


_NEWEST_PYTHON = (3, 12)
# One for the learner and one for a simulator.
_CORES_PER_GPU = 2
_NCCL_BYTES = 1e9


def check_python() -> Finding:
    detail = f"{platform.python_version()} at {sys.executable}, with pyrl {__version__}."
    if sys.version_info[:2] > _NEWEST_PYTHON:
        remedy = "Use Python 3.10 to 3.12; ManiSkill2 needs 3.10 or 3.11."
        return Finding("Python", "warning", f"{detail} pyrl does not support this Python.", remedy)
    return Finding("Python", "ok", detail)


def check_cores(num_gpus: int) -> Finding:
    usable, present = usable_cores(), os.cpu_count() or 1
    detail = f"{usable} usable of {present}."
    if usable < present:
        detail += " The affinity mask, a cgroup quota or SLURM sets that limit."
    if usable < _CORES_PER_GPU * num_gpus:
        remedy = "Ask for more cores (--cpus-per-task in SLURM, --cpus in Docker), or use fewer GPUs."
        return Finding("Cores", "warning", f"{detail} That cannot keep {num_gpus} GPU(s) busy.", remedy)
    return Finding("Cores", "ok", detail)


def check_shared_memory(num_gpus: int, folder: Path = Path("/dev/shm")) -> Finding:
    try:
        size, _, free = shutil.disk_usage(folder)
        detail = f"{format_bytes(free)} of {format_bytes(size)} are free in {folder}."
    except OSError:
        free, detail = 0, f"There is no {folder}."
    if free >= _NCCL_BYTES:
        return Finding("Shared memory", "ok", detail)
    if num_gpus < 2:
        return Finding("Shared memory", "ok", f"{detail} Only runs on several GPUs need room there.")
    remedy = f"Give it 1 GB or more (--shm-size=1g in Docker), or clear old files from {folder}."
    return Finding("Shared memory", "warning", f"{detail} NCCL may fail on several GPUs.", remedy)


_CUDA_BUILD = "Install a build of torch for this GPU, and for a CUDA no newer than `nvidia-smi` shows."
# What torch says, in lower case, and what helps.
_GPU_REMEDIES = {
    "too old": "Update the NVIDIA driver, or install a build of torch for an older CUDA.",
    "no kernel image": "This build of torch has no code for this GPU. Install one that supports it.",
    "out of memory": "Other processes fill this GPU: `nvidia-smi` lists them. Wait, or use another GPU.",
    "busy or unavailable": "Another process holds this GPU exclusively. Wait, or use another GPU.",
}


def check_torch(visible: Sequence[Gpu]) -> Generator[Finding, None, bool]:
    """Returns whether torch is worth trying on the GPUs."""
    try:
        build = run_probe(torch_build, None)
    except ProbeFailure as failure:
        remedy = "Reinstall torch 2.6 or later, in a build that suits the installed NumPy."
        yield Finding("torch", "fault", f"torch does not work: {failure}.", remedy)
        return False
    kind = f"for CUDA {build['cuda']}" if build["cuda"] else "without CUDA"
    detail = f"{build['version']}, built {kind}, with NumPy {build['numpy']}."
    if visible and not build["cuda"]:
        remedy = f"{_CUDA_BUILD} Until then, pass --device cpu."
        yield Finding("torch", "fault", f"{detail} It cannot use this machine's GPUs.", remedy)
    elif len(visible) > 1 and not build["nccl"]:
        yield Finding("torch", "fault", f"{detail} It lacks NCCL, which joins several GPUs.", _CUDA_BUILD)
    else:
        yield Finding("torch", "ok", detail)
    return bool(build["cuda"])


def check_driver(installed: Sequence[Gpu], visible: Sequence[Gpu]) -> Iterator[Finding]:
    if not installed:
        remedy = "If it should have one, install its driver, or start the container or job with a GPU."
        yield Finding("GPUs", "note", "This machine has no NVIDIA device, so runs use the CPU.", remedy)
        return
    try:
        driver = _driver_version()
    except pynvml.NVMLError as error:
        detail = f"The driver's management library fails ({error}), so GPU load is not logged."
        remedy = "Check that `nvidia-smi` works. After a driver update, restart the machine."
        yield Finding("Driver", "warning", detail, remedy)
    else:
        yield Finding("Driver", "ok", f"NVIDIA {driver}.")
    yield _check_mask(installed, visible)


def _driver_version() -> str:
    pynvml.nvmlInit()
    return str(pynvml.nvmlSystemGetDriverVersion())


def _check_mask(installed: Sequence[Gpu], visible: Sequence[Gpu]) -> Finding:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return Finding("GPUs", "ok", f"{len(installed)} installed, all visible.")
    detail = f"CUDA_VISIBLE_DEVICES={mask!r} leaves {len(visible)} of {len(installed)} visible."
    remedy = "List in it, once each, indices or UUIDs that `nvidia-smi -L` shows."
    entries = mask.replace(" ", "").split(",")
    if len(set(visible)) < len(visible):
        return Finding("GPUs", "fault", f"CUDA_VISIBLE_DEVICES={mask!r} repeats a GPU.", remedy)
    # An empty entry and -1 are the usual ways to end the list on purpose.
    if len(visible) < len(entries) and entries[len(visible)] not in ("", "-1"):
        cause = f"{entries[len(visible)]!r} names no GPU, and CUDA ignores the entries after it."
        return Finding("GPUs", "warning", f"{detail} {cause}", remedy)
    if not visible:
        return Finding("GPUs", "note", f"{detail} Runs use the CPU.", remedy)
    return Finding("GPUs", "ok", detail)


def check_gpu(gpu_id: int, gpu: Gpu) -> Finding:
    check, name = f"GPU {gpu_id}", f"{gpu.name or 'GPU'} ({gpu.token})"
    try:
        memory = run_probe(gpu_computes, gpu.token)
    except ProbeFailure as failure:
        remedies = (remedy for words, remedy in _GPU_REMEDIES.items() if words in str(failure).lower())
        remedy = next(remedies, f"Check that `nvidia-smi` works. {_CUDA_BUILD}")
        return Finding(check, "fault", f"torch cannot compute on {name}: {failure}.", remedy)
    detail = f"{name} computes; {format_bytes(memory['free'])} of {format_bytes(memory['total'])} are free."
    if memory["free"] < memory["total"] / 2:
        remedy = "Someone may be using it: `nvidia-smi` lists its processes. Choose others with --gpu-ids."
        return Finding(check, "warning", detail, remedy)
    return Finding(check, "ok", detail)


def check_vulkan(installed: Sequence[Gpu], visible: Sequence[Gpu]) -> Iterator[Finding]:
    if visible:
        for gpu_id, gpu in enumerate(visible):
            check = f"Vulkan, GPU {gpu_id}"
            if gpu.shares_bus and not has_maniskill3():
                # The frame might be rendered on another GPU, even a hidden one.
                remedy = (
                    "env_cfg.camera_backend='vulkan' overrides that, but may put all rendering on one GPU."
                )
                yield Finding(
                    check, "warning", f"Cameras use Embree, on the CPU, because {SHARED_BUS}.", remedy
                )
            else:
                yield _check_frame(check, gpu.token)
    elif installed:
        # Told no GPU, the renderer would take a hidden one.
        detail = "Not tried, as no GPU is visible. Cameras use Embree, on the CPU."
        yield Finding("Vulkan", "note", detail, "Name a GPU in CUDA_VISIBLE_DEVICES.")
    else:
        yield _check_frame("Vulkan", None)


def _check_frame(check: str, gpu: str | None) -> Finding:
    """Never a fault: Embree takes over for ManiSkill2, and ManiSkill3 has a check of its own."""
    report = probe_vulkan(gpu)
    cameras = f"Cameras use {'Vulkan' if choose_camera_backend('auto', gpu)[0] == 'vulkan' else 'Embree'}"
    if not report.lit and has_maniskill3():
        remedy = f"{report.remedy} For a software driver, {INSTALL_LAVAPIPE}."
        return Finding(
            check, "warning", f"ManiSkill3 renders with Vulkan only, but {report.problem}.", remedy
        )
    if not report.lit:
        status: Status = "warning" if report.works or gpu else "note"
        problem = f"{report.problem[:1].upper()}{report.problem[1:]}"
        return Finding(check, status, f"{problem}. {cameras}, on the CPU.", report.remedy)
    kind = "hardware" if report.hardware else "software"
    detail = f"{report.device} ({kind}) rendered a lit frame. {cameras} by default."
    if gpu and not report.hardware:
        remedy = "Install the GPU's Vulkan driver, and check that VK_ICD_FILENAMES does not hide it."
        return Finding(check, "warning", detail, remedy)
    return Finding(check, "ok", detail)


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
