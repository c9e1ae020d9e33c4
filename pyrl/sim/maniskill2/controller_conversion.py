"""Re-expresses a recorded ManiSkill2 episode in another controller.

Every position controller ends by handing joint targets to the simulator. So the targets are read
from the recording's controller, and the new controller is steered through the same targets.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pyrl.errors import InputError
from pyrl.sim.maniskill2.arm_control import ArmControl
from pyrl.sim.maniskill2.simulator import controllers
from pyrl.sim.steering import steer_through
from pyrl.spaces import Array


def joint_targets(native: Any, mode: str, actions: Array, states: Array | None) -> Array:
    """Each step's arm targets, then any gripper's action. Call it after a reset; it disturbs the env."""
    agent = native.agent
    sources = [name for name, controller in agent.controllers.items() if _has_joint_targets(controller)]
    if mode not in sources:
        others = f", or use demonstrations in one of: {', '.join(sources)}" if sources else ""
        raise InputError(
            f"its controller {mode!r} cannot be converted to {agent.control_mode!r}. Set "
            f"env_cfg.control_mode={mode}{others}."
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
        parts = agent.controller.to_action_dict(action)
        parts["arm"] = agent.controller.controllers["arm"]._target_qpos
        targets.append(agent.controller.from_action_dict(parts))
    agent.set_control_mode(own_mode)
    return np.array(targets)


def follow(native: Any, targets: Array) -> Iterator[Array]:
    """Actions in the env's own controller. Each must be executed before the next is asked for."""
    arm = ArmControl(native)
    return steer_through(targets, arm.toward_joints, len(native.agent.controller.controllers["arm"].joints))


def _has_joint_targets(controller: Any) -> bool:
    """The end-effector controllers are of this class too, as are those that a soft-body task adds."""
    parts = getattr(controller, "controllers", {})
    return list(parts)[:1] == ["arm"] and isinstance(parts["arm"], controllers.PDJointPosController)
