"""What retracing sees of a ManiSkill2 scene: the hand, and the objects and goals that a path can end at.

Poses are 4x4 matrices in the world.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from pyrl.errors import InputError
from pyrl.sim.arm_control import ArmControl
from pyrl.sim.maniskill2.simulator import sapien
from pyrl.sim.observations import named_poses
from pyrl.sim.observations_math import invert
from pyrl.spaces import Array

# isort: split
# ManiSkill2 may be imported only after the simulator module.
from mani_skill2.utils.trimesh_utils import get_actor_meshes

_SAME_PLACE_METRES = 5e-4


@dataclass
class Landmark:
    """An object, a marker, or a place that the task names in its state, such as the peg's hole."""

    pose: Callable[[], Array]
    # Those of the collision shapes, in the landmark's own frame. Only objects have any.
    vertices: Array | None = None
    mass: float = 0.0
    # False for what may be a mere point, such as a goal's marker.
    is_oriented: bool = True

    @cached_property
    def bounds(self) -> Array:
        assert self.vertices is not None
        return np.array([self.vertices.min(0), self.vertices.max(0)])

    @cached_property
    def corners(self) -> Array:
        return np.array([(*corner, 1) for corner in product(*self.bounds.T)])

    def symmetries(self) -> list[Array]:
        """The quarter turns about the vertical that leave its shape as it is, in its own frame."""
        found = [np.eye(4)]
        if self.vertices is not None:
            vertical, tree = self.pose()[2, :3], KDTree(self.vertices)
            for quarters in (1, 2, 3):
                turn = np.eye(4)
                turn[:3, :3] = Rotation.from_rotvec(vertical * quarters * np.pi / 2).as_matrix()
                if tree.query(self.vertices @ turn[:3, :3].T)[0].max() < _SAME_PLACE_METRES:
                    found.append(turn)
        return found

    def distance_to(self, points: Array) -> float:
        """From its bounding box to the nearest of some homogeneous points in the world."""
        local = points @ invert(self.pose())[:3].T
        return float(np.linalg.norm(local - local.clip(*self.bounds), axis=1).min())


class Scene:
    """Holds on to the actors, so make a new one after each reset."""

    def __init__(self, native: Any) -> None:
        parts = getattr(native.agent.controller, "controllers", {})
        if not hasattr(native, "tcp") or list(parts) != ["arm", "gripper"]:
            raise InputError(
                f"retracing needs a fixed arm with a gripper, but this task's robot is a "
                f"{type(native.agent).__name__} with: {', '.join(parts)}. Use `pyrl demos convert` in its "
                "place; in a config, set augment=None."
            )
        self._native, self._gripper = native, parts["gripper"]
        self._arm = ArmControl(native)
        self.landmarks = self._objects()
        self.landmarks |= self._named_places()

    @property
    def hand(self) -> Array:
        return _matrix(self._native.tcp)

    @property
    def finger_speed(self) -> float:
        return float(np.abs(self._gripper.qvel).max())

    def toward(self, hand: Array, gain: float, held: str | None = None) -> Array:
        """The arm's action for one step towards a pose of the hand, making up for the sag of a load."""
        target = sapien.Pose.from_transformation_matrix(hand)
        if held is not None:
            load = self.landmarks[held]
            sag = (
                self._arm.sag(load.mass, (invert(self.hand) @ load.pose() @ load.corners.mean(0))[:3]) / gain
            )
            target *= sapien.Pose(-sag[:3], np.roll(Rotation.from_rotvec(-sag[3:]).as_quat(), 1))
        return self._arm.toward_pose(target, gain)

    def clearance(self, held: str | None, others: list[str] | None = None) -> float:
        """From the held object, or else the fingertips, to the nearest other object. The ground is none."""
        own = None if held is None else self.landmarks[held]
        points = self.hand[None, :, 3] if own is None else own.corners @ own.pose().T
        marks = [self.landmarks[name] for name in others or self.landmarks if name != held]
        return min((mark.distance_to(points) for mark in marks if mark.vertices is not None), default=np.inf)

    def object_at(self, name: str) -> str | None:
        """The landmark itself if it is an object, or else the object that it lies in."""
        place = self.landmarks[name].pose()[None, :, 3]
        for other, mark in {name: self.landmarks[name], **self.landmarks}.items():
            if mark.vertices is not None and (other == name or mark.distance_to(place) < _SAME_PLACE_METRES):
                return other
        return None

    def _objects(self) -> dict[str, Landmark]:
        native, found = self._native, {}
        bodies = [*native._actors]
        for articulation in native._articulations:
            bodies += [] if articulation is native.agent.robot else articulation.get_links()
        # By place and not by name, since names may repeat, or hold the model that an episode drew.
        for number, body in enumerate(bodies):
            if meshes := get_actor_meshes(body):
                vertices = np.concatenate([mesh.vertices for mesh in meshes])
                mass = body.mass if body.type == "dynamic" else 0.0
                found[f"object {number}"] = Landmark(partial(_matrix, body), vertices, mass)
            elif not body.get_collision_shapes():
                found[f"marker {number}"] = Landmark(partial(_matrix, body), is_oriented=False)
        return found

    def _named_places(self) -> dict[str, Landmark]:
        """The poses and positions in the task's state observation, but for the objects' and the hand's."""
        known, found = [self.hand, *(mark.pose() for mark in self.landmarks.values())], {}
        for name, pose in self._named_poses().items():
            if all(np.linalg.norm((pose - other)[:3, 3]) > _SAME_PLACE_METRES for other in known):
                found[name] = Landmark(partial(self._named_pose, name), is_oriented=name.endswith("_pose"))
        return found

    def _named_pose(self, name: str) -> Array:
        return self._named_poses()[name]

    def _named_poses(self) -> dict[str, Array]:
        # In the visual modes, tasks leave the objects' poses out.
        mode, self._native._obs_mode = self._native._obs_mode, "state_dict"
        try:
            return named_poses(self._native._get_obs_extra())
        finally:
            self._native._obs_mode = mode


def _matrix(body: Any) -> Array:
    return body.pose.to_transformation_matrix().astype(np.float64)
