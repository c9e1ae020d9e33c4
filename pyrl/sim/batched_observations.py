"""The observations of `observations.py` for a batch of envs at once, in torch, on any device.

The first axis of every tensor is the env. Nothing here waits for the device or loops over envs.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pyrl.sim.observations import GOAL_SPREAD, NOT_COPIED, Readings, check_cloud_settings, order_images
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import STATE, leaves


class Clouds(NamedTuple):
    """(B, P, 3) points in the world frame, their colours in bytes, and (B, P) which of them count."""

    xyz: Tensor
    rgb: Tensor
    valid: Tensor


class Images(NamedTuple):
    """One camera's pictures, with channels last: bytes and metres."""

    rgb: Tensor
    depth: Tensor


def sample_clouds(clouds: Clouds, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """`count` valid points of each cloud in random order, repeated cyclically where there are fewer.

    An empty cloud becomes black points at the world's origin.
    """
    valid, device = clouds.valid, clouds.valid.device
    priorities = _uniform(valid.shape, device, generator).masked_fill_(~valid, -1)
    shuffled = priorities.topk(min(count, valid.shape[1]), dim=1).indices
    available = valid.sum(1, keepdim=True)
    rows = shuffled.gather(1, torch.arange(count, device=device) % available.clamp(min=1))
    index, is_empty = rows[..., None].expand(-1, -1, 3), available[..., None] == 0
    xyz, rgb = (column.gather(1, index).masked_fill_(is_empty, 0) for column in (clouds.xyz, clouds.rgb))
    return xyz, rgb


def pointcloud_observations(
    readings: Readings, clouds: Clouds, settings: EnvSettings, generator: torch.Generator | None
) -> dict[str, Tensor]:
    agent, extra = readings["agent"], readings["extra"]
    hands = [extra["tcp_pose"]] if "tcp_pose" in extra else []
    goal_poses = [extra["goal_pose"]] if "goal_pose" in extra else []
    check_cloud_settings(settings, extra)
    from_origin = inverse(origins(readings, settings))
    to_frame, goal = matrices(from_origin), _goal_positions(extra)

    xyz, rgb = sample_clouds(clouds, settings.fresh_points, generator)
    if goal is not None and (count := settings.n_goal_points) > 0:
        offsets = GOAL_SPREAD * (2 * _uniform((xyz.shape[0], count, 3), xyz.device, generator) - 1)
        green = rgb.new_zeros(offsets.shape)
        green[..., 1] = 255
        xyz, rgb = torch.cat([xyz, goal[:, None] + offsets], 1), torch.cat([rgb, green], 1)

    landmarks = [pose[:, :3] for pose in (agent["base_pose"], *hands)]
    if goal is not None:
        landmarks += [goal, *(goal - hand[:, :3] for hand in hands)]
    obs = {"xyz": transform(to_frame, xyz), "rgb": rgb}
    obs["frame_related_states"] = transform(to_frame, torch.stack(landmarks, 1))
    state = [agent["qpos"], agent["qvel"], obs["frame_related_states"]]
    if goal_poses:
        in_frame = _compose(from_origin, goal_poses[0])
        poses = [in_frame, *(_compose(in_frame, inverse(hand)) for hand in hands)]
        obs["frame_goal_related_poses"] = torch.stack(poses, 1)
        state.append(obs["frame_goal_related_poses"])
    frames = torch.stack([agent["base_pose"], *hands, *goal_poses], 1)
    obs["to_frames"] = matrices(inverse(_compose(from_origin[:, None].expand_as(frames), frames)))
    obs[STATE] = flatten(state + [value for key, value in extra.items() if key not in NOT_COPIED])
    return obs


def origins(readings: Readings, settings: EnvSettings) -> Tensor:
    """The poses of the frame that clouds are given in."""
    return readings["extra"]["tcp_pose"] if settings.obs_frame == "ee" else readings["agent"]["base_pose"]


def rgbd_observations(
    readings: Readings, images: Mapping[str, Images], settings: EnvSettings
) -> dict[str, Tensor]:
    ordered, size = order_images(images, settings, "sensor_configs")
    extra = dict(readings["extra"])
    goal = _goal_positions(extra)
    if goal is not None and "tcp_pose" in extra:
        extra["tcp_to_goal_pos"] = goal - extra["tcp_pose"][:, :3]
    return {
        "rgb": torch.cat([_planes(each.rgb, size).to(torch.uint8) for each in ordered], 1),
        "depth": torch.cat([_planes(each.depth, size).half() for each in ordered], 1),
        STATE: flatten([readings["agent"], extra]),
    }


def flatten(values: Iterable[Any]) -> Tensor:
    """Tensors and nested dicts of them, in order, as one float32 row for each env."""
    return torch.cat(
        [leaf.reshape(leaf.shape[0], -1).float() for value in values for _, leaf in leaves(value)], 1
    )


def transform(frames: Tensor, points: Tensor) -> Tensor:
    """Apply (B, 4, 4) to (B, P, 3)."""
    return torch.baddbmm(frames[:, None, :3, 3], points, frames[:, :3, :3].mT)


def _uniform(shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
    # An export has no generator, and cannot leave a size free in a call that names one.
    if generator is None:
        return torch.rand(shape, device=device)
    return torch.rand(shape, generator=generator, device=device)


def _goal_positions(extra: Mapping[str, Any]) -> Tensor | None:
    goal = extra.get("goal_pos", extra.get("goal_pose"))
    return None if goal is None else goal[:, :3]


def _planes(images: Tensor, size: tuple[int, int]) -> Tensor:
    planes = images.permute(0, 3, 1, 2)
    if planes.shape[2:] == (size[1], size[0]):
        return planes
    return functional.interpolate(planes.float(), (size[1], size[0]), mode="bilinear")


def _rotate(quaternions: Tensor, vectors: Tensor) -> Tensor:
    real, axis = quaternions[..., :1], quaternions[..., 1:]
    across = 2 * torch.linalg.cross(axis, vectors)
    return vectors + real * across + torch.linalg.cross(axis, across)


def _compose(first: Tensor, second: Tensor) -> Tensor:
    (a, u), (b, v) = (pose[..., 3:].split([1, 3], -1) for pose in (first, second))
    position = first[..., :3] + _rotate(first[..., 3:], second[..., :3])
    real = a * b - (u * v).sum(-1, keepdim=True)
    return torch.cat([position, real, a * v + b * u + torch.linalg.cross(u, v)], -1)


def inverse(poses: Tensor) -> Tensor:
    turned_back = torch.cat([poses[..., 3:4], -poses[..., 4:]], -1)
    return torch.cat([-_rotate(turned_back, poses[..., :3]), turned_back], -1)


def matrices(poses: Tensor) -> Tensor:
    frames = torch.eye(4, device=poses.device).repeat(*poses.shape[:-1], 1, 1)
    # The rows of the identity, turned, are the columns of the rotation.
    frames[..., :3, :3] = _rotate(poses[..., None, 3:], frames[..., :3, :3]).mT
    frames[..., :3, 3] = poses[..., :3]
    return frames
