"""A point-cloud encoder whose output is places in space."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyrl.config.schema import Positive, PositiveCount, key_path
from pyrl.networks.inputs import POINT_KEYS, TensorObs, point_features, require_width
from pyrl.networks.mlp import LinearMLP
from pyrl.registry import NETWORKS

# Colours in [0, 1] are centred and spread, so that two shades of one paint are told apart from the start.
_COLOUR_MIDDLE = 0.5
_COLOUR_SCALE = 8.0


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
    ) -> None:
        super().__init__()
        self._feat_dim, self._where, self._xyz_scale = feat_dim, key_path("feat_dim"), xyz_scale
        self.scores = LinearMLP([feat_dim, *mlp_spec, num_keypoints], norm_cfg=None)

    def reads(self, key: str) -> bool:
        return key in POINT_KEYS

    def forward(self, obs: TensorObs) -> Tensor:
        points = point_features(obs, next(self.parameters()).dtype)
        require_width(points, self._feat_dim, self._where)
        xyz = points[..., :3] * self._xyz_scale
        scores = self.scores(torch.cat([xyz, (points[..., 3:] - _COLOUR_MIDDLE) * _COLOUR_SCALE], dim=-1))
        return (scores.transpose(1, 2).softmax(dim=-1) @ xyz).flatten(1)
