"""ManiSkill2-Learn's `ConvMLP` and `TransformerEncoder`, as layers on a set of points or tokens."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyrl.config.schema import Cfg, Fraction, PositiveCount, Section, invalid, key_path
from pyrl.networks import layers
from pyrl.networks.inputs import POINT_KEYS, TensorObs, point_features, require_width
from pyrl.networks.mlp import LAYER_NORM, LinearMLP
from pyrl.registry import NETWORKS, build
from pyrl.spaces import EnvSpec


@NETWORKS.register_module()
class ConvMLP(nn.Module):
    """The same MLP on each column of (B, channels, N). Of a cloud, it gives the maximum over the points."""

    REFUSED_KEYS = LinearMLP.REFUSED_KEYS

    def __init__(
        self,
        mlp_spec: Sequence[PositiveCount],
        norm_cfg: Cfg | None = LAYER_NORM,
        act_cfg: Cfg | None = layers.RELU,
        bias: bool | Literal["auto"] = "auto",
        inactivated_output: bool = True,
        linear_init_cfg: Cfg | None = None,
        norm_init_cfg: Cfg | None = None,
        *,
        spec: EnvSpec,
    ) -> None:
        super().__init__()
        self._is_cloud = "xyz" in spec.obs
        self.mlp = LinearMLP(
            mlp_spec, norm_cfg, act_cfg, bias, inactivated_output, False, linear_init_cfg, norm_init_cfg
        )

    def reads(self, key: str) -> bool:
        return key in POINT_KEYS or not self._is_cloud

    def forward(self, inputs: Tensor | TensorObs) -> Tensor:
        if isinstance(inputs, Tensor):
            return self.mlp(inputs.transpose(1, -1)).transpose(1, -1)
        if not self._is_cloud:
            return self.mlp(inputs)
        return self.mlp(point_features(inputs, next(self.parameters()).dtype)).amax(dim=1)


class AttentionConfig(Section):
    type: Literal["MultiHeadSelfAttention", "AttentionPooling"] = "MultiHeadSelfAttention"
    embed_dim: PositiveCount
    num_heads: PositiveCount = 4
    # The width of each head.
    latent_dim: PositiveCount = 32
    dropout: Fraction | None = None


class BlockConfig(Section):
    attention_cfg: AttentionConfig
    mlp_cfg: Cfg
    dropout: Fraction | None = None


class Attention(nn.Module):
    def __init__(self, cfg: AttentionConfig) -> None:
        super().__init__()
        inner, self._heads, self._dropout = cfg.num_heads * cfg.latent_dim, cfg.num_heads, cfg.dropout or 0.0
        self.query, self.key, self.value = (nn.Linear(cfg.embed_dim, inner) for _ in range(3))
        self.output = nn.Linear(inner, cfg.embed_dim)

    def forward(self, askers: Tensor, tokens: Tensor) -> Tensor:
        parts = (self.query(askers), self.key(tokens), self.value(tokens))
        query, key, value = (part.unflatten(2, (self._heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self._dropout * self.training
        )
        return self.output(mixed.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    def __init__(self, cfg: BlockConfig, spec: EnvSpec) -> None:
        super().__init__()
        self.attention = Attention(cfg.attention_cfg)
        self.mlp = build(NETWORKS, cfg.mlp_cfg, "block_cfg.mlp_cfg", spec=spec)
        self.norms = nn.ModuleList(nn.LayerNorm(cfg.attention_cfg.embed_dim) for _ in range(2))
        self.dropout = nn.Dropout(cfg.dropout or 0.0)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.norms[0](tokens + self.dropout(self.attention(tokens, tokens)))
        return self.norms[1](tokens + self.dropout(self.mlp(tokens)))


@NETWORKS.register_module()
class TransformerEncoder(nn.Module):
    """Self-attention among a cloud's points, or the rows of (B, N, embed_dim), pooled to one vector."""

    def __init__(
        self,
        block_cfg: BlockConfig,
        pooling_cfg: AttentionConfig | None = None,
        mlp_cfg: Cfg | None = None,
        num_blocks: PositiveCount = 6,
        with_task_embedding: bool = True,
        *,
        spec: EnvSpec,
    ) -> None:
        super().__init__()
        width, self._where = block_cfg.attention_cfg.embed_dim, key_path("block_cfg.attention_cfg.embed_dim")
        if pooling_cfg is not None and pooling_cfg.embed_dim != width:
            raise invalid("pooling_cfg.embed_dim", f"is {pooling_cfg.embed_dim}, but the blocks' is {width}.")
        channels = sum(spec.obs[key].shape[-1] for key in POINT_KEYS if key in spec.obs)
        self.embedding = nn.Linear(channels, width) if "xyz" in spec.obs else None
        self.blocks = nn.Sequential(*(TransformerBlock(block_cfg, spec) for _ in range(num_blocks)))
        # A token of its own that gathers the result. Without one, the mean of the tokens asks.
        self.task = nn.Parameter(torch.randn(1, 1, width) / math.sqrt(width)) if with_task_embedding else None
        self.pooling = None if pooling_cfg is None else Attention(pooling_cfg)
        self.mlp = nn.Identity() if mlp_cfg is None else build(NETWORKS, mlp_cfg, "mlp_cfg", spec=spec)

    def reads(self, key: str) -> bool:
        return key in POINT_KEYS

    def forward(self, inputs: Tensor | TensorObs) -> Tensor:
        if not isinstance(inputs, Tensor):
            points = point_features(inputs, next(self.parameters()).dtype)
            inputs = points if self.embedding is None else self.embedding(points)
        require_width(inputs, self.blocks[0].norms[0].normalized_shape[0], self._where)  # type: ignore[index, union-attr]
        if self.task is not None:
            inputs = torch.cat([self.task.expand(inputs.shape[0], -1, -1), inputs], dim=1)
        tokens = self.blocks(inputs)
        summary = tokens.mean(1, keepdim=True) if self.task is None else tokens[:, :1]
        return self.mlp((summary if self.pooling is None else self.pooling(summary, tokens))[:, 0])
