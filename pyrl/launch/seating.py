"""Gives each rank its cards and its share of the cores."""

import logging
import os
from dataclasses import dataclass

from pyrl.engine.sizes import split
from pyrl.errors import InputError
from pyrl.launch.cores import usable_cores
from pyrl.launch.devices import DeviceRequest, Placement, installed_cards, place_ranks, visible_cards
from pyrl.launch.options import RunOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seat:
    """What one rank has to work with."""

    device: str = "cpu"
    cores: int = 1
    gpu: str | None = None
    sim_gpus: tuple[str, ...] = ()


def under_torchrun() -> bool:
    return all(
        name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    )


def local_placements(options: RunOptions) -> list[Placement]:
    """The ranks on this machine."""
    request = DeviceRequest(options.gpu_ids, options.num_gpus, options.sim_gpu_ids, options.device)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if under_torchrun() else None
    installed = installed_cards()
    placements = place_ranks(request, installed, visible_cards(installed), ranks)
    if not installed and options.device == "auto" and (request.learner_ids() or options.sim_gpu_ids):
        rule = "!" * 78
        logger.warning(
            "\n%s\n  NO GPU: this machine has no NVIDIA device, so the %d rank(s) run on the CPU.\n"
            "  --device cpu asks for this without the warning; --device cuda forbids it.\n%s",
            *(rule, len(placements), rule),
        )
    if any(placement.card for placement in placements):
        _require_torch_cuda(max(placement.gpu_id or 0 for placement in placements))
    return placements


def global_rank() -> int:
    return int(os.environ["RANK"]) if under_torchrun() else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if under_torchrun() else 0


def local_seats(placements: list[Placement]) -> list[Seat]:
    cores = split(usable_cores(), len(placements))
    return [
        Seat(p.device, max(1, share), p.card.token if p.card else None, tuple(c.token for c in p.sim_cards))
        for p, share in zip(placements, cores, strict=True)
    ]


def keep_to_own_cores(index: int, local_ranks: int) -> None:
    """Simulators inherit this, so ranks do not take one another's cores."""
    allowed = sorted(os.sched_getaffinity(0))
    if 1 < local_ranks <= len(allowed):
        shares = split(len(allowed), local_ranks)
        first = sum(shares[:index])
        os.sched_setaffinity(0, allowed[first : first + shares[index]])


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
