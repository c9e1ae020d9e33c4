"""TD3 (Fujimoto et al., 2018) as an algorithm of your own.

Run it with `pyrl run examples/td3_config.py`.
"""

import torch
from pydantic import Field

import pyrl
from pyrl.registry import AGENTS


@AGENTS.register_module()
class TD3(pyrl.Algorithm):
    # The keys of agent_cfg, beside those that every algorithm has, such as batch_size and obs_norm.
    class Config(pyrl.Algorithm.Config):
        actor_cfg: dict
        critic_cfg: dict
        gamma: float = Field(0.99, ge=0, le=1)
        update_coeff: float = Field(0.005, ge=0, le=1)
        policy_delay: int = Field(2, ge=1)
        # As shares of half the action's range. The actor's head adds the noise for exploration.
        target_noise: float = Field(0.2, ge=0)
        target_noise_clip: float = Field(0.5, ge=0)

    runner = "off_policy"
    console_metrics = {"td3/q": "Q"}

    def __init__(self, cfg: Config, context: pyrl.Context):
        if context.spec.num_choices is not None:
            raise pyrl.InputError("TD3 needs continuous actions, but this env's are discrete. Use PPO.")
        # This builds self.policy from actor_cfg.
        super().__init__(cfg, context)
        # Modules that are attributes are checkpointed, and made equal on all ranks.
        self.critic = self.build_critic(cfg.critic_cfg, takes_actions=True)
        self.target_critic = self.make_target(self.critic)
        self.target_actor = self.make_target(self.policy.actor)
        self.critic_optimizer = self.add_optimizer("critic", self.critic)
        self.actor_optimizer = self.add_optimizer("actor", self.policy.actor)
        self.low, self.high = torch.tensor([self.spec.action_low, self.spec.action_high], device=self.device)

    def update(self, replay: pyrl.ReplayBuffer, demos: pyrl.Sampler | None, progress: float) -> dict:
        batch = replay.sample(self.cfg.batch_size)
        metrics = self.optimize(self.critic_optimizer, self.critic_loss, batch)
        if self.updates % self.cfg.policy_delay == 0:
            metrics |= self.optimize(self.actor_optimizer, self.actor_loss, batch)
            self.polyak_update(self.cfg.update_coeff)
        return metrics

    def critic_loss(self, batch: pyrl.Batch):
        cfg = self.cfg
        with torch.no_grad():
            next_obs = self.policy.normalize(batch.next_obs)
            noise = cfg.target_noise * torch.randn_like(batch.actions)
            noise = noise.clamp(-cfg.target_noise_clip, cfg.target_noise_clip) * (self.high - self.low) / 2
            next_actions = (self.target_actor(next_obs) + noise).clamp(self.low, self.high)
            next_q = self.target_critic(next_obs, next_actions).amin(dim=1)
            target = batch.rewards + cfg.gamma * batch.dones.logical_not() * next_q
        # One column for each of critic_cfg.num_heads.
        q = self.critic(self.policy.normalize(batch.obs), batch.actions)
        loss = (q - target[:, None]).square().sum(dim=1).mean()
        return loss, {"td3/critic_loss": loss, "td3/q": q.mean()}

    def actor_loss(self, batch: pyrl.Batch):
        obs = self.policy.normalize(batch.obs)
        loss = -self.critic(obs, self.policy.actor(obs))[:, 0].mean()
        return loss, {"td3/actor_loss": loss}
