"""Any of our envs as a Gymnasium env: for `pyrl.make_env`, and beneath `env_cfg.extra_wrappers`."""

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

_FRAME_HEIGHT = 256


class AsGymnasium(gym.Env[Any, Any]):
    """An observation that is only a state is a plain vector. `native` is the simulator's own env."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(self, env: Env, render_mode: str | None = None) -> None:
        self.inner, self.native, self.render_mode = env, env.native, render_mode
        entries = {key: _box(entry) for key, entry in env.spec.obs.items()}
        self._is_vector = list(entries) == [STATE]
        self.observation_space = entries[STATE] if self._is_vector else spaces.Dict(list(entries.items()))
        low, high = np.array([env.spec.action_low, env.spec.action_high], np.float32)
        count = env.spec.num_choices
        self.action_space = spaces.Box(low, high) if count is None else spaces.Discrete(count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        own_seed = int(self.np_random.integers(2**31)) if seed is None else seed
        return self._present(self.inner.reset(own_seed, exact=self._is_exact(seed), options=options)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.inner.step(np.asarray(action))
        return self._present(obs), reward, terminated, truncated, info

    def render(self) -> Any:
        return self.inner.render(_FRAME_HEIGHT) if self.render_mode else None

    def close(self) -> None:
        self.inner.close()

    def _is_exact(self, seed: int | None) -> bool:
        """As in evaluation, a seed gives the same episode whatever came before."""
        return seed is not None

    def _present(self, obs: Obs) -> Any:
        # An env may write its next observation into the same arrays.
        return obs[STATE].copy() if self._is_vector else {key: value.copy() for key, value in obs.items()}


class _BeneathWrappers(AsGymnasium):
    exact_resets = False

    @property
    def unwrapped(self) -> Any:
        """The simulator's own task, as beneath Gymnasium's wrappers."""
        return self.native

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

    def _is_exact(self, seed: int | None) -> bool:
        return self.exact_resets

    def _present(self, obs: Obs) -> Any:
        self.last_state = obs[STATE].copy() if STATE in obs else np.empty(0)
        return obs[STATE] if self._is_vector else obs


class WrappedEnv(GymnasiumEnv):
    def __init__(self, inner: Env) -> None:
        self._inner = inner
        self._bridge = _BeneathWrappers(inner)
        # The inner env applies the episode rules, so this one must not apply them again.
        neutral = EnvSettings(inner.settings.env_name)
        super().__init__(neutral, apply_wrappers(self._bridge, inner.settings), inner.horizon)

    def get_state(self) -> Array:
        return self._inner.get_state()

    def set_state(self, state: Array) -> Obs:
        raise InputError("A state cannot be restored beneath env_cfg.extra_wrappers. Remove them for this.")

    @property
    def has_large_state(self) -> bool:
        return self._inner.has_large_state

    def render(self, size: int) -> Array:
        return self._inner.render(size)

    def _describe(self) -> EnvSpec:
        own, inner = super()._describe(), self._inner.spec
        # A wrapper that rescales about another centre, or reshapes, changes what an action of 0 means.
        centres = [np.nan_to_num([each.action_low, each.action_high]).sum(0) for each in (own, inner)]
        deltas = list(inner.delta_actions) if own.action == inner.action else []
        is_kept = np.allclose(centres[0][deltas], centres[1][deltas])
        return replace(own, identity=inner.identity, delta_actions=tuple(deltas) if is_kept else ())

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
    dtype: Any = np.dtype(entry.dtype)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, entry.shape, dtype)
    return spaces.Box(-np.inf, np.inf, entry.shape, np.promote_types(dtype, np.float32).type)
