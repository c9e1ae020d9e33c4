"""The two curricula of RFCL (Tao et al., 2024).

The reverse one begins near each demonstration's end, and moves earlier as the policy succeeds. The forward
one then prefers the resets that the policy solves sometimes.
"""

import os
from collections.abc import Mapping, Sequence
from itertools import starmap
from statistics import fmean
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from pyrl.config.schema import Count, Fraction, Positive, PositiveCount, Section
from pyrl.engine.hooks.base import Hook, RunInfo
from pyrl.engine.metrics import Row
from pyrl.sim.demo_starts import SOLVED, DemoStarts, StartStates
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.spaces import Array
from pyrl.utils.processes import memory_file
from pyrl.utils.seeds import training_seed

_OUTCOMES_KEPT, _MASTERED_AT = 5, 4
_RANK_POWER, _STALENESS_SHARE = 10, 0.1


class CurriculumConfig(Section):
    # A frontier moves `step_size` steps earlier once `min_episodes` from it succeed at `success_rate`.
    step_size: PositiveCount = 4
    min_episodes: PositiveCount = 3
    success_rate: Fraction = 0.6
    # An episode may take this many times the steps that the demonstration had left.
    time_factor: Positive = 2.0
    # The share of the run after which all resets are ordinary, solved or not.
    hand_over_by: Fraction = 0.5
    spare_steps: Count = 5
    weighted: bool = False
    # They are also ordinary once this share of the demonstrations is solved.
    hand_over_at: Fraction = 1.0
    hand_over_buffer: bool = False
    forward_seeds: Annotated[int, Field(ge=0, le=10**6)] = 0
    # Each demonstration's frontier needs episodes of its own, which is too many for a retraced set.
    max_demos: PositiveCount | None = None


class SeedScores:
    """The forward curriculum's chances, from each seed's latest outcomes and how long it has waited."""

    def __init__(self, count: int) -> None:
        # Newest last, and -1 where there is none yet.
        self.outcomes = np.full((count, _OUTCOMES_KEPT), -1)
        self.waits = np.zeros(count, np.int64)

    def add(self, number: int, succeeded: bool) -> None:
        self.outcomes[number] = [*self.outcomes[number, 1:], succeeded]
        self.waits += 1
        self.waits[number] = 0

    def chances(self) -> Array:
        successes = (self.outcomes == 1).sum(1)
        scores = np.select([successes == 0, successes < _MASTERED_AT], [2, 3], 1)
        return (1 - _STALENESS_SHARE) * _by_rank(scores) + _STALENESS_SHARE * _by_rank(self.waits)


def _by_rank(scores: Array) -> Array:
    at_least_as_high = len(scores) - np.sort(scores).searchsorted(scores)
    weights = (1.0 + at_least_as_high) ** -_RANK_POWER
    return weights / weights.sum()


class ReverseCurriculum(Hook):
    """Every rank is shown the episodes of all ranks, so their frontiers stay equal."""

    every_rank = True

    def __init__(self, settings: CurriculumConfig, demos: Sequence[StartStates], seed: int = 0) -> None:
        self._settings = settings
        count = min(len(demos), settings.max_demos or len(demos))
        demos = [demos[index * len(demos) // count] for index in range(count)]
        steppable = [demo._replace(states=demo.states[:-1]) for demo in starmap(StartStates, demos)]
        self.starts = DemoStarts(
            steppable,
            settings.time_factor,
            memory_file("pyrl-frontiers"),
            settings.spare_steps,
            settings.weighted,
            settings.hand_over_buffer,
            [training_seed(seed, "forward", number) for number in range(settings.forward_seeds)],
        )
        self._seeds = SeedScores(settings.forward_seeds)
        self.starts.seed_chances[:] = self._seeds.chances()
        self._lengths = [len(demo.states) for demo in steppable]
        self.starts.frontiers[:] = [length - 1 for length in self._lengths]
        # For each demonstration, the outcomes since its frontier last moved.
        self._outcomes: list[list[bool]] = [[] for _ in demos]

    def before_run(self, run: RunInfo) -> None:
        run.episode_starts, self._total_steps = self.starts, run.total_steps

    def after_episodes(self, step: int, episodes: EpisodeStats, metrics: Row) -> None:
        metrics.update(self.follow(episodes, step / self._total_steps))

    def follow(self, episodes: EpisodeStats, progress: float) -> dict[str, float]:
        """Move the frontiers, and return the metrics of the episodes that began in a demonstration."""
        settings, frontiers = self._settings, self.starts.frontiers
        successes = episodes.info["success"] > 0 if "success" in episodes.info else [False] * len(episodes)
        everyone = list(zip(episodes.starts.tolist(), map(bool, successes), strict=True))
        for (demo, number), succeeded in everyone:
            if demo < 0 <= number:
                self._seeds.add(number, succeeded)
        self.starts.seed_chances[:] = self._seeds.chances()
        started = [(start, succeeded) for start, succeeded in everyone if start[0] >= 0]
        for (demo, step), succeeded in started:
            if step == frontiers[demo]:
                self._outcomes[demo].append(succeeded)
        for demo, outcomes in enumerate(self._outcomes):
            if len(outcomes) >= settings.min_episodes:
                if fmean(outcomes) >= settings.success_rate:
                    earlier = max(0, frontiers[demo] - settings.step_size)
                    frontiers[demo] = SOLVED if frontiers[demo] == 0 else earlier
                outcomes.clear()
        metrics = {"curriculum/episodes": float(len(started))}
        if started:
            metrics["curriculum/success"] = fmean(succeeded for _, succeeded in started)
        if progress >= settings.hand_over_by:
            # The frontiers are no longer logged, or a failed curriculum would look solved.
            frontiers[:] = SOLVED
            return metrics
        if (solved_share := fmean(frontiers == SOLVED)) >= settings.hand_over_at:
            frontiers[:] = SOLVED
        return metrics | {
            "curriculum/solved_share": solved_share,
            "curriculum/frontier": fmean(frontiers.clip(0) / self._lengths),
        }

    def state_dict(self) -> dict[str, Any]:
        outcomes = [list(own) for own in self._outcomes]
        seeds = {name: values.tolist() for name, values in vars(self._seeds).items() if len(values)}
        return {
            "lengths": self._lengths,
            "frontiers": self.starts.frontiers.tolist(),
            "outcomes": outcomes,
        } | ({"seeds": seeds} if seeds else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Other demonstrations than those of the checkpoint begin at their ends."""
        if state["lengths"] == self._lengths:
            self.starts.frontiers[:] = state["frontiers"]
            self._outcomes = [list(own) for own in state["outcomes"]]
        if "seeds" in state and len(state["seeds"]["waits"]) == len(self._seeds.waits):
            self._seeds.outcomes[:], self._seeds.waits[:] = (
                state["seeds"]["outcomes"],
                state["seeds"]["waits"],
            )
            self.starts.seed_chances[:] = self._seeds.chances()

    def close(self) -> None:
        os.close(self.starts.descriptor)
