"""The keys and checks that PPO and SAC share."""

import logging
from typing import Any

from pyrl.agents.base import Algorithm, Context
from pyrl.config.schema import Cfg, Fraction, invalid, no_effect

logger = logging.getLogger(__name__)


class ActorCritic(Algorithm):
    class Config(Algorithm.Config):
        actor_cfg: Cfg
        critic_cfg: Cfg
        gamma: Fraction = 0.99
        ignore_dones: bool = True
        shared_backbone: bool = False
        detach_actor_feature: bool = False

    def __init__(self, cfg: Any, context: Context) -> None:
        super().__init__(cfg, context)
        if not getattr(head := self.policy.actor.head, "stochastic", True):
            raise invalid(
                "actor_cfg.head_cfg.type",
                f"is {type(head).__name__}, which is deterministic, but {type(self).__name__} needs "
                "log-probabilities. Use GaussianHead or TanhGaussianHead.",
            )
        if not cfg.shared_backbone:
            no_effect("detach_actor_feature", because="shared_backbone is False")

    def report_settings(self, config: Cfg, total_steps: int, n_steps: int, world_size: int) -> None:
        is_written, are_hidden = "ignore_dones" in config["agent_cfg"], config["env_cfg"].get("ignore_dones")
        if not self.cfg.ignore_dones:
            if is_written and are_hidden and "dones" not in self.demo_request(self.cfg).fields:
                logger.info(
                    "agent_cfg.ignore_dones has no effect: env_cfg.ignore_dones hides every termination."
                )
        elif not (is_written or are_hidden or "obs_mode" in self.spec.identity):
            logger.info(
                "agent_cfg.ignore_dones is True by default, so values bootstrap through terminations. If "
                "this task can end in failure, as CartPole and Hopper do, set it to False."
            )
