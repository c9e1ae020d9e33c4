"""REDQ (Chen et al., 2021), with a fixed temperature, as an algorithm of your own.

Run it with `pyrl run examples/redq_config.py`.
"""

import torch
from pydantic import Field

import pyrl
from pyrl.registry import AGENTS


@AGENTS.register_module()
class REDQ(pyrl.Algorithm):
    # The keys of agent_cfg, beside those that every algorithm has, such as batch_size and obs_norm.
    class Config(pyrl.Algorithm.Config):
        actor_cfg: dict
        critic_cfg: dict
        gamma: float = Field(0.99, ge=0, le=1)
        update_coeff: float = Field(0.005, ge=0, le=1)
        alpha: float = Field(0.1, ge=0)
        # Each target is the lowest of so many Q functions, drawn from all critic_cfg.num_heads.
        subset_size: int = Field(2, ge=1)
        policy_delay: int = Field(2, ge=1)

    runner = "off_policy"
    console_metrics = {"redq/q": "Q"}

    def __init__(self, cfg: Config, context: pyrl.Context):
        if context.spec.num_choices is not None:
            raise pyrl.InputError("REDQ needs continuous actions, but this env's are discrete. Use PPO.")
        # This builds self.policy from actor_cfg.
        super().__init__(cfg, context)
        # Modules that are attributes are checkpointed, and made equal on all ranks.
        self.critic = self.build_critic(cfg.critic_cfg, takes_actions=True)
        self.target_critic = self.make_target(self.critic)
        self.critic_optimizer = self.add_optimizer("critic", self.critic)
        self.actor_optimizer = self.add_optimizer("actor", self.policy.actor)

    def update(self, replay: pyrl.ReplayBuffer, demos: pyrl.Sampler | None, progress: float) -> dict:
        batch = replay.sample(self.cfg.batch_size)
        metrics = self.optimize(self.critic_optimizer, self.critic_loss, batch)
        self.polyak_update(self.cfg.update_coeff)
        if self.updates % self.cfg.policy_delay == 0:
            metrics |= self.optimize(self.actor_optimizer, self.actor_loss, batch)
        return metrics

    def critic_loss(self, batch: pyrl.Batch):
        cfg = self.cfg
        with torch.no_grad():
            next_obs = self.policy.normalize(batch.next_obs)
            next_actions, log_p = self.policy.actor.distribution(next_obs).rsample_with_log_prob()
            # One column for each of critic_cfg.num_heads.
            next_q = self.target_critic(next_obs, next_actions)
            subset = torch.rand_like(next_q[0]).argsort()[: cfg.subset_size]
            next_value = next_q[:, subset].amin(dim=1) - cfg.alpha * log_p
            target = batch.rewards + cfg.gamma * batch.dones.logical_not() * next_value
        q = self.critic(self.policy.normalize(batch.obs), batch.actions)
        loss = (q - target[:, None]).square().sum(dim=1).mean()
        return loss, {"redq/critic_loss": loss, "redq/q": q.mean()}

    def actor_loss(self, batch: pyrl.Batch):
        obs = self.policy.normalize(batch.obs)
        actions, log_p = self.policy.actor.distribution(obs).rsample_with_log_prob()
        loss = (self.cfg.alpha * log_p - self.critic(obs, actions).mean(dim=1)).mean()
        return loss, {"redq/actor_loss": loss}
