"""Serves demonstrations to a learner from a bounded window that is refilled in the background."""

import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from pyrl.data.batch import Batch
from pyrl.data.demo_order import DemoOrder
from pyrl.data.demo_set import Block, DemoSet
from pyrl.data.upload import Rows, Uploader
from pyrl.spaces import Array
from pyrl.utils.pulse import pulse

logger = logging.getLogger(__name__)


class DemoStream:
    """Every row of the share comes once a pass, in an order that the seed alone decides."""

    def __init__(
        self,
        demos: DemoSet,
        order: DemoOrder,
        *,
        world_size: int,
        rows_a_read: int,
        background: bool,
        device: torch.device,
    ) -> None:
        self._order = order
        self._window = _Window(demos, order, rows_a_read, background)
        self._uploader = Uploader(self._gather, device) if device.type != "cpu" else None
        # What a saved position depends on. It holds nothing of one rank, so all may restore rank 0's.
        self._setting = {"demos": demos.fingerprint, "world_size": world_size}
        self._served = 0
        self._move_to(0)

    def __len__(self) -> int:
        return self._order.rows

    @property
    def wait_seconds(self) -> float:
        """How long `sample` has waited for files so far."""
        return self._window.wait_seconds

    def sample(self, count: int) -> Batch:
        pulse.beat()
        rows = self._uploader.take(count) if self._uploader else self._gather(count)
        self._served += count
        obs = {key: values for (field, key), values in rows.items() if field == "obs"}
        next_obs = {key: values for (field, key), values in rows.items() if field == "next_obs"}
        rewards, dones = rows.get(("rewards", "")), rows.get(("dones", ""))
        return Batch(obs, rows["actions", ""], rewards, next_obs or None, dones)

    def state_dict(self) -> dict[str, Any]:
        return {**self._setting, "seed": self._order.seed, "served": self._served}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._window.forget()
        if all(state.get(key) == value for key, value in self._setting.items()):
            self._order.seed = int(state["seed"])
            self._move_to(int(state["served"]))
        else:
            logger.info("The demonstrations or the number of ranks have changed, so a new pass begins.")
            self._move_to(0)

    def close(self) -> None:
        self._window.close()

    def _move_to(self, position: int) -> None:
        self._served = position
        self._block, self._offset = self._order.locate(position)
        self._serving = self._order.serving_order(self._block)
        self._window.start(self._block)
        if self._uploader:
            self._uploader.clear()

    def _gather(self, count: int) -> Rows:
        parts = [self._gather_from_block(count)]
        while count := count - len(parts[-1]["actions", ""]):
            parts.append(self._gather_from_block(count))
        whole = parts[0] if len(parts) == 1 else {n: np.concatenate([p[n] for p in parts]) for n in parts[0]}
        return {name: torch.from_numpy(values) for name, values in whole.items()}

    def _gather_from_block(self, most: int) -> dict[tuple[str, str], Array]:
        if self._offset == len(self._serving):
            self._block, self._offset = self._block + 1, 0
            self._serving = self._order.serving_order(self._block)
        block = self._window.block(self._block)
        indices = self._serving[self._offset : self._offset + most]
        self._offset += len(indices)
        rows = {(name, ""): values.take(indices, 0) for name, values in block.columns.items()}
        next_rows = rows.pop(("next_rows", ""), None)
        for key, values in block.obs.items():
            rows["obs", key] = values.take(indices, 0)
            if next_rows is not None:
                rows["next_obs", key] = values.take(next_rows, 0)
        return rows


class _Window:
    """Holds the block being served and, unless the share is resident, the one after it."""

    def __init__(self, demos: DemoSet, order: DemoOrder, rows_a_read: int, background: bool) -> None:
        self.wait_seconds = 0.0
        self._demos = demos
        self._order = order
        self._rows_a_read = rows_a_read
        self._read_ahead = background and not order.resident
        # h5py runs one call at a time, so more threads would add nothing.
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="pyrl-demos")
        self._cancelled = threading.Event()
        self._number = -1
        self._current: Block | None = None
        self._next: Future[Block] | None = None

    def start(self, number: int) -> None:
        """Begin reading the block that will be asked for first."""
        self._next = self._reader.submit(self._read, number)

    def block(self, number: int) -> Block:
        """Blocks must be asked for in order."""
        if self._current is None or (number != self._number and not self._order.resident):
            started = time.perf_counter()
            # Dropped first, so that three blocks never exist at once.
            self._current = None
            self._current = self._next.result() if self._next else self._read(number)
            self._number = number
            self._next = self._reader.submit(self._read, number + 1) if self._read_ahead else None
            self.wait_seconds += time.perf_counter() - started
        return self._current

    def forget(self) -> None:
        self._cancelled.set()
        if self._next:
            self._next.exception()
        self._current = self._next = None
        self._cancelled.clear()

    def close(self) -> None:
        self.forget()
        self._reader.shutdown()

    def _read(self, number: int) -> Block:
        return self._demos.read(self._order.pieces(number), self._rows_a_read, self._cancelled)
