import os
import sys

import numpy as np

from pyrl.sim.make import make_env

OPTIONS = dict(control_mode="pd_ee_delta_pose", reward_mode="dense")


def make(obs_mode, env_name="PickCube-v0", camera_backend="embree", **keys):
    return make_env(
        {**OPTIONS, "env_name": env_name, "obs_mode": obs_mode, "camera_backend": camera_backend, **keys}
    )


def marker_pixels(rgb):
    """How many of these (..., 3) colours are the goal marker's green."""
    red, green, blue = np.moveaxis(rgb.astype(int), -1, 0)
    return int(((green > 100) & (red < green / 2) & (blue < green / 2)).sum())


def with_goal_in_view(env):
    """Start a PickCube episode whose goal is in front of every camera."""
    env.reset(0)
    env.native.goal_pos = np.array([0.05, 0.03, 0.06])
    env.native.goal_site.set_pose(type(env.native.obj.pose)(env.native.goal_pos))
    return env.step(np.zeros(7, np.float32)).obs


def look_around(env, _):
    """Runs in a worker."""
    env.reset(0)
    env.step(np.zeros(7, np.float32))
    env.render(32)
    return "torch" in sys.modules, os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("DISPLAY")
