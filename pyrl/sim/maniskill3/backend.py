"""The back end for ManiSkill3's tasks."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pyrl.config.schema import Cfg
from pyrl.errors import InputError
from pyrl.registry import BACKENDS
from pyrl.sim.backend import Gpu
from pyrl.sim.env import Env, Step
from pyrl.sim.maniskill.backend import ManiSkillBackend
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.episodes import InfoKeys
from pyrl.sim.vulkan.choice import fall_back_to_software, has_gpu_driver, offer_bundled_driver
from pyrl.spaces import Array

if TYPE_CHECKING:
    import torch

    from pyrl.sim.retracing.scene import Scene
    from pyrl.sim.vec.base import VecEnv

logger = logging.getLogger(__name__)

VULKAN_ONLY = "env_cfg.camera_backend is 'embree', but ManiSkill3 renders with Vulkan only. Remove the key."


@BACKENDS.register_module()
class ManiSkill3Backend(ManiSkillBackend):
    package, adapter = "mani_skill", "pyrl.sim.maniskill3"
    process_bytes = 800e6

    def make_env(self, settings: EnvSettings) -> Env:
        from pyrl.sim.maniskill3.env import ManiSkill3Env

        return ManiSkill3Env(settings)

    def make_vec_env(
        self, settings: EnvSettings, num_envs: int, device: "torch.device", info_keys: InfoKeys
    ) -> "VecEnv":
        from pyrl.sim.maniskill3.vec_env import ManiSkill3VecEnv

        return ManiSkill3VecEnv(settings, num_envs, device, info_keys)

    def install_hint(self, env_name: str) -> str:
        if self.is_installed or not env_name.endswith("-v1"):
            return ""
        return (
            "If it is a ManiSkill3 task: that is not installed here; run `make setup-ms3` and use .venv-ms3, "
            "or install pyrl with its maniskill3 extra in an environment of its own."
        )

    def before_custom_imports(self) -> None:
        offer_bundled_driver()

    def resolve(self, settings: EnvSettings, gpus: Sequence[Gpu]) -> Cfg:
        """There is no camera to choose. A missing driver shows when a task is built."""
        if settings.camera_backend == "embree":
            raise InputError(VULKAN_ONLY)
        first = gpus[0].token if gpus else None
        if problem := fall_back_to_software(first):
            logger.warning("%s", problem)
        logger.info("Cameras use Vulkan, on the %s.", "GPU" if has_gpu_driver(first) else "CPU")
        return {"camera_backend": "vulkan"}

    def renders_on_gpu(self, settings: EnvSettings, gpu: str, records_video: bool) -> bool:
        return uses_gpu_renderer(gpu, settings.simulator_options.get("render_backend"))

    def replay_step(self, env: Env, action: Array, state: Array) -> Step:
        step = super().replay_step(env, action, state)
        # The step has judged where the action led, which may be a little short of `state`.
        step.info["success_in_state"] = bool(env.native.evaluate().get("success"))
        return step

    def open_scene(self, env: Env) -> "Scene":
        from pyrl.sim.maniskill3.scene import ManiSkill3Scene

        return ManiSkill3Scene(env.native)


def uses_gpu_renderer(gpu: str | None, render_backend: str | None) -> bool:
    return has_gpu_driver(gpu) and render_backend not in ("none", "cpu", "sapien_cpu")
