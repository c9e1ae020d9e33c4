"""What DDPG, TD3, TD3+BC and IQL share: Q functions with targets, and batches from either source or both."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from pyrl.agents.base import Algorithm, Context
from pyrl.agents.common import losses
from pyrl.agents.common.batches import mix_batches
from pyrl.agents.common.gradients import Metrics, Terms
from pyrl.agents.common.schedules import CONSTANT, Schedule
from pyrl.config.schema import Cfg, Fraction, Positive, invalid, no_effect
from pyrl.data.batch import TRANSITION_FIELDS, Batch, Sampler, SampleSpec
from pyrl.data.replay_buffer import ReplayBuffer

# Declared again by a class whose subclass has another runner.
Runner = Literal["on_policy", "off_policy", "offline"]


class QLearning(Algorithm):
    """A subclass gives the value of the next observation, and `learn`. Its `runner` may be either kind."""

    class Config(Algorithm.Config):
        actor_cfg: Cfg
        critic_cfg: Cfg
        gamma: Fraction = 0.99
        update_coeff: Fraction = 0.005
        ignore_dones: bool = False
        reward_scale: Positive = 1.0
        reward_shift: float = 0.0
        # Of each batch, where the agent also collects steps.
        demo_ratio: Fraction = 0.0
        demo_schedule: Schedule | None = None

    # What its metrics' names start with.
    prefix: ClassVar[str]

    @classmethod
    def demo_request(cls, cfg: Any) -> SampleSpec:
        return (
            SampleSpec(TRANSITION_FIELDS, ignore_dones=cfg.ignore_dones)
            if cls.runner == "offline" or cfg.demo_ratio
            else SampleSpec()
        )

    def __init__(self, cfg: Any, context: Context) -> None:
        if context.spec.num_choices is not None:
            raise invalid("type", "needs continuous actions, but these are discrete. Use PPO or BC.")
        super().__init__(cfg, context)
        self.needs_demos |= cfg.demo_ratio > 0
        self.critic = self.build_critic(cfg.critic_cfg, takes_actions=True)
        self.target_critic = self.make_target(self.critic)
        self.critic_optimizer = self.add_optimizer("critic", self.critic)
        self.actor_optimizer = self.add_optimizer("actor", self.policy.actor)
        self._critic_weights = [weight for weight in self.critic.parameters() if weight.requires_grad]
        if self.runner == "offline":
            no_effect("demo_ratio", "demo_schedule", because="an offline agent has nothing but the data set")
        elif not cfg.demo_ratio:
            no_effect("demo_schedule", because="demo_ratio is 0")

    def learn(self, batch: Batch, progress: float) -> Metrics:
        raise NotImplementedError

    def next_value(self, next_obs: dict[str, Tensor]) -> Tensor:
        """(N,), of normalised observations."""
        raise NotImplementedError

    def update(self, replay: ReplayBuffer | None, demos: Sampler, progress: float) -> Metrics:
        cfg = self.cfg
        if replay is None:
            return self.learn(demos.sample(cfg.batch_size), progress)
        num_demo = round(
            cfg.batch_size * min(1.0, cfg.demo_ratio * (cfg.demo_schedule or CONSTANT)(progress))
        )
        own = replay.sample(cfg.batch_size - num_demo) if num_demo < cfg.batch_size else None
        metrics = self.learn(mix_batches(own, demos.sample(num_demo) if num_demo else None), progress)
        if own is not None and own.indices is not None:
            with torch.no_grad(), self.autocast():
                q, target = self._q_and_target(own)
            replay.update_priorities(own.indices, (q - target[:, None]).abs().mean(-1))
        return metrics

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Terms]:
        q, target = self._q_and_target(batch)
        loss = losses.q_loss(q, target, batch.weights)
        return loss, self.named(critic_loss=loss, q=q.detach().mean(), q_target=target.mean())

    def named(self, **values: Any) -> dict[str, Any]:
        return {f"{self.prefix}/{name}": value for name, value in values.items()}

    @contextmanager
    def frozen_critic(self) -> Iterator[None]:
        """Spares the backward pass the gradients of weights that it only passes through."""
        for weight in self._critic_weights:
            weight.requires_grad = False
        try:
            yield
        finally:
            for weight in self._critic_weights:
                weight.requires_grad = True

    def why_demos_are_unused(self) -> str | None:
        return "agent_cfg.demo_ratio is 0"

    def _q_and_target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.rewards is not None and batch.next_obs is not None and batch.dones is not None
        cfg = self.cfg
        with torch.no_grad():
            discount = cfg.gamma if cfg.ignore_dones else cfg.gamma * batch.dones.logical_not()
            next_value = self.next_value(self.policy.normalize(batch.next_obs)).to(batch.rewards.dtype)
            target = batch.rewards * cfg.reward_scale + cfg.reward_shift + discount * next_value
        return self.critic(self.policy.normalize(batch.obs), batch.actions).to(target.dtype), target
