"""Rigid transforms in NumPy. A pose is a position and a quaternion (w, x, y, z)."""

import numpy as np

from pyrl.spaces import Array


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
