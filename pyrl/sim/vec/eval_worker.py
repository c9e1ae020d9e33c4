"""The evaluation side of a simulator process: plays one episode at a time, and films it if asked."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pyrl.errors import InputError
from pyrl.sim.env import Env
from pyrl.sim.finite import require_finite
from pyrl.sim.state_replay import is_soft_body
from pyrl.spaces import Array, Obs
from pyrl.utils.video import VideoWriter

# An env with no time limit must not hang an evaluation.
MAX_EPISODE_STEPS = 100_000


class Filming(NamedTuple):
    size: int
    fps: float


@dataclass
class Played:
    seed: int
    rewards: list[float] = field(default_factory=list)
    # Empty for a task that does not define success.
    successes: list[bool] = field(default_factory=list)
    # Empty unless the task's own rule is known to be too lenient, as the peg's is.
    strict_successes: list[bool] = field(default_factory=list)
    terminated: bool = False
    video: bytes | None = None
    why_no_video: str | None = None
    # Only where the trajectory is kept. There is one more observation and state than actions.
    observations: list[Obs] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    states: list[Array] = field(default_factory=list)


class Player:
    def __init__(self, envs: list[Env]) -> None:
        self._env = envs[0]

    def begin(self, seed: int, filming: Filming | None, keep_trajectory: bool) -> Obs:
        self._played = Played(seed)
        self._filming, self._keep_trajectory = filming, keep_trajectory
        self._encoding = ExitStack()
        if filming is not None:
            self._video = self._encoding.enter_context(VideoWriter(None, filming.fps))
        return self._see(self._env.reset(seed, exact=True), 0.0)

    def step(self, action: Array) -> Obs | Played:
        """The next observation, or the whole episode once it is over."""
        played = self._played
        obs, reward, played.terminated, truncated, info = self._env.step(action)
        played.rewards.append(float(reward))
        if "success" in info:
            played.successes.append(bool(info["success"]))
        if "strict_success" in info:
            played.strict_successes.append(bool(info["strict_success"]))
        if self._keep_trajectory:
            played.actions.append(action)
        self._see(obs, reward)
        if not (played.terminated or truncated or len(played.rewards) >= MAX_EPISODE_STEPS):
            return obs
        self._encoding.close()
        if self._filming is not None:
            played.video = self._video.content
        return played

    def _see(self, obs: Obs, reward: float) -> Obs:
        require_finite(obs, reward)
        if self._keep_trajectory:
            self._played.observations.append({key: value.copy() for key, value in obs.items()})
            if not (self._played.states and is_soft_body(type(self._env.native))):
                with suppress(InputError):
                    self._played.states.append(self._env.get_state())
        if self._filming is not None:
            try:
                self._video.add(self._env.render(self._filming.size))
            except InputError as error:
                self._filming, self._played.why_no_video = None, str(error)
        return obs
