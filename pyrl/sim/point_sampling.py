"""`env_cfg.point_sampling`: spends a small cloud's points on small things and on what is near the hand.

A uniform sample of pixels mostly shows the robot. This reads only the cloud and the hand's own position.
"""

from typing import Annotated

import numpy as np
from annotated_types import Interval

from pyrl.config.schema import Positive, Section
from pyrl.spaces import Array

# Cells are counted in a hash table, which an exported graph can do too.
TABLE_SIZE = 16_381
CELL_PRIMES = (7_919, 104_729, 1_299_709)
# A colour is its shares of red and of green, each in steps of a twelfth. Shading changes neither.
SHARE_STEPS = 12
# Added to each channel, so that the noise of a dark surface is not taken for a colour.
DARKNESS = 20


class PointSampling(Section):
    candidates: Annotated[int, Interval(ge=1, le=10**6)] = 1200
    cell: Positive = 0.005
    near_hand: Positive | None = 0.15
    even_colours: bool = True

    def weights(self, xyz: Array, rgb: Array, hand: Array | None) -> Array:
        """How likely each point is to be kept."""
        cells = np.floor(xyz / self.cell).astype(np.int64) @ np.array(CELL_PRIMES) % TABLE_SIZE
        weights = 1 / np.bincount(cells)[cells]
        if self.near_hand is not None and hand is not None:
            weights /= 1 + np.square(xyz - hand).sum(1) / self.near_hand**2
        if self.even_colours:
            channels = rgb.astype(np.float32) + DARKNESS
            shares = np.rint(channels[:, :2] * SHARE_STEPS / channels.sum(1, keepdims=True)).astype(np.int64)
            colours = shares[:, 0] * (SHARE_STEPS + 1) + shares[:, 1]
            weights /= np.bincount(colours, weights)[colours]
        return weights

    def choose(
        self, xyz: Array, rgb: Array, hand: Array | None, count: int, rng: np.random.Generator
    ) -> Array:
        """The rows of at most `count` distinct points, each drawn in proportion to its weight."""
        return (rng.exponential(size=len(xyz)) / self.weights(xyz, rgb, hand)).argsort()[:count]
