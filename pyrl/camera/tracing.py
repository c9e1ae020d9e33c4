"""Finds the nearest surface behind chosen pixels, as a rasteriser that culls back faces would."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pyrl.camera.rig import Rays, Rig, Spans
from pyrl.camera.solids import Solid
from pyrl.spaces import Array

# How far a ray restarts behind a back face or a hole, and how many of those it may pass.
_STEP_PAST = np.float32(2e-6)
_MAX_BACK_FACES = 16


class Hits(NamedTuple):
    pixel: Array
    body: Array
    # Within the body.
    triangle: Array
    # Along the camera's axis.
    depth: Array
    # The weights of the triangle's second and third corners.
    u: Array
    v: Array

    def take(self, rows: Array | slice) -> "Hits":
        return Hits(*[column[rows] for column in self])

    @staticmethod
    def join(parts: Sequence["Hits"]) -> "Hits":
        return parts[0] if len(parts) == 1 else Hits(*map(np.concatenate, zip(*parts, strict=True)))


_NO_HITS = Hits(*[np.empty(0, np.intp)] * 3, *[np.empty(0, np.float32)] * 3)
_ANSWERS = ("primID", "tfar", "u", "v", "Ng")


class Tracer:
    """For one moment. Rays move into each body's frame, so no acceleration structure is ever rebuilt."""

    def __init__(
        self,
        solids: Sequence[Solid],
        body_poses: Array,
        rig: Rig,
        camera_poses: Array,
        in_holes: Callable[[Hits], Array] | None = None,
    ) -> None:
        """`in_holes` says which hits are on clear texels, which rays pass as they do back faces."""
        self.rig, self.camera_poses = rig, camera_poses
        self._solids, self._in_holes = solids, in_holes
        self._to_cameras = _inverses(camera_poses)[:, :3] @ body_poses[:, None]
        # What takes `Rig.rays` to an origin and a direction in the world.
        self._to_world = np.zeros((len(camera_poses), 3, 6), np.float32)
        self._to_world[:, 2, :3] = camera_poses[:, :3, 3]
        self._to_world[..., 3:] = camera_poses[:, :3, :3].swapaxes(1, 2)

    def spans(self, outlines: Array, wanted: Array) -> Spans:
        """The pixels that each body may cover, and none where `wanted` is false."""
        return self.rig.spans(self._to_cameras, outlines, wanted)

    def nearest(self, rays: Rays, ranks: Array | None = None) -> Hits:
        """The nearest hit for each pixel that has one. `ranks`, by pixel of the rig, orders them."""
        if not len(rays.pixel):
            return _NO_HITS
        in_cameras, moved = self.rig.rays.take(rays.pixel, axis=0), np.empty((len(rays.pixel), 8), np.float32)
        for matrix, part in zip(self._to_bodies(), _parts(rays), strict=True):
            in_cameras[part].dot(matrix, out=moved[part])
        triangle, distance, u, v, is_back = self._cast(rays, moved)
        depth = distance + moved[:, 6]

        for _ in range(_MAX_BACK_FACES):
            again = is_back.nonzero()[0]
            if not len(again):
                break
            start, restarted = depth[again] + _STEP_PAST, moved[again]
            restarted[:, :3] += restarted[:, 3:6] * (start - restarted[:, 6])[:, None]
            triangle[again], distance, u[again], v[again], is_back[again] = self._cast(
                rays.take(again), restarted
            )
            depth[again] = distance + start

        rows = ((triangle >= 0) & ~is_back & (depth <= moved[:, 7])).nonzero()[0]
        winners = rows.take(_nearest_per_pixel(rays.pixel.take(rows), depth.take(rows)))
        if ranks is not None:
            winners = winners.take(ranks.take(rays.pixel.take(winners)).argsort(kind="stable"))
        return Hits(rays.pixel, _bodies(rays), triangle, depth, u, v).take(winners)

    def locate(self, hits: Hits) -> tuple[Array, Array]:
        """World positions, and the directions of the rays, both (3, N)."""
        rays = self._to_world.reshape(-1, 6).T.dot(self.rig.rays.take(hits.pixel, axis=0).T)
        return rays[:3] + rays[3:] * hits.depth, rays[3:]

    def directions(self, start: int, stop: int) -> Array:
        """(3, N) in the world, for a range of pixels."""
        return self._to_world.reshape(-1, 6)[:, 3:].T.dot(self.rig.rays[start:stop].T)

    def _to_bodies(self) -> Array:
        """What takes `Rig.rays` to 8 columns: a start on the near plane, a direction, and near and far."""
        rig, rotations, shifts = self.rig, self._to_cameras[..., :3], self._to_cameras[..., 3:]
        matrices = np.zeros((*rotations.shape[:3], 8), np.float32)
        matrices[..., :3], matrices[..., 3:6] = rotations * rig.near[:, None, None], rotations
        matrices[:, :, 2, :3] -= (rotations * shifts).sum(axis=2)
        matrices[:, :, 2, 6], matrices[:, :, 2, 7] = rig.near, rig.far
        return matrices.reshape(len(matrices), -1, 8)

    def _cast(self, rays: Rays, moved: Array) -> tuple[Array, Array, Array, Array, Array]:
        origins, directions = moved[:, :3], moved[:, 3:6]
        answers = [
            solid.cast(origins[part], directions[part])
            for solid, part in zip(self._solids, _parts(rays), strict=True)
            if part.start < part.stop
        ]
        triangle, distance, u, v, normal = (
            np.concatenate([each[key] for each in answers]) for key in _ANSWERS
        )
        facing = np.einsum("ij,ij->i", normal, directions)
        passes = (facing > 0) & (triangle >= 0)
        if self._in_holes is not None:
            rows = ((triangle >= 0) & ~passes).nonzero()[0]
            passes[rows] = self._in_holes(
                Hits(rays.pixel, _bodies(rays), triangle, distance, u, v).take(rows)
            )
        return triangle, distance, u, v, passes


def _bodies(rays: Rays) -> Array:
    return np.arange(len(rays.bounds) - 1).repeat(rays.bounds[1:] - rays.bounds[:-1])


def _parts(rays: Rays) -> list[slice]:
    bounds = rays.bounds.tolist()
    return list(map(slice, bounds, bounds[1:]))


def _inverses(poses: Array) -> Array:
    inverses = poses.copy()
    rotations = inverses[:, :3, :3] = poses[:, :3, :3].swapaxes(1, 2)
    inverses[:, :3, 3:] = -(rotations @ poses[:, :3, 3:])
    return inverses


def _nearest_per_pixel(pixel: Array, depth: Array) -> Array:
    """The row with the least depth for each pixel. Few hits share a pixel, so this beats sorting."""
    if not len(pixel):
        return pixel
    # Positive floats order as their bits do. The row breaks ties.
    keys = depth.view(np.int32).astype(np.int64) << 32 | np.arange(len(pixel))
    slots = pixel - pixel.min()
    least = np.empty(slots.max() + 1, np.int64)
    open_slots, open_keys = slots, keys
    while len(open_slots):
        least[open_slots] = open_keys
        better = (open_keys < least.take(open_slots)).nonzero()[0]
        open_slots, open_keys = open_slots.take(better), open_keys.take(better)
    return (least.take(slots) == keys).nonzero()[0]
