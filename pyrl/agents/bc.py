"""Behaviour cloning."""

from torch import Tensor

from pyrl.agents.base import Algorithm, Context
from pyrl.agents.common.cloning import Imitation, LossType
from pyrl.agents.common.gradients import Metrics
from pyrl.agents.common.obs_augmentation import changes_images
from pyrl.config.schema import Cfg, PositiveCount, invalid
from pyrl.data.batch import Batch, Sampler
from pyrl.networks.pretrained import PretrainedEncoder
from pyrl.registry import AGENTS


@AGENTS.register_module()
class BC(Algorithm):
    class Config(Algorithm.Config):
        actor_cfg: Cfg
        batch_size: PositiveCount = 128
        loss_type: LossType = "mse_loss"

    runner = "offline"
    console_metrics = {"bc/abs_err": "action error"}

    def __init__(self, cfg: Config, context: Context) -> None:
        super().__init__(cfg, context)
        actor = self.policy.actor
        if cfg.lr_schedule is not None and actor.lr_scheduler_cfg is not None:
            raise invalid(
                "lr_schedule", "and actor_cfg.lr_scheduler_cfg both set the learning rate. Keep one."
            )
        optimizer = self.add_optimizer("actor", actor, scheduler_cfg=actor.lr_scheduler_cfg)
        self._imitation = Imitation(self, optimizer, cfg, "bc")

    def frozen_encoders(self) -> list[PretrainedEncoder]:
        encoder = self.policy.actor.encoder
        is_frozen = isinstance(encoder, PretrainedEncoder) and encoder.frozen
        if not is_frozen or encoder.source not in self.spec.obs or changes_images(self.cfg.obs_aug):
            return []
        return [encoder]

    def held_out_loss(self, batch: Batch) -> Tensor:
        return self._imitation.loss(batch)[0]

    def update(self, data: None, demos: Sampler, progress: float) -> Metrics:
        return self._imitation.step(demos)
