"""The reverse curriculum: begin near each demonstration's end, and move earlier as the policy succeeds."""

import os
from collections.abc import Mapping, Sequence
from itertools import starmap
from statistics import fmean
from typing import Any

from pyrl.config.schema import Fraction, Positive, PositiveCount, Section
from pyrl.engine.hooks.base import Hook, RunInfo
from pyrl.engine.metrics import Row
from pyrl.sim.demo_starts import SOLVED, DemoStarts, StartStates
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.utils.processes import memory_file


class CurriculumConfig(Section):
    # A frontier moves `step_size` steps earlier once `min_episodes` from it succeed at `success_rate`.
    step_size: PositiveCount = 4
    min_episodes: PositiveCount = 3
    success_rate: Fraction = 0.6
    # An episode may take this many times the steps that the demonstration had left.
    time_factor: Positive = 2.0
    # The share of the run after which all resets are ordinary, solved or not.
    hand_over_by: Fraction = 0.5


class ReverseCurriculum(Hook):
    """Every rank is shown the episodes of all ranks, so their frontiers stay equal."""

    every_rank = True

    def __init__(self, settings: CurriculumConfig, demos: Sequence[StartStates]) -> None:
        self._settings = settings
        steppable = [demo._replace(states=demo.states[:-1]) for demo in starmap(StartStates, demos)]
        self.starts = DemoStarts(steppable, settings.time_factor, memory_file("pyrl-frontiers"))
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
        everyone = zip(episodes.starts.tolist(), map(bool, successes), strict=True)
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
        return metrics | {
            "curriculum/solved_share": fmean(frontiers == SOLVED),
            "curriculum/frontier": fmean(frontiers.clip(0) / self._lengths),
        }

    def state_dict(self) -> dict[str, Any]:
        outcomes = [list(own) for own in self._outcomes]
        return {"lengths": self._lengths, "frontiers": self.starts.frontiers.tolist(), "outcomes": outcomes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Other demonstrations than those of the checkpoint begin at their ends."""
        if state["lengths"] == self._lengths:
            self.starts.frontiers[:] = state["frontiers"]
            self._outcomes = [list(own) for own in state["outcomes"]]

    def close(self) -> None:
        os.close(self.starts.descriptor)
