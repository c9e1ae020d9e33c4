"""A body's triangles, prepared once for ray casting and shared by every scene that uses them."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from embreex import mesh_construction, rtcore, rtcore_scene

from pyrl.camera.primitives import face_normals, unit
from pyrl.camera.scene import Body, Mesh
from pyrl.spaces import Array

BOXES_PER_BODY = 3
# Corner i of a box takes the upper bound on axis k where bit k of i is set.
_CORNER_BITS = (np.arange(8)[:, None] >> np.arange(3) & 1).astype(bool)
BOX_EDGES = np.array([(i, i | bit) for i in range(8) for bit in (1, 2, 4) if not i & bit])
_TWIN_GAP = 1e-5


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
        # (BOXES_PER_BODY * 8, 4): homogeneous corners of boxes that together hold every triangle.
        self.outline = _outline(triangles)
        self._scene = rtcore_scene.EmbreeScene(_device(), robust=True)
        mesh_construction.TriangleMesh(self._scene, triangles)

    def cast(self, origins: Array, directions: Array) -> dict[str, Array]:
        """The first triangle, facing either way, along each ray: primID (-1 for none), tfar, u, v and Ng."""
        return self._scene.run(origins, directions, output=1)


def solid_of(body: Body) -> Solid:
    return _solid(tuple((shape.mesh, shape.placement) for shape in body))


# Some tasks rebuild their scene on every reset. The robot's links then stay, and old objects drop out.
_solid = lru_cache(maxsize=128)(Solid)


@cache
def _device() -> Any:
    return rtcore.EmbreeDevice()


def _with_twins_apart(triangles: Array) -> Array:
    """Two-sided surfaces hold each triangle twice. Lift both, so that a ray meets the one facing it first."""
    fingerprints = triangles.sum(axis=1, dtype=np.float64) @ [1, np.pi, np.e**3]
    _, group, sizes = np.unique(fingerprints, return_inverse=True, return_counts=True)
    twins = sizes[group] > 1
    triangles[twins] += _TWIN_GAP * unit(face_normals(triangles[twins]))[:, None]
    return triangles


def _outline(triangles: Array) -> Array:
    lows, highs = triangles.min(axis=1), triangles.max(axis=1)
    axis = np.argmax(highs.max(axis=0) - lows.min(axis=0))
    along = lows[:, axis] + highs[:, axis]
    slab = np.digitize(along, np.linspace(along.min(), along.max(), BOXES_PER_BODY + 1)[1:-1])
    boxes = [
        np.where(_CORNER_BITS, highs[slab == index].max(axis=0), lows[slab == index].min(axis=0))
        for index in np.resize(np.unique(slab), BOXES_PER_BODY)
    ]
    return np.pad(np.concatenate(boxes), ((0, 0), (0, 1)), constant_values=1)
