"""TD3+BC (Fujimoto and Gu, 2021): offline TD3, with an actor that stays near the data's actions."""

from typing import ClassVar

import torch
from torch import Tensor

from pyrl.agents.common.gradients import Metrics, Terms
from pyrl.agents.common.q_learning import Runner
from pyrl.agents.common.schedules import CONSTANT, Schedule
from pyrl.agents.td3 import TD3
from pyrl.config.schema import Fraction, NonNegative
from pyrl.data.batch import Batch
from pyrl.registry import AGENTS

_SMALLEST_Q = 1e-6


@AGENTS.register_module()
class TD3BC(TD3):
    class Config(TD3.Config):
        # The weight of the value, which is scaled to a mean size of 1, beside the squared action error.
        alpha: NonNegative = 2.5
        imitation_schedule: Schedule | None = None
        obs_norm: bool = True

    runner: ClassVar[Runner] = "offline"
    prefix = "td3_bc"
    console_metrics = {"td3_bc/q": "Q", "td3_bc/imitation_loss": "imitation"}

    def optimize_actor(self, batch: Batch, progress: float) -> Metrics:
        # A tensor, since a CUDA graph would keep a number as it was when it was captured.
        weight = torch.full((), (self.cfg.imitation_schedule or CONSTANT)(progress), device=self.device)
        return self.optimize(self.actor_optimizer, self.constrained_loss, batch, weight)

    def constrained_loss(self, batch: Batch, weight: Tensor) -> tuple[Tensor, Terms]:
        actions, q = self.own_actions_and_values(batch)
        # In shares of half the action's range, so that alpha means the same in any units.
        imitation = ((actions - batch.actions) / self.policy.actor.head.scale).square().mean()
        loss = weight * imitation - self.cfg.alpha * q.mean() / q.detach().abs().mean().clamp(min=_SMALLEST_Q)
        return loss, self.named(actor_loss=loss, imitation_loss=imitation)


@AGENTS.register_module()
class OnlineTD3BC(TD3BC):
    """The same networks and losses, with the data set as a part of each batch."""

    class Config(TD3BC.Config):
        demo_ratio: Fraction = 0.5

    runner = "off_policy"
    warms_up_with_policy = True
