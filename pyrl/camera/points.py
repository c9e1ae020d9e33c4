"""Takes a uniform sample of a scene's point cloud without casting a ray for most of its pixels.

Every pixel gets a random ticket. The sample is the pixels with the lowest tickets among those that show
something above the floor, so only pixels whose ticket is under a limit need a ray. If the limit was too
low, it is raised. A good guess of it saves time, and does not change which pixels are sampled.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyrl.camera.tracing import Hits
from pyrl.camera.world import View, World
from pyrl.spaces import Array

_TICKETS = 2**16
# The share of rays that gave a point, until a first cloud tells better.
_FIRST_YIELD = 0.4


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
        tracer = world.tracer(views)
        rays = tracer.spans(world.outlines, self._bodies_that_matter(world, views)).expand()
        all_tickets = rng.bit_generator.random_raw((tracer.rig.size + 3) // 4).view(np.uint16)
        tickets = all_tickets.take(rays.pixel)

        found: list[Hits] = []
        low = 0
        while True:
            missing = self._count - sum(len(each.pixel) for each in found)
            high = min(_TICKETS, low + self._tickets_for(missing, len(tickets)))
            # Unsigned subtraction wraps the tickets under `low` round to the top.
            chosen = (tickets - np.uint16(low) <= np.uint16(high - low - 1)).nonzero()[0]
            hits = Hits.join([*found, tracer.nearest(rays.take(chosen), all_tickets)])
            position, ray = tracer.locate(hits)
            above = position[2] > self._floor
            if not above.all():
                hits, position, ray = hits.take(above), position[:, above], ray[:, above]
            self._yield = (len(hits.pixel) + 1) / (len(tickets) * high / _TICKETS + 1)
            if len(hits.pixel) > self._count or high == _TICKETS:
                break
            found, low = [hits], high

        kept = slice(self._count) if len(hits.pixel) > self._count else hits.pixel.argsort()
        position = position[:, kept]
        return Points(position.T, *world.shade(tracer, hits.take(kept), position, ray[:, kept]))

    def _tickets_for(self, missing: int, rays: int) -> int:
        """Enough for a second round to be rare: it costs about as much as 300 more points."""
        wanted = 1.02 * missing + 2 * math.sqrt(missing) + 8
        return math.ceil(_TICKETS * wanted / (self._yield * max(rays, 1)))

    def _bodies_that_matter(self, world: World, views: Sequence[View]) -> Array:
        """From above the floor, what lies wholly under it can hide no point that is kept."""
        if any(view.pose[2, 3] <= self._floor for view in views):
            return np.ones(len(world.poses), bool)
        return (world.poses[:, 2:3] @ world.outlines).max(axis=2)[:, 0] > self._floor
