"""A ManiSkill3 task as retracing sees it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from pyrl.sim.maniskill3.control import ArmControl
from pyrl.sim.maniskill3.env import restore
from pyrl.sim.maniskill3.simulator import sapien
from pyrl.sim.retracing.scene import Landmark, Scene, body_landmark
from pyrl.spaces import Array

# isort: split
# ManiSkill3 may be imported only after the simulator module.
from mani_skill.envs.utils.observations import parse_obs_mode_to_struct
from mani_skill.utils.geometry.trimesh_utils import get_component_meshes


class ManiSkill3Scene(Scene):
    def __init__(self, native: Any) -> None:
        super().__init__(native)
        self._arm = ArmControl(native)

    @property
    def hand(self) -> Array:
        return _matrix(self.native.agent.tcp._objs[0])

    def toward(self, hand: Array, gain: float, held: str | None = None) -> Array:
        return self._arm.toward_pose(sapien.Pose(hand.astype(np.float32)), gain)

    def restore(self, state: Array) -> None:
        restore(self.native, state)

    def _bodies(self) -> Iterator[Landmark]:
        scene, robot = self.native.scene, self.native.agent.robot
        bodies = [body for actor in scene.actors.values() for body in actor._bodies]
        for articulation in scene.articulations.values():
            bodies += [] if articulation is robot else [link._objs[0] for link in articulation.get_links()]
        for body in bodies:
            meshes = get_component_meshes(body)
            # The ground is a plane, which has no mesh.
            if meshes or not body.get_collision_shapes():
                yield body_landmark(partial(_matrix, body), meshes)

    def _extra(self) -> Mapping[str, Array]:
        mode, self.native.obs_mode_struct = (
            self.native.obs_mode_struct,
            parse_obs_mode_to_struct("state_dict"),
        )
        try:
            extra = self.native._get_obs_extra(self.native.get_info())
        finally:
            self.native.obs_mode_struct = mode
        return {name: value[0].numpy() for name, value in extra.items() if isinstance(value, torch.Tensor)}


def _matrix(body: Any) -> Array:
    return body.entity_pose.to_transformation_matrix().astype(np.float64)
