"""Expresses "go there" in whichever of ManiSkill2's arm controllers is active.

Scripted experts name a pose and controller conversion names joint positions; both end here.
"""

from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from pyrl.errors import InputError
from pyrl.sim.maniskill.control import POSE_MODES, STEP_METRES, STEP_RADIANS, shortened
from pyrl.sim.maniskill2.simulator import controllers, sapien
from pyrl.spaces import Array

# isort: split
# ManiSkill2 may be imported only after the module above.
from mani_skill2.trajectory import replay_trajectory

_FROM_JOINT_POSITIONS = {
    "pd_joint_pos": lambda arm, positions: positions,
    "pd_joint_delta_pos": replay_trajectory.qpos_to_pd_joint_delta_pos,
    "pd_joint_target_delta_pos": replay_trajectory.qpos_to_pd_joint_target_delta_pos,
    "pd_joint_vel": replay_trajectory.qpos_to_pd_joint_vel,
}
CONTROL_MODES = (*POSE_MODES, *_FROM_JOINT_POSITIONS)

_GRAVITY = 9.81


class ArmControl:
    """Holds on to the robot, so make a new one after each reset."""

    def __init__(self, native: Any) -> None:
        agent = native.agent
        self._mode = agent.control_mode
        if self._mode not in CONTROL_MODES or "pd_ee_delta_pose" not in agent.controllers:
            raise InputError(
                f"env_cfg.control_mode is {self._mode!r}, but scripted experts and controller conversion "
                f"need a fixed arm with one of: {', '.join(CONTROL_MODES)}."
            )
        self._robot = agent.robot
        self._arm = agent.controller.controllers["arm"]
        # Whichever controller is active, this one has the arm's kinematics.
        self._kinematics = agent.controllers["pd_ee_delta_pose"].controllers["arm"]

    def toward_pose(self, target: Any, gain: float = 1.0) -> Array:
        """The arm's action for one step along the straight path to a pose of the hand in the world."""
        hand = self._kinematics.ee_pose
        error = hand.inv() * target
        shift = shortened(gain * error.p, STEP_METRES, np.inf)
        turn = shortened(gain * Rotation.from_quat(np.roll(error.q, -1)).as_rotvec(), STEP_RADIANS)
        step = sapien.Pose(shift, np.roll(Rotation.from_rotvec(turn).as_quat(), 1))
        waypoint = self._robot.pose.inv() * hand * step
        if self._mode in POSE_MODES:
            return self._for_pose(waypoint)[0]
        positions = self._kinematics.compute_ik(waypoint)
        return self._for_joints(self._kinematics.qpos if positions is None else positions)[0]

    def toward_joints(self, positions: Array) -> tuple[Array, bool]:
        """The arm's action for these joint positions, and whether one step can ask for all of the way."""
        if self._mode not in POSE_MODES:
            return self._for_joints(positions)
        all_joints = self._robot.get_qpos()
        all_joints[self._kinematics.joint_indices] = positions
        self._kinematics.pmodel.compute_forward_kinematics(all_joints)
        return self._for_pose(self._kinematics.pmodel.get_link_pose(self._kinematics.ee_link_idx))

    def sag(self, mass: float, centre: Array) -> Array:
        """The hand's shift and turn under a load at `centre`, all in its own frame.

        The controllers hold up the arm's own weight only, and its joints give like springs.
        """
        arm = self._kinematics
        jacobian = arm.pmodel.compute_single_link_local_jacobian(self._robot.get_qpos(), arm.ee_link_idx)
        jacobian = jacobian[:, arm.joint_indices]
        weight = -_GRAVITY * mass * arm.ee_pose.to_transformation_matrix()[2, :3]
        torques = jacobian.T @ np.append(weight, np.cross(centre, weight))
        return jacobian @ (torques / arm.config.stiffness)

    def _for_pose(self, target_from_base: Any) -> tuple[Array, bool]:
        start = self._arm._target_pose if self._arm.config.use_target else self._arm.ee_pose_at_base
        wanted = replay_trajectory.delta_pose_to_pd_ee_delta(
            self._arm, start.inv() * target_from_base, pos_only=self._mode.endswith("_pos")
        )
        action = np.concatenate([shortened(wanted[:3], 1, np.inf), shortened(wanted[3:], 1)])
        return action, np.allclose(action, wanted, atol=1e-3)

    def _for_joints(self, positions: Array) -> tuple[Array, bool]:
        wanted = _FROM_JOINT_POSITIONS[self._mode](self._arm, positions)
        action = shortened(wanted, 1, np.inf) if self._arm.config.normalize_action else wanted
        return action, np.allclose(action, wanted, atol=1e-3)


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


def _has_joint_targets(controller: Any) -> bool:
    """The end-effector controllers are of this class too, as are those that a soft-body task adds."""
    parts = getattr(controller, "controllers", {})
    return list(parts)[:1] == ["arm"] and isinstance(parts["arm"], controllers.PDJointPosController)
