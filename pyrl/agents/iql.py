"""Implicit Q-learning (Kostrikov et al., 2022), which values no action outside the data."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from pyrl.agents.base import Context
from pyrl.agents.common import losses
from pyrl.agents.common.gradients import Metrics, Terms
from pyrl.agents.common.q_learning import QLearning, Runner
from pyrl.config.schema import Cfg, Fraction, NonNegative, Positive, invalid
from pyrl.data.batch import Batch
from pyrl.registry import AGENTS


@AGENTS.register_module()
class IQL(QLearning):
    class Config(QLearning.Config):
        value_cfg: Cfg
        expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
        # An action is cloned with the weight exp(beta * advantage), up to max_weight.
        beta: NonNegative = 3.0
        max_weight: Positive = 100.0
        obs_norm: bool = True

    runner: ClassVar[Runner] = "offline"
    prefix = "iql"
    console_metrics = {"iql/q": "Q", "iql/weight": "weight"}

    def __init__(self, cfg: Config, context: Context) -> None:
        super().__init__(cfg, context)
        if not getattr(head := self.policy.actor.head, "stochastic", True):
            raise invalid(
                "actor_cfg.head_cfg.type",
                f"is {type(head).__name__}, which is deterministic, but IQL needs log-probabilities. "
                "Use GaussianHead.",
            )
        self.value = self.build_critic(cfg.value_cfg, "value_cfg")
        self._value_and_actor = [self.add_optimizer("value", self.value), self.actor_optimizer]

    def learn(self, batch: Batch, progress: float) -> Metrics:
        metrics = self.optimize(self._value_and_actor, self.value_and_actor_loss, batch)
        metrics |= self.optimize(self.critic_optimizer, self.critic_loss, batch)
        self.polyak_update(self.cfg.update_coeff)
        return metrics

    def next_value(self, next_obs: dict[str, Tensor]) -> Tensor:
        return self.value(next_obs).mean(dim=1)

    def value_and_actor_loss(self, batch: Batch) -> tuple[Tensor, Terms]:
        """The two share no parameter, so one sum serves both, and the advantage is computed once."""
        cfg, obs = self.cfg, self.policy.normalize(batch.obs)
        with torch.no_grad():
            q = self.target_critic(obs, batch.actions).amin(dim=1).to(batch.actions.dtype)
        values = self.value(obs).to(q.dtype)
        value_loss = losses.expectile_loss(q[:, None] - values, cfg.expectile)
        weights = (cfg.beta * (q - values.detach().mean(dim=1))).exp().clamp(max=cfg.max_weight)
        actor_loss = -(weights * self.policy.actor.distribution(obs).log_prob(batch.actions)).mean()
        return value_loss + actor_loss, self.named(
            value_loss=value_loss, actor_loss=actor_loss, value=values.detach().mean(), weight=weights.mean()
        )


@AGENTS.register_module()
class OnlineIQL(IQL):
    """The same networks and losses, with the data set as a part of each batch."""

    class Config(IQL.Config):
        demo_ratio: Fraction = 0.5

    runner = "off_policy"
    warms_up_with_policy = True
