"""Takes a uniform sample of a scene's point cloud without casting a ray for most of its pixels.

Every pixel gets a random ticket. The sample is the pixels with the lowest tickets among those that show
something above the floor, so only pixels whose ticket is under a limit need a ray. If the limit was too
low, it is raised. A good guess of it saves time, and does not change which pixels are sampled.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyrl.camera.scene import View
from pyrl.camera.tracing import HIT, Rig
from pyrl.camera.world import World
from pyrl.spaces import Array

_TICKETS = 2**16
# The share of pixels that give a point, until a first cloud tells better.
_FIRST_YIELD = 0.1


class Points(NamedTuple):
    """World positions (N, 3), bytes (N, 3) and labels (N, 2)."""

    xyz: Array
    rgb: Array
    labels: Array


class PointSampler:
    def __init__(self, count: int, floor: float) -> None:
        self._count = count
        self._floor = floor
        self._yield = _FIRST_YIELD

    def sample(self, world: World, views: Sequence[View], rng: np.random.Generator) -> Points:
        """`count` points above the floor, in random order; or all, in pixel order, if no more exist."""
        rig = Rig(views)
        tickets = rng.bit_generator.random_raw((rig.size + 3) // 4).view(np.uint16)[: rig.size]
        hits: Array = np.empty(0, HIT)
        low = 0
        while low < _TICKETS and len(hits) <= self._count:
            high = min(_TICKETS, low + self._tickets_for(self._count - len(hits), rig.size))
            # Unsigned subtraction wraps the tickets under `low` round to the top.
            chosen = tickets - np.uint16(low) <= np.uint16(high - low - 1)
            more = world.nearest(rig, chosen, floor=self._floor)
            hits, low = _joined(hits, more) if len(hits) else more, high
            self._yield = (len(hits) + 1) / (rig.size * high / _TICKETS + 1)

        order = tickets.take(hits["pixel"]) if len(hits) > self._count else hits["pixel"]
        hits = hits.take(order.argsort(kind="stable")[: self._count])
        return Points(hits["position"], *world.shade(rig, hits))

    def _tickets_for(self, missing: int, pixels: int) -> int:
        """Enough for a second round to be rare: it costs about as much as 150 more points."""
        wanted = 1.01 * missing + math.sqrt(missing) + 8
        return math.ceil(_TICKETS * wanted / (self._yield * pixels))


def _joined(first: Array, second: Array) -> Array:
    """As plain bytes: NumPy joins records field by field."""
    return np.concatenate([first.view(np.uint8), second.view(np.uint8)]).view(HIT)
