"""Takes a recorded step again, when the state that it led to is known."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from pyrl.errors import InputError
from pyrl.sim.env import Env, Step
from pyrl.spaces import Array

# The pose and velocities of a ManiSkill3 articulation's root, which come before its joints.
_ROOT_WIDTH = 13


def is_maniskill2(env: Env) -> bool:
    return any(base.__module__.startswith("mani_skill2.") for base in type(env.native).__mro__)


def is_maniskill3(env: Env) -> bool:
    return any(base.__module__.startswith("mani_skill.") for base in type(env.native).__mro__)


def is_soft_body(task: type) -> bool:
    """A state of such a task has 25 numbers for each particle, so recordings keep only the first."""
    return any(base.__name__ == "MPMBaseEnv" for base in task.__mro__)


def fit_states(env: Env, states: Array, stored: Mapping[str, int]) -> Array:
    """Recorded states, whose parts have these names and widths, in the layout of the env's present scene."""
    own = env.state_parts()
    if not own or not stored or (own.keys() != stored.keys() and [*own.values()] == [*stored.values()]):
        return states
    parts = dict(zip(stored, np.split(states, np.cumsum([*stored.values()])[:-1], -1), strict=True))
    fitted = []
    for name, width in own.items():
        part = parts.get(name, states[..., :0])
        if name.startswith("articulations/") and part.shape[-1] > width:
            # A batch on a GPU pads positions and velocities with zeros, up to its largest number of joints.
            joints, padded = ((each - _ROOT_WIDTH) // 2 for each in (width, part.shape[-1]))
            padding = _ROOT_WIDTH + np.r_[joints:padded, padded + joints : 2 * padded]
            part = part if part[..., padding].any() else np.delete(part, padding, -1)
        if part.shape[-1] != width:
            raise InputError(
                f"its states have {part.shape[-1]} numbers for {name}, but this scene has {width}. "
                "They come from another task, robot or object."
            )
        fitted.append(part)
    return np.concatenate(fitted, -1)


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

    restore = task.set_state
    # A task's `set_state` also wipes its memory of the step before, such as how far a faucet had turned.
    # It is needed only if what the task adds to the simulator's state, such as a goal, has changed.
    bodies, now = task.get_sim_state(), task.get_state()
    count = len(bodies)
    if np.array_equal(now[:count], bodies) and np.allclose(now[count:], state[count:], atol=1e-6):
        restore, state = task.set_sim_state, state[:count]

    def jump(action: Array) -> None:
        restore(np.array(state))
        simulate(action)
        restore(np.array(state))

    task.step_action, task._sim_steps_per_control = jump, 1
    try:
        yield
    finally:
        del task.step_action
        task._sim_steps_per_control = substeps
