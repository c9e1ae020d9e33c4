"""The sizes of a run: what each rank does, and the totals that every step count refers to."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from pyrl.errors import Problems

if TYPE_CHECKING:
    from pyrl.engine.config import RunConfig

MAX_PROCS_PER_RANK = 1024
_DEFAULT_WARM_STEPS = 10_000


@dataclass(frozen=True)
class RankPlan:
    """The launcher gives the device, the cores and the GPUs. `make_plan` adds the sizes."""

    device: str = "cpu"
    num_procs: int = 0
    n_steps: int = 0
    batch_size: int = 0
    # Transitions in an off-policy replay buffer.
    capacity: int = 0
    cores: int = 1
    # GPUs as CUDA_VISIBLE_DEVICES names them.
    gpu: str | None = None
    sim_gpus: tuple[str, ...] = ()
    # Instances of a batched env, which takes the place of the processes.
    num_envs: int = 0
    # The simulator processes that fit on `sim_gpus`, if they render there.
    max_procs: int | None = None

    def count_envs(self, config: "RunConfig") -> int:
        return self.num_envs or self.num_procs * (config.rollout.envs_per_proc if config.rollout else 0)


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


def make_plan(config: "RunConfig", ranks: Sequence[RankPlan], schedule_factor: int | None = None) -> Plan:
    """A pure function of the config, the devices and the cores."""
    world, train, problems = len(ranks), config.train, Problems()
    per_gpu = config.scale.sizes == "per_gpu"

    def shares(written: int, key: str) -> list[int]:
        if not per_gpu and written < world:
            problems.add(
                f"{key} is {written} in total, which leaves some of the {world} ranks none. Raise it."
            )
        return [written] * world if per_gpu else split(written, world)

    num_procs = num_envs = n_steps = capacities = [0] * world
    if config.runner != "offline" and config.rollout is not None:
        written, n_steps = config.rollout.num_procs, shares(train.n_steps, "train_cfg.n_steps")
        if config.is_batched:
            num_envs = shares(config.rollout.num_envs, "rollout_cfg.num_envs")
        else:
            # A collection steps only as many envs as it has steps.
            fitting = [
                min(rank.cores, rank.max_procs or rank.cores, math.ceil(steps / config.rollout.envs_per_proc))
                for rank, steps in zip(ranks, n_steps, strict=True)
            ]
            num_procs = fitting if written == "auto" else shares(written, "rollout_cfg.num_procs")
    if config.runner == "off_policy" and config.replay is not None:
        capacities = shares(config.replay.capacity, "replay_cfg.capacity")
    if isinstance(config.batch_size, int):
        batch_sizes = shares(config.batch_size, "agent_cfg.batch_size")
    elif len(batch_sizes := config.batch_size) != world:
        problems.add(
            f"agent_cfg.batch_size lists {len(batch_sizes)} sizes for {world} ranks. Give one number."
        )
    problems.raise_if_any()

    # Every rank takes each offline step, so more of them make a step larger, and must not add steps.
    fresh_factor = 1 if config.runner == "offline" else world
    factor = (schedule_factor or fresh_factor) if config.scale.schedule == "per_gpu" else 1
    warm_steps = _DEFAULT_WARM_STEPS if train.warm_steps is None else train.warm_steps
    totals = Totals(
        num_procs=sum(num_procs),
        n_steps=sum(n_steps),
        batch_size=sum(batch_sizes),
        total_steps=train.total_steps * factor + train.resume_steps,
        n_eval=_period(train.n_eval, factor),
        n_checkpoint=_period(train.n_checkpoint, factor),
        warm_steps=warm_steps * (world if per_gpu else 1) if config.runner == "off_policy" else 0,
        num_envs=sum(num_envs),
    )
    ranks = tuple(
        replace(rank, num_procs=procs, n_steps=steps, batch_size=batch, capacity=capacity, num_envs=envs)
        for rank, procs, steps, batch, capacity, envs in zip(
            ranks, num_procs, n_steps, batch_sizes, capacities, num_envs, strict=True
        )
    )
    return Plan(ranks, totals, factor, tuple(_notes(config, ranks, totals)))


def _period(written: int | None, factor: int) -> int | None:
    return written * factor if written is not None and written > 0 else None


def check_sizes_fit(config: "RunConfig", plan: Plan) -> None:
    ranks, totals, problems = plan.ranks, plan.totals, Problems()
    if config.runner == "on_policy" and totals.batch_size > totals.n_steps:
        problems.add(
            f"agent_cfg.batch_size ({totals.batch_size:,} in total) exceeds train_cfg.n_steps "
            f"({totals.n_steps:,} in total), the samples of one update. Lower the first or raise the second."
        )
    if config.runner != "offline" and totals.total_steps < len(ranks):
        problems.add(
            f"train_cfg.total_steps is {totals.total_steps}, less than a step for each rank. Raise it."
        )
    if totals.warm_steps >= totals.total_steps:
        problems.add(
            f"train_cfg.warm_steps ({totals.warm_steps:,} in total) uses up train_cfg.total_steps "
            f"({totals.total_steps:,}), so nothing would be learned. Lower the first or raise the second."
        )
    if totals.num_envs > totals.n_steps:
        problems.add(
            f"rollout_cfg.num_envs ({totals.num_envs:,} in total) exceeds train_cfg.n_steps "
            f"({totals.n_steps:,} in total), but all instances step together. Make n_steps a multiple of it."
        )
    if max(rank.num_procs for rank in ranks) > MAX_PROCS_PER_RANK:
        problems.add(f"rollout_cfg.num_procs is over the limit of {MAX_PROCS_PER_RANK} a rank. Try 'auto'.")
    problems.raise_if_any()


def _notes(config: "RunConfig", ranks: Sequence[RankPlan], totals: Totals) -> list[str]:
    notes, max_procs = [], ranks[0].max_procs
    capacity = config.replay.capacity if config.replay else -1
    if config.runner == "on_policy" and capacity not in (-1, config.train.n_steps):
        notes.append(
            f"replay_cfg.capacity ({capacity:,}) differs from train_cfg.n_steps ({config.train.n_steps:,}). "
            "An on-policy update uses exactly the steps collected for it, so n_steps decides."
        )
    if crowded := next((rank for rank in ranks if rank.num_procs > 2 * rank.cores), None):
        notes.append(
            f"A rank runs {crowded.num_procs} simulator processes on {crowded.cores} core(s), which costs "
            "memory and gains no speed. rollout_cfg.num_procs='auto' follows the cores."
        )
    if max_procs and ranks[0].num_procs > max_procs:
        notes.append(
            f"A rank renders with Vulkan in {ranks[0].num_procs} processes, so the driver may run out of "
            "memory or fences. rollout_cfg.num_procs='auto' keeps to rollout_cfg.max_procs_per_gpu."
        )
    elif max_procs and ranks[0].num_procs == max_procs < ranks[0].cores:
        notes.append(
            f"rollout_cfg.num_procs='auto' stops at {max_procs} processes on {ranks[0].cores} cores, since "
            "each renders with Vulkan. Add GPUs, or raise rollout_cfg.max_procs_per_gpu."
        )
    if (first := ranks[0]).num_procs and (rollout := config.rollout):
        busy = math.ceil(first.n_steps / rollout.envs_per_proc)
        if busy < (first.cores if rollout.num_procs == "auto" else first.num_procs):
            notes.append(
                f"A rank collects {first.n_steps} steps at a time, which keeps only {busy} simulator "
                "process(es) busy. To use more, lower rollout_cfg.envs_per_proc, or raise train_cfg.n_steps."
            )
    if any(rank.num_envs and rank.sim_gpus not in ((), (rank.gpu,)) for rank in ranks):
        notes.append("A batched env lives on its rank's own device, so --sim-gpu-ids moves only evaluation.")
    if totals.n_steps > totals.total_steps:
        notes.append(f"The run ends at {totals.total_steps:,} steps, before a full train_cfg.n_steps.")
    return notes


def plan_table(config: "RunConfig", plan: Plan) -> str:
    """Tells the user which numbers multiply."""
    ranks, totals, train, scale = plan.ranks, plan.totals, config.train, config.scale
    sizes, schedule = (written.replace("per_gpu", "per GPU") for written in (scale.sizes, scale.schedule))
    rows = [("", "Written as", "Per GPU", "Total")]
    for key, shares in (
        ("rollout_cfg.num_procs", [rank.num_procs for rank in ranks]),
        ("rollout_cfg.num_envs", [rank.num_envs for rank in ranks]),
        ("train_cfg.n_steps", [rank.n_steps for rank in ranks]),
        ("agent_cfg.batch_size", [rank.batch_size for rank in ranks]),
        ("replay_cfg.capacity", [rank.capacity for rank in ranks]),
    ):
        if sum(shares):
            rows.append((key, sizes, _span(shares), f"{sum(shares):,}"))
    for key in ("total_steps", "n_eval", "n_checkpoint"):
        if total := getattr(totals, key):
            written = f"{getattr(train, key):,}" if scale.schedule == "per_gpu" else ""
            rows.append((f"train_cfg.{key}", schedule, written, f"{total:,}"))
    if config.evaluation is not None:
        rows.append(("eval_cfg.num", "total", "", f"{config.evaluation.num:,}"))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [f"{a:<{widths[0]}}  {b:<{widths[1]}}  {c:>{widths[2]}}  {d:>{widths[3]}}" for a, b, c, d in rows]
    places = [
        f"rank {index}: {rank.device}, {rank.cores} core(s)"
        + (f", simulators on {', '.join(rank.sim_gpus)}" if rank.sim_gpus else "")
        for index, rank in enumerate(ranks)
    ]
    return "\n".join([f"Plan for {plan.world_size} rank(s):", *(f"  {line}" for line in (*lines, *places))])


def _span(shares: Sequence[int]) -> str:
    return f"{shares[0]:,}" if min(shares) == max(shares) else f"{min(shares):,} to {max(shares):,}"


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
