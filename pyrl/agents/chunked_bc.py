"""Behaviour cloning of action chunks, in one pass or in two (Pan et al., "Much Ado About Noising")."""

from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from pyrl.agents.common.chunked import ChunkedImitation
from pyrl.agents.common.gradients import Terms
from pyrl.config.schema import PositiveCount
from pyrl.networks.matmul import Linear
from pyrl.networks.obs_encoder import ObsEncoder
from pyrl.policies.chunked import ChunkModel
from pyrl.registry import AGENTS

# The time that the second pass is told. It trains on the true chunk plus noise of deviation 1 - t.
_SECOND_TIME = 0.9


class ChunkRegression(ChunkModel):
    def __init__(self, cfg: "ChunkedBC.Config", feature_width: int, action_size: int) -> None:
        super().__init__()
        self._shape, self._two_pass = (cfg.action_steps, action_size), cfg.two_pass
        self._power = 1 if cfg.loss_type == "l1_loss" else 2
        outputs = cfg.action_steps * action_size
        widths = [cfg.obs_steps * feature_width + cfg.two_pass * (outputs + 1), *cfg.hidden_sizes]
        hidden = (layer for pair in pairwise(widths) for layer in (Linear(*pair), nn.SiLU()))
        self.mlp = nn.Sequential(*hidden, nn.Linear(widths[-1], outputs))

    def forward(self, features: Tensor, guess: Tensor | None = None) -> Tensor:
        inputs = features.flatten(1)
        if self._two_pass:
            time = torch.full_like(inputs[:, :1], 0 if guess is None else _SECOND_TIME)
            guess = inputs.new_zeros(inputs.shape[0], *self._shape) if guess is None else guess
            inputs = torch.cat([inputs, guess.flatten(1), time], dim=1)
        return self.mlp(inputs).unflatten(1, self._shape).to(features.dtype)

    def loss(self, features: Tensor, chunks: Tensor) -> tuple[Tensor, Terms]:
        errors = (self(features) - chunks).abs()
        terms = {"abs_err": errors.mean()}
        if not self._two_pass:
            return errors.pow(self._power).mean(), terms
        spread = 1 - _SECOND_TIME
        second = (self(features, chunks + spread * torch.randn_like(chunks)) - chunks).abs()
        return ((errors / _SECOND_TIME) ** self._power + (second / spread) ** self._power).mean(), terms

    def predict(self, features: Tensor, plan: Tensor | None) -> Tensor:
        return self(features, self(features)) if self._two_pass else self(features)


@AGENTS.register_module()
class ChunkedBC(ChunkedImitation):
    class Config(ChunkedImitation.Config):
        hidden_sizes: list[PositiveCount] = [256, 256, 256]
        loss_type: Literal["l1_loss", "mse_loss"] = "l1_loss"
        two_pass: bool = False

    prefix = "chunked_bc"
    console_metrics = {"chunked_bc/abs_err": "scaled error"}

    @classmethod
    def build_model(cls, cfg: Config, encoder: ObsEncoder, action_size: int) -> ChunkModel:
        return ChunkRegression(cfg, encoder.width, action_size)
