"""Re-expresses a recorded ManiSkill2 episode in another controller.

Every position controller ends by handing joint targets to the simulator. So the targets are read
from the recording's controller, and the new controller is steered through the same targets.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pyrl.errors import InputError
from pyrl.sim.arm_control import CONTROL_MODES, ArmControl
from pyrl.sim.steering import steer_through
from pyrl.spaces import Array

SOURCE_MODES = tuple(mode for mode in CONTROL_MODES if mode != "pd_joint_vel")


def joint_targets(native: Any, mode: str, actions: Array, states: Array | None) -> Array:
    """Each step's arm targets followed by its gripper action. Call it after a reset; it disturbs the env."""
    agent = native.agent
    if mode not in SOURCE_MODES or mode not in agent.controllers:
        raise InputError(
            f"its controller {mode!r} cannot be converted to {agent.control_mode!r}. Set "
            f"env_cfg.control_mode={mode}, or use demonstrations in one of: {', '.join(SOURCE_MODES)}."
        )
    own_mode = agent.control_mode
    if actions.shape[1:] != agent.controllers[mode].action_space.shape:
        raise InputError(f"its actions have shape {actions.shape[1:]}, which is not that of {mode}.")
    if states is not None:
        native.set_state(states[0])
    agent.set_control_mode(mode)
    targets = []
    for step, action in enumerate(actions):
        if states is not None and len(states) > len(actions):
            native.set_state(states[step])
            agent.set_action(action)
        else:
            native.step_action(action)
        targets.append(np.append(agent.controller.controllers["arm"]._target_qpos, action[-1]))
    agent.set_control_mode(own_mode)
    return np.array(targets)


def follow(native: Any, targets: Array) -> Iterator[Array]:
    """Actions in the env's own controller. Each must be executed before the next is asked for."""
    return steer_through(targets, ArmControl(native).toward_joints)
