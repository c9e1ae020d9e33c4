"""Observation wrappers that let a small point cloud show the surfaces that matter."""

import logging
from collections.abc import Sequence
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from pydantic import Field

from pyrl.config.schema import Positive, PositiveCount
from pyrl.errors import InputError
from pyrl.registry import WRAPPERS
from pyrl.sim.poses import invert
from pyrl.spaces import Array, Obs

logger = logging.getLogger(__name__)

Channel = Annotated[int, Field(ge=0, le=255)]
MAX_POINTS = 100_000
# How far a channel's share of a colour may stray. Shading alone changes no share.
_SHARE_TOLERANCE = 0.025
# Observations without the colour, from the very first, after which it is probably mistyped.
_PATIENCE = 40
_PER_POINT = ("xyz", "rgb", "seg", "segs")
# Distinct cells get distinct numbers unless they are a million cells apart.
_CELL_NUMBERING = np.array([1, 2**21, 2**42], np.int64)
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
# Colours count as one if each channel falls in the same eighth of its range.
_SHADE_WIDTH = 32
_SHADE_NUMBERING = np.array([1, 8, 64])


@WRAPPERS.register_module()
class ThinCloud(gym.ObservationWrapper[Any, Any, Any]):
    """Keeps `n_points` points, from distinct cubes of side `cell` as far as there are enough.

    A uniform sample of pixels mostly shows the fingers and what they hold, which fill the hand's camera.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        n_points: PositiveCount,
        cell: Positive = 0.01,
        min_chroma: Annotated[int, Field(ge=0, le=255)] = 0,
        even_colours: bool = False,
    ) -> None:
        super().__init__(env)
        entries = _cloud_entries(env, "ThinCloud", ("xyz", "rgb"))
        if n_points > (offered := entries["xyz"].shape[0]):
            raise InputError(
                f"ThinCloud is to keep {n_points} points of only {offered}. "
                "Lower its n_points, or raise env_cfg.n_points."
            )
        self._n_points, self._cell = n_points, cell
        self._min_chroma, self._even_colours = min_chroma, even_colours
        self.observation_space = _with_point_count(entries, n_points)

    def observation(self, observation: Obs) -> Obs:
        rows = self._choose(observation["xyz"], observation["rgb"])
        return {key: value[rows] if key in _PER_POINT else value for key, value in observation.items()}

    def _choose(self, xyz: Array, rgb: Array) -> Array:
        rows = np.flatnonzero(_chroma(rgb) >= self._min_chroma)
        if len(rows) == 0:
            rows = np.arange(len(xyz))
        firsts = _one_per_cell(xyz[rows], self._cell)
        if self._even_colours:
            firsts = firsts[_colours_in_turn(rgb[rows[firsts]])]
        return np.resize(np.concatenate([rows[firsts], np.delete(rows, firsts)]), self._n_points)


@WRAPPERS.register_module()
class RememberPoints(gym.ObservationWrapper[Any, Any, Any]):
    """Appends `n_points` of the points of this `colour` that the episode has shown so far.

    It reads the clouds and the robot's own pose, and nothing else of the scene.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        colour: Sequence[Channel],
        n_points: Annotated[PositiveCount, Field(le=MAX_POINTS)],
        cell: Positive = 0.003,
    ) -> None:
        super().__init__(env)
        entries = _cloud_entries(env, "RememberPoints", ("xyz", "rgb", "to_frames"))
        if len(colour) != 3 or not any(colour):
            raise InputError(
                f"RememberPoints' colour is {list(colour)}. Give the object's red, green and blue, "
                "of which at least one is above 0."
            )
        self._shares, self._n_points, self._cell = np.divide(colour, sum(colour)), n_points, cell
        self._keys = [key for key in _PER_POINT if key in entries]
        # Positions are in the frame of the robot's base.
        self._kept: Obs = {}
        self._colour, self._ever_seen, self._misses = list(colour), False, 0
        self.observation_space = _with_point_count(entries, entries["xyz"].shape[0] + n_points)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._kept = {}
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Obs) -> Obs:
        to_base = observation["to_frames"][0]
        self._remember(observation, to_base)
        added = {**self._kept, "xyz": _moved(self._kept["xyz"], invert(to_base))}
        if len(added["xyz"]) == 0:
            added = observation
            self._note_miss()
        else:
            self._ever_seen = True
        rows = np.arange(self._n_points) % len(added["xyz"])
        return observation | {key: np.concatenate([observation[key], added[key][rows]]) for key in self._keys}

    def _note_miss(self) -> None:
        self._misses += 1
        if self._misses == _PATIENCE and not self._ever_seen:
            logger.warning(
                "RememberPoints has seen no point of colour %s in %d observations, and so adds nothing. "
                "Check its red, green and blue against `pyrl demos inspect --picture`.",
                *(self._colour, _PATIENCE),
            )

    def _remember(self, observation: Obs, to_base: Array) -> None:
        channels = observation["rgb"].T.astype(np.float32, order="C")
        brightness = channels.sum(axis=0)
        strays = np.abs(channels - self._shares[:, None] * brightness).max(axis=0)
        matches = np.flatnonzero(strays < _SHARE_TOLERANCE * brightness)
        seen = {key: observation[key][matches] for key in self._keys}
        seen["xyz"] = _moved(seen["xyz"], to_base)
        if self._kept:
            seen = {key: np.concatenate([self._kept[key], seen[key]]) for key in self._keys}
        rows = _one_per_cell(seen["xyz"], self._cell)
        # A small face, such as a hole's wall, has a shade of its own, and so keeps its share of the points.
        rows = rows[_colours_in_turn(seen["rgb"][rows])[: self._n_points]]
        self._kept = {key: value[rows] for key, value in seen.items()}


def _moved(xyz: Array, transform: Array) -> Array:
    return (xyz @ transform[:3, :3].T + transform[:3, 3]).astype(np.float32)


def _cloud_entries(env: gym.Env[Any, Any], wrapper: str, needed: Sequence[str]) -> dict[str, Any]:
    """The spaces of the env's observation by name, which must include those `needed`."""
    entries = dict(getattr(env.observation_space, "spaces", {}))
    if missing := [key for key in needed if key not in entries]:
        raise InputError(
            f"{wrapper} needs a point cloud, but the observation has no {missing[0]!r}. "
            "Set env_cfg.obs_mode to 'pointcloud', or take it out of env_cfg.extra_wrappers."
        )
    return entries


def _with_point_count(entries: dict[str, Any], count: int) -> gym.spaces.Dict:
    def resized(box: Any) -> gym.spaces.Box:
        return gym.spaces.Box(box.low.min(), box.high.max(), (count, *box.shape[1:]), box.dtype)

    return gym.spaces.Dict({key: resized(box) if key in _PER_POINT else box for key, box in entries.items()})


def _chroma(rgb: Array) -> Array:
    """0 for a grey, and 255 for a pure colour."""
    return np.ptp(np.ascontiguousarray(rgb.T), axis=0)


def _one_per_cell(xyz: Array, cell: float) -> Array:
    """The first row in each occupied cube. However the list is cut short, it is spread all over."""
    mixed = (np.floor(xyz / cell).astype(np.int64) @ _CELL_NUMBERING).view(np.uint64) * _SCRAMBLE
    return np.unique((mixed ^ (mixed >> np.uint64(32))) * _SCRAMBLE, return_index=True)[1]


def _colours_in_turn(rgb: Array) -> Array:
    """An order of the rows: each colour's first, then each colour's second, and so on."""
    shades = (rgb // _SHADE_WIDTH) @ _SHADE_NUMBERING
    by_shade = shades.argsort(kind="stable")
    ordered = shades[by_shade]
    turn = np.arange(len(ordered)) - ordered.searchsorted(ordered)
    return by_shade[turn.argsort(kind="stable")]
