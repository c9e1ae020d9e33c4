"""Gymnasium envs of every kind of space, and a user's wrappers. Simulator processes import this."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from pyrl.registry import WRAPPERS


class Spaces(gym.Env):
    """Shows samples of any space, and keeps what it showed and was given."""

    def __init__(self, seen=None, taken=None):
        self.observation_space = spaces.Box(-1, 1, (2,)) if seen is None else seen
        self.action_space = spaces.Box(-1, 1, (1,)) if taken is None else taken

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        self.given, self.shown = action, self.observation_space.sample()
        return self.shown, np.ones(1), False, False, {}


class Lamps(gym.Env):
    """Two switches must copy a lamp in a picture and a number beside it. Neither counts from 0."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (36, 36, 3), np.uint8), number=spaces.Discrete(2, start=5)
    )
    action_space = spaces.Tuple([spaces.Discrete(2, start=-1), spaces.Discrete(2, start=5)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit, self.number = (int(value) for value in self.np_random.integers([0, 5], [2, 7]))
        return self.observe(), {"success": False}

    def step(self, action):
        success = action == self.answer()
        return self.observe(), float(success), True, False, {"success": success}

    def observe(self):
        return dict(camera=np.full((36, 36, 3), 255 * self.lit, np.uint8), number=self.number)

    def answer(self):
        return self.lit - 1, self.number


class Thermostat(gym.Env):
    """Two actions must follow the observation: one far from 0, and one with only a lower bound."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Dict(heat=spaces.Box(100, 300, (1,)), flow=spaces.Box(20, np.inf, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.wanted, {}

    def step(self, action):
        assert action in self.action_space
        errors = np.abs(
            [(action["heat"] - 200) / 100 - self.wanted / 2, action["flow"] - 21 - self.wanted / 2]
        )
        return self.wanted, -errors.sum(), True, False, {}


@WRAPPERS.register_module()
class Repeat(gym.Wrapper):
    def __init__(self, inner, times: int = 2):
        super().__init__(inner)
        self.times = times

    def step(self, action):
        for _ in range(self.times):
            result = self.env.step(action)
            if result[2] or result[3]:
                break
        return result


gym.register("Spaces-v9", Spaces, max_episode_steps=3)
# By name, or Minari could not save it.
gym.register("Lamps-v9", "tests.gymnasium_tasks:Lamps")
gym.register("Thermostat-v9", Thermostat)
