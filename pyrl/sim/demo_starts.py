"""Starts training episodes from the states of demonstrations, at frontiers that the rank moves."""

import math
import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pyrl.sim.env import Env
from pyrl.sim.make import make_env
from pyrl.sim.settings import as_json
from pyrl.spaces import Array

# The frontier of a demonstration that the policy now completes from its first state.
SOLVED = -1
# Half of the starts are at the frontier, a quarter one step later, and so on.
_CHANCE_AT_FRONTIER = 0.5
_SPARE_STEPS = 5


class StartStates(NamedTuple):
    """An episode's seed, and its flat states for `Env.set_state` after a reset with that seed."""

    seed: int
    states: Array
    # The reset's other arguments, such as a model_id.
    options: dict[str, Any]
    # Those of the task's constructor, where the file keeps them.
    arguments: Mapping[str, Any] | None = None


class DemoStart(NamedTuple):
    demo: int
    step: int
    # The demonstration's own seed, since a task may sample its objects' shapes from it.
    seed: int
    state: Array
    step_limit: int
    options: dict[str, Any]
    arguments: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class DemoStarts:
    """Sent to every simulator process. The frontiers live in shared memory, and move between collections."""

    # With the states up to the last that a step is taken from.
    demos: Sequence[StartStates]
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
        demo_seed, states, options, arguments = self.demos[demo]
        step = min(int(self.frontiers[demo] + random.geometric(_CHANCE_AT_FRONTIER)), len(states)) - 1
        step_limit = math.ceil((len(states) - step) * self.time_factor) + _SPARE_STEPS
        return DemoStart(demo, step, demo_seed, states[step], step_limit, options, arguments)


class StartEnvs:
    """A training env, and a second one for demonstrations of a task that was built with other arguments.

    A cabinet's target link, for one, is in neither its state nor its reset's options.
    """

    def __init__(self, own: Env) -> None:
        self.own = own
        self._other: Env | None = None
        self._other_options: dict[str, Any] | None = None

    def env_for(self, start: DemoStart | None) -> Env:
        recorded = start.arguments if start else None
        options = None if recorded is None else self.own.settings.options_as_recorded(recorded)
        if options is None:
            return self.own
        if self._other is None or as_json(options) != self._other_options:
            self.forget()
            self._other = make_env(replace(self.own.settings, simulator_options=options))
            self._other_options = as_json(options)
        assert self._other is not None
        return self._other

    def forget(self) -> None:
        if self._other is not None:
            self._other.close()
            self._other = None
