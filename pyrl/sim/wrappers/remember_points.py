"""An observation wrapper that keeps a fixed object in the cloud after the cameras have lost sight of it."""

import logging
from collections.abc import Sequence
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from pydantic import Field

from pyrl.config.schema import Positive, PositiveCount
from pyrl.errors import InputError
from pyrl.registry import WRAPPERS
from pyrl.sim.observations_math import invert
from pyrl.sim.wrappers import clouds
from pyrl.spaces import Array, Obs

logger = logging.getLogger(__name__)

Channel = Annotated[int, Field(ge=0, le=255)]
MAX_POINTS = 100_000
# How far a channel's share of a colour may stray. Shading alone changes no share.
_SHARE_TOLERANCE = 0.025
# Observations without the colour, from the very first, after which it is probably mistyped.
_PATIENCE = 40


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
        entries = clouds.cloud_entries(env, "RememberPoints", ("xyz", "rgb", "to_frames"))
        if len(colour) != 3 or not any(colour):
            raise InputError(
                f"RememberPoints' colour is {list(colour)}. Give the object's red, green and blue, "
                "of which at least one is above 0."
            )
        self._shares, self._n_points, self._cell = np.divide(colour, sum(colour)), n_points, cell
        self._keys = [key for key in clouds.PER_POINT if key in entries]
        # Positions are in the frame of the robot's base.
        self._kept: Obs = {}
        self._colour, self._ever_seen, self._misses = list(colour), False, 0
        self.observation_space = clouds.with_point_count(entries, entries["xyz"].shape[0] + n_points)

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
        rows = clouds.one_per_cell(seen["xyz"], self._cell)
        # A small face, such as a hole's wall, has a shade of its own, and so keeps its share of the points.
        rows = rows[clouds.colours_in_turn(seen["rgb"][rows])[: self._n_points]]
        self._kept = {key: value[rows] for key, value in seen.items()}


def _moved(xyz: Array, transform: Array) -> Array:
    return (xyz @ transform[:3, :3].T + transform[:3, 3]).astype(np.float32)
