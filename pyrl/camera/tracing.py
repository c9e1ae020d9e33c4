"""Finds the nearest surface behind chosen pixels, as a rasteriser that culls back faces would.

Rays move into each body's frame, so no acceleration structure is ever rebuilt. Bodies are taken one at a
time, which keeps a mesh in the cache, and from near to far, so that what is hidden gets no ray.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache

import numpy as np

from pyrl.camera import embree
from pyrl.camera.scene import Lens, View
from pyrl.spaces import Array
from pyrl.utils.jit import compiler

HIT = np.dtype(
    [
        ("pixel", np.int32),
        ("body", np.int32),
        # Numbered through all bodies.
        ("triangle", np.int32),
        # Along the camera's axis.
        ("depth", np.float32),
        # The weights of the triangle's second and third corners.
        ("u", np.float32),
        ("v", np.float32),
        # In the world: the point, and the direction of its ray.
        ("position", np.float32, 3),
        ("ray", np.float32, 3),
    ]
)
BODY = np.dtype([("scene", np.uintp), ("first_triangle", np.intp)])
# How many back faces of a body a ray may pass.
_MAX_BACK_FACES = 16
_STEP_PAST = 2e-6
# In pixels, for rounding.
_MARGIN = 0.02

_compiled = compiler()


class Rig:
    """Several cameras at one moment. Pixels are numbered row by row, one camera after another."""

    def __init__(self, views: Sequence[View]) -> None:
        self.lenses, self.starts = _layout(tuple(view.lens for view in views))
        self.size = self.starts[-1]
        self.poses = np.array([view.pose for view in views], np.float32)


@lru_cache(maxsize=8)
def _layout(lenses: tuple[Lens, ...]) -> tuple[Array, list[int]]:
    starts = np.cumsum([0] + [lens.width * lens.height for lens in lenses])
    return np.array([astuple(lens) for lens in lenses], np.float64), starts.tolist()


@_compiled
def trace(
    bodies: Array,
    outlines: Array,
    body_poses: Array,
    lenses: Array,
    camera_poses: Array,
    first: int,
    chosen: Array,
    beyond: Array,
    floor: float,
) -> tuple[Array, int]:
    """The `HIT`s above `floor` of the `chosen` pixels, in no order, and the number of rays that they took.

    `chosen` is a mask that starts at pixel `first`. Unless `beyond` is empty, it has a depth for each body
    and each of those pixels, and only what lies behind that counts.
    """
    hits, rows = np.empty(np.count_nonzero(chosen), HIT), np.full(len(chosen), -1, np.int32)
    ray = np.zeros(embree.RAY_WORDS, np.float32)
    words = ray.view(np.int32)
    limits, nearest = np.empty((len(bodies), 8)), np.empty(len(bodies))
    to_bodies = np.empty((len(bodies), 3, 4))
    count, rays, end = 0, 0, -first
    for camera in range(len(lenses)):
        lens, eye = lenses[camera], camera_poses[camera]
        width, height, (fx, fy, cx, cy, near, far) = int(lens[0]), int(lens[1]), lens[2:]
        start, end = end, end + width * height
        if end <= 0 or start >= len(chosen):
            continue
        for body in range(len(bodies)):
            _between(eye, body_poses[body], to_bodies[body])
            # From above the floor, what lies wholly under it can hide no point that is kept.
            matters = eye[2, 3] <= floor or _top(outlines[body], body_poses[body]) > floor
            nearest[body] = np.inf
            # Physics that has blown up gives NaN, from which no pixel's index may be computed.
            if matters and math.isfinite(to_bodies[body, 0, 3]):
                nearest[body] = _bound(outlines[body], to_bodies[body], lens, limits[body])

        found = count
        for body in _ascending(nearest):
            if not nearest[body] <= far:
                break
            right, low, right_low, right_high, left, high, left_high, left_low = limits[body]
            to_body, scene = to_bodies[body], bodies[body].scene
            for axis in range(3):
                ray[embree.ORIGIN + axis] = to_body[axis, 3]
            top = math.ceil(min(max(-high, -start // width, 0), height))
            bottom = math.floor(max(min(low, (len(chosen) - start - 1) // width, height - 1), -1))
            for row in range(top, bottom + 1):
                at, y = start + row * width, (row + 0.5 - cy) / fy
                leftmost = min(max(-left, -left_high - row, row - left_low, -at, 0), width)
                rightmost = max(min(right, right_low - row, right_high + row, width - 1), -1)
                for column in range(math.ceil(leftmost), min(math.floor(rightmost) + 1, len(chosen) - at)):
                    index = at + column
                    if not chosen[index]:
                        continue
                    limit = far if rows[index] < 0 else hits[rows[index]].depth
                    if limit < nearest[body]:
                        continue
                    x = (column + 0.5 - cx) / fx
                    for axis in range(3):
                        ray[embree.DIRECTION + axis] = (
                            to_body[axis, 0] * x + to_body[axis, 1] * y + to_body[axis, 2]
                        )
                    rays += 1
                    least = max(near, _past(beyond[body, index])) if len(beyond) else near
                    if not _cast(scene, ray, words, least, limit):
                        continue
                    if rows[index] < 0:
                        rows[index], count = count, count + 1
                    hit = hits[rows[index]]
                    hit.pixel, hit.body = first + index, body
                    hit.triangle = bodies[body].first_triangle + words[embree.TRIANGLE]
                    hit.depth, hit.u, hit.v = ray[embree.FAR], ray[embree.U], ray[embree.V]
                    for axis in range(3):
                        hit.ray[axis] = eye[axis, 0] * x + eye[axis, 1] * y + eye[axis, 2]
                        hit.position[axis] = eye[axis, 3] + hit.ray[axis] * hit.depth

        total, count = count, found
        for index in range(found, total):
            if hits[index].position[2] > floor:
                hits[count], count = hits[index], count + 1
    return hits[:count], rays


@_compiled
def _cast(scene: int, ray: Array, words: Array, near: float, far: float) -> bool:
    """Whether the ray meets a front face within these depths. If so, `ray` describes the first."""
    for _ in range(_MAX_BACK_FACES + 1):
        ray[embree.NEAR], ray[embree.FAR] = near, far
        words[embree.MASK] = words[embree.GEOMETRY] = -1
        embree.intersect(scene, ray.ctypes.data, 0)
        if words[embree.GEOMETRY] < 0:
            break
        facing = 0.0
        for axis in range(3):
            facing += ray[embree.NORMAL + axis] * ray[embree.DIRECTION + axis]
        if facing <= 0:
            return True
        near = _past(ray[embree.FAR])
    return False


@_compiled
def _past(depth: float) -> float:
    """Far away, float32 would round a fixed step to nothing."""
    return depth + _STEP_PAST * max(1.0, depth / 4)


@_compiled
def _between(source: Array, target: Array, out: Array) -> None:
    """The top three rows of inverse(target) @ source, for rigid poses."""
    for row in range(3):
        for column in range(4):
            out[row, column] = 0
            for k in range(3):
                out[row, column] += target[k, row] * (
                    source[k, column] - (target[k, 3] if column == 3 else 0)
                )


@_compiled
def _top(outline: Array, pose: Array) -> float:
    top = -np.inf
    for end in range(outline.shape[1]):
        top = max(
            top, pose[2, 0] * outline[0, end] + pose[2, 1] * outline[1, end] + pose[2, 2] * outline[2, end]
        )
    return top + pose[2, 3]


@_compiled
def _bound(outline: Array, to_body: Array, lens: Array, limits: Array) -> float:
    """The least depth of an outline, once it is cut at the near plane.

    `limits` get an octagon around its image: how far that reaches, in pixels, along the (column, row)
    directions (1, 0), (0, 1), (1, 1), (1, -1), and then the four opposite ones.
    """
    fx, fy, cx, cy, near, _ = lens[2:]
    limits[:], nearest, edges = -np.inf, np.inf, outline.shape[1] // 2
    for edge in range(edges):
        ends = _seen(outline, edge, to_body), _seen(outline, edges + edge, to_body)
        for end in range(2):
            (x, y, z), (other_x, other_y, other_z) = ends[end], ends[1 - end]
            if z < near:
                if other_z < near:
                    continue
                share = (near - z) / (other_z - z)
                x, y, z = x + (other_x - x) * share, y + (other_y - y) * share, near
            column, row, nearest = fx * x / z + cx - 0.5, fy * y / z + cy - 0.5, min(nearest, z)
            for side, reach in enumerate((column, row, column + row, column - row)):
                limits[side] = max(limits[side], reach + _MARGIN)
                limits[side + 4] = max(limits[side + 4], _MARGIN - reach)
    return nearest


@_compiled
def _seen(outline: Array, end: int, to_body: Array) -> tuple[float, float, float]:
    """One end of an edge, in the camera's frame."""
    x, y, z = (
        outline[0, end] - to_body[0, 3],
        outline[1, end] - to_body[1, 3],
        outline[2, end] - to_body[2, 3],
    )
    return (
        to_body[0, 0] * x + to_body[1, 0] * y + to_body[2, 0] * z,
        to_body[0, 1] * x + to_body[1, 1] * y + to_body[2, 1] * z,
        to_body[0, 2] * x + to_body[1, 2] * y + to_body[2, 2] * z,
    )


@_compiled
def _ascending(values: Array) -> Array:
    """`argsort` for a few values. Numba takes seconds to compile its own."""
    order = np.empty(len(values), np.intp)
    for index in range(len(values)):
        place = index
        while place and values[order[place - 1]] > values[index]:
            order[place], place = order[place - 1], place - 1
        order[place] = index
    return order
