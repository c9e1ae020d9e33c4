"""Where a rank's wall time goes. Every second counts towards exactly one phase."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from pyrl.distributed import Group
from pyrl.sim.vec.base import VecEnv

PHASES = (
    *("physics", "camera", "acting", "slowest_simulator"),
    *("demo_wait", "update", "all_reduce"),
    *("evaluation", "checkpoint"),
)


class PhaseClock:
    def __init__(self, group: Group, device: torch.device, demo_wait: Callable[[], float]) -> None:
        self._group = group
        self._device = device
        self._demo_wait = demo_wait
        self._seconds = dict.fromkeys(PHASES, 0.0)

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        taken, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        return taken

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._seconds[name] += time.perf_counter() - started

    @contextmanager
    def collecting(self, vec_env: VecEnv) -> Iterator[None]:
        """Waiting is put down to physics and camera as far as the average simulator was at work."""
        before = vec_env.seconds()
        with self.phase("acting"):
            yield
        waited, physics, camera = (now - then for now, then in zip(vec_env.seconds(), before, strict=True))
        # Work that was done while this process was acting cost no wall time.
        visible = min(1.0, waited / (physics + camera)) if physics + camera > 0 else 0.0
        idle = max(0.0, waited - visible * (physics + camera))
        self._move("acting", physics=visible * physics, camera=visible * camera, slowest_simulator=idle)

    @contextmanager
    def learning(self) -> Iterator[None]:
        demo_wait, collectives = self._demo_wait(), self._group.seconds
        with self.phase("update"):
            yield
        self._move(
            "update", demo_wait=self._demo_wait() - demo_wait, all_reduce=self._group.seconds - collectives
        )

    def _move(self, source: str, **parts: float) -> None:
        for phase, seconds in parts.items():
            self._seconds[source] -= seconds
            self._seconds[phase] += seconds
