"""Rigid transforms of batched points and poses. Quaternions are wxyz."""

import torch
from torch import Tensor


def move_points(frames: Tensor, points: Tensor) -> Tensor:
    """Apply (B, 4, 4) transforms to (B, N, 3) points."""
    return points @ frames[:, :3, :3].transpose(1, 2) + frames[:, None, :3, 3]


def move_poses(frames: Tensor, poses: Tensor) -> Tensor:
    """Apply (B, 4, 4) transforms to (B, N, 7) poses: a position, then a quaternion."""
    rotations = frames[:, None, :3, :3] @ quaternion_to_matrix(poses[..., 3:])
    return torch.cat([move_points(frames, poses[..., :3]), matrix_to_quaternion(rotations)], dim=-1)


def quaternion_to_matrix(quaternions: Tensor) -> Tensor:
    w, x, y, z = torch.nn.functional.normalize(quaternions, dim=-1).unbind(-1)
    return _matrix(
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    )


def matrix_to_quaternion(rotations: Tensor) -> Tensor:
    """Of the two quaternions of each rotation, the one whose largest component is positive."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = rotations.flatten(-2).unbind(-1)
    # Four times the outer product of the quaternion with itself: its longest row is the best conditioned.
    outer = _matrix(
        [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
    )
    longest = outer.square().sum(-1).argmax(-1)
    row = outer.gather(-2, longest[..., None, None].expand(*longest.shape, 1, 4)).squeeze(-2)
    return torch.nn.functional.normalize(row, dim=-1)


def _matrix(*rows: list[Tensor]) -> Tensor:
    return torch.stack([torch.stack(row, dim=-1) for row in rows], dim=-2)
