"""Turns one env's simulator output into an observation, in the layout of ManiSkill2-Learn.

`readings` are a ManiSkill observation's "agent" and "extra" dicts. Poses are a position and a
quaternion (w, x, y, z).
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from pyrl.errors import InputError
from pyrl.sim.point_sampling import PointSampling, draw
from pyrl.sim.poses import compose, invert, invert_pose, pose_to_matrix
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import STATE, Array, Obs, leaves

Readings = Mapping[str, Mapping[str, Any]]

# Points at or below this height are ground.
GROUND_HEIGHT = 1e-4
GOAL_SPREAD = 0.01
NEAR_METRES = 0.02
_GOAL_COLOUR = np.array([[0, 255, 0]], np.uint8)
CAMERA_ORDER = ("hand_camera", "base_camera")
# Entries of "extra" that a point-cloud state holds in the observation's frame, or not at all.
NOT_COPIED = frozenset(
    ("tcp_pose", "goal_pos", "goal_pose", "tcp_to_goal_pos", "tcp_to_goal_pose", "joint_axis", "link_pos")
    + ("target_rgb", "target_depth")
)


class Cloud(NamedTuple):
    """Points in the world frame."""

    xyz: Array
    rgb: Array
    # Per point, either a mask (bool) or the simulator's ids.
    segmentation: Array | None = None

    def take(self, rows: Array) -> "Cloud":
        return Cloud(*(None if column is None else column.take(rows, axis=0) for column in self))  # type: ignore[arg-type]


class FirstView:
    """What the cameras showed as the episode began. The hand, and what it holds, later hide much of that."""

    def __init__(self, whole: Cloud, sampling: PointSampling, rng: np.random.Generator) -> None:
        weights = sampling.for_first_view.weights(whole.xyz, whole.rgb, None)
        rows = draw(weights, sampling.first_view_size, rng)
        self._cloud, self._weights, self._count = whole.take(rows), weights[rows], sampling.first_view

    def __len__(self) -> int:
        """A view with no points is false, and so is taken again: a real camera's first frame may be blank."""
        return len(self._weights)

    def added_to(self, cloud: Cloud, rng: np.random.Generator) -> Cloud:
        """A new sample of it, and then `cloud`."""
        own = _padded(self._cloud.take(draw(self._weights, self._count, rng)), self._count)
        return Cloud(*(a if a is None else np.concatenate([a, b]) for a, b in zip(own, cloud, strict=True)))  # type: ignore[arg-type]


class Image(NamedTuple):
    """One camera's picture, with channels last: bytes, metres, and a mask or ids."""

    rgb: Array
    depth: Array
    segmentation: Array | None = None


def flatten(parts: Any) -> Array:
    """A number, an array or nested dicts of them, in order, as one float32 vector."""
    values = [(), *(value for _, value in leaves(parts))]
    return np.concatenate(values, axis=None, dtype=np.float32, casting="unsafe")


def relative_poses(extra: Mapping[str, Any]) -> dict[str, Array]:
    """Each pose of a state as the hand sees it, and each pair of them. It adds nothing that they do not say.

    A task turns on millimetres in a scene a metre wide, and a network finds so small a difference between
    two world poses only from a great deal of data.
    """
    frames = named_poses(extra)
    if "tcp_pose" not in frames:
        raise InputError("env_cfg.relative_poses needs a task whose state has one tcp_pose. Set it to False.")
    to_hand = invert(frames.pop("tcp_pose"))
    seen = {name: to_hand @ frame for name, frame in frames.items()}
    # The vertical, which tells a tilted hand which way is up.
    parts = {"up_in_hand": to_hand[:3, 2]}
    parts |= {f"{name}_in_hand": _offset(pose[:3, 3], pose[:3, :3]) for name, pose in seen.items()}
    for (first, a), (second, b) in combinations(seen.items(), 2):
        # Along the hand's axes, which are those of the end-effector controllers, and then along its own.
        shift: Array = b[:3, 3] - a[:3, 3]
        turn = b[:3, :3] @ a[:3, :3].T
        parts[f"{first}_to_{second}"] = np.append(_offset(shift, turn), _offset(shift @ b[:3, :3]))
    return parts


def named_poses(extra: Mapping[str, Any]) -> dict[str, Array]:
    """The world poses and positions among a task's "extra" entries, as 4x4 matrices."""
    return {
        name: pose_to_matrix(np.append(value, (1, 0, 0, 0))[:7])
        for name, value in extra.items()
        if (name.rpartition("_")[2], np.shape(value)) in (("pose", (7,)), ("pos", (3,)))
        and "_to_" not in name
    }


def _offset(shift: Array, turn: Array | None = None) -> Array:
    """The squashed copy keeps small shifts distinct once the state has been standardised."""
    return np.concatenate([shift, np.tanh(shift / NEAR_METRES), () if turn is None else turn[:, :2].ravel()])


def sample_cloud(
    cloud: Cloud, valid: Array, count: int, rng: np.random.Generator, ground: float = GROUND_HEIGHT
) -> Cloud:
    """Drop invalid points and the ground. If more than `count` are left, sample that many in random order."""
    rows = np.flatnonzero(valid & (cloud.xyz[:, 2] > ground))
    return cloud.take(rng.choice(rows, count, replace=False) if len(rows) > count else rows)


def pointcloud_observation(
    readings: Readings,
    cloud: Cloud,
    settings: EnvSettings,
    rng: np.random.Generator,
    first_view: FirstView | None = None,
) -> Obs:
    """`cloud` is what `sample_cloud` gives: at most `camera_points`, none of them ground."""
    agent, extra = readings["agent"], _with_hands_stacked(readings["extra"])
    base = pose_to_matrix(agent["base_pose"])
    hand_poses = np.asarray(extra.get("tcp_pose", ())).reshape(-1, 7)
    hands = [pose_to_matrix(pose) for pose in hand_poses]
    goals = [pose_to_matrix(extra["goal_pose"])] if "goal_pose" in extra else []
    check_cloud_settings(settings, extra)
    origin = hands[0] if settings.obs_frame == "ee" else base
    to_frame = invert(origin)
    if settings.point_sampling is not None:
        hand = hands[0][:3, 3] if hands else None
        count = settings.fresh_points
        cloud = cloud.take(draw(settings.point_sampling.weights(cloud.xyz, cloud.rgb, hand), count, rng))
        if first_view is not None:
            cloud = first_view.added_to(_padded(cloud, count), rng)

    obs = _points(cloud, _goal_position(extra), to_frame, settings, rng)
    obs["frame_related_states"] = _landmarks(base, hands, extra, to_frame)
    if goals:
        origin_pose = hand_poses[0] if settings.obs_frame == "ee" else agent["base_pose"]
        goal = compose(invert_pose(origin_pose), extra["goal_pose"])
        poses = [goal, *(compose(goal, invert_pose(hand)) for hand in hand_poses)]
        obs["frame_goal_related_poses"] = np.array(poses, np.float32)
    obs["to_frames"] = np.array([invert(frame) @ origin for frame in (base, *hands, *goals)], np.float32)
    obs[STATE] = flatten(cloud_state(readings, obs))
    return obs


def check_cloud_settings(settings: EnvSettings, extra: Mapping[str, Any]) -> None:
    name, count = settings.env_name, settings.n_goal_points
    if settings.obs_frame == "ee" and "tcp_pose" not in extra:
        raise InputError(f"env_cfg.obs_frame is 'ee', but {name} has no tcp_pose. Use 'base'.")
    if count > 0 and "goal_pos" not in extra and "goal_pose" not in extra:
        raise InputError(f"env_cfg.n_goal_points is {count}, but {name} has no goal to show. Set it to -1.")


def cloud_state(readings: Readings, obs: Obs) -> dict[str, Any]:
    """The named parts of the state beside a cloud, in order."""
    extra = _with_hands_stacked(readings["extra"])
    return {
        "agent": {key: readings["agent"][key] for key in ("qpos", "qvel")},
        **{key: obs[key] for key in ("frame_related_states", "frame_goal_related_poses") if key in obs},
        "extra": {key: value for key, value in extra.items() if key not in NOT_COPIED},
    }


def order_images(
    images: Mapping[str, Any], settings: EnvSettings, key: str
) -> tuple[list[Any], tuple[int, int]]:
    """The hand and base cameras' images, then any others; and the size to stack them at.

    `key` is where `env_cfg` sets the cameras' sizes.
    """
    names = [name for name in CAMERA_ORDER if name in images]
    ordered = [images[name] for name in names + [name for name in images if name not in names]]
    sizes = sorted({(image.rgb.shape[-2], image.rgb.shape[-3]) for image in ordered})
    if len(sizes) > 1 and settings.img_size is None:
        raise InputError(
            f"The cameras' images differ in size ({sizes}), so they cannot be stacked. "
            f"Give them one size in env_cfg.{key}, or set env_cfg.img_size."
        )
    return ordered, settings.img_size or sizes[0]


def rgbd_observation(readings: Readings, images: Mapping[str, Image], settings: EnvSettings) -> Obs:
    ordered, size = order_images(images, settings, "camera_cfgs")
    goal_colours, goal_depths = _pop_goal_images(dict(readings["extra"]))
    obs = {
        "rgb": _stack([image.rgb for image in ordered] + goal_colours, size, np.uint8),
        "depth": _stack([image.depth for image in ordered] + goal_depths, size, np.float16),
    }
    segmentations = [image.segmentation for image in ordered if image.segmentation is not None]
    if segmentations:
        obs["segs"] = _stack(segmentations, size, segmentations[0].dtype, blend=False)
    obs[STATE] = flatten(image_state(readings))
    return obs


def image_state(readings: Readings) -> dict[str, Any]:
    """The named parts of the state beside images, in order."""
    extra = _with_hands_stacked(readings["extra"])
    _pop_goal_images(extra)
    goal = _goal_position(extra)
    if goal is not None and "tcp_pose" in extra:
        extra["tcp_to_goal_pos"] = goal - np.asarray(extra["tcp_pose"])[..., :3]
    return {"agent": readings["agent"], "extra": extra}


def _with_hands_stacked(extra: Mapping[str, Any]) -> dict[str, Any]:
    entries = dict(extra)
    if "right_tcp_pose" in entries and "left_tcp_pose" in entries:
        entries["tcp_pose"] = np.stack([entries.pop("right_tcp_pose"), entries.pop("left_tcp_pose")])
    return entries


def _goal_position(extra: Mapping[str, Any]) -> Array | None:
    goal = extra.get("goal_pos", extra.get("goal_pose"))
    return None if goal is None else np.asarray(goal)[:3]


def _points(
    cloud: Cloud, goal: Array | None, to_frame: Array, settings: EnvSettings, rng: np.random.Generator
) -> Obs:
    xyz, rgb, segmentation = _padded(cloud, settings.n_points)
    count = max(settings.n_goal_points, 0)
    # Homogeneous and by coordinate, so that one product moves them all.
    points = np.empty((4, len(xyz) + count), np.float32)
    points[:3, : len(xyz)], points[3] = xyz.T, 1
    if count and goal is not None:
        points[:3, len(xyz) :] = (goal + rng.uniform(-GOAL_SPREAD, GOAL_SPREAD, (count, 3))).T
        rgb = np.concatenate([rgb, _GOAL_COLOUR.repeat(count, axis=0)])
    obs = {"xyz": points.T.dot(to_frame[:3].T.astype(np.float32)), "rgb": rgb}
    if segmentation is not None:
        # PointNet reads "seg". Ids change from one scene to the next, so they go where no network looks.
        key = "seg" if segmentation.dtype == bool else "segs"
        obs[key] = np.pad(segmentation, ((0, count), (0, 0)))
    if settings.remembered_points:
        is_remembered = np.arange(len(rgb))[:, None] < settings.remembered_points
        obs["seg"] = np.hstack([obs["seg"], is_remembered]) if "seg" in obs else is_remembered
    return obs


def _padded(cloud: Cloud, count: int) -> Cloud:
    """Repeat a short cloud cyclically. An empty one becomes black points at the world's origin."""
    if len(cloud.xyz) == 0:
        cloud = Cloud(*(None if column is None else np.pad(column, ((0, 1), (0, 0))) for column in cloud))  # type: ignore[arg-type]
    return cloud if len(cloud.xyz) == count else cloud.take(np.arange(count) % len(cloud.xyz))


def _landmarks(base: Array, hands: Sequence[Array], extra: Mapping[str, Any], to_frame: Array) -> Array:
    """Positions of interest in the observation's frame."""
    points = [frame[:3, 3] for frame in (base, *hands)]
    goal = _goal_position(extra)
    if goal is not None:
        # The differences are moved like points, translation included: trained weights depend on that.
        points += [goal, *(goal - hand[:3, 3] for hand in hands)]
    if "gripper_pose" in extra:
        points.append(extra["gripper_pose"][:3])
    rotation, translation = to_frame[:3, :3], to_frame[:3, 3]
    rows = [np.array(points) @ rotation.T + translation]
    if "joint_axis" in extra:
        rows.append([rotation @ extra["joint_axis"]])
    if "link_pos" in extra:
        rows.append([rotation @ extra["link_pos"] + translation])
    return np.concatenate(rows, dtype=np.float32)


def _pop_goal_images(extra: dict[str, Any]) -> tuple[list[Array], list[Array]]:
    """Take out the soft-body tasks' pictures of the goal, as colour and depth images."""
    colours = list(extra.pop("target_rgb", ()))
    depths = [image[..., None] for image in extra.pop("target_depth", ())]
    if np.ndim(extra.get("goal", ())) == 2:
        depths.append(extra.pop("goal")[..., None])
    # The same goal once more, as a cloud.
    extra.pop("target_points", None)
    return colours, depths


def _stack(images: Sequence[Array], size: tuple[int, int], dtype: Any, blend: bool = True) -> Array:
    planes = [resize(image, size, blend).transpose(2, 0, 1) for image in images]
    stacked = np.empty((sum(map(len, planes)), size[1], size[0]), dtype)
    return np.concatenate(planes, out=stacked, casting="unsafe")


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
