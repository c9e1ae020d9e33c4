"""A point-cloud encoder whose output is places in space."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyrl.config.schema import Positive, PositiveCount, key_path
from pyrl.networks.inputs import POINT_KEYS, TensorObs, point_features, require_width
from pyrl.networks.mlp import LinearMLP
from pyrl.networks.pointnet.pooling import at_own_precision
from pyrl.registry import NETWORKS

# Colours in [0, 1] are centred and spread, so that two shades of one paint are told apart from the start.
_COLOUR_MIDDLE = 0.5
_COLOUR_SCALE = 8.0
# A point that scores this far below the best gets no weight. Its weight and gradients would otherwise be
# denormal numbers, with which Intel processors are five times slower.
_NEGLIGIBLE = -30.0


@NETWORKS.register_module()
class PointKeypoints(nn.Module):
    """Each keypoint is a mean of the cloud's positions, weighted by a softmax over learned scores.

    A keypoint moves exactly as its points do, which PointNet's features only learn to approximate.
    """

    def __init__(
        self,
        feat_dim: PositiveCount,
        num_keypoints: PositiveCount = 32,
        mlp_spec: Sequence[PositiveCount] = (32, 32),
        xyz_scale: Positive = 10.0,
        near: Positive | None = None,
    ) -> None:
        super().__init__()
        self._feat_dim, self._where, self._xyz_scale = feat_dim, key_path("feat_dim"), xyz_scale
        self.scores = LinearMLP([feat_dim, *mlp_spec, num_keypoints], norm_cfg=None)
        self._near = near

    def reads(self, key: str) -> bool:
        return key in POINT_KEYS

    def forward(self, obs: TensorObs) -> Tensor:
        points = point_features(obs, next(self.parameters()).dtype)
        require_width(points, self._feat_dim, self._where)
        if torch.compiler.is_compiling():
            return self._keypoints(points)
        # In 16 bits, a position half a metre away is off by millimetres.
        with at_own_precision(points):
            return self._keypoints(points)

    def _keypoints(self, points: Tensor) -> Tensor:
        xyz = points[..., :3] * self._xyz_scale
        # With the points on the last axis, the softmax and the layers' gradients run along memory.
        scores = torch.cat([xyz.mT, (points[..., 3:].mT - _COLOUR_MIDDLE) * _COLOUR_SCALE], dim=1)
        for layer in self.scores.mlp:
            scores = _on_columns(layer, scores) if isinstance(layer, nn.Linear) else layer(scores)
        below_best = scores - scores.detach().amax(dim=2, keepdim=True)
        weights = functional.threshold(below_best, _NEGLIGIBLE, -math.inf).softmax(dim=2)
        keypoints = (weights @ xyz).flatten(1)
        if self._near is None:
            return keypoints
        return torch.cat([keypoints, (keypoints / (self._xyz_scale * self._near)).tanh()], dim=1)


def _on_columns(layer: nn.Linear, columns: Tensor) -> Tensor:
    return torch.baddbmm(layer.bias[:, None], layer.weight.expand(columns.shape[0], -1, -1), columns)
