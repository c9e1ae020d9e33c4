"""Checks of torch, the NVIDIA driver, each visible card and Vulkan."""

import os
from collections.abc import Generator, Iterator, Sequence

import pynvml

from pyrl.config.schema import format_bytes
from pyrl.doctor.findings import Finding, Status
from pyrl.doctor.probes import ProbeFailure, card_computes, run_probe, torch_build
from pyrl.launch.devices import Card
from pyrl.sim.vulkan.choice import (
    INSTALL_LAVAPIPE,
    SHARED_BUS,
    choose_camera_backend,
    has_maniskill3,
    probe_vulkan,
)

_CUDA_BUILD = "Install a build of torch for this card, and for a CUDA no newer than `nvidia-smi` shows."
# What torch says, in lower case, and what helps.
_CARD_REMEDIES = {
    "too old": "Update the NVIDIA driver, or install a build of torch for an older CUDA.",
    "no kernel image": "This build of torch has no code for this card. Install one that supports it.",
    "out of memory": "Other processes fill this card: `nvidia-smi` lists them. Wait, or use another card.",
    "busy or unavailable": "Another process holds this card exclusively. Wait, or use another card.",
}


def check_torch(visible: Sequence[Card]) -> Generator[Finding, None, bool]:
    """Returns whether torch is worth trying on the cards."""
    try:
        build = run_probe(torch_build, None)
    except ProbeFailure as failure:
        remedy = "Reinstall torch 2.3 or later, in a build that suits the installed NumPy."
        yield Finding("torch", "fault", f"torch does not work: {failure}.", remedy)
        return False
    kind = f"for CUDA {build['cuda']}" if build["cuda"] else "without CUDA"
    detail = f"{build['version']}, built {kind}, with NumPy {build['numpy']}."
    if visible and not build["cuda"]:
        remedy = f"{_CUDA_BUILD} Until then, pass --device cpu."
        yield Finding("torch", "fault", f"{detail} It cannot use this machine's cards.", remedy)
    elif len(visible) > 1 and not build["nccl"]:
        yield Finding("torch", "fault", f"{detail} It lacks NCCL, which joins several cards.", _CUDA_BUILD)
    else:
        yield Finding("torch", "ok", detail)
    return bool(build["cuda"])


def check_driver(installed: Sequence[Card], visible: Sequence[Card]) -> Iterator[Finding]:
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


def _check_mask(installed: Sequence[Card], visible: Sequence[Card]) -> Finding:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return Finding("GPUs", "ok", f"{len(installed)} installed, all visible.")
    detail = f"CUDA_VISIBLE_DEVICES={mask!r} leaves {len(visible)} of {len(installed)} visible."
    remedy = "List in it, once each, indices or UUIDs that `nvidia-smi -L` shows."
    entries = mask.replace(" ", "").split(",")
    if len(set(visible)) < len(visible):
        return Finding("GPUs", "fault", f"CUDA_VISIBLE_DEVICES={mask!r} repeats a card.", remedy)
    # An empty entry and -1 are the usual ways to end the list on purpose.
    if len(visible) < len(entries) and entries[len(visible)] not in ("", "-1"):
        cause = f"{entries[len(visible)]!r} names no card, and CUDA ignores the entries after it."
        return Finding("GPUs", "warning", f"{detail} {cause}", remedy)
    if not visible:
        return Finding("GPUs", "note", f"{detail} Runs use the CPU.", remedy)
    return Finding("GPUs", "ok", detail)


def check_card(gpu_id: int, card: Card) -> Finding:
    check, name = f"GPU {gpu_id}", f"{card.name or 'Card'} ({card.token})"
    try:
        memory = run_probe(card_computes, card.token)
    except ProbeFailure as failure:
        remedies = (remedy for words, remedy in _CARD_REMEDIES.items() if words in str(failure).lower())
        remedy = next(remedies, f"Check that `nvidia-smi` works. {_CUDA_BUILD}")
        return Finding(check, "fault", f"torch cannot compute on {name}: {failure}.", remedy)
    detail = f"{name} computes; {format_bytes(memory['free'])} of {format_bytes(memory['total'])} are free."
    if memory["free"] < memory["total"] / 2:
        remedy = "Someone may be using it: `nvidia-smi` lists its processes. Choose others with --gpu-ids."
        return Finding(check, "warning", detail, remedy)
    return Finding(check, "ok", detail)


def check_vulkan(installed: Sequence[Card], visible: Sequence[Card]) -> Iterator[Finding]:
    if visible:
        for gpu_id, card in enumerate(visible):
            check = f"Vulkan, GPU {gpu_id}"
            if card.shares_bus and not has_maniskill3():
                # The frame might be rendered on another GPU, even a hidden one.
                remedy = (
                    "env_cfg.camera_backend='vulkan' overrides that, but may put all rendering on one GPU."
                )
                yield Finding(
                    check, "warning", f"Cameras use Embree, on the CPU, because {SHARED_BUS}.", remedy
                )
            else:
                yield _check_frame(check, card.token)
    elif installed:
        # Told no card, the renderer would take a hidden one.
        detail = "Not tried, as no card is visible. Cameras use Embree, on the CPU."
        yield Finding("Vulkan", "note", detail, "Name a card in CUDA_VISIBLE_DEVICES.")
    else:
        yield _check_frame("Vulkan", None)


def _check_frame(check: str, gpu: str | None) -> Finding:
    """Never a fault: Embree takes over for ManiSkill2, and ManiSkill3 has a check of its own."""
    report = probe_vulkan(gpu)
    cameras = f"Cameras use {'Vulkan' if choose_camera_backend('auto', gpu)[0] == 'vulkan' else 'Embree'}"
    if not report.lit and has_maniskill3():
        remedy = f"{report.remedy} For a software driver, {INSTALL_LAVAPIPE}."
        return Finding(check, "warning", f"ManiSkill3 draws with Vulkan only, but {report.problem}.", remedy)
    if not report.lit:
        status: Status = "warning" if report.works or gpu else "note"
        problem = f"{report.problem[:1].upper()}{report.problem[1:]}"
        return Finding(check, status, f"{problem}. {cameras}, on the CPU.", report.remedy)
    kind = "hardware" if report.hardware else "software"
    detail = f"{report.device} ({kind}) drew a lit frame. {cameras} by default."
    if gpu and not report.hardware:
        remedy = "Install the card's Vulkan driver, and check that VK_ICD_FILENAMES does not hide it."
        return Finding(check, "warning", detail, remedy)
    return Finding(check, "ok", detail)
