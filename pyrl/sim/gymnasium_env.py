"""Any Gymnasium environment as an `Env`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator

from pyrl.config.arguments import check_arguments, construct
from pyrl.errors import InputError
from pyrl.registry import WRAPPERS, build, entries
from pyrl.sim.env import Env, Step
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import STATE, Array, EnvSpec, Obs, describe_obs

_MAX_IMAGE_CHANNELS = 4


class GymnasiumEnv(Env):
    def __init__(self, settings: EnvSettings, env: gym.Env[Any, Any], task_horizon: int | None) -> None:
        super().__init__(settings, task_horizon)
        self.native = env.unwrapped
        self._env = env
        self._observation_space = env.observation_space
        self._action_space = env.action_space

    @classmethod
    def make(cls, settings: EnvSettings) -> "GymnasiumEnv":
        registered = gym.spec(settings.env_name)
        creator: Any = registered.entry_point
        options = dict(settings.simulator_options)
        try:
            creator = load_env_creator(creator) if isinstance(creator, str) else creator
            if "rgb_array" in getattr(creator, "metadata", {}).get("render_modes", ()):
                options["render_mode"] = "rgb_array"
            check_arguments(creator, {**registered.kwargs, **options}, "env_cfg")
            # The time limit is Env's to apply, so that env_cfg.horizon can also lengthen it.
            env = gym.make(replace(registered, max_episode_steps=None), disable_env_checker=True, **options)
        except (gym.error.Error, ImportError) as error:
            raise InputError(f"env_cfg.env_name {settings.env_name!r} cannot be built: {error}") from error
        env = apply_wrappers(env.unwrapped if settings.unwrapped else env, settings)
        return cls(settings, env, registered.max_episode_steps)

    def render(self, size: int) -> Array:
        try:
            frame = self._env.render() if self._env.render_mode == "rgb_array" else None
        except (gym.error.Error, ImportError, NotImplementedError) as error:
            raise InputError(f"{self.settings.env_name} cannot draw a frame: {error}") from error
        if frame is None:
            raise InputError(f"{self.settings.env_name} has no 'rgb_array' render mode.")
        return np.asarray(frame)

    def close(self) -> None:
        self._env.close()

    def _describe(self) -> EnvSpec:
        obs = describe_obs(self._reset(0, False, {}))
        actions, identity = self._action_space, {"env_name": self.settings.env_name}
        if isinstance(actions, spaces.Discrete):
            return EnvSpec(obs, num_choices=int(actions.n), horizon=self.horizon, identity=identity)
        if not isinstance(actions, spaces.Box):
            raise InputError(
                f"{self.settings.env_name} takes actions from {actions}, but pyrl needs a Box or a Discrete "
                "space. Convert them with a wrapper in env_cfg.extra_wrappers."
            )
        low, high = tuple(actions.low.ravel().tolist()), tuple(actions.high.ravel().tolist())
        return EnvSpec(obs, low, high, horizon=self.horizon, identity=identity)

    def _reset(self, seed: int, exact: bool, options: dict[str, Any] | None) -> Obs:
        return self._convert(self._env.reset(seed=seed, options=options)[0])

    def _step(self, action: Array, observe: bool) -> Step:
        space = self._action_space
        if isinstance(space, spaces.Discrete):
            native_action: Any = int(action) + int(space.start)
        else:
            native_action = np.array(action, space.dtype).reshape(space.shape or ())
        obs, reward, terminated, truncated, info = self._env.step(native_action)
        if "is_success" in info:
            info = {"success": info["is_success"], **info}
        return Step(self._convert(obs), float(reward), bool(terminated), bool(truncated), info)

    def _convert(self, obs: Any) -> Obs:
        return dict(flatten_observation(self._observation_space, obs))


def flatten_observation(space: gym.Space[Any], value: Any, key: str = "") -> Iterator[tuple[str, Array]]:
    """The entries of an observation: images channels-first in bytes, and the rest in float32."""
    if isinstance(space, spaces.Dict):
        for name, entry in space.spaces.items():
            yield from flatten_observation(entry, value[name], f"{key}/{name}" if key else name)
    elif not isinstance(space, spaces.Box):
        yield key or STATE, np.asarray(spaces.flatten(space, value), np.float32)
    elif space.dtype == np.uint8 and len(space.shape) == 3:
        image = np.asarray(value, np.uint8)
        yield key or "rgb", image.transpose(2, 0, 1) if image.shape[2] <= _MAX_IMAGE_CHANNELS else image
    elif key and len(space.shape) > 1:
        yield key, np.asarray(value, np.uint8 if space.dtype == np.uint8 else np.float32)
    else:
        yield key or STATE, np.asarray(value, np.float32).ravel()


def apply_wrappers(env: gym.Env[Any, Any], settings: EnvSettings) -> gym.Env[Any, Any]:
    """Apply `extra_wrappers`, innermost first: the user's registered classes, or Gymnasium's by name."""
    wrappers = settings.extra_wrappers or []
    for index, cfg in enumerate([wrappers] if isinstance(wrappers, Mapping) else wrappers):
        key, name = f"env_cfg.extra_wrappers.{index}", str(cfg.get("type"))
        if name not in entries(WRAPPERS) and name in gym.wrappers.__all__:
            options = {option: value for option, value in cfg.items() if option != "type"}
            env = construct(getattr(gym.wrappers, name), options, key, env=env)
        else:
            env = build(WRAPPERS, cfg, key, env=env)
    return env
