"""A ManiSkill3 task on its GPU backend, as a `VecEnv`."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pyrl.errors import InputError
from pyrl.sim.maniskill3.backend import uses_gpu_renderer
from pyrl.sim.maniskill3.observing import Observer
from pyrl.sim.maniskill3.simulator import vector
from pyrl.sim.maniskill3.task import TaskPlan, build_task, load_gpu_physics, own_renderer, plan_task
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.episodes import InfoKeys
from pyrl.sim.vec.torch_env import TorchVecEnv
from pyrl.sim.vulkan.choice import visible_gpu
from pyrl.spaces import EnvSpec

logger = logging.getLogger(__name__)


class ManiSkill3VecEnv(TorchVecEnv):
    """Without a GPU it has one instance, which is all that ManiSkill3's CPU backend allows."""

    def __init__(
        self, settings: EnvSettings, num_envs: int, device: torch.device, info_keys: InfoKeys
    ) -> None:
        plan = plan_task(settings)
        backends = backend_arguments(plan, num_envs, device)
        if device.type == "cuda":
            load_gpu_physics()
        with _without_display():
            self._task = task = build_task(plan, **backends)
        self._observer = Observer(task, plan, settings)
        self._needs_own_objects = plan.varies_its_objects
        # Its own resets would copy every camera's pictures, and know nothing of env_cfg's episode rules.
        super().__init__(vector.ManiSkillVectorEnv(task, auto_reset=False), settings, device, info_keys)
        if self.num_envs != num_envs:
            logger.warning(
                "Without a GPU, %s has %d instance(s) in a rank, not the %s of rollout_cfg.num_envs. To use "
                "every core, set env_cfg.sim_backend='cpu' and rollout_cfg.num_procs='auto'.",
                *(settings.env_name, self.num_envs, f"{num_envs:,}"),
            )

    def _describe(self, horizon: int | None) -> EnvSpec:
        return self._settings.recorded_in(self._observer.describe())

    def _reset_all(self, seed: int) -> dict[str, Tensor]:
        self._observer.seed(seed)
        if not self._needs_own_objects:
            return super()._reset_all(seed)
        # The constructor builds from fixed seeds, which gives every rank of every run the same objects.
        self._needs_own_objects = False
        with _without_display():
            raw, _ = self.batch.reset(seed=seed, options={"reconfigure": True})
        return self._observe(raw, None)

    def _reset_some(self, envs: Tensor) -> dict[str, Tensor]:
        # ManiSkill3 3.0.1 resets the controllers' targets in every instance, not only in those named.
        before = _cloned(self._task.agent.get_controller_state())
        obs = super()._reset_some(envs)
        if before:
            agent = self._task.agent
            agent.set_controller_state(_with_rows(before, agent.get_controller_state(), envs))
        return obs

    def _observe(self, raw: Any, envs: Tensor | None) -> dict[str, Tensor]:
        before = self._observer.camera_seconds
        obs = self._observer.observe(raw, envs)
        self._camera_seconds += self._observer.camera_seconds - before
        return obs


def backend_arguments(plan: TaskPlan, num_envs: int, device: torch.device) -> dict[str, Any]:
    if device.type != "cuda":
        return {"num_envs": 1, "sim_backend": "physx_cpu", "render_backend": own_renderer(plan)}
    on_gpu = uses_gpu_renderer(visible_gpu(), plan.arguments.get("render_backend"))
    if plan.is_visual and not on_gpu:
        raise InputError(
            f"env_cfg.obs_mode is {plan.obs_mode!r} with sim_backend='gpu', which needs the GPU's Vulkan "
            "driver, but a software one is in use, or env_cfg.render_backend turns it off. "
            "Run `pyrl doctor`, or use obs_mode='state'."
        )
    # A rank sees every GPU of the job, and without an index ManiSkill3 takes the first.
    gpu = device.index or 0
    return {
        "num_envs": num_envs,
        "sim_backend": f"physx_cuda:{gpu}",
        "render_backend": f"sapien_cuda:{gpu}" if on_gpu else "none",
        # Some tasks rebuild their scene at every reset, which a partial reset cannot do.
        "reconfiguration_freq": 0,
    }


@contextmanager
def _without_display() -> Iterator[None]:
    """With a display, Vulkan starts only on the GPU that drives it."""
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
