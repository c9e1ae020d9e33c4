"""Generative adversarial imitation: SAC on a reward for resembling the demonstrations."""

import logging
import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from pyrl.agents.base import Context
from pyrl.agents.common import losses
from pyrl.agents.common.batches import join
from pyrl.agents.common.gradients import Metrics, Terms
from pyrl.agents.sac import SAC
from pyrl.config.schema import Cfg, Fraction, Positive, PositiveCount, invalid, no_effect
from pyrl.data.batch import Batch, Rollout, Sampler
from pyrl.data.replay_buffer import ReplayBuffer
from pyrl.registry import AGENTS

logger = logging.getLogger(__name__)

# The share of each batch that use_demo_for_policy_update takes from the demonstrations.
DEMO_RATIO = 0.25
LOWEST_REWARD_CAP = -0.5


@AGENTS.register_module()
class GAIL(SAC):
    class Config(SAC.Config):
        batch_size: PositiveCount = 256
        gamma: Fraction = 0.95
        ignore_dones: bool = False
        discriminator_cfg: Cfg
        discriminator_batch_size: Annotated[int, Field(ge=2)] = 512
        discriminator_update_freq: Positive = 0.125
        discriminator_update_n: PositiveCount = 5
        episode_based_discriminator_update: bool = True
        env_reward_proportion: Fraction = 0.3
        clip_reward: bool = False
        use_demo_for_policy_update: bool = False
        recent_capacity: PositiveCount = 20_000

        @property
        def demo_share(self) -> float:
            return self.demo_ratio or DEMO_RATIO * self.use_demo_for_policy_update

        @property
        def imitates_demos(self) -> bool:
            return True

    prefix = "gail"
    # The recent transitions are not saved.
    can_resume_exactly = False

    def __init__(self, cfg: Config, context: Context) -> None:
        super().__init__(cfg, context)
        self.needs_demos = True
        # Episodes or collections: on each rank between two trainings, and on all since the last.
        self._interval, self._waited = math.ceil(1 / cfg.discriminator_update_freq), 0
        self._is_due = False
        self.recent = ReplayBuffer(cfg.recent_capacity, self.spec, self.device, prefetch=False)
        self.discriminator = self.build_critic(cfg.discriminator_cfg, "discriminator_cfg", takes_actions=True)
        if len(self.discriminator.values) != 1:
            raise invalid("discriminator_cfg.num_heads", "must be 1.")
        optimizer = self.add_optimizer("discriminator", self.discriminator)
        self._discriminator_step = self.gradient_step([optimizer], self._norm_name, max_norm=None)
        if cfg.demo_ratio > 0:
            no_effect("use_demo_for_policy_update", because="demo_ratio is set")
        if cfg.env_reward_proportion == 1:
            no_effect("discriminator_cfg", "clip_reward", because="env_reward_proportion is 1")

    def observe(self, rollout: Rollout, episodes_ended: int) -> None:
        super().observe(rollout, episodes_ended)
        self.recent.add(rollout)
        count = episodes_ended if self.cfg.episode_based_discriminator_update else 1
        counts, lengths = zip(*self.group.gather((count, len(self.recent))), strict=True)
        self._waited += sum(counts)
        self._is_due = self._waited >= self._interval * self.group.size and all(lengths)

    def update(self, replay: ReplayBuffer, demos: Sampler, progress: float) -> Metrics:
        metrics = dict(super().update(replay, demos, progress))
        if self._is_due:
            with self.training(self.optimizers["discriminator"]):
                rounds = [self._train_discriminator(demos) for _ in range(self.cfg.discriminator_update_n)]
            metrics |= {name: sum(each[name] for each in rounds) / len(rounds) for name in rounds[0]}
            self.recent.clear()
            self._waited, self._is_due = 0, False
        return metrics

    def _train_discriminator(self, demos: Sampler) -> Metrics:
        half = self.cfg.discriminator_batch_size // 2
        halves = demos.sample(half), self.augmented(self.recent).sample(half)
        total = half * self.group.size
        return self.optimize(self._discriminator_step, self._discriminator_loss, *halves, total=total)

    def _discriminator_loss(self, expert_batch: Batch, recent_batch: Batch) -> tuple[Tensor, Terms]:
        recent, expert = self._logits(join(recent_batch, expert_batch)).chunk(2)
        loss = losses.discriminator_loss(expert, recent)
        accuracy = torch.cat([expert < 0, recent > 0]).mean(dtype=loss.dtype)
        return loss, self._named(discriminator_loss=loss, discriminator_accuracy=accuracy)

    def _logits(self, batch: Batch) -> Tensor:
        logits = self.discriminator(self.policy.normalize(batch.obs), batch.actions)
        return logits[:, 0].to(batch.actions.dtype)

    def _rewards(self, batch: Batch) -> tuple[Tensor, Terms]:
        (env_rewards, _), share = super()._rewards(batch), self.cfg.env_reward_proportion
        learned = losses.discriminator_reward(self._logits(batch))
        rewards = share * env_rewards + (1 - share) * learned
        if self.cfg.clip_reward:
            rewards = torch.minimum(rewards, env_rewards.clamp(min=LOWEST_REWARD_CAP))
        return rewards, self._named(discriminator_rewards=learned.mean())

    def report_settings(self, config: Cfg, total_steps: int, n_steps: int, world_size: int) -> None:
        super().report_settings(config, total_steps, n_steps, world_size)
        by_episode = self.cfg.episode_based_discriminator_update
        unit, length = (
            ("episodes", self.spec.horizon) if by_episode else ("collections", n_steps / world_size)
        )
        if length and (count := total_steps / length) < (between := self._interval * world_size):
            logger.warning(
                "agent_cfg.discriminator_update_freq trains the discriminator once in %s %s, but the run has "
                "%s of full length, so it may never train. Raise it.",
                *(f"{between:,}", unit, f"{int(count):,}"),
            )
