"""Expresses "go there" in whichever of ManiSkill3's arm controllers is active.

Unlike ManiSkill2's, its end-effector controllers move and turn in the frame of the robot's base.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from pyrl.errors import InputError
from pyrl.sim.maniskill.control import POSE_MODES, STEP_METRES, STEP_RADIANS, shortened
from pyrl.sim.maniskill3.env import restore
from pyrl.sim.maniskill3.simulator import kinematics, sapien, structs
from pyrl.spaces import Array

_FROM_JOINTS = ("pd_joint_pos", "pd_joint_delta_pos", "pd_joint_target_delta_pos")
CONTROL_MODES = (*POSE_MODES, *_FROM_JOINTS)
SOURCE_MODES = (*CONTROL_MODES, "pd_ee_pose")


class ArmControl:
    """Holds on to the robot, so make a new one after each reset."""

    def __init__(self, native: Any) -> None:
        self._agent, self._mode = native.agent, native.control_mode
        parts = getattr(self._agent.controller, "controllers", {})
        if self._mode not in CONTROL_MODES or list(parts) not in (["arm", "gripper"], ["arm"]):
            raise InputError(
                f"env_cfg.control_mode is {self._mode!r}, but scripted experts and controller conversion "
                f"need a fixed arm, with one of: {', '.join(CONTROL_MODES)}."
            )
        self._arm = parts["arm"]

    def toward_pose(self, target: Any, gain: float = 1.0) -> Array:
        """The arm's action for one step along the straight path to a pose of the hand in the world."""
        to_base = self._agent.robot.pose.sp.inv()
        hand, target = to_base * self._kinematics.end_link.pose.sp, to_base * target
        shift = shortened(gain * (target.p - hand.p), STEP_METRES, np.inf)
        turn = Rotation.from_rotvec(shortened(gain * _turn(hand, target).as_rotvec(), STEP_RADIANS))
        waypoint = sapien.Pose(hand.p + shift, np.roll((turn * _rotation(hand)).as_quat(), 1))
        if self._mode in POSE_MODES:
            return self._for_pose(waypoint)[0]
        positions = self._kinematics.compute_ik(structs.Pose.create(waypoint), self._agent.robot.get_qpos())
        return self._for_joints((self._arm.qpos if positions is None else positions)[0].numpy())[0]

    def toward_joints(self, positions: Array) -> tuple[Array, bool]:
        """The arm's action for these joint positions, and whether one step can ask for all of the way."""
        if self._mode in _FROM_JOINTS:
            return self._for_joints(positions)
        solver = self._kinematics
        all_joints = self._agent.robot.get_qpos()[0].numpy().copy()
        all_joints[self._arm.active_joint_indices.numpy()] = positions
        solver.pmodel.compute_forward_kinematics(all_joints[solver.pmodel_active_joint_indices.numpy()])
        return self._for_pose(solver.pmodel.get_link_pose(solver.end_link_idx))

    @cached_property
    def _kinematics(self) -> Any:
        if self._mode in POSE_MODES:
            return self._arm.kinematics
        agent, joints = self._agent, self._arm.active_joint_indices
        return kinematics.Kinematics(agent.urdf_path, agent.ee_link_name, agent.robot, joints)

    def _for_pose(self, target_from_base: Any) -> tuple[Array, bool]:
        config = self._arm.config
        start = (self._arm._target_pose if config.use_target else self._arm.ee_pose_at_base).sp
        wanted = (target_from_base.p - start.p) / config.pos_upper
        action = shortened(wanted, 1, np.inf)
        if self._mode.endswith("_pose"):
            # The controller scales by the lower bound, which is negative.
            angles = _turn(start, target_from_base).as_euler("XYZ") / config.rot_lower
            wanted, action = np.append(wanted, angles), np.append(action, shortened(angles, 1))
        return action, np.allclose(action, wanted, atol=1e-3)

    def _for_joints(self, positions: Array) -> tuple[Array, bool]:
        config = self._arm.config
        if not config.use_delta:
            return positions, True
        start = self._arm._target_qpos if config.use_target else self._arm.qpos
        wanted = (positions - start[0].numpy()) / config.upper
        action = shortened(wanted, 1, np.inf)
        return action, np.allclose(action, wanted, atol=1e-3)


def _rotation(pose: Any) -> Rotation:
    return Rotation.from_quat(np.roll(pose.q, -1))


def _turn(start: Any, end: Any) -> Rotation:
    return _rotation(end) * _rotation(start).inv()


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
