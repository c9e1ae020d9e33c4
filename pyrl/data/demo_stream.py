"""Serves demonstrations to a learner from a bounded window that is refilled in the background."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrl.data.batch import Batch, Stats, compute_statistics, to_device
from pyrl.data.demo_set import Block, DemoOrder, DemoSet, Fields
from pyrl.utils.pulse import pulse

logger = logging.getLogger(__name__)

# `Fields`, as tensors.
TensorFields = dict[tuple[str, str], Tensor]


class DemoStream:
    """Every step of the rank's share comes once a pass, in an order that the seed alone decides."""

    def __init__(
        self,
        demos: DemoSet,
        order: DemoOrder,
        *,
        read_size: int,
        background: bool,
        device: torch.device | str,
    ) -> None:
        # How long `sample` has waited for files so far.
        self.wait_seconds = 0.0
        self._demos = demos
        self._order = order
        self._read_size = read_size
        self._read_ahead = background and not order.resident
        self._device = torch.device(device)
        self._uploader = Uploader(self._gather, self._device) if self._device.type != "cpu" else None
        # h5py runs one call at a time, so more threads would add nothing.
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="pyrl-demos")
        self._cancelled = threading.Event()
        # The window: the block being served and, unless the share is resident, the one after it.
        self._block: Block | None = None
        self._next_block: Future[Block] | None = None
        self._statistics: dict[str, Stats] | None = None
        # What a saved position depends on. It holds nothing of one rank, so all may restore rank 0's.
        self._setting = {"demos": demos.fingerprint, "world_size": order.world_size}
        self._seek(0)

    def __len__(self) -> int:
        return self._order.steps

    def sample(self, count: int) -> Batch:
        pulse.beat()
        fields = self._uploader.take(count) if self._uploader else self._gather(count)
        self._served += count
        batch: dict[str, Any] = {}
        for (field, key), values in fields.items():
            batch[field] = {**batch.get(field, {}), key: values} if field.endswith("obs") else values
        return Batch(**batch)

    def statistics(self) -> dict[str, Stats]:
        """Over all demonstrations and not only this rank's share, so they are equal on every rank."""
        if self._statistics is None:
            # The sums are in float64, which takes up to eight times the memory of what is read.
            chunks = self._demos.vectors(max(1, self._read_size // 8))
            self._statistics = compute_statistics(chunks, self._device)
        return self._statistics

    def state_dict(self) -> dict[str, Any]:
        return {**self._setting, "seed": self._order.seed, "served": self._served}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._drop_window()
        if all(state.get(key) == value for key, value in self._setting.items()):
            self._order.seed = int(state["seed"])
            self._seek(int(state["served"]))
        else:
            logger.info("The demonstrations or the number of ranks have changed, so a new pass begins.")
            self._seek(0)

    def rewind(self) -> None:
        """Serve the same samples again."""
        if self._order.resident and self._block is not None:
            self._served = self._number = self._offset = 0
            self._serving = self._order.serving_order(0)
            if self._uploader:
                self._uploader.clear()
        elif self._served:
            self._drop_window()
            self._seek(0)

    def close(self) -> None:
        self._drop_window()
        self._reader.shutdown()

    def _seek(self, position: int) -> None:
        self._served = position
        self._number, self._offset = self._order.locate(position)
        self._serving = self._order.serving_order(self._number)
        self._next_block = self._reader.submit(self._read, self._number)
        if self._uploader:
            self._uploader.clear()

    def _gather(self, count: int) -> TensorFields:
        parts = [self._gather_from_block(count)]
        while count := count - len(parts[-1]["actions", ""]):
            parts.append(self._gather_from_block(count))
        whole = parts[0] if len(parts) == 1 else {n: np.concatenate([p[n] for p in parts]) for n in parts[0]}
        return {name: torch.from_numpy(values) for name, values in whole.items()}

    def _gather_from_block(self, most: int) -> Fields:
        if self._offset == len(self._serving):
            self._number, self._offset = self._number + 1, 0
            self._serving = self._order.serving_order(self._number)
            # Dropped before another is read, so that three blocks never exist at once.
            self._block = self._block if self._order.resident else None
        if self._block is None:
            started = time.perf_counter()
            self._block = self._next_block.result() if self._next_block else self._read(self._number)
            self._next_block = self._reader.submit(self._read, self._number + 1) if self._read_ahead else None
            self.wait_seconds += time.perf_counter() - started
        steps = self._serving[self._offset : self._offset + most]
        self._offset += len(steps)
        return self._block.gather(steps)

    def _read(self, number: int) -> Block:
        return self._demos.read(self._order.segments(number), self._read_size, self._cancelled)

    def _drop_window(self) -> None:
        self._cancelled.set()
        if self._next_block:
            self._next_block.exception()
        self._block = self._next_block = None
        self._cancelled.clear()


class Uploader:
    """Hands out the samples of `gather` in order, with the next batch already on its way to the device."""

    def __init__(self, gather: Callable[[int], TensorFields], device: torch.device) -> None:
        self._gather = gather
        self._device = device
        # A stream of its own lets the copy overlap the learner's kernels.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.clear()

    def clear(self) -> None:
        self._sent: list[TensorFields] = []
        self._count = 0

    def take(self, count: int) -> TensorFields:
        self._send_up_to(count)
        self._await_copies()
        first, *others = self._sent
        fields = {n: torch.cat([part[n] for part in self._sent]) for n in first} if others else first
        self._count -= count
        self._sent = [{name: values[count:] for name, values in fields.items()}] if self._count else []
        self._send_up_to(count)
        return {name: values[:count] for name, values in fields.items()}

    def _send_up_to(self, count: int) -> None:
        if self._sent and self._count >= count:
            return
        fields = self._gather(count - self._count)
        with torch.cuda.stream(self._stream):
            self._sent.append({name: to_device(values, self._device) for name, values in fields.items()})
        self._count = count

    def _await_copies(self) -> None:
        if self._stream is None:
            return
        learner = torch.cuda.current_stream(self._device)
        learner.wait_stream(self._stream)
        for fields in self._sent:
            for values in fields.values():
                # Or else the next copy could reuse this memory while the learner still reads it.
                values.record_stream(learner)
