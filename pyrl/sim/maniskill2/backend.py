"""The back end for ManiSkill2's tasks."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrl.config.schema import Cfg
from pyrl.registry import BACKENDS
from pyrl.sim.backend import Gpu
from pyrl.sim.env import Env, Step
from pyrl.sim.maniskill.backend import ManiSkillBackend
from pyrl.sim.maniskill2.linking import prepare_sapien_import
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vulkan.choice import SHARED_BUS, choose_camera_backend
from pyrl.spaces import Array

if TYPE_CHECKING:
    from pyrl.sim.retracing.scene import Scene

logger = logging.getLogger(__name__)

# Merely looking these up in ManiSkill2 imports torch and Warp.
SOFT_BODY_TASKS = frozenset({"Excavate-v0", "Fill-v0", "Hang-v0", "Pinch-v0", "Pour-v0", "Write-v0"})


@BACKENDS.register_module()
class ManiSkill2Backend(ManiSkillBackend):
    package, adapter = "mani_skill2", "pyrl.sim.maniskill2"

    def make_env(self, settings: EnvSettings) -> Env:
        from pyrl.sim.maniskill2.env import ManiSkill2Env

        return ManiSkill2Env(settings)

    def install_hint(self, env_name: str) -> str:
        if self.is_installed or not env_name.endswith("-v0"):
            return ""
        return (
            "If it is a ManiSkill2 task: that is not installed here; run `make setup` and use .venv, or "
            "install pyrl with its maniskill2 extra."
        )

    def before_custom_imports(self) -> None:
        prepare_sapien_import()

    def resolve(self, settings: EnvSettings, gpus: Sequence[Gpu]) -> Cfg:
        first, shares_bus = gpus[0].token if gpus else None, any(gpu.shares_bus for gpu in gpus)
        chosen, reason = choose_camera_backend(settings.camera_backend, first, shares_bus)
        logger.log(logging.WARNING if SHARED_BUS in reason else logging.INFO, "%s", reason)
        return {"camera_backend": chosen}

    def renders_on_gpu(self, settings: EnvSettings, gpu: str, records_video: bool) -> bool:
        is_state = (settings.simulator_options.get("obs_mode") or "state").startswith(("state", "none"))
        renders = records_video or not is_state or settings.env_name in SOFT_BODY_TASKS
        return renders and settings.camera_backend == "vulkan"

    def replay_step(self, env: Env, action: Array, state: Array) -> Step:
        if np.shape(state) != env.get_state().shape:
            return super().replay_step(env, action, state)
        with _landing_in(env.native, state):
            return env.step(action)

    def open_scene(self, env: Env) -> "Scene":
        from pyrl.sim.maniskill2.scene import ManiSkill2Scene

        return ManiSkill2Scene(env.native)


@contextmanager
def _landing_in(task: Any, state: Array) -> Iterator[None]:
    """Within the block, this one task's step jumps to `state` instead of simulating its way there.

    A state lacks only the contacts, which rewards read to detect a grasp, and one sub-step finds those.
    That is faster than a whole step, and truer: a whole step from a restored state can lose its grasp.
    """
    simulate, substeps = task.step_action, task._sim_steps_per_control

    restore = task.set_state
    # A task's `set_state` also wipes its memory of the step before, such as how far a faucet had turned.
    # It is needed only if what the task adds to the simulator's state, such as a goal, has changed.
    bodies, now = task.get_sim_state(), task.get_state()
    count = len(bodies)
    if np.array_equal(now[:count], bodies) and np.allclose(now[count:], state[count:], atol=1e-6):
        restore, state = task.set_sim_state, state[:count]

    def jump(action: Array) -> None:
        restore(np.array(state))
        simulate(action)
        restore(np.array(state))

    task.step_action, task._sim_steps_per_control = jump, 1
    try:
        yield
    finally:
        del task.step_action
        task._sim_steps_per_control = substeps
