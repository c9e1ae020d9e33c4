"""An env that shows the clouds that a test hands it."""

import gymnasium as gym
import numpy as np

RED, GREY = (200, 20, 20), (120, 120, 120)


def cloud(*parts, to_base=None):
    """Each part is an array of positions and their one colour."""
    return {
        "xyz": np.concatenate([xyz for xyz, _ in parts], dtype=np.float32),
        "rgb": np.concatenate([np.tile(np.uint8(colour), (len(xyz), 1)) for xyz, colour in parts]),
        "to_frames": np.float32([np.eye(4) if to_base is None else to_base]),
        "state": np.float32([1, 2]),
    }


def row_of(count, spacing=0.02, height=0.005):
    return np.stack([0.001 + spacing * np.arange(count), np.full(count, 0.005), np.full(count, height)], 1)


class Slides(gym.Env):
    action_space = gym.spaces.Discrete(1)

    def __init__(self, *slides):
        self.slides = iter(slides)
        self.observation_space = gym.spaces.Dict(
            {
                key: gym.spaces.Box(0 if value.dtype == np.uint8 else -9, 255, value.shape, value.dtype)
                for key, value in slides[0].items()
            }
        )

    def reset(self, *, seed=None, options=None):
        return next(self.slides), {}

    def step(self, action):
        return next(self.slides), 0.0, False, False, {}
