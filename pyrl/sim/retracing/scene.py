"""What retracing sees of a scene: the hand, and the objects and goals that a path can end at.

Poses are 4x4 matrices in the world.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from pyrl.errors import InputError
from pyrl.sim.observations import named_poses
from pyrl.sim.poses import invert
from pyrl.spaces import Array

_SAME_PLACE_METRES = 5e-4
# Anything wider is a table or a floor, which the hand is always near.
_WIDEST_OBJECT_METRES = 1.0
_WITHOUT = "Use `pyrl demos convert` in its place; in a config, set augment=None."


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


class Scene(ABC):
    """Holds on to the actors, so make a new one after each reset."""

    def __init__(self, native: Any) -> None:
        parts = getattr(native.agent.controller, "controllers", {})
        if list(parts) != ["arm", "gripper"]:
            raise InputError(
                f"retracing needs a fixed arm with a gripper, but this task's robot is a "
                f"{type(native.agent).__name__} with: {', '.join(parts)}. {_WITHOUT}"
            )
        self.native, self._gripper = native, parts["gripper"]
        # By number and not by name, since names may repeat, or hold the model that an episode drew.
        self.landmarks = {
            f"{'marker' if body.vertices is None else 'object'} {number}": body
            for number, body in enumerate(self._bodies())
            if body.vertices is None or np.ptp(body.bounds, axis=0).max() <= _WIDEST_OBJECT_METRES
        }
        self.landmarks |= self._named_places()

    @property
    @abstractmethod
    def hand(self) -> Array: ...

    @abstractmethod
    def toward(self, hand: Array, gain: float, held: str | None = None) -> Array:
        """The arm's action for one step towards a pose of the hand."""

    @abstractmethod
    def restore(self, state: Array) -> None:
        """Set the simulator's state, and observe nothing."""

    @abstractmethod
    def _bodies(self) -> Iterator[Landmark]:
        """Every actor and link but the robot's and the ground, in an order that each episode keeps."""

    @abstractmethod
    def _extra(self) -> Mapping[str, Array]:
        """The task's own entries of a state observation, whatever the env observes."""

    @property
    def finger_speed(self) -> float:
        return float(abs(self._gripper.qvel).max())

    def action_shape(self, mode: Any) -> tuple[int, ...] | None:
        """In another of the robot's controllers. None if it has no such one."""
        agent, own = self.native.agent, self.native.control_mode
        if mode not in agent.supported_control_modes:
            return None
        agent.set_control_mode(mode)
        shape = agent.action_space.shape[-1:]
        agent.set_control_mode(own)
        return tuple(shape)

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

    def _named_places(self) -> dict[str, Landmark]:
        """The poses and positions in the task's state observation, but for the objects' and the hand's."""
        known, found = [self.hand, *(mark.pose() for mark in self.landmarks.values())], {}
        for name, pose in named_poses(self._extra()).items():
            if all(np.linalg.norm((pose - other)[:3, 3]) > _SAME_PLACE_METRES for other in known):
                found[name] = Landmark(partial(self._named_pose, name), is_oriented=name.endswith("_pose"))
        return found

    def _named_pose(self, name: str) -> Array:
        return named_poses(self._extra())[name]


def body_landmark(pose: Callable[[], Array], meshes: list[Any], mass: float = 0.0) -> Landmark:
    """`meshes` are its collision shapes, of which a marker has none."""
    if not meshes:
        return Landmark(pose, is_oriented=False)
    return Landmark(pose, np.concatenate([mesh.vertices for mesh in meshes]), mass)
