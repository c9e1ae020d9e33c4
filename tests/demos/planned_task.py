"""A user's own task with its planner, as docs/demonstrations.md shows it, and one that inherits both."""

import numpy as np
from mani_skill2.envs.pick_and_place.pick_cube import PickCubeEnv
from mani_skill2.utils.registration import register_env

from pyrl.registry import PLANNERS
from pyrl.sim.experts.planner import Planner


@register_env("MoveCube-v0", max_episode_steps=200, override=True)
class MoveCubeEnv(PickCubeEnv):
    """The goal lies on the ground."""

    def _initialize_task(self):
        self.goal_pos = self.obj.pose.p + np.array([0, 0.12, 0])
        self.goal_site.set_pose(type(self.obj.pose)(self.goal_pos))


@PLANNERS.register_module(name="MoveCube-v0")
class MoveCubePlanner(Planner):
    def waypoints(self):
        cube = self.native.obj
        goal = self.pose(*(self.native.goal_pos - cube.pose.p)) * cube.pose
        yield from self.pick(cube.pose)
        yield self.carry(cube, self.pose(z=0.05) * cube.pose)
        yield self.carry(cube, self.pose(z=0.05) * goal)
        yield self.carry(cube, goal)
        yield self.release()


@register_env("MoveSmallCube-v0", max_episode_steps=200, override=True)
class MoveSmallCubeEnv(MoveCubeEnv):
    def _load_actors(self):
        self.cube_half_size = np.full(3, 0.015, np.float32)
        super()._load_actors()
