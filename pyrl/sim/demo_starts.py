"""Starts training episodes from the states of demonstrations, at frontiers that the rank moves."""

import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pyrl.spaces import Array

# The frontier of a demonstration that the policy now completes from its first state.
SOLVED = -1
# Half of the starts are at the frontier, a quarter one step later, and so on.
_CHANCE_AT_FRONTIER = 0.5
_SPARE_STEPS = 5


class DemoStart(NamedTuple):
    demo: int
    row: int
    # The demonstration's own seed, since a task may draw its objects' shapes from it.
    seed: int
    state: Array
    step_limit: int
    options: dict[str, Any]


@dataclass(frozen=True)
class DemoStarts:
    """Sent to every simulator process. The frontiers live in shared memory, and move between collections."""

    # Each demonstration's seed, its states up to the last that a step is taken from, and its reset options.
    demos: Sequence[tuple[int, Array, dict[str, Any]]]
    time_factor: float
    descriptor: int

    @cached_property
    def frontiers(self) -> Array:
        size = len(self.demos) * np.dtype(np.int64).itemsize
        os.ftruncate(self.descriptor, size)
        return np.frombuffer(mmap.mmap(self.descriptor, size), np.int64)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the array would not follow the rank's.
        return {name: value for name, value in vars(self).items() if name != "frontiers"}

    def choose(self, seed: int) -> DemoStart | None:
        """Each solved demonstration hands its share of the episodes over to ordinary resets (None)."""
        random = np.random.default_rng(seed)
        demo = int(random.integers(len(self.demos)))
        if self.frontiers[demo] == SOLVED:
            return None
        demo_seed, states, options = self.demos[demo]
        row = min(int(self.frontiers[demo] + random.geometric(_CHANCE_AT_FRONTIER)), len(states)) - 1
        step_limit = math.ceil((len(states) - row) * self.time_factor) + _SPARE_STEPS
        return DemoStart(demo, row, demo_seed, states[row], step_limit, options)
