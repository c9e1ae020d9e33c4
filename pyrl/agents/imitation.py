"""Fitting a policy to demonstrated actions: all of BC, and the cloning phase before PPO."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from pyrl.agents.base import Metrics
from pyrl.agents.common.batches import pieces, spans
from pyrl.agents.common.gradients import Terms
from pyrl.agents.common.optimizers import Optimizer
from pyrl.agents.common.schedules import build_schedule
from pyrl.agents.learner import Learner, qualified
from pyrl.config.schema import Cfg, Count, NonNegative, Positive, PositiveCount, invalid
from pyrl.data.batch import Batch, Sampler
from pyrl.networks.distributions import Gaussian

LossType = Literal["mse_loss", "l1_loss", "smooth_l1_loss", "nll"]

_MAX_NORMALIZER_ROWS = 20_000
_NORMALIZER_PIECE_ROWS = 256


class Imitation:
    """Gradient steps on demonstration rows. Metric names start with `prefix`."""

    def __init__(
        self,
        agent: Learner,
        optimizer: Optimizer,
        batch_size: int,
        loss_type: LossType,
        max_grad_norm: float | None,
        prefix: str,
    ) -> None:
        self._discrete = agent.spec.num_choices is not None
        if self._discrete and loss_type != "nll":
            raise invalid("loss_type", f"is {loss_type!r}, but discrete actions need 'nll'.")
        if loss_type == "nll" and not getattr(agent.policy.actor.head, "stochastic", True):
            raise invalid(
                "loss_type", "is 'nll', but the head is deterministic. Use GaussianHead or 'mse_loss'."
            )
        self._agent, self._optimizer, self._prefix = agent, optimizer, prefix
        self._batch_size, self._loss_type = batch_size, loss_type
        self._total_rows = sum(agent.group.gather(batch_size))
        trained = {
            name: parameter
            for name, parameter in qualified("actor", optimizer).items()
            # A regression says nothing about the spread, which weight decay would otherwise move.
            if loss_type == "nll" or name not in ("actor.head.log_std", "actor.head.noise_std")
        }
        self._step = agent.gradient_step({f"{prefix}/grad_norm": trained}, [optimizer], max_grad_norm)
        self._prepared_loss = agent.prepared(self._loss)

    def fit_normalizer(self, demos: Sampler) -> None:
        normalizer = self._agent.policy.normalizer
        if normalizer is None:
            return
        sizes = [
            s.stop - s.start for s in spans(min(len(demos), _MAX_NORMALIZER_ROWS), _NORMALIZER_PIECE_ROWS)
        ]
        drawn = (demos.sample(size).obs for size in sizes)
        vectors = [{key: obs[key].clone() for key in normalizer.widths} for obs in drawn]
        joined = {key: torch.cat([part[key] for part in vectors]) for key in normalizer.widths}
        normalizer.update(joined, self._agent.group)

    def step(self, demos: Sampler) -> Metrics:
        parts = pieces(demos.sample(self._batch_size), self._agent.micro_batch_size)
        with self._agent.training(self._optimizer):
            report = self._step.take(
                self._prepared_loss, [((part,), len(part.actions) / self._total_rows) for part in parts]
            )
        return {name: x for name, x in report.items() if "/" in name} | {
            f"{self._prefix}/lr": self._optimizer.lr
        }

    def _loss(self, batch: Batch) -> tuple[Tensor, Terms]:
        policy = self._agent.policy
        distribution = policy.actor.distribution(policy.normalize(batch.obs))
        # Clipping the mean would stop the gradient of an action that has left the bounds.
        predicted = distribution.mean if isinstance(distribution, Gaussian) else distribution.mode()
        if self._loss_type == "nll":
            name, loss = "nll_loss", -distribution.log_prob(batch.actions).mean() / batch.actions[0].numel()
        else:
            name, loss = self._loss_type, getattr(functional, self._loss_type)(predicted, batch.actions)
        errors = (
            (predicted != batch.actions).float() if self._discrete else predicted.detach() - batch.actions
        )
        return loss, {f"{self._prefix}/{name}": loss, f"{self._prefix}/abs_err": errors.abs().mean()}


class Cloning:
    """`agent_cfg.clone_cfg`: imitation with an optimiser of its own, before reinforcement learning."""

    def __init__(
        self,
        agent: Learner,
        steps: Count,
        batch_size: PositiveCount = 64,
        lr: Positive = 1e-3,
        lr_schedule: Cfg | None = {"type": "cosine"},  # noqa: B006
        weight_decay: NonNegative = 0.0,
        loss_type: LossType = "mse_loss",
        max_grad_norm: Positive | None = None,
        freeze_normalizer: bool = True,
    ) -> None:
        self.steps = steps
        self.steps_done = 0
        self.freeze_normalizer = freeze_normalizer
        self._schedule = build_schedule(lr_schedule, "lr_schedule")
        actor = agent.policy.actor
        spread = {parameter for name, parameter in actor.named_parameters() if name == "head.log_std"}
        self._optimizer = Optimizer(
            actor, {"type": "AdamW", "lr": lr, "weight_decay": weight_decay}, "", spread
        )
        self._imitation = Imitation(agent, self._optimizer, batch_size, loss_type, max_grad_norm, "clone")

    @property
    def steps_left(self) -> int:
        return max(0, self.steps - self.steps_done)

    def step(self, demos: Sampler) -> Metrics:
        if self.steps_done == 0:
            self._imitation.fit_normalizer(demos)
        self._optimizer.scale_lr(self._schedule(self.steps_done / self.steps))
        metrics = self._imitation.step(demos)
        self.steps_done += 1
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "optimizer": self._optimizer.state_dict() if self.steps_left else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        if state["optimizer"] is not None:
            self._optimizer.load_state_dict(state["optimizer"])
