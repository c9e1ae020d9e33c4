"""What an environment gives and takes, as plain data that checkpoints can carry."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# An observation is always a flat dict. A plain vector is {"state": vector}, nested keys are joined
# with "/", and colours ("rgb") are bytes, in point clouds as in images.
Obs = dict[str, Array]
STATE = "state"
# The simulator's state, beside a visual observation. No policy reads it.
CRITIC_STATE = "critic_only_state"

# The key of an identity that holds the arguments given to the task's constructor.
TASK_ARGUMENTS = "task_arguments"
# These have entries of their own in an identity, or only say where and how a simulator runs and films.
_NOT_OF_THE_TASK = {
    *("obs_mode", "control_mode", "reward_mode", "camera_cfgs", "max_episode_steps", "as_gym"),
    *("num_envs", "sim_backend", "render_backend", "parallel_in_single_scene", "reconfiguration_freq"),
    *("render_mode", "renderer", "renderer_kwargs", "enhanced_determinism"),
    *("render_camera_cfgs", "human_render_camera_configs", "viewer_camera_configs"),
}
# These change what the cameras show, and nothing that happens.
LOOKS = {"sensor_configs", "enable_segmentation", "shader_dir", "render_config", "enable_shadow", "bg_name"}
_SMALLEST_IMAGE, _MOST_CHANNELS_LAST = 32, 6


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class EnvSpec:
    obs: dict[str, ArraySpec]
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    # Set for a discrete action, in place of the bounds.
    num_choices: int | None = None
    horizon: int | None = None
    # What demonstrations must agree with, where it applies: env_name, control_mode, obs_mode,
    # obs_frame, n_points, n_goal_points, reward_mode, camera_backend, camera_cfgs, extra_wrappers, versions,
    # task_arguments.
    identity: dict[str, Any] = field(default_factory=dict)
    # Where the env can tell: the first column of each named part of `state`, and the one after its last.
    state_names: dict[str, tuple[int, int]] = field(default_factory=dict, compare=False)
    # Where the env can tell: the entries of the action that command a change or a speed, and not a target.
    delta_actions: tuple[int, ...] = field(default=(), compare=False)

    @property
    def action(self) -> ArraySpec:
        if self.num_choices is not None:
            return ArraySpec((), "int64")
        return ArraySpec((len(self.action_low),), "float32")

    @property
    def obs_nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.obs.values())

    @property
    def for_policy(self) -> "EnvSpec":
        """Without what only a critic may read."""
        return replace(self, obs={key: entry for key, entry in self.obs.items() if key != CRITIC_STATE})

    def to_dict(self) -> dict[str, Any]:
        stored = asdict(self)
        names = {name: list(span) for name, span in stored.pop("state_names").items()}
        optional = {"state_names": names, "delta_actions": list(stored.pop("delta_actions"))}
        return stored | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "EnvSpec":
        obs = {key: ArraySpec(tuple(e["shape"]), e["dtype"]) for key, e in stored["obs"].items()}
        low, high = tuple(stored["action_low"]), tuple(stored["action_high"])
        names = {name: (start, stop) for name, (start, stop) in stored.get("state_names", {}).items()}
        parts = {"obs": obs, "action_low": low, "action_high": high, "state_names": names}
        return cls(**{**stored, **parts, "delta_actions": tuple(stored.get("delta_actions", ()))})


def describe_obs(obs: Obs) -> dict[str, ArraySpec]:
    """The shapes and types of one unbatched observation."""
    return {key: ArraySpec(value.shape, value.dtype.name) for key, value in obs.items()}


def is_image(key: str, entry: ArraySpec) -> bool:
    """Whether an observation's entry is a picture, of any layout."""
    if len(entry.shape) == 3 and (key in ("rgb", "depth", "segs") or entry.dtype == "uint8"):
        return True
    return len(entry.shape) in (2, 3) and sorted(entry.shape)[-2] >= _SMALLEST_IMAGE


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Of an image, counted from the end. Data sets keep the channels last, and ManiSkill's images first."""
    return None if len(shape) == 2 else -1 if shape[2] < shape[0] and shape[2] <= _MOST_CHANNELS_LAST else -3


def cameras_to_stack(obs: Mapping[str, ArraySpec]) -> list[str]:
    """The pictures of a data set, which keeps them apart and channels last, if they can make one `rgb`."""
    keys = [
        key
        for key, entry in sorted(obs.items())
        if entry.dtype == "uint8" and len(entry.shape) == 3 and channel_axis(entry.shape) == -1
    ]
    has_one_size = len({obs[key].shape[:2] for key in keys}) == 1
    return keys if has_one_size and not obs.keys() & {"rgb", "depth", "xyz"} else []


def as_stacked(obs: Mapping[str, ArraySpec]) -> tuple[dict[str, ArraySpec], list[str]]:
    """What those look like once stacked, and the entries that `state` is then joined from."""
    cameras, vectors = cameras_to_stack(obs), [STATE] if STATE in obs else sorted(vector_keys(obs))
    vectors = [key for key in vectors if key != CRITIC_STATE]
    channels = sum(obs[key].shape[2] for key in cameras)
    stacked = {"rgb": ArraySpec((channels, *obs[cameras[0]].shape[:2]), "uint8")}
    if vectors:
        stacked[STATE] = ArraySpec((sum(math.prod(obs[key].shape) for key in vectors),), "float32")
    return stacked, vectors


def vector_keys(obs: Mapping[str, ArraySpec]) -> list[str]:
    """The entries that are plain numbers. Beside a cloud, a matrix is a frame or has a row for each point."""
    most_axes = 1 if "xyz" in obs else 2
    return [key for key, entry in obs.items() if len(entry.shape) <= most_axes and not is_image(key, entry)]


def leaves(nested: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """What nested dicts hold, in order, under keys joined with "/"."""
    if isinstance(nested, Mapping):
        for name, value in nested.items():
            yield from leaves(value, f"{key}/{name}" if key else str(name))
    else:
        yield key, nested


def name_columns(parts: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Where each array of a nested dict lies once all are flattened and joined, in order."""
    return name_spans({name: int(np.size(value)) for name, value in leaves(parts)})


def name_spans(widths: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    spans, start = {}, 0
    for name, size in widths.items():
        if size:
            spans[name], start = (start, start + size), start + size
    return spans


def task_arguments(options: Mapping[str, Any], with_looks: bool = True) -> dict[str, Any]:
    """Those of a constructor's arguments that say which scene it builds, and by which rules."""
    left_out = _NOT_OF_THE_TASK if with_looks else _NOT_OF_THE_TASK | LOOKS
    return {key: value for key, value in options.items() if key not in left_out and value is not None}


def with_unset_changes(identity: dict[str, Any]) -> dict[str, Any]:
    """For an identity that pyrl took from an env, where no word of wrappers or cameras means none."""
    unset: dict[str, Any] = {"camera_cfgs": {}, "extra_wrappers": [], "point_sampling": {}, "vary": {}}
    return unset | identity if "env_name" in identity else identity
