"""One gradient step over all ranks, with one all-reduce whatever is logged.

On the CPU the host reads the result and decides whether to step. On a GPU that wait would leave it idle, so
the decision is taken there too, and the whole step is queued as CUDA graphs.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from pyrl.agents.common.optimizers import Optimizer
from pyrl.cuda_graphs import Graphed
from pyrl.distributed import Group
from pyrl.errors import RunError
from pyrl.utils.pulse import pulse

# Named scalars that describe a loss: means over samples or, for a name such as "ppo/max_ratio", maxima.
Terms = dict[str, Tensor]
Loss = Callable[..., tuple[Tensor, Terms]]
# Values may stay on the device: the trainer reads them once per iteration.
Metrics = Mapping[str, Tensor | float]
Report = dict[str, Any]

# A step under a `Limit` reports these too.
NORM, CLIPPED_NORM, TAKEN = "grad/grad_norm", "grad/clipped_grad_norm", "taken"
_MAX_TERMS = 63
_RMS_DECAY = 0.99


class Limit(NamedTuple):
    """A step whose `term` exceeds `bound` is dropped, with all that follow it until `check`."""

    term: str
    bound: float


class GradientStep:
    """`take` a step for each minibatch, and `check` them before the weights or the reports are relied on.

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
        buffers: Callable[[], Iterable[Tensor]] = tuple,
    ) -> None:
        """`parts` holds the named parameters to train, in groups whose gradient norms are reported.

        `buffers` lists what a forward pass may change, such as BatchNorm's statistics.
        """
        self.optimizers = optimizers
        self._group = group
        self._max_norm = max_norm if rms_clip is None else None
        self._rms_clip = rms_clip
        self._named = {name: entry for part in parts.values() for name, entry in part.items()}
        self._parameters = list(self._named.values())
        sizes = [parameter.numel() for parameter in self._parameters]
        self._buffer = self._parameters[0].new_zeros(sum(sizes) + group.size * (_MAX_TERMS + 1))
        self._flat = self._buffer[: sum(sizes)]
        self._rows = self._buffer[sum(sizes) :].view(group.size, -1)
        part_sizes = [sum(parameter.numel() for parameter in part.values()) for part in parts.values()]
        self._parts = dict(zip(parts, self._flat.split(part_sizes), strict=True))
        self._unlogged = [name for name in parts if "/" not in name]
        views = {
            parameter: view.as_strided(parameter.shape, parameter.stride())
            for parameter, view in zip(self._parameters, self._flat.split(sizes), strict=True)
        }
        # An optimizer skips the parameters that are left without a gradient.
        self._views = [(p, views.get(p)) for optimizer in optimizers for p in optimizer.named.values()]
        self._square_average = torch.zeros_like(self._flat if rms_clip else self._flat[:0])
        self._steps = self._flat.new_zeros((), dtype=torch.int64)
        self._names: tuple[str, ...] = ()
        self._by_rank: list[list[float]] = []
        self._norm = 0.0

        device = self._flat.device
        self.is_queued = device.type == "cuda" and all(optimizer.can_skip for optimizer in optimizers)
        # Whether queued steps are being dropped, whether one was not finite, and that one's rows.
        self._halted, self._failed = torch.zeros(2, dtype=torch.bool, device=device)
        self._failed_rows, self._is_checked = torch.zeros_like(self._rows), True
        self.graphs = (
            Graphed(self._add_micro_batch, "The loss", device, lambda: [self._flat, self._rows, *buffers()]),
            Graphed(self._decide_and_step, "The optimizer", device, self._stepped_tensors),
        )

    def take(self, loss: Loss, parts: Iterable[tuple[Any, float]], limit: Limit | None = None) -> Report:
        """Each micro-batch has the arguments of `loss`, and its share of all ranks' minibatch."""
        self.begin()
        for number, (arguments, share) in enumerate(parts):
            self._names = self.graphs[0](loss, arguments, share, number == 0)
        if self.is_queued:
            report = self._queue(limit)
        else:
            report = self.reduce()
            is_taken = limit is None or not report.get(limit.term, 0) > limit.bound
            report |= {CLIPPED_NORM: self._norm * self.apply() if is_taken else 0.0, TAKEN: is_taken}
        for name in (*self._unlogged, *(() if limit else (NORM, CLIPPED_NORM, TAKEN))):
            del report[name]
        return report

    def check(self) -> None:
        """Wait for the queued steps, and raise if one was not finite. After a `Limit`, steps count again."""
        if self._is_checked:
            return
        self._is_checked = True
        failed = self._failed.item()
        self._halted.zero_()
        if failed:
            self._failed.zero_()
            self._by_rank = self._failed_rows.tolist()
            raise self._not_finite()

    def begin(self) -> None:
        pulse.beat()
        self._buffer.zero_()
        self._names = ()
        for parameter, view in self._views:
            parameter.grad = view

    def accumulate(self, loss: Tensor, terms: Terms, share: float, is_first: bool = True) -> None:
        """Add a mean loss over samples that make up that `share` of all ranks' minibatch."""
        if len(terms) > _MAX_TERMS:
            raise RunError(f"A loss reports {len(terms)} values, but the limit is {_MAX_TERMS}. Log fewer.")
        (loss if share == 1 else loss * share).backward(inputs=self._parameters)
        with torch.no_grad():
            values = torch.stack(list(terms.values())) if terms else loss.new_empty(0)
            row = self._rows[self._group.rank, : len(values)]
            if share == 1:
                row.copy_(values)
            else:
                highest = values if is_first else torch.maximum(row, values)
                row.add_(values, alpha=share)
                for index in _maxima(terms):
                    row[index] = highest[index]
        self._names = tuple(terms)

    def reduce(self) -> dict[str, float]:
        """Sum over the ranks. Returns the terms of the whole minibatch and the gradient norms."""
        self._sum_over_ranks()
        width, parts = self._rows.shape[1], len(self._parts)
        numbers = torch.cat([self._rows.flatten(), self._squares()]).tolist()
        self._by_rank = [numbers[start : start + width] for start in range(0, self._rows.numel(), width)]
        self._norm = math.sqrt(sum(numbers[-parts:]))
        maxima = _maxima(self._names)
        report = {
            name: (max if index in maxima else sum)(row[index] for row in self._by_rank)
            for index, name in enumerate(self._names)
        }
        return (
            report
            | dict(zip(self._parts, map(math.sqrt, numbers[-parts:]), strict=True))
            | {NORM: self._norm}
        )

    def apply(self) -> float:
        """Clip and step, unless anything is not finite. Returns the factor that scaled the gradient."""
        if not math.isfinite(self._norm + sum(map(sum, self._by_rank))):
            raise self._not_finite()
        factor = 1.0 if self._max_norm is None else min(1.0, self._max_norm / (self._norm + 1e-6))
        if factor < 1:
            self._flat.mul_(factor)
        if self._rms_clip is not None:
            self._clip_to_rms(self._rms_clip)
        for optimizer in self.optimizers:
            optimizer.step()
        return factor

    def state_dict(self) -> dict[str, Tensor | int]:
        return {"square_average": self._square_average, "steps": int(self._steps)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The running RMS starts afresh if it was not kept, or was kept for other parameters."""
        if state["square_average"].shape == self._square_average.shape:
            self._square_average.copy_(state["square_average"])
            self._steps.fill_(state["steps"])

    def _add_micro_batch(self, loss: Loss, arguments: Any, share: float, is_first: bool) -> tuple[str, ...]:
        self.accumulate(*loss(*arguments), share, is_first)
        return self._names

    def _sum_over_ranks(self) -> None:
        if self._group.size > 1:
            # So that the rank whose gradient is not finite can be named.
            self._rows[self._group.rank, -1] = self._flat.dot(self._flat)
            self._group.sum_(self._buffer)

    def _squares(self) -> Tensor:
        return torch.stack([part.dot(part) for part in self._parts.values()])

    def _queue(self, limit: Limit | None) -> Report:
        self._sum_over_ranks()
        self._is_checked = False
        loads = [optimizer.prepare_to_skip() for optimizer in self.optimizers]
        values = self.graphs[1](self._names, *(limit or ("", 0.0)), loads)
        return dict(
            zip((*self._names, *self._parts, NORM, CLIPPED_NORM, TAKEN), values.unbind(), strict=True)
        )

    @torch.no_grad()
    def _decide_and_step(self, names: tuple[str, ...], limited: str, bound: float, _loads: Any) -> Tensor:
        """`reduce` and `apply`, in tensors. `_loads` retires the graph when a load replaces the state."""
        squares, terms = self._squares(), self._rows[:, : len(names)].sum(0)
        for index in _maxima(names):
            terms[index] = self._rows[:, index].max()
        norm = squares.sum().sqrt()
        if limited in names and bound < math.inf:
            self._halted |= terms[names.index(limited)] > bound
        fails = ~(self._halted | (norm + self._rows.sum()).isfinite())
        self._failed_rows.copy_(torch.where(fails, self._rows, self._failed_rows))
        self._failed |= fails
        self._halted |= fails
        factor = torch.ones_like(norm) if self._max_norm is None else self._max_norm / (norm + 1e-6)
        self._flat.mul_(torch.where(self._halted, 1, factor.clamp_(max=1)))
        if self._rms_clip is not None:
            self._clip_to_rms(self._rms_clip)
        for optimizer in self.optimizers:
            optimizer.step_unless(self._halted)
        return torch.cat(
            [terms, squares.sqrt(), torch.stack([norm, norm * factor, (~self._halted).to(norm)])]
        )

    def _stepped_tensors(self) -> list[Tensor]:
        own = [self._flat, self._square_average, self._steps, self._halted, self._failed, self._failed_rows]
        return [
            *own,
            *self._parameters,
            *(x for optimizer in self.optimizers for x in optimizer.state_tensors()),
        ]

    def _clip_to_rms(self, multiple: float) -> None:
        self._steps += ~self._halted
        average = self._square_average.lerp(self._flat.square(), 1 - _RMS_DECAY)
        self._square_average.copy_(torch.where(self._halted, self._square_average, average))
        seen = -(self._steps.double() * math.log(_RMS_DECAY)).expm1()
        bound = average.div_(seen).sqrt_().mul_(multiple)
        self._flat.clamp_(-bound, bound)

    def _not_finite(self) -> RunError:
        faulty = [rank for rank, row in enumerate(self._by_rank) if not math.isfinite(sum(row))]
        where = f" on rank {', '.join(map(str, faulty))}" if faulty and self._group.size > 1 else ""
        return RunError(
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


def on_the_host(reports: Sequence[Report]) -> list[dict[str, float]]:
    """The reports of one kind of step as plain numbers, fetched together."""
    if not reports or not isinstance(reports[0][NORM], Tensor):
        return list(reports)
    rows = torch.stack([value for report in reports for value in report.values()]).view(len(reports), -1)
    return [dict(zip(reports[0], row, strict=True)) for row in rows.tolist()]


def _maxima(names: Iterable[str]) -> list[int]:
    return [index for index, name in enumerate(names) if name.rpartition("/")[2].startswith("max_")]
