"""One environment, whatever simulates it, with the episode rules of `env_cfg` applied."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from pyrl.errors import InputError
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import Array, EnvSpec, Obs, describe_obs

if TYPE_CHECKING:
    from pyrl.sim.backend import Backend


class Interface(ABC):  # noqa: B024
    """A base class for users, whose missing methods are wrong input and not a crash."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        if missing := sorted(cls.__abstractmethods__):
            raise InputError(f"{cls.__name__} lacks the method {' and '.join(missing)}. Define it.")
        return super().__new__(cls)


class Step(NamedTuple):
    obs: Obs
    reward: float
    terminated: bool
    truncated: bool
    # The simulator's own; "success" is there if the task defines it.
    info: dict[str, Any]


class Env(Interface):
    """A back end implements `_describe`, `_reset` and `_step`; the rest of pyrl calls the public methods."""

    # The simulator's own environment, for experts and converters.
    native: Any = None
    # The one that made it.
    backend: "Backend"
    # Whether the constructor sees to `env_cfg.extra_wrappers` itself.
    applies_wrappers: ClassVar[bool] = False

    def __init__(self, settings: EnvSettings, task_horizon: int | None) -> None:
        self.settings = settings
        self.horizon = settings.time_limit(task_horizon)
        # Time spent rendering and reducing observations so far.
        self.camera_seconds = 0.0
        self.total_steps = 0
        # That of the latest step.
        self.info: dict[str, Any] = {}
        self._elapsed_steps = 0

    @cached_property
    def spec(self) -> EnvSpec:
        """Read it before the first reset: finding the shapes may reset the simulator."""
        if not isinstance(spec := self._describe(), EnvSpec):
            raise self._wrong("_describe", f"a {type(spec).__name__}", "a pyrl.spaces.EnvSpec")
        return self.settings.recorded_in(spec)

    def reset(self, seed: int, *, exact: bool = False, options: dict[str, Any] | None = None) -> Obs:
        """Start an episode. With `exact`, which may be slow, earlier episodes leave no trace in it.

        `options` go to the simulator's own reset, as a recorded episode's model_id does.
        """
        self._elapsed_steps, self.info = 0, {}
        fixed = self.settings.fix_seed
        obs = self._reset(seed if fixed is None else fixed, exact, options)
        if not self.total_steps:
            self._check_obs("_reset", obs)
        return obs

    def step(self, action: Array, observe: bool = True) -> Step:
        """Without `observe`, cameras may be left off and the observation empty."""
        step = self._step(action, observe)
        if not self.total_steps:
            self._check_step(step, observe)
        obs, reward, terminated, truncated, self.info = step
        self._elapsed_steps += 1
        self.total_steps += 1
        reward, terminated, truncated = self.settings.apply_episode_rules(
            float(reward), bool(terminated), bool(truncated), self._elapsed_steps, self.horizon
        )
        return Step(obs, reward, terminated, truncated, self.info)

    def get_state(self) -> Array:
        """The simulator's state as one flat vector."""
        raise self._lacks("get_state", "save its state")

    def set_state(self, state: Array) -> Obs:
        """Restore a state within the current episode, and observe it."""
        raise self._lacks("set_state", "restore a state")

    def state_parts(self) -> dict[str, int]:
        """The names and widths of the state's parts, for a simulator whose recordings keep them apart."""
        return {}

    def fit_states(self, states: Array, parts: Mapping[str, int]) -> Array:
        """Recorded states, whose parts have these names and widths, in the layout of the present scene."""
        return states

    @property
    def has_large_state(self) -> bool:
        """If so, recordings keep only the first state of an episode."""
        return False

    def render(self, size: int) -> Array:
        """A video frame, (H, W, 3) in bytes, about `size` pixels high. It leaves the episode unchanged."""
        raise self._lacks("render", "record a video")

    def close(self) -> None:
        """Release the simulator."""

    @abstractmethod
    def _describe(self) -> EnvSpec: ...

    @abstractmethod
    def _reset(self, seed: int, exact: bool, options: dict[str, Any] | None) -> Obs:
        """The seed also decides every random choice in the episode's observations."""

    @abstractmethod
    def _step(self, action: Array, observe: bool) -> Step:
        """Step with no time limit: `step` applies it."""

    def _check_step(self, step: Any, observe: bool) -> None:
        if not (isinstance(step, tuple) and len(step) == 5 and isinstance(step[4], Mapping)):
            raise self._wrong(
                "_step", f"{step!r:.200}", "a pyrl.Step(obs, reward, terminated, truncated, info)"
            )
        if np.size(step[1]) != 1:
            raise self._wrong("_step", f"a reward of shape {np.shape(step[1])}", "one number")
        if observe:
            self._check_obs("_step", step[0])

    def _check_obs(self, method: str, obs: Any) -> None:
        if not (isinstance(obs, dict) and all(isinstance(value, np.ndarray) for value in obs.values())):
            raise self._wrong(method, f"{obs!r:.200}", "a dict of NumPy arrays, such as {'state': vector}")
        # Reading the spec now might reset the simulator.
        if "spec" in vars(self) and (given := describe_obs(obs)) != self.spec.obs:
            raise self._wrong(method, f"the observation {given}", f"what _describe says: {self.spec.obs}")

    def _wrong(self, method: str, given: str, wanted: str) -> InputError:
        name = f"{type(self).__name__}.{method}"
        return InputError(f"For {self.settings.env_name}, {name} gave {given}, but must give {wanted}.")

    def _lacks(self, method: str, purpose: str) -> InputError:
        return InputError(
            f"{self.settings.env_name} cannot {purpose}: {type(self).__name__} has no {method}."
        )


def require_finite(obs: Obs, reward: float = 0.0) -> None:
    if not math.isfinite(reward):
        raise FloatingPointError(f"The env's reward is {reward}. NaN and infinity cannot be learned from.")
    for key, value in obs.items():
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise FloatingPointError(f"The env's observation {key!r} holds NaN or infinity.")
