"""Names what holds a run back, and the setting that changes it."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyrl.engine.hooks.base import Hook, RunInfo
from pyrl.engine.metrics import PHASES, Row
from pyrl.engine.plan import Plan, RankPlan, learner_threads
from pyrl.sim.vulkan.measured import measured_speeds

logger = logging.getLogger(__name__)

# The first iteration holds one-off work, such as the critic's warm-up.
_ITERATION_TO_DIAGNOSE = 2
_CROWDED_PERCENT = 30
_GROUPS = {
    "the simulators": ("physics", "camera", "slowest_simulator"),
    "reading demonstrations": ("demo_wait",),
    "the learner": ("update", "acting"),
    "the all-reduce between ranks": ("all_reduce",),
}


class Diagnosis(Hook):
    """Logs the bottleneck of an early iteration, and at the end that of the whole run."""

    def __init__(self, plan: Plan, renders_on_gpu: bool) -> None:
        self._totals = plan.totals
        self._rank = plan.ranks[0] if renders_on_gpu else replace(plan.ranks[0], sim_gpus=())
        self._seconds: dict[str, float] = {}
        self._learning_iterations, self._others_percent = 0, 0.0

    def before_run(self, run: RunInfo) -> None:
        self._step = run.step

    def after_iteration(self, step: int, metrics: Row) -> None:
        before, self._step, self._others_percent = self._step, step, metrics["load/cpu_others_percent"]
        if step == before:
            return
        seconds = {phase: metrics[f"time/{phase}"] for phase in PHASES}
        self._seconds = {phase: self._seconds.get(phase, 0.0) + seconds[phase] for phase in PHASES}
        self._learning_iterations += step > self._totals.warm_steps
        if self._learning_iterations == _ITERATION_TO_DIAGNOSE and step < self._totals.total_steps:
            logger.info("%s", diagnose(seconds, self._rank, self._others_percent))

    def after_run(self, result: Any) -> None:
        if self._seconds:
            logger.info("%s", diagnose(self._seconds, self._rank, self._others_percent))

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seconds = state["seconds"]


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
        return "Raise rollout_cfg.num_envs, with train_cfg.n_steps, until the GPU is full; then add GPUs."
    if phase in ("physics", "camera") and rank.num_procs < rank.cores:
        cap = " Under Vulkan, rollout_cfg.max_procs_per_gpu caps that." if rank.sim_gpus else ""
        return (
            f"Only {rank.num_procs} of a rank's {rank.cores} cores simulate: "
            f"set rollout_cfg.num_procs='auto'.{cap or ' More GPUs will not help.'}"
        )
    if phase == "camera" and rank.sim_gpus:
        other = "try env_cfg.camera_backend='embree'; `make gpu-check` measures both"
        if speeds := measured_speeds():
            other = f"set env_cfg.camera_backend='embree', {speeds[0] / speeds[1]:.1f} times as fast here"
            other = (
                other if speeds[0] > speeds[1] else "use smaller images, since Embree measured slower here"
            )
        return (
            f"Most of it is rendering: give it GPUs of its own with --sim-gpu-ids, or {other}. More GPUs for "
            "the learner will not help."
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
