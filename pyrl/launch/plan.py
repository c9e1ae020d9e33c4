"""Turns the sizes of a config into a plan. A pure function of the config, the devices and the cores."""

from collections.abc import Sequence

from pyrl.engine.recipe import Recipe
from pyrl.engine.sizes import Plan, RankPlan, Totals, split
from pyrl.errors import Problems
from pyrl.launch.seating import Seat

MAX_PROCS_PER_RANK = 1024
_DEFAULT_WARM_STEPS = 10_000


def make_plan(recipe: Recipe, seats: Sequence[Seat], schedule_factor: int | None = None) -> Plan:
    world, train, problems = len(seats), recipe.train, Problems()
    per_gpu = recipe.scale.sizes == "per_gpu"

    def shares(written: int, key: str) -> list[int]:
        if not per_gpu and written < world:
            problems.add(
                f"{key} is {written} in total, which leaves some of the {world} ranks none. Raise it."
            )
        return [written] * world if per_gpu else split(written, world)

    num_procs = num_envs = n_steps = capacities = [0] * world
    if recipe.regime != "offline" and recipe.rollout is not None:
        written = recipe.rollout.num_procs
        if recipe.is_batched:
            num_envs = shares(recipe.rollout.num_envs, "rollout_cfg.num_envs")
        else:
            fitting = [min(seat.cores, seat.max_procs or seat.cores) for seat in seats]
            num_procs = fitting if written == "auto" else shares(written, "rollout_cfg.num_procs")
        n_steps = shares(train.n_steps, "train_cfg.n_steps")
    if recipe.regime == "off_policy" and recipe.replay is not None:
        capacities = shares(recipe.replay.capacity, "replay_cfg.capacity")
    if isinstance(recipe.batch_size, int):
        batch_sizes = shares(recipe.batch_size, "agent_cfg.batch_size")
    elif len(batch_sizes := recipe.batch_size) != world:
        problems.add(
            f"agent_cfg.batch_size lists {len(batch_sizes)} sizes for {world} ranks. Give one number."
        )
    problems.raise_if_any()

    # Every rank takes each offline step, so more of them make a step larger, and must not add steps.
    fresh_factor = 1 if recipe.regime == "offline" else world
    factor = (schedule_factor or fresh_factor) if recipe.scale.schedule == "per_gpu" else 1
    warm_steps = _DEFAULT_WARM_STEPS if train.warm_steps is None else train.warm_steps
    totals = Totals(
        num_procs=sum(num_procs),
        n_steps=sum(n_steps),
        batch_size=sum(batch_sizes),
        total_steps=train.total_steps * factor + train.resume_steps,
        n_eval=_period(train.n_eval, factor),
        n_checkpoint=_period(train.n_checkpoint, factor),
        warm_steps=warm_steps * (world if per_gpu else 1) if recipe.regime == "off_policy" else 0,
        num_envs=sum(num_envs),
    )
    ranks = tuple(
        RankPlan(seat.device, procs, steps, batch, capacity, seat.cores, seat.gpu, seat.sim_gpus, envs)
        for seat, procs, steps, batch, capacity, envs in zip(
            seats, num_procs, n_steps, batch_sizes, capacities, num_envs, strict=True
        )
    )
    return Plan(ranks, totals, factor, tuple(_notes(recipe, ranks, totals, seats[0].max_procs)))


def _period(written: int | None, factor: int) -> int | None:
    return written * factor if written is not None and written > 0 else None


def check_sizes_fit(recipe: Recipe, plan: Plan) -> None:
    ranks, totals, problems = plan.ranks, plan.totals, Problems()
    if recipe.regime == "on_policy" and totals.batch_size > totals.n_steps:
        problems.add(
            f"agent_cfg.batch_size ({totals.batch_size:,} in total) exceeds train_cfg.n_steps "
            f"({totals.n_steps:,} in total), the samples of one update. Lower the first or raise the second."
        )
    if recipe.regime != "offline" and totals.total_steps < len(ranks):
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


def _notes(recipe: Recipe, ranks: Sequence[RankPlan], totals: Totals, max_procs: int | None) -> list[str]:
    notes = []
    capacity = recipe.replay.capacity if recipe.replay else -1
    if recipe.regime == "on_policy" and capacity not in (-1, recipe.train.n_steps):
        notes.append(
            f"replay_cfg.capacity ({capacity:,}) differs from train_cfg.n_steps ({recipe.train.n_steps:,}). "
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
    if any(rank.num_envs and rank.sim_gpus not in ((), (rank.gpu,)) for rank in ranks):
        notes.append("A batched env lives on its rank's own device, so --sim-gpu-ids moves only evaluation.")
    if totals.n_steps > totals.total_steps:
        notes.append(f"The run ends at {totals.total_steps:,} steps, before a full train_cfg.n_steps.")
    return notes
