"""Finds the simulator that knows a task, importing no other."""

import importlib
import importlib.util
from dataclasses import dataclass

import gymnasium as gym

from pyrl.config.values import Cfg
from pyrl.errors import InputError, suggest
from pyrl.sim.env import Env
from pyrl.sim.gymnasium_env import GymnasiumEnv
from pyrl.sim.old_gym import is_old_gym_task
from pyrl.sim.settings import EnvSettings
from pyrl.sim.wrapped_env import WrappedEnv


@dataclass(frozen=True)
class _Simulator:
    title: str
    package: str
    adapter_module: str
    adapter_class: str
    # How the names of its own tasks end.
    suffix: str
    how_to_install: str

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
)


def is_gymnasium_task(name: str) -> bool:
    """ManiSkill registers its tasks with Gymnasium too, but they need our adapters."""
    if name not in gym.registry:
        return is_old_gym_task(name)
    creator = gym.registry[name].entry_point
    module = getattr(getattr(creator, "func", creator), "__module__", creator)
    return not str(module).startswith("mani_skill")


def make_env(env_cfg: Cfg) -> Env:
    settings = EnvSettings.from_cfg(env_cfg)
    name = settings.env_name
    if is_gymnasium_task(name):
        return GymnasiumEnv.make(settings)
    known = set(gym.registry)
    for simulator in _SIMULATORS:
        if simulator.is_installed:
            adapter = importlib.import_module(simulator.adapter_module)
            known |= adapter.task_names()
            if name in known:
                env = getattr(adapter, simulator.adapter_class)(settings)
                return WrappedEnv(env) if settings.extra_wrappers else env
    absent = "".join(
        f" If it is a {simulator.title} task: that is not installed here; {simulator.how_to_install}."
        for simulator in _SIMULATORS
        if not simulator.is_installed and name.endswith(simulator.suffix)
    )
    raise InputError(
        f"env_cfg.env_name is {name!r}, which is not a registered task. {suggest(name, known)}{absent} "
        "Your own tasks are found through custom_imports."
    )
