"""Which cards this job may use, and which of them each rank gets."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pynvml

from pyrl.errors import InputError

DeviceChoice = Literal["auto", "cpu", "cuda"]
MAX_RANKS = 1024


@dataclass(frozen=True)
class Card:
    # How CUDA_VISIBLE_DEVICES names it: a UUID where known, which no ordering can confuse.
    token: str
    name: str = ""
    memory: int = 0
    # Another GPU of this machine has the same PCI bus number, in another domain or slot.
    shares_bus: bool = False
    numa_node: int = 0


@dataclass(frozen=True)
class Placement:
    """One rank's cards. `gpu_id` indexes the visible cards, and is None on the CPU."""

    gpu_id: int | None = None
    card: Card | None = None
    sim_cards: tuple[Card, ...] = ()

    @property
    def device(self) -> str:
        return "cpu" if self.gpu_id is None else f"cuda:{self.gpu_id}"


def installed_cards() -> list[Card]:
    """The machine's NVIDIA cards in the order of nvidia-smi. Asking NVML takes no memory on them."""
    found = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            # The count includes GPUs that this job may not open, which CUDA leaves out too.
            with contextlib.suppress(pynvml.NVMLError):
                found.append(_describe(pynvml.nvmlDeviceGetHandleByIndex(index)))
    buses = [bus for _, bus in found]
    cards = [replace(card, shares_bus=bus is not None and buses.count(bus) > 1) for card, bus in found]
    # A broken or absent NVML must not pass a GPU machine off as one without.
    return cards or [Card(str(index)) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def visible_cards(installed: Sequence[Card], environment: Mapping[str, str] = os.environ) -> list[Card]:
    """As CUDA reads the mask: indices or the start of a UUID, up to the first entry that is neither."""
    if "CUDA_VISIBLE_DEVICES" not in environment or not installed:
        return list(installed)
    visible = []
    for entry in environment["CUDA_VISIBLE_DEVICES"].replace(" ", "").split(","):
        matches = [card for card in installed if entry.startswith("GPU-") and card.token.startswith(entry)]
        if entry.isdecimal() and int(entry) < len(installed):
            visible.append(installed[int(entry)])
        elif len(matches) == 1:
            visible.append(matches[0])
        elif entry.startswith("GPU-") and installed[0].token.isdecimal():
            # Without NVML there is no list of UUIDs to check it against.
            visible.append(Card(entry))
        elif entry.startswith("MIG-"):
            visible.append(Card(entry, "MIG instance"))
        else:
            break
    return visible


@dataclass(frozen=True)
class DeviceRequest:
    gpu_ids: Sequence[int] | None = None
    num_gpus: int | None = None
    sim_gpu_ids: Sequence[int] | None = None
    device: DeviceChoice = "auto"

    def learner_ids(self) -> list[int] | None:
        """None where the user named no GPU."""
        if self.num_gpus is not None and not 0 <= self.num_gpus <= MAX_RANKS:
            raise InputError(f"--num-gpus is {self.num_gpus}, but must be from 0 to {MAX_RANKS}.")
        for flag, ids in (("--gpu-ids", self.gpu_ids), ("--sim-gpu-ids", self.sim_gpu_ids)):
            if ids and (min(ids) < 0 or len(ids) > MAX_RANKS):
                raise InputError(f"{flag} takes at most {MAX_RANKS} ids, which count from 0.")
        if not self.gpu_ids:
            return list(range(self.num_gpus)) if self.num_gpus else None
        if len(set(self.gpu_ids)) < len(self.gpu_ids):
            raise InputError(f"--gpu-ids {_spaced(self.gpu_ids)} repeats a card. Each rank needs its own.")
        if self.num_gpus not in (None, len(self.gpu_ids)):
            raise InputError(f"--num-gpus {self.num_gpus} disagrees with --gpu-ids. Give only one of them.")
        return list(self.gpu_ids)


def place_ranks(
    request: DeviceRequest, installed: Sequence[Card], visible: Sequence[Card], ranks: int | None = None
) -> list[Placement]:
    """The ranks of this machine. Under torchrun, `ranks` says how many there are."""
    named = request.learner_ids()
    if named and ranks not in (None, len(named)):
        raise InputError(f"torchrun starts {ranks} ranks on this machine, but {len(named)} GPUs are named.")
    ids = named or list(range(ranks or 1))
    if request.device == "cuda" and not installed:
        raise InputError("--device cuda was given, but this machine has no NVIDIA device. Run `pyrl doctor`.")
    if not installed:
        return [Placement() for _ in ids]
    wants_gpu = request.device == "cuda" or named or (visible and request.num_gpus != 0)
    cards = _cards(ids, visible, "--gpu-ids") if wants_gpu and request.device != "cpu" else []
    sim_cards = _cards(request.sim_gpu_ids or (), visible, "--sim-gpu-ids")
    placements = []
    for rank, gpu_id in enumerate(ids):
        own = cards[rank : rank + 1]
        # Lists of equal length pair up, as in ManiSkill2-Learn. Otherwise all ranks share all the cards.
        dealt = (sim_cards[rank : rank + 1] if len(sim_cards) == len(ids) else sim_cards) or own
        # Each rank starts at another card, so that a few simulators each still load them all evenly.
        dealt = [dealt[(rank + index) % len(dealt)] for index in range(len(dealt))]
        placements.append(
            Placement(gpu_id, own[0], tuple(dealt)) if own else Placement(sim_cards=tuple(dealt))
        )
    return placements


def _cards(ids: Sequence[int], visible: Sequence[Card], flag: str) -> list[Card]:
    if wrong := [gpu_id for gpu_id in ids if gpu_id >= len(visible)]:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "this machine has" if mask is None else f"CUDA_VISIBLE_DEVICES={mask!r} leaves"
        raise InputError(
            f"{flag} asks for GPU {_spaced(wrong)}, but {cause} {len(visible)} visible. "
            "Ids count the visible cards from 0. Name others, or pass --device cpu."
        )
    return [visible[gpu_id] for gpu_id in ids]


def _spaced(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids))


def _describe(handle: object) -> tuple[Card, int | None]:
    """The GPU, with as much as its driver tells, and its PCI bus number."""
    card, bus = Card(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)), None
    with contextlib.suppress(pynvml.NVMLError):
        card = replace(card, memory=int(pynvml.nvmlDeviceGetMemoryInfo(handle).total))
    with contextlib.suppress(pynvml.NVMLError, OSError):
        bus = (pci := pynvml.nvmlDeviceGetPciInfo(handle)).bus
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        card = replace(card, numa_node=int(Path("/sys/bus/pci/devices", address, "numa_node").read_text()))
    return card, bus
