"""Fitting an actor to demonstrated actions: all of BC, and `clone_cfg` before any other algorithm."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor
from torch.nn import functional

from pyrl.agents.common.gradients import Metrics, Terms
from pyrl.agents.common.optimizers import Optimizer
from pyrl.agents.common.schedules import CONSTANT, Schedule
from pyrl.config.schema import Count, NonNegative, Positive, PositiveCount, Section, invalid
from pyrl.data.batch import Batch, Sampler
from pyrl.networks.distributions import Gaussian
from pyrl.policies.actor import ActorPolicy

LossType = Literal["mse_loss", "l1_loss", "smooth_l1_loss", "nll"]


class Imitation:
    """Gradient steps of `algorithm` on demonstrations. Metric names start with `prefix`."""

    def __init__(
        self, algorithm: Any, optimizer: Optimizer, cfg: Any, prefix: str, section: str = ""
    ) -> None:
        self._discrete, head = algorithm.spec.num_choices is not None, algorithm.policy.actor.head
        if self._discrete and cfg.loss_type != "nll":
            raise invalid(f"{section}loss_type", f"is {cfg.loss_type!r}, but discrete actions need 'nll'.")
        if cfg.loss_type == "nll" and not getattr(head, "stochastic", True):
            raise invalid(
                f"{section}loss_type",
                "is 'nll', but the head is deterministic. Use GaussianHead or 'mse_loss'.",
            )
        self._algorithm, self._optimizer, self._cfg, self._prefix = algorithm, optimizer, cfg, prefix
        self._total = sum(algorithm.group.gather(cfg.batch_size))
        # A regression says nothing about the spread, which weight decay would otherwise move.
        spread = {p for name, p in head.named_parameters() if name in ("log_std", "noise_std")}
        self._step = algorithm.gradient_step(
            [optimizer],
            lambda *_: f"{prefix}/grad_norm",
            frozen=() if cfg.loss_type == "nll" else spread,
            max_norm=cfg.max_grad_norm,
        )

    def step(self, demos: Sampler) -> Metrics:
        batch = demos.sample(self._cfg.batch_size)
        metrics = self._algorithm.optimize(self._step, self.loss, batch, total=self._total)
        return metrics | {f"{self._prefix}/lr": self._optimizer.lr}

    def loss(self, batch: Batch) -> tuple[Tensor, Terms]:
        policy, kind = self._algorithm.policy, self._cfg.loss_type
        distribution = policy.actor.distribution(policy.normalize(batch.obs))
        # Clipping the mean would stop the gradient of an action that has left the bounds.
        predicted = distribution.mean if isinstance(distribution, Gaussian) else distribution.mode()
        if kind == "nll":
            name, loss = "nll_loss", -distribution.log_prob(batch.actions).mean() / batch.actions[0].numel()
        else:
            name, loss = kind, getattr(functional, kind)(predicted, batch.actions)
        errors = (
            (predicted != batch.actions).float() if self._discrete else predicted.detach() - batch.actions
        )
        return loss, {f"{self._prefix}/{name}": loss, f"{self._prefix}/abs_err": errors.abs().mean()}


class CloningConfig(Section):
    steps: Count
    batch_size: PositiveCount = 64
    lr: Positive = 1e-3
    lr_schedule: Schedule | None = Schedule(type="cosine")
    weight_decay: NonNegative = 0.0
    loss_type: LossType = "mse_loss"
    max_grad_norm: Positive | None = None
    freeze_normalizer: bool = True


class Cloning:
    """Pretraining: imitation with an optimizer of its own, before reinforcement learning."""

    def __init__(self, algorithm: Any, cfg: CloningConfig) -> None:
        if algorithm.runner == "offline" or not isinstance(algorithm.policy, ActorPolicy):
            raise invalid(
                "clone_cfg", "pretrains the actor_cfg of an algorithm that collects steps. Remove it."
            )
        self.cfg, self._algorithm = cfg, algorithm
        self.steps_done, self.steps_left = 0, cfg.steps
        actor = algorithm.policy.actor
        spread = {parameter for name, parameter in actor.named_parameters() if name == "head.log_std"}
        adamw = {"type": "AdamW", "lr": cfg.lr, "weight_decay": cfg.weight_decay}
        self._optimizer = Optimizer(actor, adamw, "clone_cfg", spread, name="actor")
        self._imitation = Imitation(algorithm, self._optimizer, cfg, "clone", "clone_cfg.")

    def step(self, demos: Sampler) -> Metrics:
        algorithm = self._algorithm
        if self.steps_done == 0:
            algorithm.fit_normalizer(demos)
        self._optimizer.scale_lr((self.cfg.lr_schedule or CONSTANT)(self.steps_done / self.cfg.steps))
        metrics = self._imitation.step(algorithm.augmented(demos))
        self.steps_done, self.steps_left = self.steps_done + 1, self.steps_left - 1
        algorithm.is_cloned, algorithm.normalizer_frozen = True, self.cfg.freeze_normalizer
        if not self.steps_left:
            algorithm.polyak_update(1.0)
        return metrics

    def check(self) -> None:
        self._algorithm.check_updates()

    def state_dict(self) -> dict[str, Any]:
        is_under_way = self.steps_done < self.cfg.steps
        return {
            "steps_done": self.steps_done,
            "optimizer": self._optimizer.state_dict() if is_under_way else None,
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            self.steps_done = state["steps_done"]
            if state["optimizer"] is not None:
                self._optimizer.load_state_dict(state["optimizer"])
        self.steps_left = 0 if self._algorithm.updates else max(0, self.cfg.steps - self.steps_done)
