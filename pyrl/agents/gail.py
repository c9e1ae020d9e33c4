"""Generative adversarial imitation: SAC on a reward for resembling the demonstrations."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from pyrl.agents.base import AgentContext, Experience, Metrics
from pyrl.agents.common import losses
from pyrl.agents.common.batches import join, pieces
from pyrl.agents.common.gradients import Report, Terms
from pyrl.agents.learner import Precision, qualified
from pyrl.agents.sac import SAC
from pyrl.config.schema import Cfg, Fraction, NonNegative, Positive, PositiveCount, invalid, no_effect
from pyrl.data.batch import Batch, Rollout, Sampler
from pyrl.data.replay_buffer import ReplayBuffer
from pyrl.networks.actor_critic import build_critic
from pyrl.registry import AGENTS

# The share of each batch that use_demo_for_policy_update takes from the demonstrations.
DEMO_RATIO = 0.25
LOWEST_REWARD_CAP = -0.5


@AGENTS.register_module()
class GAIL(SAC):
    prefix = "gail"
    needs_demos = True

    def __init__(
        self,
        context: AgentContext,
        actor_cfg: Cfg,
        critic_cfg: Cfg,
        discriminator_cfg: Cfg,
        discriminator_batch_size: Annotated[int, Field(ge=2)] = 512,
        discriminator_update_freq: Positive = 0.125,
        discriminator_update_n: PositiveCount = 5,
        episode_based_discriminator_update: bool = True,
        env_reward_proportion: Fraction = 0.3,
        clip_reward: bool = False,
        use_demo_for_policy_update: bool = False,
        recent_capacity: PositiveCount = 20_000,
        batch_size: PositiveCount = 256,
        gamma: Fraction = 0.95,
        update_coeff: Fraction = 0.005,
        target_update_interval: PositiveCount = 1,
        alpha: NonNegative = 0.2,
        automatic_alpha_tuning: bool = True,
        alpha_optim_cfg: Cfg | None = None,
        target_entropy: float | None = None,
        ignore_dones: bool = False,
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
        super().__init__(
            context,
            actor_cfg,
            critic_cfg,
            batch_size=batch_size,
            gamma=gamma,
            update_coeff=update_coeff,
            target_update_interval=target_update_interval,
            alpha=alpha,
            automatic_alpha_tuning=automatic_alpha_tuning,
            alpha_optim_cfg=alpha_optim_cfg,
            target_entropy=target_entropy,
            ignore_dones=ignore_dones,
            shared_backbone=shared_backbone,
            detach_actor_feature=detach_actor_feature,
            demo_ratio=demo_ratio or DEMO_RATIO * use_demo_for_policy_update,
            demo_schedule=demo_schedule,
            imitation_coeff=imitation_coeff,
            backup_entropy=backup_entropy,
            max_grad_norm=max_grad_norm,
            obs_norm=obs_norm,
            micro_batch_size=micro_batch_size,
            lr_schedule=lr_schedule,
            precision=precision,
            compile=compile,
            freeze_normalizer=freeze_normalizer,
        )
        self._env_share, self._clip_reward = env_reward_proportion, clip_reward
        self._half_batch, self._rounds = discriminator_batch_size // 2, discriminator_update_n
        self.counts_episodes = episode_based_discriminator_update
        # Episodes or collections, summed over the ranks: since the last training, and between two.
        self._waited, self.discriminator_interval = (
            0,
            math.ceil(1 / discriminator_update_freq) * self.group.size,
        )
        self._due = False
        self.recent = ReplayBuffer(recent_capacity, self.spec, self.device, prefetch=False)
        self._build_discriminator(discriminator_cfg)
        self._start()
        if demo_ratio > 0:
            no_effect("use_demo_for_policy_update", because="demo_ratio is set")
        if env_reward_proportion == 1:
            no_effect("discriminator_cfg", "clip_reward", because="env_reward_proportion is 1")

    def _build_discriminator(self, cfg: Cfg) -> None:
        self.discriminator = build_critic(cfg, self.spec, "discriminator_cfg", takes_actions=True)
        if len(self.discriminator.values) != 1:
            raise invalid("discriminator_cfg.num_heads", "must be 1.")
        self.networks["discriminator"] = self.discriminator.to(self.device)
        optimizer = self._add_optimizer("discriminator", self.discriminator)
        parts = {"gail/discriminator_grad": qualified("discriminator", optimizer)}
        self._discriminator_step = self.gradient_step(parts, [optimizer])
        self._prepared_discriminator_loss = self.prepared(self._discriminator_loss)

    def observe(self, transitions: Batch, episodes_ended: int) -> None:
        super().observe(transitions, episodes_ended)
        self.recent.add(Rollout.from_transitions(transitions))
        ranks = self.group.gather((episodes_ended if self.counts_episodes else 1, len(self.recent)))
        self._waited += sum(count for count, _ in ranks)
        self._due = self._waited >= self.discriminator_interval and all(rows for _, rows in ranks)

    def update(self, experience: Experience) -> Metrics:
        metrics = dict(super().update(experience))
        if self._due:
            demos = self._demos_of(experience)
            with self.training(self.optimizers["discriminator"]):
                reports = [self._train_discriminator(demos) for _ in range(self._rounds)]
            metrics |= {n: sum(r[n] for r in reports) / len(reports) for n in reports[0] if "/" in n}
            self.recent.clear()
            self._waited, self._due = 0, False
        return metrics

    def _train_discriminator(self, demos: Sampler) -> Report:
        size, total = self.micro_batch_size, self._half_batch * self.group.size
        halves = (pieces(source.sample(self._half_batch), size) for source in (demos, self.recent))
        parts = [
            ((join(recent, expert),), len(expert.actions) / total)
            for expert, recent in zip(*halves, strict=True)
        ]
        return self._discriminator_step.take(self._prepared_discriminator_loss, parts)

    def _discriminator_loss(self, recent_then_expert: Batch) -> tuple[Tensor, Terms]:
        recent, expert = self._logits(recent_then_expert).chunk(2)
        loss = losses.discriminator_loss(expert, recent)
        accuracy = torch.cat([expert < 0, recent > 0]).mean(dtype=loss.dtype)
        return loss, {"gail/discriminator_loss": loss, "gail/discriminator_accuracy": accuracy}

    def _logits(self, batch: Batch) -> Tensor:
        logits = self.discriminator(self.policy.normalize(batch.obs), batch.actions)
        return logits[:, 0].to(batch.actions.dtype)

    def _rewards(self, batch: Batch) -> tuple[Tensor, Terms]:
        env_rewards, _ = super()._rewards(batch)
        learned = losses.discriminator_reward(self._logits(batch))
        rewards = self._env_share * env_rewards + (1 - self._env_share) * learned
        if self._clip_reward:
            rewards = torch.minimum(rewards, env_rewards.clamp(min=LOWEST_REWARD_CAP))
        return rewards, {"gail/discriminator_rewards": learned.mean()}
