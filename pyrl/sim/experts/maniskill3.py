"""Scripted experts for ManiSkill3's cube tasks."""

from typing import Any

import numpy as np

from pyrl.errors import InputError
from pyrl.registry import EXPERTS
from pyrl.sim.env import Env
from pyrl.sim.experts.base import Expert
from pyrl.sim.experts.panda import CLOSED, Move, PandaExpert
from pyrl.spaces import Array

_SIDE = 0.04


class ManiSkill3PandaExpert(PandaExpert):
    """ManiSkill3 gives batched tensors. The `sp` of a pose is the plain one that `decide` works with."""

    def __init__(self, env: Env) -> None:
        from pyrl.sim.maniskill3.control import ArmControl

        Expert.__init__(self, env)
        if (robot := self.native.robot_uids) != "panda":
            raise InputError(
                f"env_cfg.robot_uids is {robot!r}, but the scripted expert of {env.settings.env_name} moves "
                "the 'panda'. Use that robot, or name a file of demonstrations in buffer_filenames."
            )
        self._arm = ArmControl(self.native)  # type: ignore[assignment]

    @property
    def hand(self) -> Any:
        return self.native.agent.tcp.pose.sp

    @property
    def opening(self) -> float:
        return float(self.native.agent.robot.get_qpos()[0, -2:].sum())


@EXPERTS.register_module(name="PickCube-v1")
class PickCubeExpert(ManiSkill3PandaExpert):
    """Never turns the wrist: closing fingers square the cube up, and a policy need not read its angle."""

    noise = 0.2
    hold_steps = 3

    def decide(self) -> Move:
        cube, hand = self.native.cube.pose.sp.p, self.hand.p
        # The fingers may have met the cube at its edges, where it is wider than its side.
        if self.opening < 1.5 * _SIDE and np.linalg.norm(cube - hand) < 0.025:
            return Move(self.pointing_down(self.native.goal_site.pose.sp.p + hand - cube, 0.0), CLOSED)
        return self.reach(cube, heading=0.0, clearance=0.06, tolerance=0.016)

    def disturb(self, action: Array, noise: float, rng: np.random.Generator) -> Array:
        # Success needs the arm at rest, which full noise would rarely allow.
        miss = np.linalg.norm(self.native.goal_site.pose.sp.p - self.native.cube.pose.sp.p)
        return super().disturb(action, noise / 8 if miss <= self.native.goal_thresh else noise, rng)


@EXPERTS.register_module(name="PushCube-v1")
class PushCubeExpert(ManiSkill3PandaExpert):
    """Comes down behind the cube with closed fingers, and pushes it along x, where the goal lies."""

    noise = 0.1
    hold_steps = 3

    def decide(self) -> Move:
        cube = self.native.obj.pose.sp.p
        ahead, beside, above = self.hand.p - cube
        if -2 * _SIDE < ahead < -_SIDE / 4 and abs(beside) < _SIDE / 2 and above < _SIDE / 3:
            return Move(self.pointing_down(cube + [_SIDE / 4, 0, 0], 0.0), CLOSED)
        behind = cube - [1.25 * _SIDE, 0, 0]
        return self.reach(behind, heading=0.0, clearance=0.06, tolerance=0.02)._replace(grip=CLOSED)
