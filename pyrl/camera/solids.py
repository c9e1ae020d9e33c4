"""A body's triangles and outline, prepared once for ray casting and shared by every scene that uses them."""

import itertools
import math
from functools import lru_cache

import numpy as np

from pyrl.camera.embree import TriangleScene
from pyrl.camera.primitives import face_normals, unit
from pyrl.camera.scene import Body, Mesh
from pyrl.spaces import Array

_TWIN_GAP = 1e-5
EDGES = 48
# In metres. It covers rounding, and gives a flat body a thickness.
_PADDING = 1e-5
_NEGLIGIBLE = 1e-9
# One of each opposite pair of the normals that a face may have, the three axes first.
_STEPS = sorted(
    (step for step in itertools.product(range(-2, 3), repeat=3) if step > (0, 0, 0) and math.gcd(*step) == 1),
    key=np.count_nonzero,
)
_AXES = np.array(_STEPS) / np.linalg.norm(_STEPS, axis=1, keepdims=True)
_NORMALS = np.concatenate([_AXES, -_AXES])
_BLOCK = 2048


class Solid:
    """Everything is in the body's frame, and triangles are numbered through all its shapes."""

    def __init__(self, placed: tuple[tuple[Mesh, tuple[float, ...]], ...]) -> None:
        corners, normals = [], []
        for mesh, placement in placed:
            matrix = np.array(placement).reshape(3, 4)
            linear = matrix[:, :3]
            corners.append((mesh.vertices @ linear.T + matrix[:, 3]).astype(np.float32)[mesh.faces])
            normals.append(unit(mesh.normals @ np.linalg.pinv(linear)).astype(np.float32)[mesh.faces])
        triangles = _with_twins_apart(np.concatenate(corners))
        # (triangles, 3, 3): the normal at each corner.
        self.normals = np.concatenate(normals)
        self.triangle_counts = [len(each) for each in corners]
        self.outline = outline_of(triangles.reshape(-1, 3))
        self.scene = TriangleScene(triangles)


def solid_of(body: Body) -> Solid:
    return _solid(tuple((shape.mesh, shape.placement) for shape in body))


# Some tasks rebuild their scene on every reset. The robot's links then stay, and old objects drop out.
_solid = lru_cache(maxsize=128)(Solid)


def _with_twins_apart(triangles: Array) -> Array:
    """Two-sided surfaces hold each triangle twice. Lift both, so that a ray meets the one facing it first."""
    fingerprints = triangles.sum(axis=1, dtype=np.float64) @ [1, np.pi, np.e**3]
    _, group, sizes = np.unique(fingerprints, return_inverse=True, return_counts=True)
    twins = sizes[group] > 1
    triangles[twins] += _TWIN_GAP * unit(face_normals(triangles[twins]))[:, None]
    return triangles


def outline_of(points: Array) -> Array:
    """Coordinates (3, 2 * EDGES): one end of each edge, then the other. Edges may repeat.

    They are those of a convex polyhedron around the points, outside whose image a pixel needs no ray.
    It starts from the bounding box, and keeps cutting where the polyhedron stands out farthest.
    """
    reach = _reach(points) + _PADDING
    faces = [side + axis for side in (0, len(_AXES)) for axis in range(3)]
    edges = _edges(_NORMALS[faces], reach[faces])
    while True:
        excess = (edges.reshape(-1, 3) @ _NORMALS.T).max(axis=0) - reach
        faces.append(int(excess.argmax()))
        if excess.max() < 10 * _PADDING:
            break
        cut = _edges(_NORMALS[faces], reach[faces])
        if len(cut) > EDGES:
            break
        edges = cut
    return np.resize(edges, (EDGES, 2, 3)).T.reshape(3, -1).astype(np.float32)


def _reach(points: Array) -> Array:
    """How far the points extend along each of `_NORMALS`."""
    blocks = (_AXES @ points[start : start + _BLOCK].T for start in range(0, len(points), _BLOCK))
    return np.max([np.concatenate([each.max(axis=1), -each.min(axis=1)]) for each in blocks], axis=0)


def _edges(normals: Array, offsets: Array) -> Array:
    """(N, 2, 3): of the line in which two planes meet, the piece that is behind all the others."""
    first, second = np.triu_indices(len(normals), 1)
    along = np.cross(normals[first], normals[second])
    meet = np.abs(along).max(axis=1) > _NEGLIGIBLE
    first, second, along = first[meet], second[meet], along[meet]
    equations = np.stack([normals[first], normals[second], along], axis=1)
    sides = np.stack([offsets[first], offsets[second], np.zeros(len(along))], axis=1)
    anchor = np.linalg.solve(equations, sides[..., None])[..., 0]

    rate, room = along @ normals.T, offsets - anchor @ normals.T
    parallel = np.abs(rate) < _NEGLIGIBLE
    limit = room / np.where(parallel, 1, rate)
    low = np.where(~parallel & (rate < 0), limit, -np.inf).max(axis=1)
    high = np.where(~parallel & (rate > 0), limit, np.inf).min(axis=1)
    real = (high - low > _NEGLIGIBLE) & ~(parallel & (room < -_NEGLIGIBLE)).any(axis=1)
    return anchor[real, None] + along[real, None] * np.stack([low, high], axis=1)[real, :, None]
