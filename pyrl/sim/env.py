"""One environment, whatever simulates it, with the episode rules of `env_cfg` applied."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

from pyrl.errors import InputError
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import Array, EnvSpec, Obs


class Step(NamedTuple):
    obs: Obs
    reward: float
    terminated: bool
    truncated: bool
    # The simulator's own; "success" is there if the task defines it.
    info: dict[str, Any]


class Env(ABC):
    """Adapters implement the abstract methods; everything else in pyrl calls the public ones."""

    # The simulator's own environment, for experts and converters.
    native: Any

    def __init__(self, settings: EnvSettings, task_horizon: int | None) -> None:
        self.settings = settings
        self.horizon = settings.time_limit(task_horizon)
        # Time spent drawing and reducing observations so far.
        self.camera_seconds = 0.0
        self.total_steps = 0
        self._reward_factor = -settings.reward_scale if settings.use_cost else settings.reward_scale
        self._elapsed_steps = 0

    @cached_property
    def spec(self) -> EnvSpec:
        """Read it before the first reset: finding the shapes may reset the simulator."""
        return self.settings.recorded_in(self._describe())

    def reset(self, seed: int, *, exact: bool = False, options: dict[str, Any] | None = None) -> Obs:
        """Start an episode. With `exact`, which may be slow, earlier episodes leave no trace in it.

        `options` go to the simulator's own reset, as a recorded episode's model_id does.
        """
        self._elapsed_steps = 0
        fixed = self.settings.fix_seed
        return self._reset(seed if fixed is None else fixed, exact, options)

    def step(self, action: Array, observe: bool = True) -> Step:
        """Without `observe`, cameras may be left off and the observation empty."""
        obs, reward, terminated, truncated, info = self._step(action, observe)
        self._elapsed_steps += 1
        self.total_steps += 1
        out_of_time = self.horizon is not None and self._elapsed_steps >= self.horizon
        terminated = terminated and not self.settings.ignore_dones
        return Step(obs, reward * self._reward_factor, terminated, truncated or out_of_time, info)

    def get_state(self) -> Array:
        """The simulator's state as one flat vector."""
        raise InputError(f"{self.settings.env_name} cannot save its state; only ManiSkill tasks can.")

    def state_parts(self) -> dict[str, int]:
        """The names and widths of the state's parts, for a simulator whose recordings keep them apart."""
        return {}

    def set_state(self, state: Array) -> Obs:
        """Restore a state within the current episode, and observe it."""
        raise InputError(f"{self.settings.env_name} cannot restore a state; only ManiSkill tasks can.")

    @abstractmethod
    def render(self, size: int) -> Array:
        """A video frame, (H, W, 3) in bytes, about `size` pixels high. It leaves the episode unchanged."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _describe(self) -> EnvSpec: ...

    @abstractmethod
    def _reset(self, seed: int, exact: bool, options: dict[str, Any] | None) -> Obs:
        """The seed also decides every random choice in the episode's observations."""

    @abstractmethod
    def _step(self, action: Array, observe: bool) -> Step:
        """Step with no time limit: `step` applies it."""
