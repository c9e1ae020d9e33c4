"""Gives each rank its cards and its share of the cores."""

import logging
import os
import socket
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pyrl.engine.sizes import split
from pyrl.errors import InputError
from pyrl.launch.cores import cpu_shares, usable_cores
from pyrl.launch.devices import DeviceRequest, Placement, installed_cards, place_ranks, visible_cards
from pyrl.launch.options import RunOptions
from pyrl.sim.vec.setup import WorkerSetup

if TYPE_CHECKING:
    from pyrl.distributed import Group

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seat:
    """What one rank has to work with."""

    device: str = "cpu"
    cores: int = 1
    gpu: str | None = None
    sim_gpus: tuple[str, ...] = ()
    # The simulator processes that fit on those, if they render there with Vulkan.
    max_procs: int | None = None


def under_torchrun() -> bool:
    return all(
        name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    )


def count_local_ranks(group: "Group") -> int:
    """Of the ranks that torchrun or srun started, those on this machine. Only torchrun says how many."""
    if not os.environ["LOCAL_RANK"].isdecimal():
        raise InputError(f"LOCAL_RANK is {os.environ['LOCAL_RANK']!r}. Set it to a number, counted from 0.")
    places = group.gather((socket.gethostname(), local_rank()))
    seen = 1 + max(index for host, index in places if host == socket.gethostname())
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(stated) if stated.isdecimal() and int(stated) > local_rank() else seen


def local_placements(options: RunOptions, ranks: int | None = None) -> list[Placement]:
    """The ranks on this machine. Under torchrun, `ranks` says how many there are."""
    request = DeviceRequest(options.gpu_ids, options.num_gpus, options.sim_gpu_ids, options.device)
    installed = installed_cards()
    visible = visible_cards(installed)
    placements = place_ranks(request, installed, visible, ranks)
    mask, cause = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip(), None
    if not installed and (request.learner_ids() or options.sim_gpu_ids):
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
    if any(placement.card for placement in placements):
        _require_torch_cuda(max(placement.gpu_id or 0 for placement in placements))
    return placements


def global_rank() -> int:
    return int(os.environ["RANK"]) if under_torchrun() else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if under_torchrun() else 0


def with_all_sim_cards(placements: list[Placement]) -> Placement:
    """This rank with the GPUs of all, its own first, since recording and conversion use them all."""
    own = placements[local_rank()]
    cards = dict.fromkeys(card for placement in (own, *placements) for card in placement.sim_cards)
    return replace(own, sim_cards=tuple(cards))


def ranks_per_sim_card(placements: list[Placement]) -> int:
    return max(Counter(card for p in placements for card in p.sim_cards).values(), default=1)


def local_seats(placements: list[Placement], setup: WorkerSetup | None = None) -> list[Seat]:
    cores = [usable_cores()] * len(placements) if _has_own_cores() else split(usable_cores(), len(placements))
    seats = []
    for placement, share in zip(placements, cores, strict=True):
        gpu = placement.card.token if placement.card else None
        sim_gpus = tuple(c.token for c in placement.sim_cards)
        max_procs = setup.on_gpus(sim_gpus).max_procs() if setup else None
        seats.append(Seat(placement.device, max(1, share), gpu, sim_gpus, max_procs))
    return seats


def local_cpus(placements: list[Placement]) -> list[list[int]]:
    """Each rank's affinity. Simulators inherit it, so ranks do not take one another's cores."""
    if _has_own_cores():
        return cpu_shares([0]) * len(placements)
    return cpu_shares([p.card.numa_node if p.card else 0 for p in placements])


def _has_own_cores() -> bool:
    """Where each rank is a task of srun, SLURM has already divided the cores."""
    is_task = (
        os.environ.get("SLURM_NTASKS") == os.environ.get("WORLD_SIZE") and "SLURM_CPUS_PER_TASK" in os.environ
    )
    return under_torchrun() and is_task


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
