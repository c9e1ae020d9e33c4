"""PPO's loss on one minibatch. DAPG is one more term."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyrl.agents.common import losses
from pyrl.agents.common.batches import join_obs
from pyrl.agents.common.gradients import Terms
from pyrl.data.batch import Batch, TensorObs
from pyrl.networks.actor_critic import ContinuousCritic
from pyrl.policies.actor import Policy
from pyrl.spaces import STATE

KL = "ppo/approx_kl"
VISUAL_STATE = "visual_state"


@dataclass(frozen=True)
class Minibatch:
    obs: TensorObs
    # Set in place of `obs` while the shared encoder is frozen.
    features: Tensor | None
    actions: Tensor
    old_log_p: Tensor
    advantages: Tensor
    returns: Tensor
    old_values: Tensor


@dataclass(frozen=True)
class PPOLoss:
    """The methods `joint`, `actor_only` and `critic_only` each give a loss and the terms to log."""

    policy: Policy
    critic: ContinuousCritic
    eps_clip: float
    dual_clip: float | None
    critic_clip: float | None
    critic_coeff: float
    entropy_coeff: float
    detach_actor_feature: bool
    visual_state_mlp: nn.Module | None
    visual_state_coeff: float

    def joint(self, batch: Minibatch, demos: Batch | None, demo_weight: Tensor) -> tuple[Tensor, Terms]:
        loss, terms, obs, features = self._actor(batch, demos, demo_weight)
        error = self._value_error(batch, obs, features)
        return loss + self.critic_coeff * error, terms | {"ppo/critic_err": error}

    def actor_only(self, batch: Minibatch, demos: Batch | None, demo_weight: Tensor) -> tuple[Tensor, Terms]:
        return self._actor(batch, demos, demo_weight)[:2]

    def critic_only(self, batch: Minibatch, *_: object) -> tuple[Tensor, Terms]:
        obs = self.policy.normalize(batch.obs) if batch.features is None else {}
        error = self._value_error(batch, obs, batch.features)
        loss = self.critic_coeff * error
        return loss, {"ppo/critic_mse": error, "ppo/critic_loss": loss}

    def _value_error(self, batch: Minibatch, obs: TensorObs, features: Tensor | None) -> Tensor:
        values = self.critic(obs, features=features)[:, 0].to(batch.returns.dtype)
        return losses.value_loss(values, batch.returns, batch.old_values, self.critic_clip)

    def _actor(
        self, batch: Minibatch, demos: Batch | None, demo_weight: Tensor
    ) -> tuple[Tensor, Terms, TensorObs, Tensor]:
        """One pass over rollout and demonstration rows. Also gives the former's inputs, for the critic."""
        actor, count = self.policy.actor, len(batch.actions)
        obs = self.policy.normalize(batch.obs if demos is None else join_obs(batch.obs, demos.obs))
        features = actor.encode(obs)
        own_features = features[:count]
        if self.detach_actor_feature:
            features = torch.cat([own_features.detach(), features[count:]])
        distribution = actor.distribution(obs, features)
        log_p = distribution.log_prob(
            batch.actions if demos is None else torch.cat([batch.actions, demos.actions])
        )
        with torch.set_grad_enabled(self.entropy_coeff != 0):
            entropy = distribution.entropy()[:count].mean()
        loss, terms = self._surrogate(batch, log_p[:count])
        with torch.no_grad():
            terms |= {"ppo/entropy": entropy, "ppo/policy_std": distribution.std[:count].mean()}
        terms["ppo/entropy_loss"] = -self.entropy_coeff * entropy
        if self.entropy_coeff != 0:
            loss = loss + terms["ppo/entropy_loss"]
        if demos is not None:
            terms["dapg/demo_nll_loss"] = -log_p[count:].mean()
            terms["dapg/demo_actor_loss"] = demo_weight * terms["dapg/demo_nll_loss"]
            loss = loss + terms["dapg/demo_actor_loss"]
        if self.visual_state_mlp is not None:
            target = batch.obs[VISUAL_STATE].reshape(count, -1)
            predicted = self.visual_state_mlp(visual_part(own_features, obs)).to(log_p.dtype)
            terms["ppo/visual_state_loss"] = functional.mse_loss(predicted, target.to(log_p.dtype))
            loss = loss + self.visual_state_coeff * terms["ppo/visual_state_loss"]
        return loss, terms, {key: value[:count] for key, value in obs.items()}, own_features

    def _surrogate(self, batch: Minibatch, log_p: Tensor) -> tuple[Tensor, Terms]:
        log_ratio = log_p - batch.old_log_p
        ratio = log_ratio.exp()
        loss = losses.surrogate_loss(ratio, batch.advantages, self.eps_clip, self.dual_clip)
        with torch.no_grad():
            return loss, {
                "ppo/log_p": log_p.mean(),
                "ppo/actor_loss": loss,
                KL: losses.approximate_kl(log_ratio),
                "ppo/mean_p_ratio": ratio.mean(),
                "ppo/max_p_ratio": ratio.max(),
                "ppo/clip_frac": ((ratio - 1).abs() > self.eps_clip).mean(dtype=ratio.dtype),
            }


def visual_part(features: Tensor, obs: TensorObs) -> Tensor:
    """A Visuomotor's features without the robot's state, which they end with."""
    return features[:, : features.shape[1] - (obs[STATE][0].numel() if STATE in obs else 0)]
