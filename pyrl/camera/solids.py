"""A body's triangles, prepared once for ray casting and shared by every scene that uses them."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from embreex import mesh_construction, rtcore, rtcore_scene

from pyrl.camera.outlines import outline_of
from pyrl.camera.primitives import face_normals, unit
from pyrl.camera.scene import Body, Mesh
from pyrl.spaces import Array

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
        self.outline = outline_of(triangles.reshape(-1, 3))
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
