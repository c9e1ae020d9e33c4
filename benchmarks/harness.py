"""Interleaved measurement, so that a machine that drifts treats both sides of a ratio alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    rounds: int = 5
    device: str = "cpu"
    # Tiny sizes, which only show that a benchmark of `make gpu-check` runs.
    dry: bool = False


@dataclass(frozen=True)
class Row:
    """One line of the table: a ratio per round, and the target for their median."""

    name: str
    ratios: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None
    # The absolute figures behind the ratio.
    detail: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.ratios)

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.median >= self.at_least) and (
            self.at_most is None or self.median <= self.at_most
        )


def interleave(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Call each measure once a round, and reverse their order every other round."""
    results: dict[str, list[float]] = {name: [] for name in measures}
    for index in range(rounds):
        for name in list(measures)[:: -1 if index % 2 else 1]:
            results[name].append(measures[name]())
    return results


def timed(work: Callable[[], object], repeats: int = 1) -> Callable[[], float]:
    """Warm `work` up, and return a measure of its wall time per call."""
    work()

    def measure() -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - started) / repeats

    return measure


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]


def milliseconds(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds) * 1000:.3g} ms"
