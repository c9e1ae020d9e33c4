"""A rank's signs of progress, in memory that a watchdog in another process can read.

A loop that may run for minutes calls `pulse.beat()` in each round. Updates, collectives, simulator calls
and reads of demonstrations do.
"""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

_BEATS, _COLLECTIVES, _TIMEOUT = range(3)
PULSE_BYTES = 24


class Pulse:
    def __init__(self, descriptor: int = -1) -> None:
        self.use_file(descriptor)

    def use_file(self, descriptor: int) -> None:
        """-1 is memory that no other process sees."""
        self._cells = memoryview(mmap.mmap(descriptor, PULSE_BYTES)).cast("d")

    def beat(self, is_collective: bool = False) -> None:
        self._cells[_BEATS] += 1
        self._cells[_COLLECTIVES] += is_collective

    @property
    def beats(self) -> float:
        return self._cells[_BEATS]

    @property
    def collectives(self) -> int:
        return int(self._cells[_COLLECTIVES])

    @property
    def timeout(self) -> float:
        """Seconds that may pass between beats."""
        return self._cells[_TIMEOUT] or math.inf

    def set_timeout(self, seconds: float | None) -> None:
        self.beat()
        self._cells[_TIMEOUT] = seconds or math.inf

    @contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """For work that is known to be slow, and that has no loop to beat in."""
        usual = self.timeout
        self.set_timeout(max(usual, seconds))
        try:
            yield
        finally:
            self.set_timeout(usual)


# This process's own.
pulse = Pulse()
