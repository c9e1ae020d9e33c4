"""Lets `env_cfg.extra_wrappers`, which are Gymnasium wrappers, sit on top of any of our envs."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from pyrl.errors import InputError
from pyrl.sim.env import Env, Step
from pyrl.sim.gymnasium.env import GymnasiumEnv, apply_wrappers
from pyrl.sim.gymnasium_spaces import JOINED_STATE
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import STATE, Array, ArraySpec, EnvSpec, Obs


class AsGymnasium(gym.Env[Any, Any]):
    """An `Env` with continuous actions, seen through Gymnasium's interface."""

    def __init__(self, env: Env) -> None:
        self.inner = env
        self.exact_resets = False
        entries = {key: _box(entry) for key, entry in env.spec.obs.items()}
        self._is_vector = list(entries) == [STATE]
        self.observation_space = entries[STATE] if self._is_vector else spaces.Dict(list(entries.items()))
        bounds = np.array([env.spec.action_low, env.spec.action_high], np.float32)
        self.action_space = spaces.Box(bounds[0], bounds[1])

    @property
    def unwrapped(self) -> Any:
        """The simulator's own task, as beneath Gymnasium's wrappers."""
        return self.inner.native

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._holder(name), name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if settable := force or self.has_wrapper_attr(name):
            setattr(self._holder(name), name, value)
        return settable

    def _holder(self, name: str) -> Any:
        return self if hasattr(self, name) else self.unwrapped

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        return self._present(self.inner.reset(seed, exact=self.exact_resets, options=options)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.inner.step(action)
        return self._present(obs), reward, terminated, truncated, info

    def close(self) -> None:
        self.inner.close()

    def _present(self, obs: Obs) -> Any:
        self.last_state = obs[STATE].copy() if STATE in obs else np.empty(0)
        return obs[STATE] if self._is_vector else obs


class WrappedEnv(GymnasiumEnv):
    def __init__(self, inner: Env) -> None:
        self._inner = inner
        self._bridge = AsGymnasium(inner)
        # The inner env applies the episode rules, so this one must not apply them again.
        neutral = EnvSettings(inner.settings.env_name)
        super().__init__(neutral, apply_wrappers(self._bridge, inner.settings), inner.horizon)

    def get_state(self) -> Array:
        return self._inner.get_state()

    def set_state(self, state: Array) -> Obs:
        raise InputError("A state cannot be restored beneath env_cfg.extra_wrappers. Remove them for this.")

    def render(self, size: int) -> Array:
        return self._inner.render(size)

    def _describe(self) -> EnvSpec:
        return replace(super()._describe(), identity=self._inner.spec.identity)

    def _name_state(self, obs: Obs) -> dict[str, tuple[int, int]]:
        """The task's own names hold for the parts that the wrappers left as they were."""
        names = super()._name_state(obs)
        start, stop = names.get(JOINED_STATE, (0, len(obs.get(STATE, ()))))
        before, after = self._bridge.last_state, obs.get(STATE, np.empty(0))[start:stop]
        kept = {
            name: (start + first, start + end)
            for name, (first, end) in self._inner.spec.state_names.items()
            if np.array_equal(before[first:end], after[first:end])
        }
        if sum(end - first for first, end in kept.values()) == stop - start:
            names.pop(JOINED_STATE, None)
        return names | kept

    def _reset(self, seed: int, exact: bool, options: dict[str, Any] | None) -> Obs:
        self._bridge.exact_resets = exact
        return super()._reset(seed, exact, options)

    def _step(self, action: Array, observe: bool) -> Step:
        step = super()._step(action, observe)
        self.camera_seconds = self._inner.camera_seconds
        return step


def _box(entry: ArraySpec) -> spaces.Box:
    if entry.dtype == "uint8":
        return spaces.Box(0, 255, entry.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, entry.shape, np.float32)
