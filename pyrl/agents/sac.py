"""Soft actor-critic, optionally with demonstrations mixed into each batch."""

import copy
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pyrl.agents.base import AgentContext, Experience, Metrics
from pyrl.agents.common import losses
from pyrl.agents.common.batches import join, pieces, spans
from pyrl.agents.common.gradients import GradientStep, Loss, Report, Terms
from pyrl.agents.common.optimizers import Optimizer
from pyrl.agents.common.schedules import build_schedule
from pyrl.agents.learner import Learner, Precision, qualified
from pyrl.config.schema import (
    Cfg,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    invalid,
    key_path,
    no_effect,
)
from pyrl.data.batch import Batch
from pyrl.networks.actor_critic import build_critic
from pyrl.registry import AGENTS

logger = logging.getLogger(__name__)

ALPHA_OPTIMIZER: Cfg = {"type": "Adam", "lr": 3e-4}


class Temperature(nn.Module):
    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor([alpha]).log())


@AGENTS.register_module()
class SAC(Learner):
    regime = "off_policy"
    # What its metrics' names start with.
    prefix: ClassVar[str] = "sac"

    def __init__(
        self,
        context: AgentContext,
        actor_cfg: Cfg,
        critic_cfg: Cfg,
        batch_size: PositiveCount = 128,
        gamma: Fraction = 0.99,
        update_coeff: Fraction = 0.005,
        target_update_interval: PositiveCount = 1,
        alpha: NonNegative = 0.2,
        automatic_alpha_tuning: bool = True,
        alpha_optim_cfg: Cfg | None = None,
        target_entropy: float | None = None,
        ignore_dones: bool = True,
        shared_backbone: bool = False,
        detach_actor_feature: bool = False,
        demo_ratio: Fraction = 0.0,
        demo_schedule: Cfg | None = None,
        imitation_coeff: NonNegative = 0.0,
        backup_entropy: bool = True,
        max_grad_norm: Positive | None = None,
        obs_norm: bool = False,
        micro_batch_size: PositiveCount | None = None,
        lr_schedule: Cfg | None = None,
        precision: Precision = "float32",
        compile: bool = False,
        freeze_normalizer: bool | None = None,
    ) -> None:
        if context.spec.num_choices is not None:
            raise invalid("type", "needs continuous actions, but this env's are discrete. Use PPO.")
        if automatic_alpha_tuning and alpha == 0:
            raise invalid("alpha", "is 0, from which it cannot be tuned. Raise it, or turn the tuning off.")
        super().__init__(
            context, actor_cfg, obs_norm, micro_batch_size, lr_schedule, precision, compile, freeze_normalizer
        )
        self._require_stochastic_head(type(self).__name__)
        self.batch_size, self._gamma, self._ignore_dones = batch_size, gamma, ignore_dones
        self._total_rows = sum(self.group.gather(batch_size))
        self._update_coeff, self._target_update_interval = update_coeff, target_update_interval
        self._target_entropy = -len(self.spec.action_low) if target_entropy is None else target_entropy
        self._backup_entropy = backup_entropy
        self._demo_ratio, self._demo_schedule = demo_ratio, build_schedule(demo_schedule, "demo_schedule")
        self._imitation_coeff = imitation_coeff
        if demo_ratio == 0:
            no_effect(
                "demo_schedule", *["imitation_coeff"] * (imitation_coeff > 0), because="demo_ratio is 0"
            )
        elif round(batch_size * demo_ratio * max(1.0, self._demo_schedule.final)) == 0:
            logger.warning(
                "%s has no effect: %g of a rank's batch of %d rounds to no row. Raise one of the two.",
                *(key_path("demo_ratio"), demo_ratio, batch_size),
            )
        if not automatic_alpha_tuning:
            no_effect("target_entropy", "alpha_optim_cfg", because="automatic_alpha_tuning is False")
        if not shared_backbone:
            no_effect("detach_actor_feature", because="shared_backbone is False")
        if demo_ratio > 0:
            self.needs_demos = True
            self.demo_fields = ("obs", "actions", "rewards", "next_obs", "dones")
        self._build_critics(critic_cfg, shared_backbone)
        self.temperature, self._first_alpha = Temperature(alpha).to(self.device), alpha
        if automatic_alpha_tuning:
            self.networks["alpha"] = self.temperature
            cfg = alpha_optim_cfg or ALPHA_OPTIMIZER
            self.optimizers["alpha"] = Optimizer(self.temperature, cfg, "alpha_optim_cfg")
        self._build_steps(detach_actor_feature, max_grad_norm)
        self._start()

    def _build_critics(self, cfg: Cfg, shared_backbone: bool) -> None:
        share_with = self.policy.actor if shared_backbone else None
        self.critic = build_critic(cfg, self.spec, share_with=share_with, takes_actions=True).to(self.device)
        encoder = None if share_with is None else share_with.encoder
        # The target uses the very same encoder, where that is shared.
        self.target_critic = copy.deepcopy(self.critic, {id(encoder): encoder})
        self.networks |= {"critic": self.critic, "target_critic": self.target_critic}
        pairs = zip(_float_tensors(self.target_critic), _float_tensors(self.critic), strict=True)
        distinct = [
            (target.requires_grad_(False), online) for target, online in pairs if target is not online
        ]
        self._targets, self._onlines = ([pair[side] for pair in distinct] for side in (0, 1))

    def _build_steps(self, detach_actor_feature: bool, max_norm: float | None) -> None:
        critic = self._add_optimizer("critic", self.critic)
        self._critic_step = self.gradient_step({"critic": qualified("critic", critic)}, [critic], max_norm)
        actor = self._add_optimizer("actor", self.policy.actor)
        shared = set(self.critic.parameters()) & set(self.policy.parameters())
        self._critic_weights = [p for p in self.critic.parameters() if p.requires_grad and p not in shared]
        parts = {
            "actor": {
                n: p
                for n, p in qualified("actor", actor).items()
                if not (detach_actor_feature and p in shared)
            }
        }
        self._actor_trains_encoder = not self.critic.shares_encoder or bool(
            shared & set(parts["actor"].values())
        )
        if "alpha" in self.optimizers:
            parts["alpha"] = qualified("alpha", self.optimizers["alpha"])
        self._actor_step = self.gradient_step(parts, [self.optimizers[name] for name in parts], max_norm)
        self._prepared = self.prepared(self._critic_loss), self.prepared(self._actor_loss)

    def observe(self, transitions: Batch, episodes_ended: int) -> None:
        self._update_normalizer(transitions.obs, slice(None))

    def begin_new_run(self) -> None:
        super().begin_new_run()
        if not math.isclose(
            alpha := self.temperature.log_alpha.exp().item(), self._first_alpha, rel_tol=1e-6
        ):
            logger.info("agent_cfg.alpha has no effect: tuning goes on from the checkpoint's %.3g.", alpha)

    def update(self, experience: Experience) -> Metrics:
        self.follow_lr_schedule(experience.progress)
        ratio = min(1.0, self._demo_ratio * self._demo_schedule(experience.progress))
        shown = round(self.batch_size * ratio)
        parts = pieces(self._draw(experience, shown), self.micro_batch_size)
        is_demo = torch.arange(self.batch_size, device=self.device) >= self.batch_size - shown
        marks = [is_demo[rows] for rows in spans(self.batch_size, self.micro_batch_size)]
        # The target stays in evaluation mode, as does GAIL's discriminator while it gives rewards.
        with self.training(self.optimizers["critic"], self.optimizers["actor"]):
            report = self._descend(self._critic_step, self._prepared[0], parts)
            with _frozen(self._critic_weights):
                report |= self._descend(self._actor_step, self._prepared[1], parts, marks)
        self.updates += 1
        if self.updates % self._target_update_interval == 0:
            with torch.no_grad():
                torch._foreach_lerp_(self._targets, self._onlines, self._update_coeff)
        report[f"{self.prefix}/critic_grad"], report[f"{self.prefix}/actor_grad"] = (
            report["critic"],
            report["actor"],
        )
        report[f"{self.prefix}/target_entropy"] = self._target_entropy
        return {name: value for name, value in report.items() if "/" in name}

    def _draw(self, experience: Experience, shown: int) -> Batch:
        """A batch whose last `shown` rows are from demonstrations."""
        assert experience.replay is not None
        if shown == 0:
            return experience.replay.sample(self.batch_size)
        demos = self._demos_of(experience).sample(shown)
        return (
            demos
            if shown == self.batch_size
            else join(experience.replay.sample(self.batch_size - shown), demos)
        )

    def _descend(
        self, step: GradientStep, loss: Loss, parts: list[Batch], *for_each_part: list[Tensor]
    ) -> Report:
        shares = [len(part.actions) / self._total_rows for part in parts]
        return step.take(loss, zip(zip(parts, *for_each_part, strict=True), shares, strict=True))

    def _rewards(self, batch: Batch) -> tuple[Tensor, Terms]:
        assert batch.rewards is not None
        return batch.rewards, {}

    def _critic_loss(self, batch: Batch) -> tuple[Tensor, Terms]:
        assert batch.next_obs is not None and batch.dones is not None
        actor = self.policy.actor
        with torch.no_grad():
            rewards, terms = self._rewards(batch)
            next_obs = self.policy.normalize(batch.next_obs)
            features = actor.encode(next_obs)
            next_actions, next_log_p = actor.distribution(next_obs, features).rsample_with_log_prob()
            next_q = self.target_critic(next_obs, next_actions, features).to(rewards.dtype)
            discount = self._gamma if self._ignore_dones else self._gamma * batch.dones.logical_not()
            alpha = self.temperature.log_alpha.exp() if self._backup_entropy else 0.0
            target = losses.soft_q_target(rewards, discount, next_q, next_log_p, alpha)
        q = self.critic(self.policy.normalize(batch.obs), batch.actions).to(target.dtype)
        loss = losses.q_loss(q, target)
        with torch.no_grad():
            return loss, terms | {
                f"{self.prefix}/q_target": target.mean(),
                f"{self.prefix}/q": q.amin(dim=-1).mean(),
                f"{self.prefix}/critic_loss": loss,
                f"{self.prefix}/max_critic_abs_err": (q - target[:, None]).abs().max(),
            }

    def _actor_loss(self, batch: Batch, is_demo: Tensor) -> tuple[Tensor, Terms]:
        """The losses of the actor and of the temperature, which share no parameter, as one sum."""
        actor, log_alpha = self.policy.actor, self.temperature.log_alpha
        obs = self.policy.normalize(batch.obs)
        with torch.set_grad_enabled(self._actor_trains_encoder):
            features = actor.encode(obs)
        distribution = actor.distribution(obs, features)
        actions, log_p = distribution.rsample_with_log_prob()
        q = self.critic(obs, actions, features.detach()).to(log_p.dtype)
        alpha, entropy = log_alpha.detach().exp()[0], -log_p.detach().mean()
        loss = losses.soft_actor_loss(q, log_p, alpha)
        terms = {
            f"{self.prefix}/actor_loss": loss,
            f"{self.prefix}/entropy": entropy,
            f"{self.prefix}/alpha": alpha,
        }
        if self._imitation_coeff > 0:
            errors = (distribution.mode() - batch.actions).square().sum(dim=-1)
            terms[f"{self.prefix}/imitation_loss"] = (errors * is_demo).mean()
            loss = loss + self._imitation_coeff * terms[f"{self.prefix}/imitation_loss"]
        if "alpha" in self.optimizers:
            terms[f"{self.prefix}/alpha_loss"] = losses.temperature_loss(
                log_alpha, entropy, self._target_entropy
            )
            loss = loss + terms[f"{self.prefix}/alpha_loss"]
        return loss, terms

    def _load_reference_progress(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"alpha.log_alpha" if key == "log_alpha" else key: value for key, value in state.items()}

    def load_reference_state(self, state: Mapping[str, Any], partial: bool = False) -> None:
        super().load_reference_state(state, partial)
        if partial and not any(key.startswith("target_critic.") for key in state):
            self.target_critic.load_state_dict(self.critic.state_dict())


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Spares the backward pass the gradients of weights that it only passes through."""
    for parameter in parameters:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad = True


def _float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
