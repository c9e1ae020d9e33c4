"""An env that takes no time, with the observations of a point-cloud task."""

from typing import Any

import gymnasium as gym
import numpy as np

NAME = "Instant-v9"


class Instant(gym.Env[Any, Any]):
    def __init__(self, points: int = 1250) -> None:
        self.action_space = gym.spaces.Box(-1, 1, (7,), np.float32)
        self.observation_space = gym.spaces.Dict(
            xyz=gym.spaces.Box(-1, 1, (points, 3), np.float32),
            rgb=gym.spaces.Box(0, 255, (points, 3), np.uint8),
            state=gym.spaces.Box(-1, 1, (30,), np.float32),
            seed=0,
        )
        self._obs = self.observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._obs, float(action[0]), False, False, {}


def make() -> gym.Env[Any, Any]:
    return gym.wrappers.TimeLimit(Instant(), 200)


gym.register(NAME, Instant, max_episode_steps=200)
