"""Factors that follow the progress of a run. They hold no state, so a resume continues them."""

import math
from typing import Literal

from pydantic import model_validator

from pyrl.config.schema import Fraction, NonNegative, Section, invalid


class Schedule(Section):
    """Moves from 1 to `final` between the shares `start` and `end` of the run.

    Over the first share `warmup` of the run, that is also scaled up from near 0.
    """

    type: Literal["linear", "cosine", "exponential"] = "linear"
    final: NonNegative = 0.0
    start: Fraction = 0.0
    end: Fraction = 1.0
    warmup: Fraction = 0.0

    @model_validator(mode="after")
    def _check(self) -> "Schedule":
        if self.end <= self.start:
            raise invalid("end", f"is {self.end:g}, but must be above start, which is {self.start:g}.")
        if self.type == "exponential" and self.final == 0:
            raise invalid("final", "must be above 0 for an exponential schedule, such as 0.01.")
        return self

    def __call__(self, progress: float) -> float:
        # Not from 0, which would waste a step.
        return self._after_warmup(progress) * (
            max(progress / self.warmup, 0.01) if progress < self.warmup else 1
        )

    def _after_warmup(self, progress: float) -> float:
        done = min(max((progress - self.start) / (self.end - self.start), 0.0), 1.0)
        if self.type == "exponential":
            return self.final**done
        if self.type == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return 1 + (self.final - 1) * done


CONSTANT = Schedule(final=1.0)
