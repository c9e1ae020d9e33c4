"""The ground that the ManiSkill2 experts share: each step, they name a pose for the hand and a grip."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pyrl.sim.env import Env
from pyrl.sim.experts.base import Expert
from pyrl.spaces import Array, Obs

OPEN, CLOSED = 1.0, -1.0
# What a noise of 1 means for a controller that takes joint positions, as for its incremental twin.
_JOINT_NOISE_RADIANS = 0.1


class Move(NamedTuple):
    # A sapien.Pose in the world.
    hand: Any
    grip: float


class PandaExpert(Expert):
    """Decides from the present state alone, so that a policy without memory can copy it."""

    # The arm covers about 40% of the way to its target in a step, so aiming beyond it saves time.
    gain: ClassVar[float] = 1.5

    def __init__(self, env: Env) -> None:
        from pyrl.sim.maniskill2.control import ArmControl

        super().__init__(env)
        self._arm = ArmControl(self.native)

    @abstractmethod
    def decide(self) -> Move: ...

    def act(self, obs: Obs) -> Array:
        move = self.decide()
        return np.append(self._arm.toward_pose(move.hand, self.gain), move.grip).astype(np.float32)

    def noise_scale(self) -> Array:
        return np.append(arm_noise_scale(self.env)[:-1], super().noise_scale()[-1])

    @property
    def hand(self) -> Any:
        return self.native.tcp.pose

    @property
    def opening(self) -> float:
        """Metres between the fingers."""
        return float(self.native.agent.robot.get_qpos()[-2:].sum())

    def pose(self, position: Array, rotation: Array) -> Any:
        return type(self.hand)(position, rotation)

    def pointing_down(self, position: Array, heading: float) -> Any:
        """The hand above the table, its fingers closing across the direction `heading`."""
        return self.pose(position, np.array([0, np.cos(heading / 2), np.sin(heading / 2), 0]))

    def reach(self, grasp: Array, heading: float, clearance: float, tolerance: float) -> Move:
        """Come down on `grasp` through a funnel: the worse the hand is lined up, the higher it stays."""
        offset = self.hand.p - grasp
        miss = float(np.linalg.norm(offset[:2])) + 0.04 * abs(turn_between(heading_of(self.hand), heading))
        height = min(clearance, 3 * max(0.0, miss - tolerance / 2))
        arrived = miss < tolerance and offset[2] < tolerance
        return Move(self.pointing_down(grasp + [0, 0, height], heading), CLOSED if arrived else OPEN)


def arm_noise_scale(env: Env) -> Array:
    """What a noise of 1 means for each entry of the action. The gripper's gets none."""
    # A wrapper that clips the actions shows no bounds, and the controllers' own are -1 and 1.
    scale = np.nan_to_num(np.subtract(env.spec.action_high, env.spec.action_low)[:-1] / 2, posinf=1.0)
    if env.native.control_mode == "pd_joint_pos":
        scale[:] = _JOINT_NOISE_RADIANS
    return np.append(scale, 0)


def heading_of(pose: Any) -> float:
    """The direction of a pose's x axis, seen from above."""
    w, x, y, z = pose.q
    return float(np.arctan2(2 * (x * y + w * z), 1 - 2 * (y * y + z * z)))


def turn_between(start: float, end: float, symmetry: float = 2 * np.pi) -> float:
    """The smallest turn from `start` to `end`, for an object that looks the same every `symmetry`."""
    return float((end - start + symmetry / 2) % symmetry - symmetry / 2)
