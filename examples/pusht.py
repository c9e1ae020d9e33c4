"""Push-T as Diffusion Policy's public data set sees and scores it. It needs pyrl's `pusht` extra.

Run it with `pyrl run examples/pusht_config.py --cfg-options agent_cfg.demo_replay_cfg.buffer_filenames=ZARR`.
"""

import gymnasium as gym
import numpy as np

# Where the data set's nine keypoints lie on the block, in pixels, as its states and keypoints show.
KEYPOINTS = np.array(
    [
        [9.27, -60.99, 60.91, -0.27, -14.06, 39.0, -39.95, -16.82, 23.54],
        [90.02, -1.19, -1.39, 25.54, 122.81, 32.86, 32.73, 62.87, -1.7],
    ]
).T


class PushT(gym.Wrapper):
    """An episode's rewards add up to the paper's score: its highest coverage, as a share of 0.95."""

    def __init__(self, render_mode: str | None = "rgb_array"):
        from gym_pusht.envs import PushTEnv

        super().__init__(PushTEnv(obs_type="state", render_mode=render_mode))
        shapes = {"state": (5,), "keypoint": KEYPOINTS.shape}
        self.observation_space = gym.spaces.Dict(
            {key: gym.spaces.Box(-np.inf, np.inf, shape, np.float32) for key, shape in shapes.items()}
        )

    def reset(self, *, seed=None, options=None):
        state, info = self.env.reset(seed=seed, options=options)
        self.best = 0.0
        return self.observe(state), info

    def step(self, action):
        state, coverage, terminated, truncated, info = self.env.step(action)
        gain, self.best = max(0.0, coverage - self.best), max(coverage, self.best)
        return self.observe(state), gain, terminated, truncated, info

    def observe(self, state: np.ndarray) -> dict:
        cos, sin = np.cos(state[4]), np.sin(state[4])
        keypoints = state[2:4] + KEYPOINTS @ np.array([[cos, sin], [-sin, cos]])
        return {"state": state.astype(np.float32), "keypoint": keypoints.astype(np.float32)}


gym.register("PushTKeypoints-v0", lambda **options: PushT(**options), max_episode_steps=300)
