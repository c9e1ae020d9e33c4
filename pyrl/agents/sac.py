"""Soft actor-critic, optionally with demonstrations mixed into each batch."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from pyrl.agents.base import Context
from pyrl.agents.common import losses
from pyrl.agents.common.actor_critic import ActorCritic
from pyrl.agents.common.batches import mix_batches
from pyrl.agents.common.gradients import Metrics, Terms
from pyrl.agents.common.schedules import CONSTANT, Schedule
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
from pyrl.data.batch import TRANSITION_FIELDS, Batch, Sampler, SampleSpec
from pyrl.data.replay_buffer import ReplayBuffer
from pyrl.errors import InputError
from pyrl.registry import AGENTS

logger = logging.getLogger(__name__)


class Temperature(nn.Module):
    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor([alpha]).log())


@AGENTS.register_module()
class SAC(ActorCritic):
    class Config(ActorCritic.Config):
        batch_size: PositiveCount = 128
        update_coeff: Fraction = 0.005
        target_update_interval: PositiveCount = 1
        alpha: NonNegative = 0.2
        automatic_alpha_tuning: bool = True
        alpha_optim_cfg: Cfg | None = None
        target_entropy: float | None = None
        backup_entropy: bool = True
        demo_ratio: Fraction = 0.0
        demo_schedule: Schedule | None = None
        imitation_coeff: NonNegative = 0.0
        # The target takes the lowest of so many heads, drawn at random. None is all.
        target_heads: PositiveCount | None = None
        actor_q: Literal["min", "mean"] = "min"
        actor_update_interval: PositiveCount = 1
        # Actions span this multiple of the largest demonstrated ones.
        action_limit: Positive | None = None

        @property
        def demo_share(self) -> float:
            """Of each batch, before the schedule."""
            return self.demo_ratio

        @property
        def imitates_demos(self) -> bool:
            """If not, any other experience may take their place."""
            return self.imitation_coeff > 0

    runner = "off_policy"
    # What its metrics' names start with.
    prefix: ClassVar[str] = "sac"

    @classmethod
    def demo_request(cls, cfg: Config) -> SampleSpec:
        return (
            SampleSpec(TRANSITION_FIELDS, ignore_dones=cfg.ignore_dones) if cfg.demo_share else SampleSpec()
        )

    def __init__(self, cfg: Config, context: Context) -> None:
        if context.spec.num_choices is not None:
            raise invalid("type", "needs continuous actions, but this env's are discrete. Use PPO.")
        if cfg.automatic_alpha_tuning and cfg.alpha == 0:
            raise invalid("alpha", "is 0, from which it cannot be tuned. Raise it, or turn the tuning off.")
        super().__init__(cfg, context)
        self.needs_demos |= cfg.demo_share > 0 or cfg.action_limit is not None
        # Random actions would ignore the limits.
        self.warms_up_with_policy |= cfg.action_limit is not None
        self._target_entropy = (
            -len(self.spec.action_low) if cfg.target_entropy is None else cfg.target_entropy
        )
        actor = self.policy.actor
        self.critic = self.build_critic(
            cfg.critic_cfg, takes_actions=True, shared_backbone=cfg.shared_backbone
        )
        if (cfg.target_heads or 0) > len(self.critic.values):
            raise invalid(
                "target_heads", f"is above critic_cfg.num_heads, {len(self.critic.values)}. Lower it."
            )
        self.target_critic = self.make_target(self.critic, actor.encoder if cfg.shared_backbone else None)
        temperature = Temperature(cfg.alpha).to(self.device)
        self.log_alpha = temperature.log_alpha

        shared = set(self.critic.parameters()) & set(actor.parameters())
        self._critic_weights = [p for p in self.critic.parameters() if p.requires_grad and p not in shared]
        self._critic_step = self.gradient_step([self.add_optimizer("critic", self.critic)], self._norm_name)
        actor_side = [self.add_optimizer("actor", actor)]
        if cfg.automatic_alpha_tuning:
            self.alpha, adam = temperature, cfg.alpha_optim_cfg or {"type": "Adam", "lr": 3e-4}
            actor_side.append(self.add_optimizer("alpha", temperature, adam, "alpha_optim_cfg"))
        frozen = shared if cfg.detach_actor_feature else set()
        self._actor_step = self.gradient_step(actor_side, self._norm_name, frozen)
        self._actor_trains_encoder = not cfg.shared_backbone or bool(
            (shared - frozen) & set(actor_side[0].named.values())
        )
        self._report_idle_keys(cfg)

    def prepare(self, demos: Sampler) -> None:
        if self.cfg.action_limit is None:
            return
        head, actions = self.policy.actor.head, demos.statistics()["actions"]
        low, high = torch.tensor([self.spec.action_low, self.spec.action_high], device=self.device)
        limit = self.cfg.action_limit * torch.maximum(actions.max, -actions.min)
        # An entry that the demonstrations never use keeps its range.
        limit = torch.where(head.has_range & (limit > 0), limit, torch.inf)
        bounds = low.maximum(-limit), high.minimum(limit)
        if not (self.updates or self.is_cloned):
            head.narrow(*bounds)
        elif not all(map(torch.allclose, bounds, (head.lb, head.ub))):
            logger.warning(
                "agent_cfg.action_limit has no effect: the checkpoint's policy keeps its own bounds."
            )
        # The entropy is measured in the env's units, in which a narrower range has less.
        self._target_entropy += (2 * head.scale / (high - low))[head.has_range].log().sum().item()

    def update(self, replay: ReplayBuffer, demos: Sampler, progress: float) -> Metrics:
        cfg = self.cfg
        num_demo = round(
            cfg.batch_size * min(1.0, cfg.demo_share * (cfg.demo_schedule or CONSTANT)(progress))
        )
        own = replay.sample(cfg.batch_size - num_demo) if num_demo < cfg.batch_size else None
        if not isinstance(own, Batch | None):
            raise InputError(f"{type(replay).__name__}.sample must return a pyrl.Batch, not {own!r:.40}.")
        batch = mix_batches(own, demos.sample(num_demo) if num_demo else None)
        is_demo = torch.arange(cfg.batch_size, device=self.device) >= cfg.batch_size - num_demo
        # The target stays in evaluation mode, as does GAIL's discriminator while it gives rewards.
        with self.training(self.optimizers["critic"], self.optimizers["actor"]):
            metrics = self.optimize(self._critic_step, self._critic_loss, batch)
            if self.updates % cfg.actor_update_interval == 0:
                with _frozen(self._critic_weights):
                    metrics |= self.optimize(self._actor_step, self._actor_loss, batch, is_demo)
        if own is not None and own.indices is not None:
            with torch.no_grad(), self.autocast():
                q, target, _ = self._q_and_target(own)
            replay.update_priorities(own.indices, (q - target[:, None]).abs().mean(-1))
        if (self.updates + 1) % cfg.target_update_interval == 0:
            self.polyak_update(cfg.update_coeff)
        return metrics | self._named(target_entropy=self._target_entropy)

    def _rewards(self, batch: Batch) -> tuple[Tensor, Terms]:
        assert batch.rewards is not None
        return batch.rewards, {}

    def _q_and_target(self, batch: Batch) -> tuple[Tensor, Tensor, Terms]:
        assert batch.next_obs is not None and batch.dones is not None
        cfg, actor = self.cfg, self.policy.actor
        with torch.no_grad():
            rewards, terms = self._rewards(batch)
            next_obs = self.policy.normalize(batch.next_obs)
            features = actor.encode(next_obs)
            next_actions, next_log_p = actor.distribution(next_obs, features).rsample_with_log_prob()
            next_q = self.target_critic(next_obs, next_actions, features).to(rewards.dtype)
            if (cfg.target_heads or math.inf) < next_q.shape[1]:
                next_q = next_q.index_select(1, torch.rand_like(next_q[0]).argsort()[: cfg.target_heads])
            discount = cfg.gamma if cfg.ignore_dones else cfg.gamma * batch.dones.logical_not()
            alpha = self.log_alpha.exp() if cfg.backup_entropy else 0.0
            target = losses.soft_q_target(rewards, discount, next_q, next_log_p, alpha)
        return self.critic(self.policy.normalize(batch.obs), batch.actions).to(target.dtype), target, terms

    def _critic_loss(self, batch: Batch) -> tuple[Tensor, Terms]:
        q, target, terms = self._q_and_target(batch)
        loss = losses.q_loss(q, target, batch.weights)
        with torch.no_grad():
            return loss, terms | self._named(
                q_target=target.mean(),
                q=q.amin(dim=-1).mean(),
                critic_loss=loss,
                max_critic_abs_err=(q - target[:, None]).abs().max(),
            )

    def _actor_loss(self, batch: Batch, is_demo: Tensor) -> tuple[Tensor, Terms]:
        """The losses of the actor and of the temperature, which share no parameter, as one sum."""
        actor, obs = self.policy.actor, self.policy.normalize(batch.obs)
        with torch.set_grad_enabled(self._actor_trains_encoder):
            features = actor.encode(obs)
        distribution = actor.distribution(obs, features)
        actions, log_p = distribution.rsample_with_log_prob()
        q = self.critic(obs, actions, features.detach()).to(log_p.dtype)
        q = q.mean(dim=-1, keepdim=True) if self.cfg.actor_q == "mean" else q
        alpha, entropy = self.log_alpha.detach().exp()[0], -log_p.detach().mean()
        loss = losses.soft_actor_loss(q, log_p, alpha)
        terms = {"actor_loss": loss, "entropy": entropy, "alpha": alpha}
        if self.cfg.imitation_coeff > 0:
            errors = (distribution.mode() - batch.actions).square().sum(dim=-1)
            terms["imitation_loss"] = (errors * is_demo).mean()
            loss = loss + self.cfg.imitation_coeff * terms["imitation_loss"]
        if self.cfg.automatic_alpha_tuning:
            terms["alpha_loss"] = losses.temperature_loss(self.log_alpha, entropy, self._target_entropy)
            loss = loss + terms["alpha_loss"]
        return loss, self._named(**terms)

    def _named(self, **values: Any) -> dict[str, Any]:
        return {f"{self.prefix}/{name}": value for name, value in values.items()}

    def _norm_name(self, optimizer: Any, _: Tensor) -> str:
        return "alpha" if optimizer.name == "alpha" else f"{self.prefix}/{optimizer.name}_grad"

    def _report_idle_keys(self, cfg: Config) -> None:
        if cfg.demo_share == 0:
            no_effect(
                "demo_schedule", *["imitation_coeff"] * (cfg.imitation_coeff > 0), because="demo_ratio is 0"
            )
        elif round(cfg.batch_size * cfg.demo_share * max(1.0, (cfg.demo_schedule or CONSTANT).final)) == 0:
            logger.warning(
                "%s has no effect: %g of a rank's batch of %d rounds to no sample. Raise one of the two.",
                *(key_path("demo_ratio"), cfg.demo_share, cfg.batch_size),
            )
        if not cfg.automatic_alpha_tuning:
            no_effect("target_entropy", "alpha_optim_cfg", because="automatic_alpha_tuning is False")

    def why_demos_are_unused(self) -> str | None:
        return "agent_cfg.demo_ratio is 0"

    def begin_new_run(self) -> None:
        super().begin_new_run()
        if not math.isclose(alpha := self.log_alpha.exp().item(), self.cfg.alpha, rel_tol=1e-6):
            logger.info("agent_cfg.alpha has no effect: tuning goes on from the checkpoint's %.3g.", alpha)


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
