"""Any Gymnasium environment as an `Env`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from pyrl.config.schema import check_arguments, config_parameters, construct
from pyrl.errors import InputError, suggest
from pyrl.registry import WRAPPERS, entries, look_up
from pyrl.sim.env import Env, Step
from pyrl.sim.gymnasium.old_gym import as_gymnasium, find_old_task
from pyrl.sim.gymnasium_spaces import ActionConverter, ObservationConverter
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import Array, EnvSpec, Obs

# How envs and wrappers turn down an argument, or say that a package is missing.
_REFUSALS = (gym.error.Error, ImportError, TypeError, ValueError, AssertionError)
_REFUSED_WRAPPERS = {
    "NormalizeObservation": "its statistics would differ in every simulator, start afresh in an evaluation "
    "and be missing from checkpoints. Set agent_cfg.obs_norm=True instead",
}


class GymnasiumEnv(Env):
    applies_wrappers = True

    def __init__(self, settings: EnvSettings, env: gym.Env[Any, Any], task_horizon: int | None) -> None:
        super().__init__(settings, task_horizon)
        self.native = env.unwrapped
        self._env = env
        try:
            self._convert = ObservationConverter(env.observation_space)
            self._actions = ActionConverter(env.action_space)
        except InputError as error:
            raise InputError(f"{settings.env_name}: {error}") from None

    @classmethod
    def make(cls, settings: EnvSettings) -> "GymnasiumEnv":
        settings.refuse_maniskill2_keys()
        try:
            env, task_horizon = _make_task(settings)
        except _REFUSALS as error:
            raise InputError(
                f"env_cfg.env_name {settings.env_name!r} cannot be built: {_cause(error)}"
            ) from error
        return cls(settings, apply_wrappers(env, settings), task_horizon)

    def render(self, size: int) -> Array:
        from PIL import Image

        try:
            frame = self._env.render() if self._env.render_mode == "rgb_array" else None
        except Exception as error:
            # Renderers have errors of their own for a missing display, and none is worth a run's scores.
            raise InputError(f"{self.settings.env_name} cannot render a frame: {_cause(error)}") from error
        if frame is None:
            raise InputError(f"{self.settings.env_name} has no 'rgb_array' render mode.")
        picture = Image.fromarray(np.asarray(frame, np.uint8)).convert("RGB")
        width = max(1, round(picture.width * size / picture.height))
        return np.asarray(picture.resize((width, size), Image.Resampling.BOX))

    def close(self) -> None:
        self._env.close()

    def _describe(self) -> EnvSpec:
        obs = self._reset(0, False, None)
        spec = self._actions.describe(obs, self.horizon, {"env_name": self.settings.env_name})
        return replace(spec, state_names=self._name_state(obs))

    def _name_state(self, obs: Obs) -> dict[str, tuple[int, int]]:
        """`obs` is that of the last reset."""
        return self._convert.state_names(self._first_obs)

    def _reset(self, seed: int, exact: bool, options: dict[str, Any] | None) -> Obs:
        result: Any = self._call(self._env.reset, seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError(
                f"{self.settings.env_name}'s reset gave a {type(result).__name__}, but must give "
                "(observation, info). Fix the env, or the wrapper that changes its reset."
            )
        self._first_obs = result[0]
        return self._convert(result[0])

    def _step(self, action: Array, observe: bool) -> Step:
        obs, reward, terminated, truncated, info = self._call(self._env.step, self._actions.to_native(action))
        if "is_success" in info:
            info = {"success": info["is_success"], **info}
        return Step(self._convert(obs), _number(reward), bool(terminated), bool(truncated), info)

    def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Few envs check their arguments. One that is no number shows only once the env computes with it."""
        try:
            return method(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            parameters = config_parameters(type(self.native))[0] if self.total_steps <= 1 else {}
            for key, value in self.settings.simulator_options.items():
                default = parameters[key].default if key in parameters else None
                if isinstance(default, Real) and not isinstance(value, Real):
                    raise InputError(
                        f"env_cfg.{key} is {value!r:.100}, where its default is {default!r}, and "
                        f"{self.settings.env_name} fails at once: {_cause(error)} Give a number."
                    ) from error
            raise


def find_task(name: str) -> Any:
    return gym.spec(name) if name in gym.registry else find_old_task(name)


def load_creator(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _make_task(settings: EnvSettings) -> tuple[gym.Env[Any, Any], int | None]:
    """The env under env_cfg's time limit, and the limit that the task was registered with.

    The limit lies beneath the user's wrappers, as in `gym.make`, so that it counts the steps they skip.
    """
    task = find_task(settings.env_name)
    creator = load_creator(task.entry_point)
    options = _options(creator, task.kwargs, settings)
    limit = settings.time_limit(task.max_episode_steps)
    if isinstance(task, gym.envs.registration.EnvSpec):
        env = gym.make(replace(task, max_episode_steps=limit), disable_env_checker=True, **options)
        if not settings.unwrapped:
            return env, task.max_episode_steps
        env = env.unwrapped
    else:
        env = as_gymnasium(creator(**{**task.kwargs, **options}))
    return env if limit is None else gym.wrappers.TimeLimit(env, limit), task.max_episode_steps


def _options(creator: Any, registered: Mapping[str, Any], settings: EnvSettings) -> dict[str, Any]:
    given = settings.simulator_options
    # What the task was registered with is not the user's to fix, even where it belies an annotation.
    options = check_arguments(creator, given, "env_cfg", supplied=registered.keys() - given.keys())
    parameters, takes_any_key = config_parameters(creator)
    metadata = getattr(creator, "metadata", None)
    if isinstance(metadata, Mapping):
        renders = "rgb_array" in metadata.get("render_modes", ()) and (
            takes_any_key or "render_mode" in parameters
        )
    else:
        # A function that makes the env has no metadata.
        renders = "render_mode" in parameters
    return {**options, "render_mode": "rgb_array"} if renders else options


def apply_wrappers(env: gym.Env[Any, Any], settings: EnvSettings) -> gym.Env[Any, Any]:
    """Apply `extra_wrappers`, innermost first: the user's registered classes, or Gymnasium's by name."""
    for key, cfg in settings.wrappers.items():
        options = {option: value for option, value in cfg.items() if option != "type"}
        try:
            wrapper = _find_wrapper(cfg, key)
            parameters = config_parameters(wrapper)[0]
            first = "env" if "env" in parameters else next(iter(parameters), "env")
            before, env = env.observation_space, construct(wrapper, options, key, **{first: env})
        except _REFUSALS as error:
            raise InputError(
                f"{key} ({cfg['type']}) cannot wrap {settings.env_name}: {_cause(error)} "
                "Check its keys and its place in the list."
            ) from error
        if _cloud_axes(before) == 2 and _cloud_axes(env.observation_space) == 3:
            raise InputError(
                f"{key} ({cfg['type']}) stacks point clouds, whose colours would be read as an image. Remove "
                "it. For a history, set agent_cfg.obs_steps in ChunkedBC, DiffusionPolicy or ACT. To keep "
                "earlier points in one cloud, use RememberPoints."
            )
    return env


def _cloud_axes(space: gym.Space[Any]) -> int:
    """The number of axes of a coloured cloud's positions; 0 where there is none."""
    is_cloud = isinstance(space, gym.spaces.Dict) and {"xyz", "rgb"} <= space.spaces.keys()
    return len(space["xyz"].shape or ()) if is_cloud else 0  # type: ignore[index]


def _find_wrapper(cfg: Mapping[str, Any], key: str) -> Any:
    name, own = cfg.get("type"), entries(WRAPPERS)
    if not isinstance(name, str) or name in own:
        return look_up(WRAPPERS, cfg, key)[0]
    if name in _REFUSED_WRAPPERS:
        raise InputError(f"{key} is {name}, but {_REFUSED_WRAPPERS[name]}.")
    # Gymnasium 0.29 has no __all__ here, and 1.x loads some of its wrappers only when asked.
    names = {*dir(gym.wrappers), *getattr(gym.wrappers, "__all__", ())}
    theirs = {entry for entry in names if entry[0].isupper()}
    if name not in theirs:
        raise InputError(
            f"{key}.type is {name!r}, which is neither a registered wrapper nor one of Gymnasium "
            f"{gym.__version__}'s. {suggest(name, {*own, *theirs})} Your own classes are found through "
            "custom_imports."
        )
    return getattr(gym.wrappers, name)


def _number(reward: Any) -> float:
    # A reward worked out from an action is often an array of one number, which NumPy 2 will not cast.
    return float(reward.item() if isinstance(reward, np.ndarray) else reward)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".: ") + "."
