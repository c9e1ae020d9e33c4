"""The poses that solve those of ManiSkill2's tasks that need no downloaded assets."""

from collections.abc import Iterator

import numpy as np

from pyrl.registry import PLANNERS
from pyrl.sim.experts.panda import heading_of, turn_between
from pyrl.sim.experts.planner import Planner, Waypoint

# A load sags, so the hand rests before the object's pose in it is measured again.
_SETTLING_STEPS = 4


@PLANNERS.register_module(name="PickCube-v0")
class PickCubePlanner(Planner):
    def waypoints(self) -> Iterator[Waypoint]:
        cube = self.native.obj
        yield from self.pick(cube.pose)
        yield self.carry(cube, self.pose(*(self.native.goal_pos - cube.pose.p)) * cube.pose, _SETTLING_STEPS)


@PLANNERS.register_module(name="LiftCube-v0")
class LiftCubePlanner(Planner):
    def waypoints(self) -> Iterator[Waypoint]:
        cube = self.native.obj
        yield from self.pick(cube.pose)
        # The goal's height is the least that counts.
        yield self.carry(cube, self.pose(z=self.native.goal_height + 0.02) * cube.pose, _SETTLING_STEPS)


@PLANNERS.register_module(name="StackCube-v0")
class StackCubePlanner(Planner):
    def waypoints(self) -> Iterator[Waypoint]:
        cube, base = self.native.cubeA, self.native.cubeB
        yield from self.pick(cube.pose)
        yield self.carry(cube, self.pose(z=0.1) * cube.pose)
        turn = turn_between(heading_of(cube.pose), heading_of(base.pose), symmetry=np.pi / 2)
        x, y, z = base.pose.p
        on_top = self.pose(x, y, z + 2 * self.native.box_half_size[2], yaw=heading_of(cube.pose) + turn)
        yield self.carry(cube, self.pose(z=0.04) * on_top)
        yield self.carry(cube, on_top)
        yield self.release()


@PLANNERS.register_module(name="PegInsertionSide-v0")
class PegInsertionSidePlanner(Planner):
    def waypoints(self) -> Iterator[Waypoint]:
        peg, goal, half_length = self.native.peg, self.native.goal_pose, self.native.peg_half_size[0]
        # The head half goes into the box, and the hand needs room outside it.
        yield from self.pick(peg.pose * self.pose(-max(0.05, 0.55 * half_length)), axes="y")
        for gap in (0.02, 0.01):
            yield self.carry(peg, goal * self.pose(-half_length - gap), _SETTLING_STEPS)
        yield self.carry(peg, goal, _SETTLING_STEPS)


@PLANNERS.register_module(name="PlugCharger-v0")
class PlugChargerPlanner(Planner):
    def waypoints(self) -> Iterator[Waypoint]:
        charger, goal = self.native.charger, self.native.goal_pose
        # The charger may lie so near the socket that an upright hand would strike that.
        yield from self.pick(self.native.charger_base_pose, axes="y", lean=0.35)
        for gap in (0.05, 0.02, 0.0):
            yield self.carry(charger, goal * self.pose(-gap), _SETTLING_STEPS)
