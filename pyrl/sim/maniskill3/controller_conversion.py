"""Re-expresses a recorded ManiSkill3 episode in another controller, through the joint targets of both."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pyrl.errors import InputError
from pyrl.sim.maniskill3.arm_control import CONTROL_MODES, ArmControl
from pyrl.sim.maniskill3.env import restore
from pyrl.sim.steering import steer_through
from pyrl.spaces import Array

SOURCE_MODES = (*CONTROL_MODES, "pd_ee_pose")


def joint_targets(native: Any, mode: str, actions: Array, states: Array | None) -> Array:
    """Each step's arm targets, then any gripper's action. Call it after a reset; it disturbs the env."""
    agent, own_mode = native.agent, native.control_mode
    # It refuses a robot or a controller that nothing can be converted to.
    ArmControl(native)
    if mode not in SOURCE_MODES or mode not in agent.supported_control_modes:
        raise InputError(
            f"its controller {mode!r} cannot be converted to {own_mode!r}. Set "
            f"env_cfg.control_mode={mode}, or use demonstrations in one of: {', '.join(SOURCE_MODES)}."
        )
    if states is not None:
        restore(native, states[0])
    agent.set_control_mode(mode)
    try:
        if actions.shape[1:] != agent.single_action_space.shape:
            raise InputError(f"its actions have shape {actions.shape[1:]}, which is not that of {mode}.")
        agent.controller.reset()
        targets = []
        for step, action in enumerate(torch.tensor(actions)[:, None]):
            if states is not None and len(states) > len(actions):
                restore(native, states[step])
                agent.set_action(action)
            else:
                native._step_action(action)
            arm = agent.controller.controllers["arm"]
            gripper = actions[step, arm.single_action_space.shape[0] :]
            targets.append(np.append(arm._target_qpos[0].numpy(), gripper))
    finally:
        agent.set_control_mode(own_mode)
    return np.array(targets)


def follow(native: Any, targets: Array) -> Iterator[Array]:
    """Actions in the env's own controller. Each must be executed before the next is asked for."""
    arm = ArmControl(native)
    return steer_through(targets, arm.toward_joints, len(native.agent.controller.controllers["arm"].joints))
