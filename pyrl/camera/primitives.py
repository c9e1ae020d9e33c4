"""Simple meshes, with the triangles and texture coordinates that SAPIEN gives them."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from pyrl.camera.scene import Mesh
from pyrl.spaces import Array


def from_arrays(vertices: Any, faces: Any, normals: Any = None, uvs: Any = None) -> Mesh:
    """Missing normals are the mean of those of the faces around each vertex."""
    vertices = np.array(vertices, np.float32).reshape(-1, 3)
    faces = np.array(faces, np.int32).reshape(-1, 3)
    if normals is None:
        normals = np.zeros_like(vertices)
        np.add.at(normals, faces, unit(face_normals(vertices[faces]))[:, None])
    uvs = np.zeros((len(vertices), 2)) if uvs is None else uvs
    return Mesh(vertices, faces, unit(np.array(normals, np.float32)), np.array(uvs, np.float32))


def unit(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def face_normals(corners: Array) -> Array:
    """Of (N, 3, 3) triangles, each twice as long as its triangle's area."""
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])


def triangulate(points: Array, sizes: Array) -> Array:
    """(N, 3) rows of `points`, which are the corners of polygons of these sizes, one after another."""
    starts, counts = sizes.cumsum() - sizes, sizes - 2
    firsts, apex = counts.cumsum() - counts, starts.repeat(counts)
    second = apex + 1 + np.arange(len(apex)) - firsts.repeat(counts)
    triangles = np.column_stack([apex, second, second + 1])
    # A fan covers its polygon exactly, unless one of its triangles faces the other way.
    fan = face_normals(points[triangles])
    normals = np.add.reduceat(fan, firsts)
    folded = np.logical_or.reduceat((fan * normals.repeat(counts, axis=0)).sum(axis=1) < 0, firsts)
    for index in folded.nonzero()[0]:
        ring = starts[index] + np.arange(sizes[index])
        triangles[firsts[index] : firsts[index] + counts[index]] = _ears(points, ring, normals[index])
    return triangles


def _ears(points: Array, ring: Array, normal: Array) -> list[Array]:
    """Cut off, one at a time, a convex corner whose triangle holds no other corner."""
    ears = []
    while len(ring) >= 3:
        for _ in ring:
            ring = np.roll(ring, -1)
            ear, others = points[ring[:3]], points[ring[3:], None]
            sides = np.cross(np.roll(ear, -1, axis=0) - ear, others - ear) @ normal
            if face_normals(ear[None])[0] @ normal > 0 and not (sides >= 0).all(axis=1).any():
                break
        ears.append(ring[:3])
        ring = np.delete(ring, 1)
    return ears


def merge(meshes: Sequence[Mesh]) -> Mesh:
    meshes = meshes or [from_arrays([], [])]
    starts = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]])
    return from_arrays(
        np.concatenate([mesh.vertices for mesh in meshes]),
        np.concatenate([mesh.faces + start for mesh, start in zip(meshes, starts, strict=True)]),
        np.concatenate([mesh.normals for mesh in meshes]),
        np.concatenate([mesh.uvs for mesh in meshes]),
    )


@lru_cache(maxsize=64)
def faceted(mesh: Mesh) -> Mesh:
    """The same surface, with each triangle shaded flat."""
    corners = mesh.faces.ravel()
    return from_arrays(mesh.vertices[corners], np.arange(len(corners)), uvs=mesh.uvs[corners])


@cache
def square() -> Mesh:
    """From -1 to 1 in x and y, facing up."""
    corners = [(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)]
    return from_arrays(corners, [(0, 1, 2), (0, 2, 3)], uvs=[(0, 0), (1, 0), (1, 1), (0, 1)])


@cache
def cube() -> Mesh:
    """From -1 to 1 along each axis. Its texture is the cube unfolded into a cross, four cells by three."""
    x, y, z = np.eye(3)
    # Each side's cell, and the directions on the cube in which u and v grow.
    cross = [
        ((0, 1), z, y),
        ((1, 1), x, y),
        ((2, 1), -z, y),
        ((3, 1), -x, y),
        ((1, 2), x, -z),
        ((1, 0), x, z),
    ]
    flat = square()
    sides = [
        from_arrays(
            flat.vertices[:, :2] @ [u, v] + np.cross(u, v), flat.faces, uvs=(flat.uvs + cell) / (4, 3)
        )
        for cell, u, v in cross
    ]
    return merge(sides)


@cache
def sphere() -> Mesh:
    """Of radius 1, with its poles on the x axis."""
    angles = np.linspace(0, np.pi, 17)
    return _revolve(angles, np.zeros(17), 1 - angles / np.pi)


@lru_cache(maxsize=64)
def capsule(radius: float, half_length: float) -> Mesh:
    """Along the x axis. The middle half of its texture covers the straight part."""
    quarter = np.linspace(0, np.pi / 2, 9)
    angles = np.concatenate([quarter, quarter + np.pi / 2])
    heights = np.repeat([1, 0.5], 9) - angles / (2 * np.pi)
    return _revolve(angles, np.repeat([half_length, -half_length], 9), heights, radius)


def _revolve(angles: Array, shifts: Array, heights: Array, radius: float = 1.0, segments: int = 32) -> Mesh:
    """Rings around the x axis, at `angles` from it on a sphere, each then shifted along it."""
    polar, around = np.meshgrid(angles, np.linspace(0, 2 * np.pi, segments + 1), indexing="ij")
    normals = np.stack([np.cos(polar), np.sin(polar) * np.cos(around), np.sin(polar) * np.sin(around)], -1)
    vertices = normals * radius + shifts[:, None, None] * np.array([1, 0, 0])
    uvs = np.stack([around / (2 * np.pi), np.broadcast_to(heights[:, None], polar.shape)], -1)
    index = np.arange(polar.size).reshape(polar.shape)
    a, b, c, d = index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]
    faces = np.concatenate([np.stack([a, b, c], -1)[:-1], np.stack([a, c, d], -1)[1:]])
    return from_arrays(vertices, faces, normals.reshape(-1, 3), uvs.reshape(-1, 2))
