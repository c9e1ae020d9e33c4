"""The replay buffer of off-policy algorithms: a ring of transitions in host memory."""

import math
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrl.config.schema import format_bytes
from pyrl.data.batch import Batch, Rollout, Sampler, Stats, compute_statistics, select
from pyrl.errors import InputError
from pyrl.registry import BUFFERS
from pyrl.spaces import Array, ArraySpec, EnvSpec

_COLUMNS = ("actions", "rewards", "dones")
# Work on a whole buffer goes through temporary arrays of this many samples.
_CHUNK = 1024


@BUFFERS.register_module(name="ReplayMemory")
class ReplayBuffer:
    """Keeps the latest `capacity` transitions and samples them uniformly, with replacement.

    A transition has an index below `len(buffer)`, which it keeps until a newer one overwrites it.
    Observations live in numbered slots. A transition that starts from an earlier one's next observation
    shares its slot, so only the end of an episode costs a second one. Pages are touched as they fill.
    """

    def __init__(
        self, capacity: int, spec: EnvSpec, device: torch.device | str, *, prefetch: bool | None = None
    ) -> None:
        """With `prefetch`, the default on a GPU, a thread gathers the next batch while the learner works."""
        self.capacity = capacity
        self.spec = spec
        self.device = torch.device(device)
        self._prefetch = self.device.type == "cuda" if prefetch is None else prefetch
        self._obs = {key: _allocate(capacity + capacity // 16 + 2, entry) for key, entry in spec.obs.items()}
        self._columns = {
            "actions": _allocate(capacity, spec.action),
            "rewards": torch.empty(capacity),
            "dones": torch.empty(capacity, dtype=torch.bool),
            "slot": torch.empty(capacity, dtype=torch.int64),
            "next_slot": torch.empty(capacity, dtype=torch.int64),
            # A later transition starts from `next_slot`, and so is the one to free it.
            "continued": torch.empty(capacity, dtype=torch.bool),
        }
        # The same memory, since NumPy indexes small arrays several times as fast.
        self._slot, self._next_slot, self._continued = (
            self._columns[name].numpy() for name in ("slot", "next_slot", "continued")
        )
        self._free_slots = np.empty(2 * capacity, np.int64)
        self._prefetcher = ThreadPoolExecutor(1, "pyrl-replay")
        self._prefetched: Future[Batch] | None = None
        self._empty()

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def indices(self) -> Tensor:
        """Of all transitions, oldest first."""
        return torch.arange(self._added - len(self), self._added) % self.capacity

    def add(self, rollout: Rollout) -> Tensor:
        """Store the rollout's transitions, or the last `capacity` of them, and return their indices."""
        if self._prefetched is not None:
            self._prefetched.result()
        size, num_envs = len(rollout), rollout.num_envs
        first = max(0, size - self.capacity)
        count = size - first
        obs = {
            key: _as_items(rollout.obs[key].to("cpu", store.dtype).contiguous())
            for key, store in self._obs.items()
            if store.numel()
        }
        next_rows = rollout.next_rows.numpy(force=True)[first:]
        start = self._added % self.capacity
        indices = np.arange(start, start + count)
        indices[self.capacity - start :] -= self.capacity

        # Only an env's first step can start from an observation that is stored already.
        slots, heads = np.full(count, -1), min(count, num_envs)
        if first == 0:
            self._continue_episodes(obs, slots[:heads])
        self._free(indices[max(0, self.capacity - self._added) :])
        new_heads = np.flatnonzero(slots[:heads] < 0)
        slots[new_heads], slots[heads:] = self._take_slots(len(new_heads)), self._take_slots(count - heads)

        continued, next_slots = np.zeros(count, bool), np.empty_like(slots)
        continued[: count - heads] = next_rows[: count - heads] == np.arange(first + heads, size)
        next_slots[: count - heads] = slots[heads:]
        ends = np.flatnonzero(~continued)
        next_slots[ends] = final_slots = self._take_slots(len(ends))

        for key, values in obs.items():
            store = _as_items(self._obs[key])
            store[slots[new_heads]] = _take(values, first + new_heads)
            store[slots[heads:]] = values[first + heads : size]
            store[final_slots] = _take(values, next_rows[ends])
        columns = {name: getattr(rollout, name).numpy(force=True)[first:] for name in _COLUMNS}
        self._append(count, **columns, slot=slots, next_slot=next_slots, continued=continued)
        # The last time step may have fewer envs than the one before.
        ragged = count - size % heads if heads else 0
        self._latest = np.concatenate([indices[ragged:], indices[count - heads : ragged]])
        return torch.from_numpy(indices)

    def preload(self, demos: Sampler) -> None:
        """Add one pass over the demonstrations, or as much of it as fits."""
        for left in range(min(len(demos), self.capacity), 0, -_CHUNK):
            self.add(Rollout.from_transitions(demos.sample(min(left, _CHUNK))))

    def gather(self, indices: Tensor) -> Batch:
        """The transitions at these indices, on the learner's device."""
        indices = indices.cpu()
        obs, next_obs = (
            {key: select(store, slots, self.device) for key, store in self._obs.items()}
            for slots in (self._columns[name].index_select(0, indices) for name in ("slot", "next_slot"))
        )
        actions, rewards, dones = (select(self._columns[name], indices, self.device) for name in _COLUMNS)
        return Batch(obs, actions, rewards, next_obs, dones)

    def sample(self, count: int) -> Batch:
        self._require_transitions()
        batch = self._take_prefetched()
        if batch is None or len(batch.actions) != count:
            batch = self.gather(torch.randint(len(self), (count,)))
        if self._prefetch:
            self._prefetched = self._prefetcher.submit(self.gather, torch.randint(len(self), (count,)))
        return batch

    def update_priorities(self, indices: Tensor, errors: Tensor) -> None:
        """Receives the absolute TD errors of each batch that has `indices`. Uniform sampling needs none."""

    def statistics(self) -> dict[str, Stats]:
        """Over the transitions that this rank's buffer holds now."""
        self._require_transitions()
        vectors = {key: store.numpy() for key, store in self._obs.items() if store.ndim <= 2}
        actions = self._columns["actions"].numpy()
        parts = (slice(start, min(start + _CHUNK, len(self))) for start in range(0, len(self), _CHUNK))
        chunks = (
            {key: store[self._slot[part]] for key, store in vectors.items()} | {"actions": actions[part]}
            for part in parts
        )
        return compute_statistics(chunks, self.device)

    def clear(self) -> None:
        self._empty()

    def state_dict(self) -> dict[str, Any]:
        """The filled part only. Its tensors share memory with the buffer, so save them before adding more."""
        return {
            "capacity": self.capacity,
            "added": self._added,
            "obs": {key: _head(store, self._used_slots) for key, store in self._obs.items()},
            "rows": {name: _head(column, len(self)) for name, column in self._columns.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Keeps the latest transitions that fit. They get the indices from 0 on, oldest first."""
        obs, columns = state["obs"], state["rows"]
        saved = _shapes({**obs, "actions": columns["actions"]})
        needed = _shapes({**self._obs, "actions": self._columns["actions"]})
        if saved != needed:
            raise InputError(
                f"The saved replay buffer holds {saved}, but this env gives {needed}. "
                "Resume with the env_cfg that it was saved with."
            )
        self._empty()
        count = min(len(columns["slot"]), self.capacity)
        order = torch.arange(state["added"] - count, state["added"]) % state["capacity"]
        kept = {name: columns[name][order].numpy() for name in self._columns}
        used, renumbered = np.unique(np.concatenate([kept["slot"], kept["next_slot"]]), return_inverse=True)
        self._take_slots(len(used))
        for key, store in self._obs.items():
            torch.index_select(obs[key].to(store.dtype), 0, torch.from_numpy(used), out=store[: len(used)])
        self._append(count, **kept | {"slot": renumbered[:count], "next_slot": renumbered[count:]})

    def close(self) -> None:
        self._prefetcher.shutdown()

    def _empty(self) -> None:
        self._take_prefetched()
        self._added = self._used_slots = self._num_free = 0
        # For each env, the index of its last transition in the previous rollout.
        self._latest = np.empty(0, np.int64)

    def _require_transitions(self) -> None:
        if not len(self):
            raise ValueError("The replay buffer is empty.")

    def _take_prefetched(self) -> Batch | None:
        prefetched, self._prefetched = self._prefetched, None
        return None if prefetched is None else prefetched.result()

    def _continue_episodes(self, obs: Mapping[str, Array], slots: Array) -> None:
        """Fill in the slots of the envs that start where the previous rollout left them.

        A rollout does not say whether its envs were reset before it, so the observations are compared.
        """
        previous = self._latest[: len(slots)]
        stored, same = self._next_slot[previous], np.ones(len(previous), bool)
        for key, values in obs.items():
            same &= _take(_as_items(self._obs[key]), stored) == values[: len(stored)]
        self._continued[previous] = same
        np.copyto(slots[: len(stored)], stored, where=same)

    def _free(self, indices: Array) -> None:
        """Release the slots of transitions that are about to be overwritten."""
        slots = np.concatenate([self._slot[indices], self._next_slot[indices[~self._continued[indices]]]])
        self._free_slots[self._num_free : self._num_free + len(slots)] = slots
        self._num_free += len(slots)

    def _take_slots(self, count: int) -> Array:
        reused = min(count, self._num_free)
        self._num_free -= reused
        fresh = np.arange(self._used_slots, self._used_slots + count - reused)
        self._used_slots += len(fresh)
        # Short episodes need more slots than were reserved: at worst two for each transition.
        for key, store in self._obs.items():
            if len(store) < self._used_slots:
                size = min(self._used_slots * 5 // 4, 2 * self.capacity)
                self._obs[key] = store.new_empty((size, *store.shape[1:]))
                self._obs[key][: len(store)] = store
        return np.concatenate([self._free_slots[self._num_free : self._num_free + reused], fresh])

    def _append(self, count: int, **columns: Array) -> None:
        start = self._added % self.capacity
        before_wrap = min(count, self.capacity - start)
        for name, values in columns.items():
            column = self._columns[name].numpy()
            column[start : start + before_wrap] = values[:before_wrap]
            column[: count - before_wrap] = values[before_wrap:]
        self._added += count


def _as_items(tensor: Tensor) -> Array:
    """A view with one item of raw bytes for each row. NumPy copies and compares those much faster."""
    values = tensor.numpy(force=True)
    return values.reshape(-1).view(f"V{values.itemsize * math.prod(values.shape[1:])}")


def _take(items: Array, rows: Array) -> Array:
    """`items[rows]`, without a copy where the rows are consecutive."""
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all():
        return items[rows[0] : rows[-1] + 1]
    return items.take(rows)


def _allocate(count: int, entry: ArraySpec) -> Tensor:
    try:
        return torch.empty((count, *entry.shape), dtype=getattr(torch, entry.dtype))
    except RuntimeError:
        raise InputError(
            f"A replay buffer of about {count:,} transitions needs {format_bytes(count * entry.nbytes)} or "
            "more, which this machine cannot provide. Lower replay_cfg.capacity."
        ) from None


def _head(store: Tensor, count: int) -> Tensor:
    # torch.save writes the whole storage behind a slice; a trip through NumPy narrows it without a copy.
    return torch.from_numpy(store[:count].numpy())


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(value.shape[1:]) for key, value in tensors.items()}
