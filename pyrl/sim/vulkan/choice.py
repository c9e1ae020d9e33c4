"""Finds out whether SAPIEN's Vulkan renderer works here, and chooses the camera backend."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pyrl.errors import InputError
from pyrl.sim.vulkan.measured import measured_speeds, speeds_path

# A software driver compiles its shaders for the first picture, which can take a minute on a busy machine.
PROBE_SECONDS = 120.0
_SOFTWARE_DRIVERS = ("lvp", "lavapipe", "swiftshader")
_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/dri/renderD*")
_INSTALL_DRIVER = (
    "Install the GPU's Vulkan driver and the loader (libvulkan1). In a container with an NVIDIA GPU, set "
    "NVIDIA_DRIVER_CAPABILITIES=all; if the driver's JSON file is elsewhere, name it in VK_ICD_FILENAMES."
)
SHARED_BUS = "this machine's GPUs share a PCI bus number, which is all that SAPIEN 2 tells them apart by"
INSTALL_LAVAPIPE = "run `make setup-ms3`, or `python -m pyrl.sim.vulkan_software`"


@dataclass(frozen=True)
class VulkanReport:
    works: bool
    hardware: bool = False
    # False where a driver renders, but drops directional lights.
    lit: bool = False
    device: str = ""
    problem: str = ""
    remedy: str = ""


def choose_camera_backend(requested: str, gpu: str | None, shares_bus: bool = False) -> tuple[str, str]:
    """ManiSkill2's, for simulators that see only the GPU `gpu`, and a sentence that says why."""
    if requested == "embree":
        return "embree", "Cameras use Embree, on the CPU, as env_cfg.camera_backend asks."
    if requested == "auto" and not _may_have_hardware():
        return "embree", "Cameras use Embree, on the CPU, because there is no hardware Vulkan driver."
    if not gpu and _has_nvidia_gpu() and _may_have_hardware():
        if requested == "vulkan":
            raise InputError(
                "env_cfg.camera_backend is 'vulkan', but the simulators are given no GPU, and Vulkan would "
                "take any GPU. Name one with --sim-gpu-ids, or set env_cfg.camera_backend='embree'."
            )
        return "embree", "Cameras use Embree, on the CPU, because the simulators are given no GPU."
    if requested == "auto" and shares_bus:
        return "embree", f"Cameras use Embree, on the CPU, because {SHARED_BUS}."
    if requested == "auto" and (speeds := measured_speeds()) and speeds[0] > speeds[1]:
        return "embree", (
            f"Cameras use Embree, on the CPU, because `make gpu-check` measured {speeds[0]:,.0f} steps a "
            f"second with it here, and {speeds[1]:,.0f} with Vulkan ({speeds_path()})."
        )
    report = probe_vulkan(gpu)
    if requested == "vulkan" and not report.works:
        raise InputError(
            f"env_cfg.camera_backend is 'vulkan', but {report.problem}. {report.remedy} "
            "Or set env_cfg.camera_backend='embree', which needs no Vulkan."
        )
    if requested == "vulkan" or (report.works and report.hardware and report.lit):
        warning = "" if report.lit else f" Beware: {report.problem}. {report.remedy}"
        if shares_bus:
            warning += f" All may render on one GPU, even one that is not this job's, because {SHARED_BUS}."
        return "vulkan", f"Cameras use Vulkan on {report.device}.{warning}"
    cause = report.problem or f"the only Vulkan device, {report.device}, is a software one"
    return "embree", f"Cameras use Embree, on the CPU, because {cause}."


def has_maniskill3() -> bool:
    """The two versions need different SAPIENs, so an environment holds one of them."""
    return importlib.util.find_spec("mani_skill") is not None


def fall_back_to_software(gpu: str | None) -> str | None:
    """For ManiSkill3: if the GPU's driver is there but cannot render, have every child use a software one.

    Returns what is wrong with the GPU's driver, if it was replaced.
    """
    drivers = [bundled_driver(), *(file for file in _system_drivers() if _is_software(file))]
    software = next(filter(None, drivers), None)
    if software is None or _named_drivers() or not has_gpu_driver(gpu) or (report := probe_vulkan(gpu)).works:
        return None
    os.environ["VK_ICD_FILENAMES"] = str(software)
    probe_vulkan.cache_clear()
    return f"A software Vulkan driver replaces the GPU's, because {report.problem}. {report.remedy}"


def lavapipe_folder() -> Path:
    return Path(sys.prefix, "lavapipe")


def bundled_driver() -> Path | None:
    """The JSON file of the software driver that `make setup-ms3` installed, if it had to."""
    return next(lavapipe_folder().glob("share/vulkan/icd.d/lvp_icd*.json"), None)


def offer_bundled_driver() -> None:
    """Call before SAPIEN starts Vulkan. A driver that the user has named stays."""
    if driver := _bundled_driver_for(visible_gpu()):
        os.environ["VK_ICD_FILENAMES"] = str(driver)


def has_gpu_driver(gpu: str | None) -> bool:
    """Whether SAPIEN 3 has a driver for this NVIDIA GPU. It brings the JSON file if the machine has none."""
    if not (gpu and _has_nvidia_gpu()) or _bundled_driver_for(gpu):
        return False
    return not _named_drivers() or _may_have_hardware()


def _bundled_driver_for(gpu: str | None) -> Path | None:
    # An environment that was set up on a cluster's login node also serves the nodes that have GPUs.
    has_own = gpu and _has_nvidia_gpu() and any("nvidia" in file.name for file in _system_drivers())
    return None if _named_drivers() or has_own else bundled_driver()


@cache
def probe_vulkan(gpu: str | None, time_limit: float = PROBE_SECONDS) -> VulkanReport:
    """Render one frame in a child that sees only the GPU `gpu`. A bad driver may crash or hang it."""
    if importlib.util.find_spec("sapien") is None:
        return VulkanReport(False, problem="SAPIEN is not installed", remedy="Install pyrl[maniskill2].")
    if not driver_files() and not _bundled_driver_for(gpu) and not (has_maniskill3() and has_gpu_driver(gpu)):
        return VulkanReport(False, problem="no Vulkan driver is installed", remedy=_INSTALL_DRIVER)
    environment = {name: value for name, value in os.environ.items() if name != "DISPLAY"}
    try:
        child = subprocess.run(
            [sys.executable, "-c", _child_code()],
            env={**environment, "CUDA_VISIBLE_DEVICES": gpu or ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=time_limit,
            check=False,
        )
    except subprocess.TimeoutExpired:
        problem = f"rendering one frame with Vulkan did not finish in {time_limit:g} s"
        return VulkanReport(False, problem=problem, remedy="Check the driver with `vulkaninfo --summary`.")
    return _read_report(child)


def _child_code() -> str:
    return f"import sys; sys.path[:] = {sys.path!r}; from pyrl.sim.vulkan.probe import main; main()"


def _read_report(child: "subprocess.CompletedProcess[str]") -> VulkanReport:
    # Some drivers crash on the way out, after a good picture, so the exit status comes second.
    for line in child.stdout.splitlines():
        if line.startswith('{"lit"'):
            found = json.loads(line)
            if found["lit"]:
                return VulkanReport(True, **found)
            problem = f"the Vulkan driver of {found['device']} drops directional lights, so pictures are flat"
            return VulkanReport(True, **found, problem=problem, remedy="Use another version of the driver.")
    said = (child.stderr.strip().splitlines() or ["no message"])[-1][:300].rstrip(".")
    ended = f"crashed with {signal.Signals(-child.returncode).name}" if child.returncode < 0 else "failed"
    return VulkanReport(False, problem=f"rendering with Vulkan {ended} ({said})", remedy=_INSTALL_DRIVER)


def visible_gpu() -> str | None:
    """The GPU that this process renders on: the first that CUDA_VISIBLE_DEVICES leaves it."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES", "0" if _has_nvidia_gpu() else "")
    return mask.split(",")[0].strip() or None


def renderer_options() -> dict[str, Any]:
    """Arguments for SAPIEN 2's renderer that keep it on this process's GPU, and off any display."""
    on_nvidia = visible_gpu() is not None and _has_nvidia_gpu()
    return {"offscreen_only": True, **({"device": "cuda:0"} if on_nvidia else {})}


def driver_files() -> list[Path]:
    """The JSON files through which the Vulkan loader finds drivers."""
    if named := _named_drivers():
        return [Path(name) for name in named.split(":") if Path(name).exists()]
    return _system_drivers()


def _named_drivers() -> str | None:
    return os.environ.get("VK_DRIVER_FILES") or os.environ.get("VK_ICD_FILENAMES")


def _system_drivers() -> list[Path]:
    roots = ["/etc", "/usr/local/share", "/usr/share", "~/.local/share"]
    roots += os.environ.get("XDG_DATA_DIRS", "").split(":")
    folders = {Path(root, "vulkan/icd.d").expanduser() for root in roots if root}
    return sorted(file for folder in folders for file in folder.glob("*.json"))


def _may_have_hardware() -> bool:
    has_gpu = any(any(Path("/").glob(pattern[1:])) for pattern in _DEVICE_FILES)
    return has_gpu and not all(map(_is_software, driver_files()))


def _is_software(driver: Path) -> bool:
    return any(word in driver.name.lower() for word in _SOFTWARE_DRIVERS)


def _has_nvidia_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))
