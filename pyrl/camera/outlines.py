"""A convex polyhedron with few edges around a body. Pixels outside its image need no ray."""

import itertools
import math

import numpy as np

from pyrl.spaces import Array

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


def outline_of(points: Array) -> Array:
    """Homogeneous coordinates (4, 2 * EDGES): one end of each edge, then the other. Edges may repeat.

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
    ends = np.resize(edges, (EDGES, 2, 3)).T.reshape(3, -1)
    return np.concatenate([ends, np.ones((1, 2 * EDGES))], dtype=np.float32)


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
