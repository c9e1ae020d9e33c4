"""The evaluation side of a simulator process: plays one episode at a time, and records a video if asked."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from pyrl.errors import InputError
from pyrl.sim.env import Env, require_finite
from pyrl.spaces import Array, Obs
from pyrl.utils.video import VideoWriter

# An env with no time limit must not hang an evaluation.
MAX_EPISODE_STEPS = 100_000


class VideoConfig(NamedTuple):
    size: int
    fps: float
    overlay: bool = False
    # The entries of the observation to show beside the scene.
    observed: tuple[str, ...] = ()


@dataclass
class EpisodeResult:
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


class EvalWorker:
    def __init__(self, envs: list[Env]) -> None:
        self._env = envs[0]

    def begin(self, seed: int, video_config: VideoConfig | None, keep_trajectory: bool) -> Obs:
        self._result = EpisodeResult(seed)
        self._video_config, self._keep_trajectory = video_config, keep_trajectory
        self._encoding = ExitStack()
        if video_config is not None:
            from pyrl.sim.video_frames import ObservationView

            self._video = self._encoding.enter_context(VideoWriter(None, video_config.fps))
            self._view = ObservationView(video_config.observed)
        return self._see(self._env.reset(seed, exact=True), 0.0)

    def step(self, action: Array) -> Obs | EpisodeResult:
        """The next observation, or the whole episode once it is over."""
        result = self._result
        obs, reward, result.terminated, truncated, info = self._env.step(action)
        result.rewards.append(float(reward))
        if "success" in info:
            result.successes.append(bool(info["success"]))
        if "strict_success" in info:
            result.strict_successes.append(bool(info["strict_success"]))
        if self._keep_trajectory:
            result.actions.append(action)
        self._see(obs, reward)
        if not (result.terminated or truncated or len(result.rewards) >= MAX_EPISODE_STEPS):
            return obs
        self._encoding.close()
        if self._video_config is not None:
            result.video = self._video.content
        return result

    def _see(self, obs: Obs, reward: float) -> Obs:
        require_finite(obs, reward)
        if self._keep_trajectory:
            self._result.observations.append({key: value.copy() for key, value in obs.items()})
            if not (self._result.states and self._env.has_large_state):
                with suppress(InputError):
                    self._result.states.append(self._env.get_state())
        if self._video_config is not None:
            try:
                self._video.add(self._frame(obs, self._video_config))
            except InputError as error:
                self._video_config, self._result.why_no_video = None, str(error)
        return obs

    def _frame(self, obs: Obs, config: VideoConfig) -> Array:
        from pyrl.sim.video_frames import with_caption

        frame = self._view.beside(self._env.render(config.size), obs)
        return with_caption(frame, self._result.rewards, self._result.successes) if config.overlay else frame
