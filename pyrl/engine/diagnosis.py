"""Names what holds a run back, and the setting that changes it."""

from collections.abc import Mapping

from pyrl.engine.sizes import RankPlan, learner_threads

_CROWDED_PERCENT = 30
_GROUPS = {
    "the simulators": ("physics", "camera", "slowest_simulator"),
    "reading demonstrations": ("demo_wait",),
    "the learner": ("update", "acting"),
    "the all-reduce between ranks": ("all_reduce",),
}


def diagnose(seconds: Mapping[str, float], rank: RankPlan, others_percent: float = 0.0) -> str:
    """`others_percent` is the share of the rank's cores that other programs took."""
    shares = {name: sum(seconds.get(phase, 0.0) for phase in phases) for name, phases in _GROUPS.items()}
    name = max(shares, key=lambda group: shares[group])
    worst = max(_GROUPS[name], key=lambda phase: seconds.get(phase, 0.0))
    percent = 100 * shares[name] / (sum(shares.values()) or 1.0)
    verdict = f"Bottleneck: {name}, {percent:.0f}% of the training time."
    if others_percent > _CROWDED_PERCENT:
        verdict += f" Other programs took {others_percent:.0f}% of the run's cores."
        if worst == "update" and rank.device == "cpu" and learner_threads(rank.cores) > 1:
            verdict += " Threads then wait for one another, so OMP_NUM_THREADS=1 may be several times faster."
    verdict += f" {_remedy(worst, rank)}"
    if seconds.get("evaluation", 0.0) + seconds.get("checkpoint", 0.0) > sum(shares.values()):
        return f"{verdict} Evaluations and checkpoints took longer than training: see train_cfg.n_eval."
    return verdict


def _remedy(phase: str, rank: RankPlan) -> str:
    on_gpu = rank.device != "cpu"
    if rank.num_envs and phase in ("physics", "camera", "slowest_simulator", "acting"):
        if not on_gpu:
            return "The batched env runs on the CPU: give it a GPU (--gpu-ids 0)."
        return "Raise rollout_cfg.num_envs, with train_cfg.n_steps, until the card is full; then add GPUs."
    if phase in ("physics", "camera") and rank.num_procs < rank.cores:
        cap = " Under Vulkan, rollout_cfg.max_procs_per_gpu caps that." if rank.sim_gpus else ""
        return (
            f"Only {rank.num_procs} of a rank's {rank.cores} cores simulate: "
            f"set rollout_cfg.num_procs='auto'.{cap or ' More GPUs will not help.'}"
        )
    if phase == "camera" and rank.sim_gpus:
        return (
            "Most of it is rendering: give it cards of its own with --sim-gpu-ids, or try "
            "env_cfg.camera_backend='embree'. More GPUs for the learner will not help."
        )
    return {
        "physics": "Most of it is physics, on every core that a rank has. More GPUs will not help; "
        "more cores will, with rollout_cfg.num_procs='auto'.",
        "camera": "Most of it is the camera. More GPUs will not help; more cores will, with "
        "rollout_cfg.num_procs='auto', and so will a lower env_cfg.n_points or smaller images.",
        "slowest_simulator": "Most of it is waiting for the slowest one: raise rollout_cfg.envs_per_proc to "
        "even them out, and set rollout_cfg.num_procs='auto'. More GPUs will not help.",
        "demo_wait": "Raise agent_cfg.demo_replay_cfg.max_memory until they fit, or move the files to a "
        "faster disk. More GPUs will not help.",
        "update": "Most of it is the update: add GPUs to --gpu-ids, with scale_cfg.sizes='total'."
        if on_gpu
        else "Most of it is the update, on the CPU: a GPU (--gpu-ids 0) or more cores will help.",
        "acting": "Most of it is choosing actions, in small batches: raise rollout_cfg.envs_per_proc.",
        "all_reduce": "Raise agent_cfg.batch_size, or use fewer ranks. More GPUs will not help.",
    }[phase]
