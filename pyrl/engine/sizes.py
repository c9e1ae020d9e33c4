"""The sizes of a run: what each rank does, and the totals that every step count refers to."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class RankPlan:
    device: str
    num_procs: int
    n_steps: int
    batch_size: int
    # Rows of an off-policy replay buffer.
    capacity: int = 0
    cores: int = 1
    # Cards as CUDA_VISIBLE_DEVICES names them.
    gpu: str | None = None
    sim_gpus: tuple[str, ...] = ()
    # Instances of a batched env, which takes the place of the processes.
    num_envs: int = 0


@dataclass(frozen=True)
class Totals:
    num_procs: int
    n_steps: int
    batch_size: int
    total_steps: int
    n_eval: int | None
    n_checkpoint: int | None
    warm_steps: int = 0
    num_envs: int = 0


@dataclass(frozen=True)
class Plan:
    ranks: tuple[RankPlan, ...]
    totals: Totals
    # What the written schedule was multiplied by. A resumed run keeps it on any number of GPUs.
    schedule_factor: int = 1
    notes: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    def to_dict(self) -> dict[str, Any]:
        return {"world_size": self.world_size, **asdict(self)}

    def next_collection(self, steps_left: int) -> Sequence[int]:
        """Each rank's steps in the next collection, such that the run ends exactly at its total."""
        # A remainder too small to give every rank a step joins the collection before it.
        if steps_left - self.totals.n_steps < self.world_size:
            return split(steps_left, self.world_size)
        # A small remainder would get all the epochs of a full one, so the last two collections share it.
        if steps_left < 1.25 * self.totals.n_steps:
            return split(steps_left - steps_left // 2, self.world_size)
        return [rank.n_steps for rank in self.ranks]


def split(total: int, parts: int) -> list[int]:
    """Shares that differ by at most one and add up to `total`."""
    return [total // parts + (index < total % parts) for index in range(parts)]


def reaches_multiple(before: int, after: int, period: int | None) -> bool:
    return period is not None and after // period > before // period


def learner_threads(cores: int) -> int:
    """OMP_NUM_THREADS caps it, unless torchrun set that by itself."""
    cap = os.environ.get("OMP_NUM_THREADS", "")
    is_torchrun_default = cap == "1" and "TORCHELASTIC_RUN_ID" in os.environ
    return max(1, min(cores, int(cap))) if cap.isdecimal() and not is_torchrun_default else cores
