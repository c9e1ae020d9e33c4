"""Poses, flattening and resizing, for observations."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pyrl.spaces import Array


def flatten(values: Iterable[Any]) -> Array:
    """Numbers, arrays and nested dicts of them, in order, as one float32 vector."""
    leaves: list[Any] = [()]
    _gather(values, leaves)
    return np.concatenate(leaves, axis=None, dtype=np.float32, casting="unsafe")


def _gather(values: Iterable[Any], leaves: list[Any]) -> None:
    for value in values:
        if type(value) is not np.ndarray and isinstance(value, Mapping):
            _gather(value.values(), leaves)
        else:
            leaves.append(value)


def pose_to_matrix(pose: Array) -> Array:
    px, py, pz, w, x, y, z = np.asarray(pose).tolist()
    s = 2 / (w * w + x * x + y * y + z * z)
    return np.array(
        [
            (1 - s * (y * y + z * z), s * (x * y - z * w), s * (x * z + y * w), px),
            (s * (x * y + z * w), 1 - s * (x * x + z * z), s * (y * z - x * w), py),
            (s * (x * z - y * w), s * (y * z + x * w), 1 - s * (x * x + y * y), pz),
            (0.0, 0.0, 0.0, 1.0),
        ]
    )


def invert(matrix: Array) -> Array:
    """The inverse of a rigid 4x4 transform."""
    (a, b, c, x), (d, e, f, y), (g, h, i, z), last = matrix.tolist()
    rows = [(p, q, r, -(p * x + q * y + r * z)) for p, q, r in ((a, d, g), (b, e, h), (c, f, i))]
    return np.array([*rows, last])


def compose(first: Array, second: Array) -> Array:
    """The pose `first` * `second`. The quaternions are multiplied, so their signs carry through."""
    (a, b, c, d), (w, x, y, z) = first[3:], second[3:]
    position = pose_to_matrix(first)[:3] @ [*second[:3], 1]
    return np.array(
        [
            *position,
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y - b * z + c * w + d * x,
            a * z + b * y - c * x + d * w,
        ]
    )


def invert_pose(pose: Array) -> Array:
    return np.concatenate([invert(pose_to_matrix(pose))[:3, 3], pose[3:] * np.array([1, -1, -1, -1])])


def resize(image: Array, size: tuple[int, int], blend: bool = True) -> Array:
    """Resize (H, W, C) to `size` = (width, height): bilinearly in float32, or by the nearest pixel."""
    if size == (image.shape[1], image.shape[0]):
        return image
    for axis, length in ((1, size[0]), (0, size[1])):
        centres = (np.arange(length) + 0.5) * (image.shape[axis] / length)
        if not blend:
            image = image.take(centres.astype(int), axis)
            continue
        positions = np.clip(centres - 0.5, 0, image.shape[axis] - 1)
        before = positions.astype(int)
        weight = (positions - before).astype(np.float32).reshape((-1, 1) if axis else (-1, 1, 1))
        first = image.take(before, axis).astype(np.float32, copy=False)
        image = first + (image.take(before + 1, axis, mode="clip") - first) * weight
    return image
