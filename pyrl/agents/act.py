"""ACT, action chunking with transformers (Zhao et al., 2023): a conditional VAE over chunks of actions."""

from typing import Any

import torch
from pydantic import model_validator
from torch import Tensor, nn

from pyrl.agents.common.chunked import ChunkedImitation, Steps
from pyrl.agents.common.gradients import Terms
from pyrl.config.schema import Cfg, Fraction, NonNegative, PositiveCount, invalid
from pyrl.networks.obs_encoder import ObsEncoder
from pyrl.networks.point_sets import Attention, AttentionConfig
from pyrl.policies.chunked import ChunkModel
from pyrl.registry import AGENTS


class Layer(nn.Module):
    """Self-attention, then in a decoder attention to the memory, then an MLP. Each is normalised first."""

    def __init__(self, cfg: "ACT.Config", decodes: bool) -> None:
        super().__init__()
        width, inner = cfg.width, cfg.feedforward_size
        heads = AttentionConfig(
            embed_dim=width, num_heads=cfg.num_heads, latent_dim=width // cfg.num_heads, dropout=cfg.dropout
        )
        self.attention, self.recall = Attention(heads), Attention(heads) if decodes else None
        self.mlp = nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + decodes))
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(self, tokens: Tensor, memory: Tensor | None) -> Tensor:
        normed = self.norms[0](tokens)
        tokens = tokens + self.dropout(self.attention(normed, normed))
        if self.recall is not None:
            tokens = tokens + self.dropout(self.recall(self.norms[2](tokens), memory))
        return tokens + self.dropout(self.mlp(self.norms[1](tokens)))


class Stack(nn.Module):
    """Layers on `count` tokens, each with a learned position."""

    def __init__(self, cfg: "ACT.Config", count: int, depth: int, decodes: bool = False) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(count, cfg.width) * (1 if decodes else 0.1))
        self.layers = nn.ModuleList(Layer(cfg, decodes) for _ in range(depth))
        self.norm = nn.LayerNorm(cfg.width)

    def forward(self, tokens: Tensor, memory: Tensor | None = None) -> Tensor:
        tokens = tokens + self.positions
        for layer in self.layers:
            tokens = layer(tokens, memory)
        return self.norm(tokens)


class ChunkVAE(ChunkModel):
    def __init__(self, cfg: "ACT.Config", encoder: ObsEncoder, action_size: int) -> None:
        super().__init__()
        self._parts, self._kl_weight, self._latent_size = encoder.tokens, cfg.kl_weight, cfg.latent_size
        self._has_state = bool(encoder.vector_keys)
        self.embed_parts = nn.ModuleList(nn.Linear(width, cfg.width) for _, width in self._parts)
        self.embed_latent = nn.Linear(cfg.latent_size, cfg.width)
        tokens = cfg.obs_steps * sum(count for count, _ in self._parts)
        self.encoder = Stack(cfg, 1 + tokens, cfg.encoder_layers)
        self.decoder = Stack(cfg, cfg.action_steps, cfg.decoder_layers, decodes=True)
        self.to_actions = nn.Linear(cfg.width, action_size)
        # These infer the latent from the state and the demonstrated chunk, in training only.
        self.embed_actions = nn.Linear(action_size, cfg.width)
        self.inference = Stack(cfg, 1 + self._has_state + cfg.action_steps, cfg.encoder_layers)
        self.to_latent = nn.Linear(cfg.width, 2 * cfg.latent_size)

    def loss(self, features: Tensor, chunks: Tensor) -> tuple[Tensor, Terms]:
        tokens = self._tokens(features)
        # The last token is that of the newest state.
        given = [
            torch.zeros_like(tokens[:, :1]),
            *[tokens[:, -1:]] * self._has_state,
            self.embed_actions(chunks),
        ]
        mean, log_variance = self.to_latent(self.inference(torch.cat(given, 1))[:, 0]).float().chunk(2, dim=1)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        error = (self._decode(tokens, latent) - chunks).abs().mean()
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return error + self._kl_weight * kl, {"abs_err": error, "kl": kl}

    def predict(self, features: Tensor, plan: Tensor | None) -> Tensor:
        latent = features.new_zeros(features.shape[0], self._latent_size)
        return self._decode(self._tokens(features), torch.randn_like(latent) if plan is None else latent)

    def _tokens(self, features: Tensor) -> Tensor:
        parts = features.split([count * width for count, width in self._parts], dim=2)
        cut = zip(self.embed_parts, parts, self._parts, strict=True)
        return torch.cat([embed(part.unflatten(2, shape)).flatten(1, 2) for embed, part, shape in cut], dim=1)

    def _decode(self, tokens: Tensor, latent: Tensor) -> Tensor:
        memory = self.encoder(torch.cat([self.embed_latent(latent)[:, None], tokens], dim=1))
        return self.to_actions(self.decoder(torch.zeros_like(memory[:, :1]), memory))


@AGENTS.register_module()
class ACT(ChunkedImitation):
    class Config(ChunkedImitation.Config):
        action_steps: Steps = 30
        temporal_ensemble: NonNegative | None = 0.01
        optim_cfg: Cfg = {"type": "AdamW", "lr": 1e-4, "weight_decay": 1e-4}
        batch_size: PositiveCount = 256
        width: PositiveCount = 256
        feedforward_size: PositiveCount = 512
        num_heads: PositiveCount = 4
        encoder_layers: PositiveCount = 2
        decoder_layers: PositiveCount = 4
        dropout: Fraction = 0.1
        latent_size: PositiveCount = 32
        kl_weight: NonNegative = 10.0

        @model_validator(mode="after")
        def _check_heads(self) -> Any:
            if self.width % self.num_heads:
                raise invalid(
                    "width", f"is {self.width}, but must be a multiple of num_heads, {self.num_heads}."
                )
            return self

    prefix = "act"
    console_metrics = {"act/abs_err": "scaled error", "act/kl": "KL"}

    @classmethod
    def build_model(cls, cfg: Config, encoder: ObsEncoder, action_size: int) -> ChunkModel:
        return ChunkVAE(cfg, encoder, action_size)
