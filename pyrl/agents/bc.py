"""Behaviour cloning."""

from collections.abc import Mapping
from typing import Any

from pyrl.agents.base import AgentContext, Experience, Metrics
from pyrl.agents.imitation import Imitation, LossType
from pyrl.agents.learner import Learner, Precision
from pyrl.config.schema import Cfg, Positive, PositiveCount, invalid
from pyrl.registry import AGENTS


@AGENTS.register_module()
class BC(Learner):
    regime = "offline"
    needs_demos = True

    def __init__(
        self,
        context: AgentContext,
        actor_cfg: Cfg,
        batch_size: PositiveCount = 128,
        loss_type: LossType = "mse_loss",
        max_grad_norm: Positive | None = None,
        obs_norm: bool = False,
        micro_batch_size: PositiveCount | None = None,
        lr_schedule: Cfg | None = None,
        precision: Precision = "float32",
        compile: bool = False,
        freeze_normalizer: bool | None = None,
    ) -> None:
        super().__init__(
            context, actor_cfg, obs_norm, micro_batch_size, lr_schedule, precision, compile, freeze_normalizer
        )
        actor = self.policy.actor
        if lr_schedule is not None and actor.lr_scheduler_cfg is not None:
            raise invalid(
                "lr_schedule", "and actor_cfg.lr_scheduler_cfg both set the learning rate. Keep one."
            )
        optimizer = self._add_optimizer("actor", actor, scheduler_cfg=actor.lr_scheduler_cfg)
        self._start()
        self.imitation = Imitation(self, optimizer, batch_size, loss_type, max_grad_norm, "bc")

    def update(self, experience: Experience) -> Metrics:
        demos = self._demos_of(experience)
        if not self._normalizer_frozen:
            self.imitation.fit_normalizer(demos)
            self._normalizer_frozen = True
        self.follow_lr_schedule(experience.progress)
        metrics = self.imitation.step(demos)
        self.updates += 1
        return metrics

    def begin_new_run(self) -> None:
        super().begin_new_run()
        self._normalizer_frozen = not self._updates_normalizer

    def _load_progress(self, state: Mapping[str, Any]) -> None:
        self._normalizer_frozen = self.updates > 0
