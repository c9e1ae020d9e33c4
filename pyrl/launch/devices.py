"""Which GPUs this job may use, and which of them each rank gets."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pynvml

from pyrl.errors import InputError
from pyrl.launch.options import RunOptions

logger = logging.getLogger(__name__)

MAX_RANKS = 1024


@dataclass(frozen=True)
class Gpu:
    # How CUDA_VISIBLE_DEVICES names it: a UUID where known, which no ordering can confuse.
    token: str
    name: str = ""
    memory: int = 0
    # Another GPU of this machine has the same PCI bus number, in another domain or slot.
    shares_bus: bool = False
    numa_node: int = 0


@dataclass(frozen=True)
class Placement:
    """One rank's GPUs. `gpu_id` indexes the visible GPUs, and is None on the CPU."""

    gpu_id: int | None = None
    gpu: Gpu | None = None
    sim_gpus: tuple[Gpu, ...] = ()

    @property
    def device(self) -> str:
        return "cpu" if self.gpu_id is None else f"cuda:{self.gpu_id}"


def installed_gpus() -> list[Gpu]:
    """The machine's NVIDIA GPUs in the order of nvidia-smi. Asking NVML takes no memory on them."""
    found = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            # The count includes GPUs that this job may not open, which CUDA leaves out too.
            with contextlib.suppress(pynvml.NVMLError):
                found.append(_describe(pynvml.nvmlDeviceGetHandleByIndex(index)))
    buses = [bus for _, bus in found]
    gpus = [replace(gpu, shares_bus=bus is not None and buses.count(bus) > 1) for gpu, bus in found]
    # A broken or absent NVML must not pass a GPU machine off as one without.
    return gpus or [Gpu(str(index)) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def visible_gpus(installed: Sequence[Gpu], environment: Mapping[str, str] = os.environ) -> list[Gpu]:
    """As CUDA reads the mask: indices or the start of a UUID, up to the first entry that is neither."""
    if "CUDA_VISIBLE_DEVICES" not in environment or not installed:
        return list(installed)
    visible = []
    for entry in environment["CUDA_VISIBLE_DEVICES"].replace(" ", "").split(","):
        matches = [gpu for gpu in installed if entry.startswith("GPU-") and gpu.token.startswith(entry)]
        if entry.isdecimal() and int(entry) < len(installed):
            visible.append(installed[int(entry)])
        elif len(matches) == 1:
            visible.append(matches[0])
        elif entry.startswith("GPU-") and installed[0].token.isdecimal():
            # Without NVML there is no list of UUIDs to check it against.
            visible.append(Gpu(entry))
        elif entry.startswith("MIG-"):
            visible.append(Gpu(entry, "MIG instance"))
        else:
            break
    return visible


def local_placements(options: RunOptions, ranks: int | None = None) -> list[Placement]:
    """The ranks on this machine. Under torchrun, `ranks` says how many there are."""
    installed = installed_gpus()
    visible = visible_gpus(installed)
    placements = place_ranks(options, installed, visible, ranks)
    mask, cause = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip(), None
    if not installed and (_learner_ids(options) or options.sim_gpu_ids):
        cause = "this machine has no NVIDIA device"
    # An empty mask and -1 are the usual ways to hide all GPUs on purpose.
    elif installed and not visible and mask not in ("", "-1") and options.num_gpus != 0:
        cause = f"CUDA_VISIBLE_DEVICES={mask!r} names none that this job may use"
    if cause and options.device == "auto":
        rule = "!" * 78
        logger.warning(
            "\n%s\n  NO GPU: %s, so the %d rank(s) run on the CPU.\n"
            "  --device cpu asks for this without the warning; --device cuda forbids it.\n%s",
            *(rule, cause, len(placements), rule),
        )
    if any(placement.gpu for placement in placements):
        _require_torch_cuda(max(placement.gpu_id or 0 for placement in placements))
    return placements


def place_ranks(
    options: RunOptions, installed: Sequence[Gpu], visible: Sequence[Gpu], ranks: int | None = None
) -> list[Placement]:
    """The ranks of this machine. Under torchrun, `ranks` says how many there are."""
    named = _learner_ids(options)
    if named and ranks not in (None, len(named)):
        raise InputError(f"torchrun starts {ranks} ranks on this machine, but {len(named)} GPUs are named.")
    ids = named or list(range(ranks or 1))
    if options.device == "cuda" and not installed:
        raise InputError("--device cuda was given, but this machine has no NVIDIA device. Run `pyrl doctor`.")
    if not installed:
        return [Placement() for _ in ids]
    wants_gpu = options.device == "cuda" or named or (visible and options.num_gpus != 0)
    gpus = _named_gpus(ids, visible, "--gpu-ids") if wants_gpu and options.device != "cpu" else []
    sim_gpus = _named_gpus(options.sim_gpu_ids or (), visible, "--sim-gpu-ids")
    placements = []
    for rank, gpu_id in enumerate(ids):
        own = gpus[rank : rank + 1]
        # Lists of equal length pair up, as in ManiSkill2-Learn. Otherwise all ranks share all the GPUs.
        dealt = (sim_gpus[rank : rank + 1] if len(sim_gpus) == len(ids) else sim_gpus) or own
        # Each rank starts at another GPU, so that a few simulators each still load them all evenly.
        dealt = [dealt[(rank + index) % len(dealt)] for index in range(len(dealt))]
        placements.append(
            Placement(gpu_id, own[0], tuple(dealt)) if own else Placement(sim_gpus=tuple(dealt))
        )
    return placements


def _learner_ids(options: RunOptions) -> list[int] | None:
    """None where the user named no GPU."""
    gpu_ids, num_gpus = options.gpu_ids, options.num_gpus
    if num_gpus is not None and not 0 <= num_gpus <= MAX_RANKS:
        raise InputError(f"--num-gpus is {num_gpus}, but must be from 0 to {MAX_RANKS}.")
    for flag, ids in (("--gpu-ids", gpu_ids), ("--sim-gpu-ids", options.sim_gpu_ids)):
        if ids and (min(ids) < 0 or len(ids) > MAX_RANKS):
            raise InputError(f"{flag} takes at most {MAX_RANKS} ids, which count from 0.")
    if not gpu_ids:
        return list(range(num_gpus)) if num_gpus else None
    if len(set(gpu_ids)) < len(gpu_ids):
        raise InputError(f"--gpu-ids {_spaced(gpu_ids)} repeats a GPU. Each rank needs its own.")
    if num_gpus not in (None, len(gpu_ids)):
        raise InputError(f"--num-gpus {num_gpus} disagrees with --gpu-ids. Give only one of them.")
    return list(gpu_ids)


def _require_torch_cuda(highest_id: int) -> None:
    import torch

    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
    elif not torch.cuda.is_available() or highest_id >= torch.cuda.device_count():
        cause = (
            f"torch (CUDA {torch.version.cuda}) cannot use it, often for too old a driver. Run `pyrl doctor`"
        )
    else:
        return
    raise InputError(f"This machine has GPU {highest_id}, but {cause}, or pass --device cpu.")


def _named_gpus(ids: Sequence[int], visible: Sequence[Gpu], flag: str) -> list[Gpu]:
    if wrong := [gpu_id for gpu_id in ids if gpu_id >= len(visible)]:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "this machine has" if mask is None else f"CUDA_VISIBLE_DEVICES={mask!r} leaves"
        raise InputError(
            f"{flag} asks for GPU {_spaced(wrong)}, but {cause} {len(visible)} visible. "
            "Ids count the visible GPUs from 0. Name others, or pass --device cpu."
        )
    return [visible[gpu_id] for gpu_id in ids]


def _spaced(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids))


def _describe(handle: object) -> tuple[Gpu, int | None]:
    """The GPU, with as much as its driver tells, and its PCI bus number."""
    gpu, bus = Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)), None
    with contextlib.suppress(pynvml.NVMLError):
        gpu = replace(gpu, memory=int(pynvml.nvmlDeviceGetMemoryInfo(handle).total))
    with contextlib.suppress(pynvml.NVMLError, OSError):
        bus = (pci := pynvml.nvmlDeviceGetPciInfo(handle)).bus
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        gpu = replace(gpu, numa_node=int(Path("/sys/bus/pci/devices", address, "numa_node").read_text()))
    return gpu, bus
