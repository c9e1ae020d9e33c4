"""TD3 (Fujimoto et al., 2018), and DDPG (Lillicrap et al., 2016), which is TD3 without its three changes."""

import logging
from typing import ClassVar

import torch
from torch import Tensor

from pyrl.agents.base import Context
from pyrl.agents.common.gradients import Metrics, Terms
from pyrl.agents.common.q_learning import QLearning, Runner
from pyrl.config.schema import NonNegative, PositiveCount, key_path
from pyrl.data.batch import Batch
from pyrl.registry import AGENTS

logger = logging.getLogger(__name__)


@AGENTS.register_module()
class TD3(QLearning):
    class Config(QLearning.Config):
        policy_delay: PositiveCount = 2
        # As shares of half the action's range. The actor's head adds the noise for exploration.
        target_noise: NonNegative = 0.2
        target_noise_clip: NonNegative = 0.5

    runner: ClassVar[Runner] = "off_policy"
    prefix = "td3"
    console_metrics = {"td3/q": "Q"}

    def __init__(self, cfg: Config, context: Context) -> None:
        super().__init__(cfg, context)
        self.target_actor = self.make_target(self.policy.actor)
        if len(self.critic.values) == 1 and not isinstance(self, DDPG):
            logger.warning(
                "%s is 1, so no second Q function curbs overestimation. Set it to 2.",
                key_path("critic_cfg.num_heads"),
            )

    def learn(self, batch: Batch, progress: float) -> Metrics:
        metrics = self.optimize(self.critic_optimizer, self.critic_loss, batch)
        if self.updates % self.cfg.policy_delay == 0:
            with self.frozen_critic():
                metrics |= self.optimize_actor(batch, progress)
            self.polyak_update(self.cfg.update_coeff)
        return metrics

    def optimize_actor(self, batch: Batch, progress: float) -> Metrics:
        return self.optimize(self.actor_optimizer, self.actor_loss, batch)

    def next_value(self, next_obs: dict[str, Tensor]) -> Tensor:
        cfg, head, actions = self.cfg, self.policy.actor.head, self.target_actor(next_obs)
        if cfg.target_noise:
            noise = (cfg.target_noise * torch.randn_like(actions)).clamp(
                -cfg.target_noise_clip, cfg.target_noise_clip
            )
            actions = actions + noise * head.scale
        return self.target_critic(next_obs, actions.clamp(head.lb, head.ub)).amin(dim=1)

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Terms]:
        loss = -self.own_actions_and_values(batch)[1].mean()
        return loss, self.named(actor_loss=loss)

    def own_actions_and_values(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The actor climbs the first Q function alone, so the others are not computed."""
        obs = self.policy.normalize(batch.obs)
        actions = self.policy.actor(obs)
        return actions, self.critic.values[0].outputs(obs, actions)[:, 0].to(actions.dtype)


@AGENTS.register_module()
class DDPG(TD3):
    class Config(TD3.Config):
        policy_delay: PositiveCount = 1
        target_noise: NonNegative = 0.0

    prefix = "ddpg"
    console_metrics = {"ddpg/q": "Q"}
