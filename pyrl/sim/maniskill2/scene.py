"""A ManiSkill2 task as retracing sees it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from pyrl.sim.maniskill2.control import ArmControl
from pyrl.sim.maniskill2.simulator import sapien
from pyrl.sim.poses import invert
from pyrl.sim.retracing.scene import Landmark, Scene, body_landmark
from pyrl.spaces import Array

# isort: split
# ManiSkill2 may be imported only after the simulator module.
from mani_skill2.utils.trimesh_utils import get_actor_meshes


class ManiSkill2Scene(Scene):
    def __init__(self, native: Any) -> None:
        super().__init__(native)
        self._arm = ArmControl(native)

    @property
    def hand(self) -> Array:
        return _matrix(self.native.tcp)

    def toward(self, hand: Array, gain: float, held: str | None = None) -> Array:
        target = sapien.Pose.from_transformation_matrix(hand)
        if held is not None:
            # A peg would otherwise sag by its whole clearance.
            load = self.landmarks[held]
            centre = invert(self.hand) @ load.pose() @ load.corners.mean(0)
            sag = self._arm.sag(load.mass, centre[:3]) / gain
            target *= sapien.Pose(-sag[:3], np.roll(Rotation.from_rotvec(-sag[3:]).as_quat(), 1))
        return self._arm.toward_pose(target, gain)

    def restore(self, state: Array) -> None:
        self.native.set_state(state)

    def _bodies(self) -> Iterator[Landmark]:
        others = [each for each in self.native._articulations if each is not self.native.agent.robot]
        for body in [*self.native._actors, *(link for each in others for link in each.get_links())]:
            meshes = get_actor_meshes(body)
            # The ground is a plane, which has no mesh.
            if meshes or not body.get_collision_shapes():
                yield body_landmark(
                    partial(_matrix, body), meshes, body.mass if body.type == "dynamic" else 0
                )

    def _extra(self) -> Mapping[str, Array]:
        mode, self.native._obs_mode = self.native._obs_mode, "state_dict"
        try:
            return self.native._get_obs_extra()
        finally:
            self.native._obs_mode = mode


def _matrix(body: Any) -> Array:
    return body.pose.to_transformation_matrix().astype(np.float64)
