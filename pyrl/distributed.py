"""The ranks of a run, and the few collectives that pyrl needs. One rank needs no process group."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pyrl.errors import PyrlError, RunError
from pyrl.utils.pulse import pulse

T = TypeVar("T")


class LostRankError(RunError):
    """A collective failed, which follows from a fault on another rank."""


class Group:
    """This process's place among the ranks. Every rank must make the same calls in the same order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self._seconds = 0.0
        self._gpu_events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @property
    def seconds(self) -> float:
        """Time spent in collectives so far, waiting for slower ranks included."""
        while self._gpu_events:
            start, end = self._gpu_events.pop()
            end.synchronize()
            self._seconds += start.elapsed_time(end) / 1000
        return self._seconds

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace `tensor` by its sum over the ranks."""
        if self.size > 1:
            with self._collective(tensor.is_cuda):
                dist.all_reduce(tensor)
        return tensor

    def broadcast_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace `tensor` by rank 0's."""
        if self.size > 1:
            with self._collective(tensor.is_cuda):
                dist.broadcast(tensor, src=0)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._collective():
                dist.all_gather_object(values, value)
        return values

    def gather_on_leader(self, value: T) -> list[T]:
        """As `gather`, for what is large: the other ranks get an empty list."""
        values: list[Any] = [value] * self.size if self.is_leader else []
        if self.size > 1:
            with self._collective():
                dist.gather_object(value, values or None)
        return values

    def agree(self, work: Callable[[], T], *, leader_only: bool = False) -> T:
        """If `work` fails on any rank, all raise its error. With `leader_only`, all get rank 0's result."""
        result: Any = None
        failure = None
        try:
            result = work() if self.is_leader or not leader_only else None
        except PyrlError as error:
            failure = error
        outcomes: list[tuple[PyrlError | None, Any]] = self.gather((failure, result if leader_only else None))
        if failure := failure or next((error for error, _ in outcomes if error), None):
            raise failure
        return outcomes[0][1] if leader_only else result

    @contextmanager
    def _collective(self, on_gpu: bool = False) -> Iterator[None]:
        pulse.beat(is_collective=True)
        try:
            with self._timed_on_gpu() if on_gpu else self._timed():
                yield
        except RuntimeError as error:
            if "NCCL" in str(error):
                raise LostRankError(
                    f"NCCL failed on rank {self.rank}. Unless another rank died first, a common cause is a "
                    f"small /dev/shm (in Docker, pass --shm-size=1g); run `pyrl doctor`. ({error})"
                ) from error
            raise LostRankError(
                f"Rank {self.rank} lost contact with another rank, which died or became unreachable. "
                f"Its own log has the cause; --auto-resume continues the run. ({error})"
            ) from error

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - started

    @contextmanager
    def _timed_on_gpu(self) -> Iterator[None]:
        """The host only queues such a collective, so the GPU's own clock times it, with no sync."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._gpu_events.append((start, end))
