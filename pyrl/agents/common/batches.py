"""Picking, joining and splitting rows of observations and transitions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from pyrl.data.batch import Batch, TensorObs
from pyrl.utils.pulse import pulse


def take(obs: TensorObs, rows: Tensor | slice, device: torch.device) -> TensorObs:
    """Those rows, on `device`. Row numbers must be on the device of `obs`."""
    # A pass over a large rollout can take minutes without a gradient step.
    pulse.beat()
    return {key: _take(value, rows, device) for key, value in obs.items()}


def _take(value: Tensor, rows: Tensor | slice, device: torch.device) -> Tensor:
    if isinstance(rows, slice):
        return send(value[rows], device)
    if value.device.type == device.type:
        return value.index_select(0, rows)
    staging = torch.empty((len(rows), *value.shape[1:]), dtype=value.dtype, pin_memory=True)
    return send(torch.index_select(value, 0, rows, out=staging), device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without making the host wait, which takes pinned memory."""
    if tensor.device.type == device.type:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def join_obs(first: TensorObs, second: TensorObs) -> TensorObs:
    return {key: torch.cat([value, second[key]]) for key, value in first.items()}


def join(first: Batch, second: Batch) -> Batch:
    return _combine(lambda *tensors: torch.cat(tensors), [first, second])


def cut(batch: Batch, rows: slice) -> Batch:
    return _combine(lambda tensor: tensor[rows], [batch])


def _combine(function: Callable[..., Tensor], batches: Sequence[Batch]) -> Batch:
    def apply(values: list[Any]) -> Any:
        if any(value is None for value in values):
            return None
        if isinstance(values[0], dict):
            return {key: function(*(value[key] for value in values)) for key in values[0]}
        return function(*values)

    return Batch(*(apply([getattr(b, entry.name) for b in batches]) for entry in fields(Batch)))


def spans(count: int, size: int | None) -> list[slice]:
    """Cover `count` rows with slices of at most `size`."""
    size = size or count
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def pieces(batch: Batch, size: int | None) -> list[Batch]:
    """The batch in parts of at most `size` rows, for gradient accumulation."""
    count = len(batch.actions)
    return [batch] if size is None or size >= count else [cut(batch, rows) for rows in spans(count, size)]


def minibatches(count: int, size: int, number: int) -> Iterator[Tensor]:
    """`number` full batches of row numbers, reshuffled whenever less than a batch remains."""
    order = torch.empty(0)
    for _ in range(number):
        if len(order) < size:
            order = torch.randperm(count)
        yield order[:size]
        order = order[size:]
