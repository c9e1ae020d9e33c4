"""Picking, joining and splitting batches: tensors, and dicts, tuples and dataclasses of them."""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyrl.data.batch import Batch, TensorObs, select, to_device
from pyrl.utils.pulse import pulse

T = TypeVar("T")


def take(obs: TensorObs, indices: Tensor | slice, device: torch.device) -> TensorObs:
    """Those samples, on `device`. The indices must be on the device of `obs`."""
    # A pass over a large rollout can take minutes without a gradient step.
    pulse.beat()
    if isinstance(indices, slice):
        return {key: to_device(value[indices], device) for key, value in obs.items()}
    return {key: select(value, indices, device) for key, value in obs.items()}


def join(first: T, second: T) -> T:
    """One batch after the other. A field that either lacks is None."""
    return _map(lambda *tensors: torch.cat(tensors), first, second)


def mix_batches(replay: Batch | None, demos: Batch | None) -> Batch:
    """One batch, with the demonstrations last. If the replay samples have weights, theirs is 1."""
    if replay is None or demos is None:
        return cast(Batch, replay or demos)
    weights = None if replay.weights is None else pad(replay.weights, (0, len(demos.actions)), value=1)
    return replace(join(replay, demos), weights=weights)


def cut(batch: T, part: slice) -> T:
    return _map(lambda tensor: tensor[part], batch)


def batch_length(batch: Any) -> int:
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 0
    entries = vars(batch) if is_dataclass(batch) else batch
    entries = entries.values() if isinstance(entries, dict) else entries if isinstance(entries, tuple) else ()
    return next(filter(None, map(batch_length, entries)), 0)


def spans(count: int, size: int | None) -> list[slice]:
    """Cover `count` samples with slices of at most `size`."""
    size = size or count
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def micro_batches(batch: T, count: int, size: int | None) -> list[tuple[T, int]]:
    """Parts of at most `size` samples, for gradient accumulation, each with its length."""
    if size is None or size >= count:
        return [(batch, count)]
    return [(cut(batch, part), part.stop - part.start) for part in spans(count, size)]


def minibatches(count: int, size: int, number: int) -> Iterator[Tensor]:
    """`number` full batches of indices, reshuffled whenever less than a batch remains."""
    order = torch.empty(0)
    for _ in range(number):
        if len(order) < size:
            order = torch.randperm(count)
        yield order[:size]
        order = order[size:]


def _map(function: Callable[..., Tensor], *values: Any) -> Any:
    """Scalars and constants pass unchanged."""
    first = values[0]
    if any(value is None for value in values):
        return None
    if isinstance(first, Tensor):
        return function(*values) if first.ndim else first
    if isinstance(first, dict):
        return {key: _map(function, *(value[key] for value in values)) for key in first}
    if isinstance(first, tuple):
        return tuple(_map(function, *entries) for entries in zip(*values, strict=True))
    return type(first)(**_map(function, *map(vars, values))) if is_dataclass(first) else first  # type: ignore[misc]
