"""Finds the nearest surface behind chosen pixels, as a rasteriser that culls back faces would."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyrl.camera.rig import Rig, Spans
from pyrl.camera.solids import Solid
from pyrl.spaces import Array

# How far a ray restarts behind a back face, and how many of those it may pass.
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

    def take(self, rows: Array) -> "Hits":
        return Hits(*[column.take(rows) for column in self])

    @staticmethod
    def join(parts: Sequence["Hits"]) -> "Hits":
        return parts[0] if len(parts) == 1 else Hits(*map(np.concatenate, zip(*parts, strict=True)))


_NO_HITS = Hits(*[np.empty(0, np.intp)] * 3, *[np.empty(0, np.float32)] * 3)


class Tracer:
    """For one moment. Rays move into each body's frame, so no acceleration structure is ever rebuilt."""

    def __init__(self, solids: Sequence[Solid], body_poses: Array, rig: Rig, camera_poses: Array) -> None:
        self.rig = rig
        self._solids = solids
        self._body_poses = body_poses
        self._camera_poses = camera_poses
        self._to_bodies = self._ray_matrices(_inverses(body_poses)[:, None] @ camera_poses)
        self._to_world = self._ray_matrices(camera_poses)

    def spans(self, bodies: Array, outlines: Array) -> Spans:
        """The pixels that each of `bodies` may cover. `outlines` are those of all bodies."""
        to_cameras = _inverses(self._camera_poses) @ self._body_poses[bodies, None]
        spans = self.rig.spans(to_cameras, outlines[bodies, None])
        return spans._replace(body=bodies[spans.body])

    def nearest(self, body: Array, pixel: Array) -> Hits:
        """Of the (body, pixel) pairs, which are ordered by body, the nearest hit for each pixel."""
        start, found = self.rig.near.take(self.rig.camera.take(pixel)), [_NO_HITS]
        for _ in range(_MAX_BACK_FACES):
            if not len(pixel):
                break
            hits, is_back = self._cast(body, pixel, start)
            found.append(hits.take((~is_back).nonzero()[0]))
            again = is_back.nonzero()[0]
            body, pixel, start = hits.body[again], hits.pixel[again], hits.depth[again] + _STEP_PAST
        hits = Hits.join(found[1:] or found)
        winners = _nearest_per_pixel(hits.pixel, hits.depth)
        far = self.rig.far.take(self.rig.camera.take(hits.pixel.take(winners)))
        return hits.take(winners[hits.depth.take(winners) <= far])

    def locate(self, hits: Hits) -> tuple[Array, Array]:
        """World positions, and the directions of the rays, both (3, N)."""
        rays = self._to_world.T @ self.rig.rays.take(hits.pixel, axis=0).T
        return rays[:3] + rays[3:] * hits.depth, rays[3:]

    def _cast(self, body: Array, pixel: Array, start: Array) -> tuple[Hits, Array]:
        in_cameras = self.rig.rays.take(pixel, axis=0).T
        bounds = body.searchsorted(np.arange(len(self._solids) + 1)).tolist()
        groups = [(i, slice(a, b)) for i, (a, b) in enumerate(zip(bounds, bounds[1:], strict=False)) if a < b]
        rays = np.concatenate([self._to_bodies[i].T @ in_cameras[:, part] for i, part in groups], axis=1)
        rays[:3] += rays[3:] * start
        origins, directions = rays[:3].T, rays[3:].T
        results = [self._solids[i].cast(origins[part], directions[part]) for i, part in groups]
        triangle, distance, u, v, normal = (
            np.concatenate([result[key] for result in results]) for key in ("primID", "tfar", "u", "v", "Ng")
        )
        rows = (triangle >= 0).nonzero()[0]
        facing = normal.take(rows, axis=0).T * rays[3:].take(rows, axis=1)
        hits = Hits(pixel, body, triangle, distance, u, v).take(rows)
        np.add(hits.depth, start.take(rows), out=hits.depth)
        return hits, facing[0] + facing[1] + facing[2] > 0

    @staticmethod
    def _ray_matrices(poses: Array) -> Array:
        """From (..., cameras, 4, 4) camera poses, what takes `Rig.rays` to an origin and a direction."""
        matrices = np.zeros((*poses.shape[:-2], 3, 6), np.float32)
        matrices[..., 2, :3] = poses[..., :3, 3]
        matrices[..., 3:] = poses[..., :3, :3].swapaxes(-1, -2)
        return matrices.reshape(*poses.shape[:-3], 3 * poses.shape[-3], 6)


def _inverses(poses: Array) -> Array:
    inverses = poses.copy()
    rotations = inverses[:, :3, :3] = poses[:, :3, :3].swapaxes(1, 2)
    inverses[:, :3, 3:] = -(rotations @ poses[:, :3, 3:])
    return inverses


def _nearest_per_pixel(pixel: Array, depth: Array) -> Array:
    """The row with the least depth for each pixel. Few hits share a pixel, so this beats sorting."""
    rows = contenders = np.arange(len(pixel))
    if not len(rows):
        return rows
    slot = pixel - pixel.min()
    holder = np.empty(slot.max() + 1, np.intp)
    while len(contenders):
        slots = slot.take(contenders)
        holder[slots] = contenders
        contenders = contenders[depth.take(contenders) < depth.take(holder.take(slots))]
    return (holder.take(slot) == rows).nonzero()[0]
