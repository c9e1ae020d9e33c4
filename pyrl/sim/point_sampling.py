"""`env_cfg.point_sampling`: spends a small cloud's points on small things and on what is near the hand.

A uniform sample of pixels mostly shows the robot. This reads only the cloud and the hand's own position.
"""

from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from pyrl.config.schema import Count, Positive, Section
from pyrl.spaces import Array

# Cells are counted in a hash table, which an exported graph can do too.
TABLE_SIZE = 16_381
CELL_PRIMES = (7_919, 104_729, 1_299_709)
# A colour is its shares of red and of green, each in steps of a twelfth. Shading changes neither.
SHARE_STEPS = 12
# Added to each channel, so that the noise of a dark surface is not taken for a colour.
DARKNESS = 20
# A shade is the sum of the three channels, in steps of this size.
SHADE_WIDTH = 48
SHADES = 3 * (255 + DARKNESS) // SHADE_WIDTH + 1
# The first view is taken from every pixel, up to so many: a hole may cover only twenty of them.
FIRST_VIEW_PIXELS = 1_000_000
# Each observation draws its remembered points from so many times as many, so that a network cannot tell
# the episodes of its training apart by them.
_FIRST_VIEW_SURPLUS = 5
# Cells are then larger than the gaps between pixels, which favours what is seen at a slant.
_FIRST_VIEW_CELLS = 4


class PointSampling(Section):
    candidates: Annotated[int, Interval(ge=1, le=10**6)] = 1200
    cell: Positive = 0.005
    near_hand: Positive | None = 0.15
    even_colours: bool = True
    even_shades: bool = False
    first_view: Count = 0

    @property
    def first_view_size(self) -> int:
        """How many points of an episode's first view are kept."""
        return _FIRST_VIEW_SURPLUS * self.first_view

    @property
    def for_first_view(self) -> "PointSampling":
        """What will matter later is not yet near the hand."""
        changes = {"cell": _FIRST_VIEW_CELLS * self.cell, "near_hand": None, "even_shades": True}
        return self.model_copy(update=changes)

    def described(self) -> dict[str, Any]:
        """For an env's identity. Files that were written without the last two keys must still agree."""
        return {key: value for key, value in self if value or key not in ("even_shades", "first_view")}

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
            if self.even_shades:
                shades = colours * SHADES + (channels.sum(1) // SHADE_WIDTH).astype(np.int64)
                weights /= np.bincount(shades, weights)[shades]
            weights /= np.bincount(colours, weights)[colours]
        return weights


def draw(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """At most `count` distinct rows, each drawn in proportion to its weight."""
    return (rng.exponential(size=len(weights)) / weights).argsort()[:count]
