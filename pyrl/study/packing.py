"""How many of a sweep's runs go at once, and which cores and GPUs each gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pyrl.errors import InputError
from pyrl.launch.cores import cpu_shares, usable_cores
from pyrl.launch.devices import installed_gpus, local_placements, place_ranks, visible_gpus
from pyrl.launch.options import RunOptions


@dataclass(frozen=True)
class Resources:
    """What the user asks for. None leaves the choice to `pack`."""

    jobs: int | None = None
    cores_per_run: int | None = None
    gpus_per_run: int = 1
    gpu_ids: Sequence[int] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"


@dataclass(frozen=True)
class Packing:
    jobs: int
    cores_per_run: int
    # The GPUs of each rank of a run, for as many runs as have GPUs of their own. Further runs share them.
    gpu_sets: Sequence[Sequence[int]]

    def cpus(self, slot: int) -> list[int]:
        every = cpu_shares([0])[0]
        return sorted(
            {every[(slot * self.cores_per_run + i) % len(every)] for i in range(self.cores_per_run)}
        )

    def gpus(self, slot: int) -> Sequence[int] | None:
        return self.gpu_sets[slot % len(self.gpu_sets)] if self.gpu_sets else None


def pack(runs: int, asked: Resources, cores: int | None = None) -> Packing:
    """Many small runs at once waste less than one large run after another, whose phases leave cores idle."""
    for flag in ("jobs", "cores_per_run", "gpus_per_run"):
        if (value := getattr(asked, flag)) is not None and not 1 <= value <= 4096:
            raise InputError(f"--{flag.replace('_', '-')} is {value}, but must be from 1 to 4096.")
    cores, ids, width = cores or usable_cores(), _gpu_ids(asked), asked.gpus_per_run
    if width > max(1, len(ids)):
        raise InputError(f"--gpus-per-run is {width}, but the sweep has {len(ids)} GPU(s). Lower it.")
    gpu_sets = [ids[first : first + width] for first in range(0, len(ids) - width + 1, width)]
    fitting = max(1, cores // (asked.cores_per_run or width))
    jobs = min(runs, asked.jobs or min(fitting, len(gpu_sets) or fitting))
    return Packing(jobs, asked.cores_per_run or max(1, cores // jobs), gpu_sets)


def _gpu_ids(asked: Resources) -> list[int]:
    installed = installed_gpus()
    visible = visible_gpus(installed)
    # These refuse wrong ids, and warn of absent GPUs, as `pyrl run` does. With a GPU, the first loads torch.
    options = RunOptions(gpu_ids=asked.gpu_ids, device=asked.device)
    local_placements(options) if not installed else place_ranks(options, installed, visible)
    return list(asked.gpu_ids or (range(len(visible)) if asked.device != "cpu" else ()))
