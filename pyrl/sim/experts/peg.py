"""A scripted expert for ManiSkill2's PegInsertionSide."""

import numpy as np

from pyrl.registry import EXPERTS
from pyrl.sim.experts.panda import CLOSED, Move, PandaExpert, heading_of
from pyrl.spaces import Array

# How far before the hole the peg's head waits until it is lined up.
_STAND_OFF = 0.02
_UNTURNED = np.array([1.0, 0, 0, 0])


@EXPERTS.register_module(name="PegInsertionSide-v0")
class PegInsertionSideExpert(PandaExpert):
    noise = 0.01

    def decide(self) -> Move:
        peg = self.native.peg.pose
        half_length, radius, _ = self.native.peg_half_size
        # The head half goes into the box, and the hand needs room outside it.
        grasp = (peg * self.pose(np.array([-0.05, 0, 0]), _UNTURNED)).p
        if self.opening > 2 * radius + 0.004 or np.linalg.norm(grasp - self.hand.p) > 0.035:
            return self.reach(grasp, heading_of(peg), clearance=0.07, tolerance=0.008)
        head = self.native.box_hole_pose * self.pose(self._next_head_position(half_length), _UNTURNED)
        return Move(head * self.native.peg_head_pose.inv() * self.hand, CLOSED)

    def _next_head_position(self, half_length: float) -> Array:
        """In the hole's frame, whose x axis points inwards from an entrance at -half_length."""
        to_hole = self.native.box_hole_pose.inv()
        head, middle = (to_hole * self.native.peg_head_pose).p, (to_hole * self.native.peg.pose).p
        inside = head[0] > -half_length + 0.003 and np.abs(head[1:]).max() < 0.008
        lined_up = np.abs(head[1:]).max() < 0.002 and np.abs(middle[1:]).max() < 0.003
        if inside or lined_up:
            return np.array([min(0.005, head[0] + 0.03), 0, 0])
        return np.array([-half_length - _STAND_OFF, 0, 0])
