"""Scripted experts for ManiSkill2's cube tasks and its peg."""

from typing import Any

import numpy as np

from pyrl.registry import EXPERTS
from pyrl.sim.experts.panda import CLOSED, OPEN, Move, PandaExpert, heading_of, turn_between
from pyrl.spaces import Array

_SIDE = 0.04
_QUARTER_TURN = np.pi / 2
# Metres from the Panda's base that a hand pointing straight down reaches with ease; and from wrist to grip.
_UPRIGHT_REACH = 0.765
_HAND_LENGTH = 0.21
# How far before the hole the peg's head waits until it is lined up.
_STAND_OFF = 0.01
# The controller holds up the arm's own weight, but sags under a load.
_SAG_METRES_A_KILOGRAM = 0.0055
_UNTURNED = np.array([1.0, 0, 0, 0])


class _CubeExpert(PandaExpert):
    def holds(self, cube: Any) -> bool:
        # The fingers may have met the cube at its edges, where it is wider than its side.
        return self.opening < 1.5 * _SIDE and float(np.linalg.norm(cube.pose.p - self.hand.p)) < 0.025

    def carry(self, cube: Any, destination: Array, heading: float) -> Move:
        # High places are out of reach for a hand that points straight down, so it leans forwards.
        lean = 2.5 * max(0.0, destination[2] - 0.35)
        leaning = self.pose(np.zeros(3), np.array([np.cos(lean / 2), 0, -np.sin(lean / 2), 0]))
        rotation = (leaning * self.pointing_down(np.zeros(3), heading)).q
        return Move(self.pose(destination + self.hand.p - cube.pose.p, rotation), CLOSED)


@EXPERTS.register_module(name="PickCube-v0")
class PickCubeExpert(_CubeExpert):
    """Never turns the wrist: closing fingers square the cube up, and a policy need not read its angle."""

    noise = 0.2
    hold_steps = 3

    def decide(self) -> Move:
        cube = self.native.obj
        if self.holds(cube):
            return self.carry(cube, self.destination(), heading=0.0)
        return self.reach(cube.pose.p, heading=0.0, clearance=0.06, tolerance=0.016)

    def destination(self) -> Array:
        return self.native.goal_pos

    def disturb(self, action: Array, noise: float, rng: np.random.Generator) -> Array:
        # Success needs the arm at rest, which full noise would rarely allow.
        return super().disturb(action, noise / 8 if self.native.check_obj_placed() else noise, rng)


@EXPERTS.register_module(name="LiftCube-v0")
class LiftCubeExpert(PickCubeExpert):
    def destination(self) -> Array:
        # Straight up from wherever the cube is: a visual policy cannot know where it began.
        return np.append(self.native.obj.pose.p[:2], self.native.goal_height + 1.5 * _SIDE)


@EXPERTS.register_module(name="StackCube-v0")
class StackCubeExpert(_CubeExpert):
    noise = 0.1
    hold_steps = 3

    def decide(self) -> Move:
        return self._within_reach(self._next_move())

    def _next_move(self) -> Move:
        cube, base = self.native.cubeA, self.native.cubeB
        top = base.pose.p + [0, 0, _SIDE]
        miss, height = float(np.linalg.norm((cube.pose.p - top)[:2])), (cube.pose.p - top)[2]
        if miss < 0.012 and abs(height) < 0.005:
            return Move(self.pointing_down(self.hand.p, heading_of(self.hand)), OPEN)
        if not self.holds(cube):
            return self.reach(cube.pose.p, self._grasp_heading(), clearance=0.07, tolerance=0.012)
        destination = top + [0, 0, min(0.04, 2 * max(0.0, miss - 0.005))]
        if height < 0.005 and miss > 0.02:
            # Rise clear of the other cube before crossing to it.
            destination[:2] = cube.pose.p[:2] + (top - cube.pose.p)[:2] * max(0.0, 1 - 0.07 / miss)
        return self.carry(cube, destination, heading_of(self.hand))

    def _grasp_heading(self) -> float:
        """Square to the cube; if the other is close, with the open fingers on the sides away from it."""
        cube = self.native.cubeA.pose
        # Counted from the hand's own heading, so that a policy that is unsure of the way commits by turning.
        turn = turn_between(heading_of(self.hand), heading_of(cube), _QUARTER_TURN)
        nearest = heading_of(self.hand) + turn
        to_base = self.native.cubeB.pose.p - cube.p
        beside = abs(turn_between(nearest, np.arctan2(to_base[1], to_base[0]), np.pi)) > 0.9
        if beside and np.linalg.norm(to_base) < 0.09:
            return nearest - np.copysign(_QUARTER_TURN, nearest)
        return nearest

    def _within_reach(self, move: Move) -> Move:
        """The controller does not move at all towards a pose that is too far, so the hand leans out first."""
        offset = (move.hand.p - self.native.agent.robot.pose.p) * [1, 1, 0]
        distance = float(np.linalg.norm(offset))
        outwards = offset / distance
        lean_so_far = float(self.hand.to_transformation_matrix()[:3, 2] @ outwards)
        excess = max(0.0, distance - _UPRIGHT_REACH - _HAND_LENGTH * lean_so_far)
        lean = max(0.0, distance + 0.015 - _UPRIGHT_REACH) / _HAND_LENGTH
        axis = np.cross(outwards, [0, 0, 1])
        leaning = self.pose(np.zeros(3), np.append(np.cos(lean / 2), np.sin(lean / 2) * axis))
        return Move(self.pose(move.hand.p - excess * outwards, (leaning * move.hand).q), move.grip)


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
