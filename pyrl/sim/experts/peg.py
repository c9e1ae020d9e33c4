"""A scripted expert for ManiSkill2's PegInsertionSide."""

import numpy as np

from pyrl.registry import EXPERTS
from pyrl.sim.experts.panda import CLOSED, Move, PandaExpert, heading_of
from pyrl.spaces import Array

# How far before the hole the peg's head waits until it is lined up.
_STAND_OFF = 0.01
# The controller holds up the arm's own weight, but sags under a load.
_SAG_METRES_A_KILOGRAM = 0.0055
_UNTURNED = np.array([1.0, 0, 0, 0])


@EXPERTS.register_module(name="PegInsertionSide-v0")
class PegInsertionSideExpert(PandaExpert):
    # Aiming beyond the target swings the peg by more than the hole's 3 mm of play.
    gain = 1.0
    noise = 0.01

    def decide(self) -> Move:
        peg = self.native.peg.pose
        half_length, radius, _ = self.native.peg_half_size
        # The head half goes into the box, and the hand needs room outside it.
        grasp = (peg * self.pose(np.array([-0.063, 0, 0]), _UNTURNED)).p
        if self.opening > 2 * radius + 0.006 or np.linalg.norm(grasp - self.hand.p) > 0.05:
            return self.reach(grasp, heading_of(peg), clearance=0.07, tolerance=0.008)
        aim = self._next_head_position(half_length) + [0, 0, _SAG_METRES_A_KILOGRAM * self.native.peg.mass]
        head = self.native.box_hole_pose * self.pose(aim, _UNTURNED)
        return Move(head * self.native.peg_head_pose.inv() * self.hand, CLOSED)

    def _next_head_position(self, half_length: float) -> Array:
        """In the hole's frame, whose x axis points inwards from an entrance at -half_length."""
        to_hole = self.native.box_hole_pose.inv()
        head, middle = (to_hole * self.native.peg_head_pose).p, (to_hole * self.native.peg.pose).p
        depth, miss = head[0] + half_length, np.abs(head[1:]).max()
        if depth > 0.003 and miss < 0.008:
            # Pushing hard on a peg that touches a wall would wedge it.
            along = min(0.01, head[0] + (0.025 if miss < 0.0025 else 0.005))
        elif miss < 0.0012 and np.abs(middle[1:]).max() < 0.0025:
            # Joints arrive at different times, so a long stride would bend the head's path off the hole.
            along = head[0] + 0.012
        else:
            along = -half_length - _STAND_OFF
        # Aiming a little to the far side of the axis halves the error that the load leaves.
        return np.array([along, *np.clip(-head[1:], -0.002, 0.002)])
