"""An observation wrapper that spends a small cloud's points evenly over the surfaces that matter."""

from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from pydantic import Field

from pyrl.config.schema import Positive, PositiveCount
from pyrl.errors import InputError
from pyrl.registry import WRAPPERS
from pyrl.sim.wrappers import clouds
from pyrl.spaces import Array, Obs


@WRAPPERS.register_module()
class ThinCloud(gym.ObservationWrapper[Any, Any, Any]):
    """Keeps `n_points` points, from distinct cubes of side `cell` as far as there are enough.

    A uniform draw of pixels mostly shows the fingers and what they hold, which fill the hand's camera.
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
        entries = clouds.cloud_entries(env, "ThinCloud", ("xyz", "rgb"))
        if n_points > (offered := entries["xyz"].shape[0]):
            raise InputError(
                f"ThinCloud is to keep {n_points} points of only {offered}. "
                "Lower its n_points, or raise env_cfg.n_points."
            )
        self._n_points, self._cell = n_points, cell
        self._min_chroma, self._even_colours = min_chroma, even_colours
        self.observation_space = clouds.with_point_count(entries, n_points)

    def observation(self, observation: Obs) -> Obs:
        rows = self._choose(observation["xyz"], observation["rgb"])
        return {key: value[rows] if key in clouds.PER_POINT else value for key, value in observation.items()}

    def _choose(self, xyz: Array, rgb: Array) -> Array:
        rows = np.flatnonzero(clouds.chroma(rgb) >= self._min_chroma)
        if len(rows) == 0:
            rows = np.arange(len(xyz))
        firsts = clouds.one_per_cell(xyz[rows], self._cell)
        if self._even_colours:
            firsts = firsts[clouds.colours_in_turn(rgb[rows[firsts]])]
        return np.resize(np.concatenate([rows[firsts], np.delete(rows, firsts)]), self._n_points)
