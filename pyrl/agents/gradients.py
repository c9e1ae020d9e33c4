"""One gradient step over all ranks: one all-reduce and one host sync, whatever is logged."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from pyrl.agents.optimizers import Optimizer
from pyrl.distributed import Group
from pyrl.errors import RunError
from pyrl.pulse import pulse

# Named scalars that describe a loss: means over rows or, if "max_" is in the name, maxima.
Terms = dict[str, Tensor]

NORM = "grad_norm"
_MAX_TERMS = 24
_RMS_DECAY = 0.99


class GradientStep:
    """Call `begin`, `accumulate` for each piece of the minibatch, `reduce`, and then `apply` or not.

    The gradients are views of one flat buffer. Behind them each rank has a row for its terms, so
    after the sum every rank knows every rank's values and all take the same decisions.
    """

    def __init__(
        self,
        parts: Mapping[str, Mapping[str, Parameter]],
        optimizers: Sequence[Optimizer],
        group: Group,
        max_norm: float | None = None,
        rms_clip: float | None = None,
    ) -> None:
        """`parts` holds the named parameters to train, in groups whose gradient norms are reported."""
        self.optimizers = optimizers
        self._group = group
        self._max_norm = max_norm if rms_clip is None else None
        self._rms_clip = rms_clip
        self._named = {name: entry for part in parts.values() for name, entry in part.items()}
        self._parameters = list(self._named.values())
        sizes = [parameter.numel() for parameter in self._parameters]
        self._buffer = self._parameters[0].new_zeros(sum(sizes) + group.size * _MAX_TERMS)
        self._flat = self._buffer[: sum(sizes)]
        self._rows = self._buffer[sum(sizes) :].view(group.size, _MAX_TERMS)
        part_sizes = [sum(parameter.numel() for parameter in part.values()) for part in parts.values()]
        self._parts = dict(zip(parts, self._flat.split(part_sizes), strict=True))
        views = {
            parameter: piece.as_strided(parameter.shape, parameter.stride())
            for parameter, piece in zip(self._parameters, self._flat.split(sizes), strict=True)
        }
        # An optimiser skips the parameters that are left without a gradient.
        self._views = [(p, views.get(p)) for optimizer in optimizers for p in optimizer.named.values()]
        self._square_average = torch.zeros_like(self._flat if rms_clip else self._flat[:0])
        self._steps = 0
        self._names: list[str] = []
        self._by_rank: list[list[float]] = []
        self._norm = 0.0

    def begin(self) -> None:
        self._buffer.zero_()
        self._names = []
        for parameter, view in self._views:
            parameter.grad = view

    def accumulate(self, loss: Tensor, terms: Terms, weight: float) -> None:
        """Add a mean loss over rows that make up the share `weight` of all ranks' minibatch."""
        pulse.beat()
        (loss if weight == 1 else loss * weight).backward(inputs=self._parameters)
        with torch.no_grad():
            values = torch.stack(list(terms.values()))
            row = self._rows[self._group.rank, : len(values)]
            if weight == 1:
                row.copy_(values)
            else:
                maxima = [(i, torch.maximum(row[i], values[i])) for i, n in enumerate(terms) if "max_" in n]
                row.add_(values, alpha=weight)
                for index, maximum in maxima:
                    row[index] = maximum
        self._names = list(terms)

    def reduce(self) -> dict[str, float]:
        """Sum over the ranks. Returns the terms of the whole minibatch and the gradient norms."""
        if self._group.size > 1:
            self._rows[self._group.rank, -1] = self._flat.dot(self._flat)
            self._group.sum_(self._buffer)
        squares = torch.stack([part.dot(part) for part in self._parts.values()])
        numbers = torch.cat([self._rows.flatten(), squares]).tolist()
        ends = range(_MAX_TERMS, self._rows.numel() + 1, _MAX_TERMS)
        self._by_rank = [numbers[end - _MAX_TERMS : end] for end in ends]
        part_squares = numbers[ends[-1] :]
        self._norm = math.sqrt(sum(part_squares))
        report = {
            name: (max if "max_" in name else sum)(row[index] for row in self._by_rank)
            for index, name in enumerate(self._names)
        }
        return report | dict(zip(self._parts, map(math.sqrt, part_squares), strict=True)) | {NORM: self._norm}

    def apply(self) -> float:
        """Clip and step, unless anything is not finite. Returns the factor that scaled the gradient."""
        self._check_finite()
        factor = 1.0 if self._max_norm is None else min(1.0, self._max_norm / (self._norm + 1e-6))
        if factor < 1:
            self._flat.mul_(factor)
        if self._rms_clip is not None:
            self._clip_to_rms(self._rms_clip)
        for optimizer in self.optimizers:
            optimizer.step()
        return factor

    def state_dict(self) -> dict[str, Tensor | int]:
        return {"square_average": self._square_average, "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The running RMS starts afresh if it was not kept, or was kept for other parameters."""
        if state["square_average"].shape == self._square_average.shape:
            self._square_average.copy_(state["square_average"])
            self._steps = state["steps"]

    def _clip_to_rms(self, multiple: float) -> None:
        self._steps += 1
        self._square_average.lerp_(self._flat.square(), 1 - _RMS_DECAY)
        bound = self._square_average.sqrt().mul_(multiple / math.sqrt(1 - _RMS_DECAY**self._steps))
        self._flat.clamp_(-bound, bound)

    def _check_finite(self) -> None:
        if math.isfinite(self._norm + sum(map(sum, self._by_rank))):
            return
        faulty = [rank for rank, row in enumerate(self._by_rank) if not math.isfinite(sum(row))]
        where = f" on rank {', '.join(map(str, faulty))}" if faulty and self._group.size > 1 else ""
        raise RunError(
            f"{self._source()} is not finite{where}, so the step was not taken and the weights are intact. "
            "Check the scale of observations, rewards and demonstrations, or lower the learning rate; "
            "--debug traces the operation."
        )

    def _source(self) -> str:
        for index, name in enumerate(self._names):
            if not all(math.isfinite(row[index]) for row in self._by_rank):
                return f"The value {name}"
        for name, parameter in self._named.items():
            if parameter.grad is not None and not parameter.grad.isfinite().all():
                return f"The gradient of {name}"
        return "The norm of the gradient"
