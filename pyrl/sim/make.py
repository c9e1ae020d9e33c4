"""Finds the simulator that knows a task, importing no other."""

import importlib
import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING

import gymnasium as gym

from pyrl.config.schema import Cfg
from pyrl.errors import InputError, suggest
from pyrl.sim.env import Env
from pyrl.sim.gymnasium.env import GymnasiumEnv
from pyrl.sim.gymnasium.old_gym import is_old_gym_task
from pyrl.sim.settings import EnvSettings
from pyrl.sim.wrappers.wrapped_env import WrappedEnv

if TYPE_CHECKING:
    import torch

    from pyrl.sim.vec.batched_env import BatchedEnv


@dataclass(frozen=True)
class _Simulator:
    title: str
    package: str
    adapter_module: str
    adapter_class: str
    # How the names of its own tasks end.
    suffix: str
    how_to_install: str
    batched_class: str | None = None

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


_SIMULATORS = (
    _Simulator(
        "ManiSkill2",
        "mani_skill2",
        "pyrl.sim.maniskill2.env",
        "ManiSkill2Env",
        "-v0",
        "run `make setup` and use .venv, or install pyrl with its maniskill2 extra",
    ),
    _Simulator(
        "ManiSkill3",
        "mani_skill",
        "pyrl.sim.maniskill3.env",
        "ManiSkill3Env",
        "-v1",
        "run `make setup-ms3` and use .venv-ms3, or install pyrl with its maniskill3 extra in an "
        "environment of its own",
        "pyrl.sim.maniskill3.batched:ManiSkill3Batch",
    ),
)


def is_gymnasium_task(name: str) -> bool:
    """ManiSkill registers its tasks with Gymnasium too, but they need our adapters."""
    if name not in gym.registry:
        return is_old_gym_task(name)
    creator = gym.registry[name].entry_point
    module = getattr(getattr(creator, "func", creator), "__module__", creator)
    return not str(module).startswith("mani_skill")


def make_env(env_cfg: Cfg) -> Env:
    """One env on the CPU, whatever `sim_backend` says: evaluation and demonstrations always run there."""
    settings = EnvSettings.from_cfg(env_cfg)
    simulator = _find_simulator(settings.env_name)
    if settings.relative_poses and (simulator is None or simulator.package != "mani_skill2"):
        raise InputError(
            f"env_cfg.relative_poses is for ManiSkill2 tasks, not {settings.env_name}. Set it to False."
        )
    if settings.is_batched and not (simulator and simulator.batched_class):
        from pyrl.sim.vec.batched_env import vector_creator

        # Refused here, a task that cannot be batched stops the run before its demonstrations are made.
        vector_creator(settings.env_name)
    if simulator is None:
        return GymnasiumEnv.make(settings)
    env = getattr(importlib.import_module(simulator.adapter_module), simulator.adapter_class)(settings)
    return WrappedEnv(env) if settings.extra_wrappers else env


def make_batched_env(settings: EnvSettings, num_envs: int, device: "torch.device") -> "BatchedEnv":
    from pyrl.sim.vec.batched_env import open_registered

    simulator = _find_simulator(settings.env_name)
    if simulator is None or simulator.batched_class is None:
        return open_registered(settings, num_envs, device)
    module, _, name = simulator.batched_class.partition(":")
    return getattr(importlib.import_module(module), name)(settings, num_envs, device)


def _find_simulator(name: str) -> _Simulator | None:
    """None for a task that needs no adapter of its own."""
    if is_gymnasium_task(name):
        return None
    known = set(gym.registry)
    for simulator in _SIMULATORS:
        if simulator.is_installed:
            own = importlib.import_module(simulator.adapter_module).task_names()
            if name in own:
                return simulator
            known |= own
    absent = "".join(
        f" If it is a {simulator.title} task: that is not installed here; {simulator.how_to_install}."
        for simulator in _SIMULATORS
        if not simulator.is_installed and name.endswith(simulator.suffix)
    )
    raise InputError(
        f"env_cfg.env_name is {name!r}, which is not a registered task. {suggest(name, known)}{absent} "
        "Your own tasks are found through custom_imports."
    )
