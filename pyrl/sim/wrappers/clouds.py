"""What the wrappers of point clouds share."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from pyrl.errors import InputError
from pyrl.spaces import Array

PER_POINT = ("xyz", "rgb", "seg", "segs")
# Distinct cells get distinct numbers unless they are a million cells apart.
_CELL_NUMBERING = np.array([1, 2**21, 2**42], np.int64)
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
# Colours count as one if each channel falls in the same eighth of its range.
_SHADE_WIDTH = 32
_SHADE_NUMBERING = np.array([1, 8, 64])


def cloud_entries(env: gym.Env[Any, Any], wrapper: str, needed: Sequence[str]) -> dict[str, Any]:
    """The spaces of the env's observation by name, which must include those `needed`."""
    entries = dict(getattr(env.observation_space, "spaces", {}))
    if missing := [key for key in needed if key not in entries]:
        raise InputError(
            f"{wrapper} needs a point cloud, but the observation has no {missing[0]!r}. "
            "Set env_cfg.obs_mode to 'pointcloud', or take it out of env_cfg.extra_wrappers."
        )
    return entries


def with_point_count(entries: dict[str, Any], count: int) -> gym.spaces.Dict:
    def resized(box: Any) -> gym.spaces.Box:
        return gym.spaces.Box(box.low.min(), box.high.max(), (count, *box.shape[1:]), box.dtype)

    return gym.spaces.Dict({key: resized(box) if key in PER_POINT else box for key, box in entries.items()})


def chroma(rgb: Array) -> Array:
    """0 for a grey, and 255 for a pure colour."""
    return np.ptp(np.ascontiguousarray(rgb.T), axis=0)


def one_per_cell(xyz: Array, cell: float) -> Array:
    """The first row in each occupied cube. However the list is cut short, it is spread all over."""
    mixed = (np.floor(xyz / cell).astype(np.int64) @ _CELL_NUMBERING).view(np.uint64) * _SCRAMBLE
    return np.unique((mixed ^ (mixed >> np.uint64(32))) * _SCRAMBLE, return_index=True)[1]


def colours_in_turn(rgb: Array) -> Array:
    """An order of the rows: each colour's first, then each colour's second, and so on."""
    shades = (rgb // _SHADE_WIDTH) @ _SHADE_NUMBERING
    by_shade = shades.argsort(kind="stable")
    ordered = shades[by_shade]
    turn = np.arange(len(ordered)) - ordered.searchsorted(ordered)
    return by_shade[turn.argsort(kind="stable")]
