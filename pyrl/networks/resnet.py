"""ResNet trained from scratch, and the ways to pool a feature map that pretrained encoders share with it."""

from typing import Annotated, Literal

import torch
from annotated_types import Interval
from torch import Tensor, nn

from pyrl.config.schema import Cfg, PositiveCount, invalid, key_path
from pyrl.networks.cnn import IMAGE_KEYS
from pyrl.networks.inputs import TensorObs, blank_obs, join, require_width
from pyrl.registry import NETWORKS
from pyrl.spaces import EnvSpec

Pooling = Literal["mean", "keypoints", "tokens"]

_BLOCKS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
_BOTTLENECK_FROM, _EXPANSION = 50, 4
_KEYPOINTS = 32
GROUP_NORM: Cfg = {"type": "GN"}


class PoolFeatures(nn.Module):
    """From maps of shape (B, cameras, channels, H, W) to (B, `num_tokens` * `width`)."""

    grid: Tensor

    def __init__(self, shape: torch.Size, pooling: Pooling, width: int) -> None:
        super().__init__()
        cameras, channels, rows, columns = shape
        self._pooling = pooling
        self.num_tokens = cameras * rows * columns if pooling == "tokens" else 1
        if pooling == "keypoints":
            if rows * columns == 1:
                raise invalid(
                    "pooling",
                    "is 'keypoints', but the feature map has a single place, so they would never move. "
                    "Use larger images, or 'mean'.",
                )
            self.scores = nn.Linear(channels, _KEYPOINTS)
            places = torch.cartesian_prod(torch.linspace(-1, 1, rows), torch.linspace(-1, 1, columns))
            self.register_buffer("grid", places, persistent=False)
        inputs = {"mean": cameras * channels, "keypoints": cameras * 2 * _KEYPOINTS, "tokens": channels}
        self.linear = nn.Linear(inputs[pooling], width)

    def forward(self, maps: Tensor) -> Tensor:
        places = maps.flatten(3).transpose(2, 3).to(self.linear.weight.dtype)
        if self._pooling == "tokens":
            return self.linear(places).flatten(1)
        if self._pooling == "mean":
            return self.linear(places.mean(2).flatten(1))
        # A spatial softmax: where each learned feature is, which a mean would lose.
        return self.linear((self.scores(places).transpose(2, 3).softmax(-1) @ self.grid).flatten(1))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, norm_cfg: Cfg) -> None:
        super().__init__()
        self.outputs = width * _EXPANSION if bottleneck else width
        layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            layers = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.layers = nn.ModuleList(_convolution(*layer, norm_cfg) for layer in layers)
        is_same = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if is_same else _convolution(inputs, self.outputs, 1, stride, norm_cfg)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.layers[0](images)
        for layer in self.layers[1:]:
            hidden = layer(hidden.relu())
        return (hidden + self.shortcut(images)).relu()


@NETWORKS.register_module()
class ResNet(nn.Module):
    """GroupNorm is the default, since BatchNorm's statistics suit neither averaged weights nor RL."""

    REFUSED_KEYS = {"pretrained": "use type='PretrainedEncoder', as in pretrained='microsoft/resnet-18'"}

    def __init__(
        self,
        depth: Literal[10, 18, 34, 50, 101] = 18,
        in_channels: PositiveCount | None = None,
        stem_channels: PositiveCount | None = None,
        base_channels: PositiveCount = 64,
        num_stages: Annotated[int, Interval(ge=1, le=4)] = 4,
        norm_cfg: Cfg = GROUP_NORM,
        pooling: Pooling = "mean",
        out_feature_size: PositiveCount = 128,
        *,
        spec: EnvSpec,
    ) -> None:
        super().__init__()
        if not any(len(spec.obs[key].shape) == 3 for key in IMAGE_KEYS if key in spec.obs):
            raise invalid("type", "is 'ResNet', but no image is observed. Set env_cfg.obs_mode='rgbd'.")
        blank = _images(blank_obs(spec, 2), torch.float32)
        require_width(blank, in_channels or blank.shape[1], key_path("in_channels"), axis=1)
        channels = stem_channels or base_channels
        stem = _convolution(blank.shape[1], channels, 7, 2, norm_cfg)
        self.layers = nn.Sequential(stem, nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        for stage, count in enumerate(_BLOCKS[depth][:num_stages]):
            for number in range(count):
                stride = 2 if stage and not number else 1
                block = Block(channels, base_channels << stage, stride, depth >= _BOTTLENECK_FROM, norm_cfg)
                channels = block.outputs
                self.layers.append(block)
        with torch.no_grad():
            self.pool = PoolFeatures(self.layers.eval()(blank)[:1].shape, pooling, out_feature_size)
        self.num_tokens = self.pool.num_tokens

    def reads(self, key: str) -> bool:
        return key in IMAGE_KEYS

    def forward(self, obs: TensorObs) -> Tensor:
        return self.pool(self.layers(_images(obs, self.pool.linear.weight.dtype))[:, None])


def _images(obs: TensorObs, dtype: torch.dtype) -> Tensor:
    """Colours in [0, 1], then depths."""
    return join([obs[key].to(dtype) / (255 if key == "rgb" else 1) for key in IMAGE_KEYS if key in obs], 1)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int, norm_cfg: Cfg) -> nn.Sequential:
    if dict(norm_cfg) not in [{"type": name} for name in ("GN", "BN", "BN2d")]:
        raise invalid("norm_cfg", f"is {dict(norm_cfg)}, but must be dict(type='GN') or dict(type='BN').")
    groups = outputs // 16 if outputs % 16 == 0 else 1
    norm = nn.GroupNorm(groups, outputs) if norm_cfg["type"] == "GN" else nn.BatchNorm2d(outputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), norm)
