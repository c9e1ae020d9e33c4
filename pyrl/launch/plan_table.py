"""The table that tells the user which numbers multiply."""

from collections.abc import Sequence

from pyrl.engine.recipe import Recipe
from pyrl.engine.sizes import Plan


def plan_table(recipe: Recipe, plan: Plan) -> str:
    ranks, totals, train, scale = plan.ranks, plan.totals, recipe.train, recipe.scale
    sizes, schedule = (
        f"{written.replace('_', ' ').replace('gpu', 'GPU')}" for written in (scale.sizes, scale.schedule)
    )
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
    if recipe.evaluation is not None:
        rows.append(("eval_cfg.num", "total", "", f"{recipe.evaluation.num:,}"))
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
