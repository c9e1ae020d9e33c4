"""Takes a recorded step again, when the state that it led to is known."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pyrl.sim.env import Env, Step
from pyrl.spaces import Array


def is_maniskill2(env: Env) -> bool:
    return any(base.__module__.startswith("mani_skill2.") for base in type(env.native).__mro__)


def is_maniskill3(env: Env) -> bool:
    return any(base.__module__.startswith("mani_skill.") for base in type(env.native).__mro__)


def step_to(env: Env, action: Array, state: Array) -> Step:
    """The reward of `action`, and the observation of `state`."""
    if is_maniskill2(env) and np.shape(state) == env.get_state().shape:
        with _landing_in(env.native, state):
            return env.step(action)
    return env.step(action, observe=False)._replace(obs=env.set_state(state))


@contextmanager
def _landing_in(task: Any, state: Array) -> Iterator[None]:
    """Within the block, this one task's step jumps to `state` instead of simulating its way there.

    A state lacks only the contacts, which rewards read to detect a grasp, and one sub-step finds those.
    That is faster than a whole step, and truer: a whole step from a restored state can lose its grasp.
    """
    simulate, substeps = task.step_action, task._sim_steps_per_control

    def jump(action: Array) -> None:
        task.set_state(np.array(state))
        simulate(action)
        task.set_state(np.array(state))

    task.step_action, task._sim_steps_per_control = jump, 1
    try:
        yield
    finally:
        del task.step_action
        task._sim_steps_per_control = substeps
