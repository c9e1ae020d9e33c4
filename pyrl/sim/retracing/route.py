"""A demonstration as a route: stretches between changes of grip, each tied to the landmark that it ends at.

As in MimicGen, a stretch is carried over to another scene by moving it with that landmark. Poses are 4x4
matrices, and the offset between two is six numbers in metres, of which the last three are the turn.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation

from pyrl.sim.poses import invert
from pyrl.sim.retracing.scene import Scene
from pyrl.spaces import Array

METRES_A_RADIAN = 0.1
# An object that moves further than this in a stretch was moved on purpose.
_MOVED_METRES = 0.01
_SLIP_METRES = 0.03
# From this close to its landmark on, a path is carried over rigidly.
_APPROACH_METRES = 0.045
# Keyframes are set where a straight line would stray by more than this share of the clearance.
_STRAY_SHARE, _STRAY_METRES = 0.1, (0.001, 0.02)
# A shift of the path is spread over its horizontal travel, so that lifts and descents stay vertical.
_VERTICAL_WEIGHT = 0.05


def offset(poses: Array, origin: Array) -> Array:
    """From `origin` to one pose or many, along the world's axes."""
    turn = Rotation.from_matrix(poses[..., :3, :3] @ origin[:3, :3].T).as_rotvec()
    return np.concatenate([poses[..., :3, 3] - origin[:3, 3], METRES_A_RADIAN * turn], axis=-1)


def moved(pose: Array, by: Array) -> Array:
    """The pose whose offset from `pose` is `by`."""
    result = pose.copy()
    result[:3, 3] += by[:3]
    result[:3, :3] = Rotation.from_rotvec(by[3:] / METRES_A_RADIAN).as_matrix() @ pose[:3, :3]
    return result


def angle(first: Array, second: Array) -> float:
    return float(np.linalg.norm(offset(first, second)[3:])) / METRES_A_RADIAN


@dataclass(frozen=True)
class Stretch:
    grip: float
    # The object in the hand, and its pose there. The keyframes are its poses, or else the hand's.
    held: str | None
    in_hand: Array
    keyframes: Array
    # For each keyframe, from 0 to 1: how far it goes with the landmark, rather than with the start.
    blend: Array
    landmark: str | None
    # As the stretch began. `size` is of the object that the landmark is, or lies in.
    landmark_pose: Array
    size: Array | None
    landmark_stays: bool

    def placements(self, scene: Scene) -> list[Array]:
        """The ways in which the landmark can stand in for the recorded one, each as a turn in its frame."""
        return [np.eye(4)] if self.landmark is None else scene.landmarks[self.landmark].symmetries()

    def carried_over(self, scene: Scene, start: Array, placement: Array) -> Array:
        """The keyframes in `scene`, for a hand or held object that begins at `start`."""
        local, pose = invert(self.landmark_pose) @ self.keyframes, self.landmark_pose
        if self.landmark is not None:
            landmark = scene.landmarks[self.landmark]
            pose = landmark.pose() @ placement
            if not landmark.is_oriented and angle(pose, self.landmark_pose) < 1e-3:
                # A point asks for no heading, so the hand turns only as much as it did in the recording.
                pose = moved(pose, offset(start, self.keyframes[0]) * [0, 0, 0, 0, 0, 1])
            if self.size is not None and (size := _size(scene, self.landmark)) is not None:
                local[:, :3, 3] *= np.abs(placement[:3, :3].T) @ size / self.size
        rigid = pose @ local
        miss = offset(start, rigid[0])
        return np.array(
            [moved(key, (1 - share) * miss) for key, share in zip(rigid, self.blend, strict=True)]
        )


def read_route(scene: Scene, states: Array, grips: Array) -> list[Stretch]:
    """`states` has the state before each step, and the last. `grips` has each step's gripper action."""
    hands, grips = [], _without_twitches(grips)
    tracks: dict[str, list[Array]] = {name: [] for name in scene.landmarks}
    for state in states[: len(grips) + 1]:
        scene.restore(state)
        hands.append(scene.hand)
        for name, track in tracks.items():
            track.append(scene.landmarks[name].pose())
    poses = {name: np.array(track) for name, track in tracks.items()}
    hand = np.array(hands)
    spans = list(pairwise([0, *np.flatnonzero(np.diff(grips < 0)) + 1, len(grips)]))
    helds = [_held(scene, hand, poses, first, last) if grips[first] < 0 else None for first, last in spans]

    route = []
    for (first, last), held, held_next in zip(spans, helds, [*helds[1:], None], strict=True):
        path = (hand if held is None else poses[held])[first : last + 1]
        # Where the held object began counts too: that is all that a plain lift can be tied to.
        distances = {name: np.linalg.norm((track[first] - path[-1])[:3, 3]) for name, track in poses.items()}
        landmark = held_next or min(distances, key=distances.__getitem__, default=None)
        scene.restore(states[first])
        solid = None if landmark is None else scene.object_at(landmark)
        size = None if landmark is None else _size(scene, landmark)
        gaps = np.empty((2, len(path)))
        for step in range(len(path)):
            scene.restore(states[first + step])
            gaps[:, step] = scene.clearance(held), scene.clearance(held, [solid]) if solid else np.inf
        keys = [0, *_keyframes(path, np.clip(_STRAY_SHARE * gaps[0], *_STRAY_METRES), 0, len(path) - 1)]
        marks = np.eye(4)[None] if landmark is None else poses[landmark][first : last + 1]
        route.append(
            Stretch(
                grip=float(np.median(grips[first:last])),
                held=held,
                in_hand=invert(hand[last]) @ path[-1],
                keyframes=path[keys],
                blend=_blend(path[keys], np.array(keys) >= _arrival(gaps[1])),
                landmark=landmark,
                landmark_pose=marks[0],
                size=size,
                landmark_stays=bool(np.linalg.norm(offset(marks[-1], marks[0])) < _MOVED_METRES),
            )
        )
    return route


def _without_twitches(grips: Array) -> Array:
    """A grip that is undone by the next step does nothing, and as a stretch it would be a detour."""
    grips = grips.copy()
    for step in reversed(range(len(grips) - 1)):
        neighbours = grips[[abs(step - 1), step + 1]]
        if ((neighbours < 0) != (grips[step] < 0)).all():
            grips[step] = grips[step + 1]
    return grips


def _held(scene: Scene, hand: Array, poses: dict[str, Array], first: int, last: int) -> str | None:
    """The nearest object that moved, and that kept its place in the hand."""
    found = {}
    for name, track in poses.items():
        before, after = ((invert(hand[step]) @ track[step])[:3, 3] for step in (first, last))
        has_moved = np.linalg.norm(offset(track[last], track[first])) > _MOVED_METRES
        is_object = scene.landmarks[name].vertices is not None
        if is_object and has_moved and np.linalg.norm(after - before) < _SLIP_METRES:
            found[name] = np.linalg.norm(after)
    return min(found, key=found.__getitem__, default=None)


def _size(scene: Scene, landmark: str) -> Array | None:
    solid = scene.object_at(landmark)
    return None if solid is None else np.ptp(scene.landmarks[solid].bounds, axis=0)


def _keyframes(path: Array, tolerances: Array, first: int, last: int) -> list[int]:
    """Those steps after `first` between which straight lines stay near the path (Douglas-Peucker)."""
    points = offset(path[first : last + 1], path[last])
    shares = np.clip(points @ points[0] / max(points[0] @ points[0], 1e-12), 0, 1)
    strays = np.linalg.norm(points - shares[:, None] * points[0], axis=1) / tolerances[first : last + 1]
    if strays.max() <= 1:
        return [last]
    worst = first + int(strays.argmax())
    return _keyframes(path, tolerances, first, worst) + _keyframes(path, tolerances, worst, last)


def _arrival(gaps: Array) -> int:
    """The step from which the path stays close to its landmark."""
    return int(np.flatnonzero(gaps >= min(_APPROACH_METRES, 0.9 * gaps.max()))[-1])


def _blend(keyframes: Array, has_arrived: Array) -> Array:
    moves = np.diff(keyframes[:, :3, 3], axis=0)
    travel = np.linalg.norm(moves[:, :2], axis=1) + _VERTICAL_WEIGHT * np.abs(moves[:, 2]) + 1e-9
    travelled = np.append(0, travel.cumsum())
    return np.minimum(1, travelled / travelled[max(1, has_arrived.argmax())])
