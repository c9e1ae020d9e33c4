"""Tasks that are registered with OpenAI's `gym`, as Gymnasium envs, through shimmy."""

import importlib
import inspect
import sys
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from pyrl.errors import InputError, suggest

PREFIX = "gym:"
# From this version on, `reset` gives an info and `step` tells a time limit from a termination.
_NEW_INTERFACE = (0, 26)


class OldTask(NamedTuple):
    entry_point: Any
    kwargs: dict[str, Any]
    max_episode_steps: int | None


def is_old_gym_task(name: str) -> bool:
    """Without the prefix, gym is asked only if one of the user's modules has imported it."""
    return name.startswith(PREFIX) or ("gym" in sys.modules and name in _registered(sys.modules["gym"]))


def find_old_task(name: str) -> OldTask:
    try:
        importlib.import_module("shimmy")
        known = _registered(importlib.import_module("gym"))
    except ImportError as error:
        raise InputError(
            f"env_cfg.env_name {name!r} is a task of the old gym, which needs gym and shimmy: {error}. "
            "Install pyrl with its gym extra, or `pip install shimmy` beside your own gym."
        ) from error
    task = name.removeprefix(PREFIX)
    if task not in known:
        raise InputError(
            f"env_cfg.env_name is {name!r}, but gym has no task {task!r}. {suggest(task, known)} "
            "Your own tasks are found through custom_imports."
        )
    entry = known[task]
    # It is private up to gym 0.21.
    kwargs = entry.kwargs if hasattr(entry, "kwargs") else entry._kwargs
    return OldTask(entry.entry_point, dict(kwargs), entry.max_episode_steps)


def as_gymnasium(old_env: Any) -> gymnasium.Env[Any, Any]:
    import gym
    import shimmy

    version = tuple(int(part) for part in gym.__version__.split(".")[:2])
    # A new gym still runs classes that were written for an old one, whose reset takes no seed.
    if version >= _NEW_INTERFACE and "seed" in inspect.signature(old_env.unwrapped.reset).parameters:
        env = shimmy.GymV26CompatibilityV0(env=old_env)
    else:
        if not hasattr(old_env, "seed"):
            # With no generator of its own, such an env samples from NumPy's global one.
            old_env.seed = np.random.seed
        env = _RenderedOnRequest(shimmy.GymV21CompatibilityV0(env=old_env))
    # Gymnasium's wrappers would take gym's spec for one of their own.
    env.unwrapped.spec = None
    return env


class _RenderedOnRequest(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Given a render mode, shimmy would render every step of training too."""

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        modes = self.metadata.get("render.modes") or self.metadata.get("render_modes") or ()
        return "rgb_array" if "rgb_array" in modes else None

    def render(self) -> Any:
        return self.env.gym_env.render(mode="rgb_array")  # type: ignore[attr-defined]


def _registered(gym: Any) -> dict[str, Any]:
    registry = getattr(getattr(gym, "envs", None), "registry", {})
    # It is a plain dict only from gym 0.24 on.
    return registry if isinstance(registry, dict) else registry.env_specs
