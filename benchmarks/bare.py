"""The unit of the other benchmarks: one state step of stock ManiSkill2 PickCube, with random actions."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from pyrl.sim.maniskill2.patches import make_without_vulkan
from pyrl.sim.maniskill2.simulator import registration

OPTIONS = {"obs_mode": "state", "control_mode": "pd_ee_delta_pose", "reward_mode": "dense"}
EPISODE_STEPS = 200


def stock_env(name: str = "PickCube-v0", **options: Any) -> Any:
    """The task's own class, with no time limit. It has no renderer, which a state step never calls."""
    return make_without_vulkan(registration.REGISTERED_ENVS[name].cls, {**OPTIONS, **options})


def random_actions(steps: int, size: int = 7) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, (steps, size)).astype(np.float32)


def bare_step_measure(steps: int = 400) -> Callable[[], float]:
    """A measure of seconds per step. Every call plays the same episodes; resets are not counted."""
    env, actions = stock_env(), random_actions(steps)

    def measure() -> float:
        seconds = 0.0
        for episode, first in enumerate(range(0, steps, EPISODE_STEPS)):
            env.reset(seed=episode)
            started = time.perf_counter()
            for action in actions[first : first + EPISODE_STEPS]:
                env.step(action)
            seconds += time.perf_counter() - started
        return seconds / steps

    env.step(actions[0])
    return measure
