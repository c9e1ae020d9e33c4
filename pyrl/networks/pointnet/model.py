"""PointNet: the same layers on every point, then the maximum over the points."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyrl.config.schema import Cfg, Positive, PositiveCount, invalid, key_path
from pyrl.networks.inputs import POINT_KEYS, TensorObs, point_features, require_width
from pyrl.networks.layers import RELU, make_activation, make_norm, needs_bias
from pyrl.networks.mlp import LinearMLP
from pyrl.networks.pointnet.fused import Layer
from pyrl.networks.pointnet.pooling import pool_points
from pyrl.registry import NETWORKS

POINT_NORM: Cfg = {"type": "LN1d", "eps": 1e-6}


class PointLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm_cfg: Cfg | None, act_cfg: Cfg | None) -> None:
        super().__init__()
        norm = make_norm(norm_cfg, outputs)
        self.linear = nn.Linear(inputs, outputs, bias=needs_bias("auto", norm))
        self.norm = nn.Identity() if norm is None else norm
        self.activation = make_activation(act_cfg)

    def forward(self, points: Tensor) -> Tensor:
        return self.activation(self.norm(self.linear(points)))

    @property
    def tunable(self) -> bool:
        """Whether this is the kind of layer that the tuned path computes."""
        affine_layer_norm = isinstance(self.norm, nn.LayerNorm) and self.norm.elementwise_affine
        return affine_layer_norm and isinstance(self.activation, nn.ReLU)


class PointLayers(nn.Sequential):
    """Layers that treat each point alone. `pool` takes (B, points, inputs) to (B, outputs)."""

    def __init__(self, widths: Sequence[int], norm_cfg: Cfg | None, act_cfg: Cfg | None, tuned: bool) -> None:
        super().__init__(*(PointLayer(*pair, norm_cfg, act_cfg) for pair in pairwise(widths)))
        self._inputs = widths[0]
        self.tuned = tuned and all(layer.tunable for layer in self)

    def pool(self, points: Tensor) -> Tensor:
        # A trace records torch's operations only. Only the plain layers name a wrong width.
        if not self.tuned or torch.jit.is_tracing() or points.shape[-1] != self._inputs:
            return self(points).max(dim=1).values
        return pool_points(points, [_unpack(layer) for layer in self])


def _unpack(layer: Any) -> Layer:
    return Layer(layer.linear.weight, layer.norm.weight, layer.norm.bias, layer.norm.eps)


class LearnedTransform(nn.Module):
    """Multiplies every point by a matrix, which a small PointNet predicts from the whole cloud."""

    def __init__(
        self, width: int, mlp_spec: Sequence[int], norm_cfg: Cfg | None, act_cfg: Cfg | None, tuned: bool
    ) -> None:
        super().__init__()
        self.layers = PointLayers([width, *mlp_spec], norm_cfg, act_cfg, tuned)
        halving = [max(1, mlp_spec[-1] >> index) for index in range(len(mlp_spec))]
        self.mlp = LinearMLP([*halving, width * width], norm_cfg, act_cfg)

    def forward(self, points: Tensor) -> Tensor:
        width = points.shape[-1]
        change = self.mlp(self.layers.pool(points)).unflatten(1, (width, width))
        return points + points @ change


@NETWORKS.register_module()
class PointNet(nn.Module):
    def __init__(
        self,
        feat_dim: PositiveCount,
        mlp_spec: Sequence[PositiveCount] = (64, 128, 1024),
        feature_transform: Sequence[Literal[1, 2]] = (1,),
        global_feat: bool = True,
        norm_cfg: Cfg | None = POINT_NORM,
        act_cfg: Cfg | None = RELU,
        tuned: bool = True,
        xyz_scale: Positive = 1.0,
    ) -> None:
        super().__init__()
        if not global_feat:
            raise invalid("global_feat", "is False, but a policy needs one vector a cloud. Set it to True.")
        if len(mlp_spec) < (needed := 2 if 2 in feature_transform else 1):
            raise invalid("mlp_spec", f"is {list(mlp_spec)}, but needs at least {needed} widths.")
        self.feat_dim = feat_dim
        self._xyz_scale = xyz_scale
        self._where = key_path("feat_dim")
        options: Any = (norm_cfg, act_cfg, tuned)
        widths = [feat_dim, *mlp_spec]
        self.xyz_transform = LearnedTransform(3, mlp_spec, *options) if 1 in feature_transform else None
        self.early_layers: nn.Module | None = None
        self.feature_transform: nn.Module | None = None
        if 2 in feature_transform:
            self.early_layers = PointLayers(widths[:2], *options)
            self.feature_transform = LearnedTransform(widths[1], mlp_spec, *options)
            widths = widths[1:]
        self.layers = PointLayers(widths, *options)

    def reads(self, key: str) -> bool:
        return key in POINT_KEYS

    def forward(self, obs: TensorObs) -> Tensor:
        if self._xyz_scale != 1 and "xyz" in obs:
            obs = {**obs, "xyz": obs["xyz"] * self._xyz_scale}
        points = point_features(obs, next(self.layers.parameters()).dtype)
        require_width(points, self.feat_dim, self._where)
        if self.xyz_transform is not None:
            points = torch.cat([self.xyz_transform(points[..., :3]), points[..., 3:]], dim=-1)
        if self.early_layers is not None and self.feature_transform is not None:
            points = self.feature_transform(self.early_layers(points))
        return self.layers.pool(points)
