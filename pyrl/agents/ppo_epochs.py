"""The epochs of one PPO update, in which all ranks take the same number of steps and stop together."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrl.agents.common.batches import cut, minibatches, spans
from pyrl.agents.common.gradients import (
    CLIPPED_NORM,
    NORM,
    TAKEN,
    GradientStep,
    Limit,
    Loss,
    Report,
    on_the_host,
)
from pyrl.agents.learner import Learner
from pyrl.agents.ppo_data import TargetMaker, UpdateData
from pyrl.agents.ppo_loss import KL
from pyrl.data.batch import Sampler

# A step is dropped, with all that follow it, once the KL passes this multiple of max_kl.
KL_MARGIN = 1.5


@dataclass(frozen=True)
class Phase:
    """A kind of epoch: its loss, and what it trains."""

    loss: Loss
    step: GradientStep
    trains_actor: bool
    # The critic alone learns, on features of a shared encoder that stays as it is.
    on_kept_features: bool = False


@dataclass(frozen=True)
class EpochSettings:
    batch_size: int
    num_mini_batch: int
    max_kl: float | None
    recompute_value: bool
    make_targets: TargetMaker


class Epochs:
    def __init__(
        self,
        agent: Learner,
        settings: EpochSettings,
        data: UpdateData,
        sizes: list[tuple[int, int]],
        demos: Sampler | None,
        demo_weight: float,
    ) -> None:
        """`sizes` holds each rank's rollout length and its share of the minibatch."""
        self._agent, self._settings, self._data, self._demos = agent, settings, data, demos
        self._demo_weight = torch.full((), demo_weight, dtype=data.old_log_p.dtype, device=agent.device)
        self._rows = min(sizes[agent.group.rank])
        self._total_rows = sum(map(min, sizes))
        whole = math.ceil(sum(length for length, _ in sizes) / self._total_rows)
        self._steps = settings.num_mini_batch if settings.num_mini_batch > 0 else whole
        self._logged: dict[str, list[Tensor | float]] = defaultdict(list)
        self._limit = None if settings.max_kl is None else Limit(KL, KL_MARGIN * settings.max_kl)
        self.actor_epochs = 0

    def run(self, phase: Phase, epochs: int) -> None:
        """Run that many epochs, or stop at the first step whose KL is too large."""
        for epoch in range(epochs):
            if phase.on_kept_features:
                self._data.keep_features()
            if epoch == 0 or self._settings.recompute_value:
                targets = self._settings.make_targets(self._data.rollout, self._data.critic_outputs())
                self._data.set_targets(targets)
                self._log(targets.metrics)
            self._data.weights_changed(encoder_too=not phase.on_kept_features)
            self.actor_epochs += phase.trains_actor
            with self._agent.training(*phase.step.optimizers):
                reports = self._epoch(phase)
            phase.step.check()
            if not all(map(self._log_step, on_the_host(reports))):
                return

    def means(self) -> dict[str, Tensor | float]:
        return {name: sum(values) / len(values) for name, values in self._logged.items()}

    def _epoch(self, phase: Phase) -> list[Report]:
        reports = []
        for rows in minibatches(len(self._data.rollout), self._rows, self._steps):
            reports.append(phase.step.take(phase.loss, self._pieces(phase, rows), self._limit))
            # Asking a GPU would make it wait, so there the rest are queued, and dropped.
            if not (phase.step.is_queued or reports[-1][TAKEN]):
                break
        return reports

    def _pieces(self, phase: Phase, rows: Tensor) -> Iterator[tuple[Any, float]]:
        demos = self._demos.sample(len(rows)) if self._demos is not None and phase.trains_actor else None
        parts = spans(len(rows), self._agent.micro_batch_size)
        for part in parts:
            batch = self._data.minibatch(rows[part], phase.on_kept_features)
            shown = demos if demos is None or len(parts) == 1 else cut(demos, part)
            yield (batch, shown, self._demo_weight), len(batch.actions) / self._total_rows

    def _log_step(self, report: dict[str, float]) -> bool:
        """Returns whether the step was taken."""
        if not report[TAKEN]:
            self._log({name: x for name, x in report.items() if name.startswith("ppo/") and math.isfinite(x)})
            return False
        self._log({name: value for name, value in report.items() if "/" in name})
        self._log({"grad/grad_norm": report[NORM], "grad/clipped_grad_norm": report[CLIPPED_NORM]})
        return True

    def _log(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            self._logged[name].append(value)
