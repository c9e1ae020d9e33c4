"""The back end for tasks that are registered with Gymnasium, or with the old gym."""

import inspect
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from pyrl.registry import BACKENDS
from pyrl.sim.backend import Backend
from pyrl.sim.env import Env
from pyrl.sim.gymnasium.env import GymnasiumEnv, find_task, load_creator
from pyrl.sim.gymnasium.old_gym import is_old_gym_task
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.episodes import InfoKeys

if TYPE_CHECKING:
    import torch

    from pyrl.sim.vec.base import VecEnv


@BACKENDS.register_module()
class GymnasiumBackend(Backend):
    # Simulators that have a back end of their own often register their tasks with Gymnasium too.
    priority = -2

    def owns(self, env_name: str) -> bool:
        return env_name in gym.registry or is_old_gym_task(env_name)

    def make_env(self, settings: EnvSettings) -> Env:
        return GymnasiumEnv.make(settings)

    def task_names(self) -> Iterable[str]:
        return gym.registry

    def task_class(self, env_name: str) -> type | None:
        return load_creator(gym.spec(env_name).entry_point) if env_name in gym.registry else None

    def task_code(self, env_name: str) -> list[Any]:
        task = find_task(env_name)
        # A value with no JSON form would be known by its address, which differs in every run.
        arguments = json.dumps(task.kwargs, default=lambda _: None, skipkeys=True)
        return [task.entry_point, {"limit": task.max_episode_steps, "arguments": arguments}]

    def can_batch(self, env_name: str) -> bool:
        creator = load_creator(getattr(find_task(env_name), "vector_entry_point", None))
        # Gymnasium's own vector envs work in NumPy, and take no device.
        return creator is not None and "device" in inspect.signature(creator).parameters

    def make_vec_env(
        self, settings: EnvSettings, num_envs: int, device: "torch.device", info_keys: InfoKeys
    ) -> "VecEnv":
        from pyrl.sim.vec.torch_env import TorchVecEnv

        task = gym.spec(settings.env_name)
        options = {**task.kwargs, **settings.simulator_options}
        batch = load_creator(task.vector_entry_point)(num_envs=num_envs, device=device, **options)
        return TorchVecEnv(batch, settings, device, info_keys, task.max_episode_steps)
