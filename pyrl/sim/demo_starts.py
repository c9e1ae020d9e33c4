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
from pyrl.spaces import Array, Obs

# The frontier of a demonstration that the policy now completes from its first state.
SOLVED = -1
# Half of the starts are at the frontier, a quarter one step later, and so on.
_CHANCE_AT_FRONTIER = 0.5
_WEIGHT_AT_THE_START = 1e-6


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
    # None for an ordinary reset from one of the forward curriculum's seeds, whose number is `step`.
    state: Array | None
    step_limit: float
    options: dict[str, Any]
    arguments: Mapping[str, Any] | None = None
    first_state: Array | None = None

    def enter(self, env: Env, exact: bool) -> Obs:
        obs = env.reset(self.seed, exact=exact, options=dict(self.options) or None)
        if self.first_state is not None and env.settings.remembered_points:
            # The first view must be the demonstration's: by now, the hand may hide the target.
            env.set_state(self.first_state)
        return obs if self.state is None else env.set_state(self.state)


@dataclass(frozen=True)
class DemoStarts:
    """Sent to every simulator process. The frontiers live in shared memory, and move between collections."""

    # With the states up to the last that a step is taken from.
    demos: Sequence[StartStates]
    time_factor: float
    descriptor: int
    spare_steps: int = 5
    # Whether a demonstration is drawn by how much of it is left, with no ordinary reset till the hand-over.
    weighted: bool = False
    # Whether an off-policy run's replay buffer then takes the place of the demonstrations.
    hands_over_buffer: bool = False
    forward_seeds: Sequence[int] = ()

    @cached_property
    def _shared(self) -> Array:
        size = (len(self.demos) + len(self.forward_seeds)) * np.dtype(np.int64).itemsize
        os.ftruncate(self.descriptor, size)
        return np.frombuffer(mmap.mmap(self.descriptor, size), np.int64)

    @property
    def frontiers(self) -> Array:
        return self._shared[: len(self.demos)]

    @property
    def seed_chances(self) -> Array:
        return self._shared[len(self.demos) :].view(np.float64)

    @property
    def is_handed_over(self) -> bool:
        return bool((self.frontiers == SOLVED).all())

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the array would not follow the rank's.
        return {name: value for name, value in vars(self).items() if name != "_shared"}

    def choose(self, seed: int) -> DemoStart | None:
        """Each solved demonstration hands its share of the episodes over to ordinary resets (None)."""
        random = np.random.default_rng(seed)
        if self.is_handed_over and self.forward_seeds:
            number = int(random.choice(len(self.forward_seeds), p=self.seed_chances))
            return DemoStart(-1, number, self.forward_seeds[number], None, math.inf, {})
        if self.weighted:
            left = np.maximum(
                self.frontiers / [len(each.states) for each in self.demos], _WEIGHT_AT_THE_START
            )
            demo = int(random.choice(len(left), p=left / left.sum()))
        else:
            demo = int(random.integers(len(self.demos)))
        if self.is_handed_over if self.weighted else self.frontiers[demo] == SOLVED:
            return None
        demo_seed, states, options, arguments = self.demos[demo]
        step = min(int(max(self.frontiers[demo], 0) + random.geometric(_CHANCE_AT_FRONTIER)), len(states)) - 1
        step_limit = math.ceil((len(states) - step) * self.time_factor) + self.spare_steps
        return DemoStart(demo, step, demo_seed, states[step], step_limit, options, arguments, states[0])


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
