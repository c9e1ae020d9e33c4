"""A task written for gym 0.21 and registered with gym, as a user's old module is."""

import gym
import numpy as np


class Walk(gym.Env):
    """Walk right until past 1."""

    metadata = {"render.modes": ["rgb_array"]}
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, stride):
        self.stride, self.frames = stride, 0

    def reset(self):
        self.place = np.random.uniform(0, 0.1, 1)
        return self.place

    def step(self, action):
        self.place = self.place + self.stride * (2 * action - 1)
        done = bool(self.place[0] > 1)
        return self.place, -1.0, done, {"is_success": done}

    def render(self, mode="human"):
        assert mode == "rgb_array"
        self.frames += 1
        return np.full((16, 16, 3), 7, np.uint8)


gym.register("Walk-v9", entry_point="tests.old_gym_tasks:Walk", max_episode_steps=6, kwargs=dict(stride=0.3))
