"""A ManiSkill3 task on its GPU backend, as a `BatchedEnv`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pyrl.errors import InputError
from pyrl.sim.maniskill3.building import build_task, load_gpu_physics, own_renderer
from pyrl.sim.maniskill3.observing import Observer
from pyrl.sim.maniskill3.options import TaskPlan, plan_task
from pyrl.sim.maniskill3.simulator import vector
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.batched_env import BatchedEnv
from pyrl.sim.vulkan.choice import draws_on_card, is_off_gpu, visible_gpu


class ManiSkill3Batch(BatchedEnv):
    """Off a card it has one instance, which is all that ManiSkill3's CPU backend allows."""

    def __init__(self, settings: EnvSettings, num_envs: int, device: torch.device) -> None:
        plan = plan_task(settings)
        backends = backend_arguments(plan, num_envs, device)
        if device.type == "cuda":
            load_gpu_physics()
        with _without_display():
            self._task = task = build_task(plan, **backends)
        # Its own resets would copy every camera's pictures, and know nothing of env_cfg's episode rules.
        super().__init__(vector.ManiSkillVectorEnv(task, auto_reset=False), device)
        self._observer = Observer(task, plan, settings)
        self.spec = settings.recorded_in(self._observer.describe())
        self._needs_own_objects = plan.varies_its_objects

    @property
    def camera_seconds(self) -> float:
        return self._observer.camera_seconds

    def reset(self, seed: int) -> dict[str, Tensor]:
        self._observer.seed(seed)
        if not self._needs_own_objects:
            return super().reset(seed)
        # The constructor builds from fixed seeds, which gives every rank of every run the same objects.
        self._needs_own_objects = False
        with _without_display():
            raw, _ = self.vector.reset(seed=seed, options={"reconfigure": True})
        return self._observe(raw, None)

    def restart(self, rows: Tensor) -> dict[str, Tensor]:
        # ManiSkill3 3.0.1 resets the controllers' targets in every instance, not only in those named.
        before = _cloned(self._task.agent.get_controller_state())
        obs = super().restart(rows)
        if before:
            agent = self._task.agent
            agent.set_controller_state(_with_rows(before, agent.get_controller_state(), rows))
        return obs

    def _observe(self, raw: Any, rows: Tensor | None) -> dict[str, Tensor]:
        return self._observer.observe(raw, rows)


def backend_arguments(plan: TaskPlan, num_envs: int, device: torch.device) -> dict[str, Any]:
    if device.type != "cuda":
        return {"num_envs": 1, "sim_backend": "physx_cpu", "render_backend": own_renderer(plan)}
    on_card = draws_on_card(visible_gpu()) and not is_off_gpu(plan.arguments.get("render_backend"))
    if plan.is_visual and not on_card:
        raise InputError(
            f"env_cfg.obs_mode is {plan.obs_mode!r} with sim_backend='gpu', which needs the card's Vulkan "
            "driver, but a software one is in use, or env_cfg.render_backend turns it off. "
            "Run `pyrl doctor`, or use obs_mode='state'."
        )
    # A rank sees every card of the job, and without an index ManiSkill3 takes the first.
    card = device.index or 0
    return {
        "num_envs": num_envs,
        "sim_backend": f"physx_cuda:{card}",
        "render_backend": f"sapien_cuda:{card}" if on_card else "none",
        # Some tasks rebuild their scene at every reset, which a partial reset cannot do.
        "reconfiguration_freq": 0,
    }


@contextmanager
def _without_display() -> Iterator[None]:
    """With a display, Vulkan starts only on the card that drives it."""
    display = os.environ.pop("DISPLAY", None)
    try:
        yield
    finally:
        if display is not None:
            os.environ["DISPLAY"] = display


def _cloned(state: Any) -> Any:
    return (
        {key: _cloned(part) for key, part in state.items()} if isinstance(state, Mapping) else state.clone()
    )


def _with_rows(old: Any, new: Any, rows: Tensor) -> Any:
    if isinstance(old, Mapping):
        return {key: _with_rows(part, new[key], rows) for key, part in old.items()}
    return old.index_copy(0, rows, new.index_select(0, rows))
