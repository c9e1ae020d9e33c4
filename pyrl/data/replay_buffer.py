"""Off-policy storage: a ring of transitions in host memory."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrl.config.schema import format_bytes
from pyrl.data.batch import Batch, TensorObs
from pyrl.errors import InputError
from pyrl.spaces import ArraySpec, EnvSpec

# How many of the latest next observations wait for a row that starts from them; more than any number of envs.
_MAX_OPEN_ENDS = 16384


class ReplayBuffer:
    """Keeps the latest `capacity` transitions and samples them uniformly, with replacement.

    Observations live in numbered slots. A row that starts from an earlier row's next observation
    shares its slot, so only the end of an episode costs a second one. Pages are touched as they fill.
    """

    def __init__(self, capacity: int, spec: EnvSpec, device: torch.device, ahead: bool | None = None) -> None:
        """With `ahead`, the default on a GPU, a thread gathers the next batch while the learner works."""
        self.capacity = capacity
        self.device = torch.device(device)
        self._obs = {key: _allocate(capacity + capacity // 16 + 2, entry) for key, entry in spec.obs.items()}
        self._rows = {
            "slot": torch.empty(capacity, dtype=torch.int64),
            "next_slot": torch.empty(capacity, dtype=torch.int64),
            # A later row starts from `next_slot`, and so is the one to free it.
            "continued": torch.empty(capacity, dtype=torch.bool),
            "actions": _allocate(capacity, spec.action),
            "rewards": torch.empty(capacity),
            "dones": torch.empty(capacity, dtype=torch.bool),
        }
        # The same memory, for quick access to single entries.
        self._links = [self._rows[name].numpy() for name in ("slot", "next_slot", "continued")]
        self._pinned = self.device.type == "cuda"
        self._gatherer = (
            ThreadPoolExecutor(1, "replay") if (self._pinned if ahead is None else ahead) else None
        )
        self._coming: Future[Batch] | None = None
        self.clear()

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    @property
    def stored_observations(self) -> int:
        return self._used_slots - len(self._free_slots)

    def clear(self) -> None:
        self._collect_coming()
        self._added = 0
        self._used_slots = 0
        self._free_slots: list[int] = []
        self._open_ends: dict[bytes, int] = {}

    def add(self, transitions: Batch) -> None:
        """Append rows, oldest first. Every field is needed."""
        if transitions.next_obs is None or transitions.rewards is None or transitions.dones is None:
            raise ValueError("A replay buffer needs rewards, dones and next observations.")
        if not len(transitions.actions):
            return
        if self._coming is not None:
            self._coming.result()
        kept = slice(-self.capacity, None)
        obs, next_obs = (
            {key: source[key][kept].to("cpu", store.dtype) for key, store in self._obs.items()}
            for source in (transitions.obs, transitions.next_obs)
        )
        rows = torch.tensor(
            [self._link(*pair) for pair in zip(_digests(obs), _digests(next_obs), strict=True)]
        )
        self._make_room()
        for key, store in self._obs.items():
            store[self._rows["slot"][rows]] = obs[key]
            store[self._rows["next_slot"][rows]] = next_obs[key]
        for name in ("actions", "rewards", "dones"):
            self._rows[name][rows] = getattr(transitions, name)[kept].to("cpu", self._rows[name].dtype)

    def sample(self, count: int) -> Batch:
        if not len(self):
            raise ValueError("The replay buffer is empty.")
        batch = self._collect_coming()
        if batch is None or len(batch.actions) != count:
            batch = self._gather(torch.randint(len(self), (count,)))
        if self._gatherer is not None:
            self._coming = self._gatherer.submit(self._gather, torch.randint(len(self), (count,)))
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The filled part only. Its tensors share memory with the buffer, so save them before adding more."""
        return {
            "capacity": self.capacity,
            "added": self._added,
            "obs": {key: _head(store, self._used_slots) for key, store in self._obs.items()},
            "rows": {name: _head(store, len(self)) for name, store in self._rows.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the rows. Saved with another capacity, the latest ones that fit are kept."""
        obs, rows = state["obs"], state["rows"]
        saved = _shapes({**obs, "actions": rows["actions"]})
        needed = _shapes({**self._obs, "actions": self._rows["actions"]})
        if saved != needed:
            raise InputError(
                f"The saved replay buffer holds {saved}, but this env gives {needed}. "
                "Resume with the env_cfg that it was saved with."
            )
        self.clear()
        count = len(rows["slot"])
        oldest_first = (torch.arange(count) + state["added"] - count) % state["capacity"]
        for part in oldest_first[-self.capacity :].split(4096) if count else ():
            self.add(_read(obs, rows, part, _select))

    def close(self) -> None:
        if self._gatherer is not None:
            self._gatherer.shutdown()

    def _link(self, digest: bytes, next_digest: bytes) -> int:
        """Give the next row its two slots, and return its place in the ring."""
        slot, next_slot, continued = self._links
        row = self._added % self.capacity
        if self._added >= self.capacity:
            self._free_slots.append(slot[row])
            if not continued[row]:
                self._free_slots.append(next_slot[row])
        before = self._open_ends.pop(digest, None)
        if before is not None and before > self._added - self.capacity:
            continued[before % self.capacity] = True
            slot[row] = next_slot[before % self.capacity]
        else:
            slot[row] = self._new_slot()
        next_slot[row], continued[row] = self._new_slot(), False
        self._open_ends[next_digest] = self._added
        if len(self._open_ends) > 2 * _MAX_OPEN_ENDS:
            self._open_ends = dict(list(self._open_ends.items())[-_MAX_OPEN_ENDS:])
        self._added += 1
        return row

    def _new_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self._used_slots += 1
        return self._used_slots - 1

    def _make_room(self) -> None:
        """Short episodes need more slots than were reserved: at worst two for each row."""
        for key, store in self._obs.items():
            if len(store) < self._used_slots:
                size = min(self._used_slots * 5 // 4, 2 * self.capacity)
                self._obs[key] = store.new_empty((size, *store.shape[1:]))
                self._obs[key][: len(store)] = store

    def _collect_coming(self) -> Batch | None:
        coming, self._coming = self._coming, None
        return None if coming is None else coming.result()

    def _gather(self, rows: Tensor) -> Batch:
        return _read(self._obs, self._rows, rows, self._select_to_device if self._pinned else _select)

    def _select_to_device(self, store: Tensor, rows: Tensor) -> Tensor:
        # The current device is set per thread, and pinning on the wrong one would open a context there.
        with torch.cuda.device(self.device):
            staging = torch.empty((len(rows), *store.shape[1:]), dtype=store.dtype, pin_memory=True)
            return torch.index_select(store, 0, rows, out=staging).to(self.device, non_blocking=True)


def _select(store: Tensor, rows: Tensor) -> Tensor:
    return store.index_select(0, rows)


def _read(
    obs: TensorObs, columns: Mapping[str, Tensor], rows: Tensor, select: Callable[[Tensor, Tensor], Tensor]
) -> Batch:
    slots, next_slots = _select(columns["slot"], rows), _select(columns["next_slot"], rows)
    return Batch(
        obs={key: select(store, slots) for key, store in obs.items()},
        actions=select(columns["actions"], rows),
        rewards=select(columns["rewards"], rows),
        next_obs={key: select(store, next_slots) for key, store in obs.items()},
        dones=select(columns["dones"], rows),
    )


def _allocate(count: int, entry: ArraySpec) -> Tensor:
    try:
        return torch.empty((count, *entry.shape), dtype=getattr(torch, entry.dtype))
    except RuntimeError:
        raise InputError(
            f"A replay buffer of about {count:,} rows needs {format_bytes(count * entry.nbytes)} or more, "
            "which this machine cannot provide. Lower replay_cfg.capacity."
        ) from None


def _digests(obs: TensorObs) -> list[bytes]:
    """A fingerprint of each row's bytes."""
    arrays = [value.reshape(len(value), -1).contiguous().numpy().view(np.uint8) for value in obs.values()]
    return [hashlib.sha256(row).digest() for row in np.concatenate(arrays, axis=1)]


def _head(store: Tensor, count: int) -> Tensor:
    # torch.save writes the whole storage behind a slice; a trip through NumPy narrows it without a copy.
    return torch.from_numpy(store[:count].numpy())


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(value.shape[1:]) for key, value in tensors.items()}
