"""Keeps the next batch on its way to the device while the learner works on the last."""

from collections.abc import Callable

import torch
from torch import Tensor

# Columns of equal length, by field and key.
Rows = dict[tuple[str, str], Tensor]


class Uploader:
    """Hands out the rows of `gather` in order, having sent as many again as were last asked for."""

    def __init__(self, gather: Callable[[int], Rows], device: torch.device) -> None:
        self._gather = gather
        self._device = device
        # A stream of its own lets the copy overlap the learner's kernels.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.clear()

    def clear(self) -> None:
        self._sent: list[Rows] = []
        self._count = 0

    def take(self, count: int) -> Rows:
        self._send_up_to(count)
        self._await_copies()
        first, *others = self._sent
        rows = {n: torch.cat([part[n] for part in self._sent]) for n in first} if others else first
        self._count -= count
        self._sent = [{name: values[count:] for name, values in rows.items()}] if self._count else []
        self._send_up_to(count)
        return {name: values[:count] for name, values in rows.items()}

    def _send_up_to(self, count: int) -> None:
        if self._sent and self._count >= count:
            return
        rows = self._gather(count - self._count)
        self._sent.append({name: self._send(values) for name, values in rows.items()})
        self._count = count

    def _send(self, values: Tensor) -> Tensor:
        if self._stream is None:
            return values.to(self._device)
        # torch keeps a pinned block from reuse until the copy out of it has finished.
        with torch.cuda.stream(self._stream):
            return values.pin_memory().to(self._device, non_blocking=True)

    def _await_copies(self) -> None:
        if self._stream is None:
            return
        learner = torch.cuda.current_stream(self._device)
        learner.wait_stream(self._stream)
        for rows in self._sent:
            for values in rows.values():
                # Or else the next copy could reuse this memory while the learner still reads it.
                values.record_stream(learner)
