"""Convolutional encoders for colour and depth images."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyrl.config.schema import PositiveCount, invalid, key_path
from pyrl.errors import InputError
from pyrl.networks.inputs import TensorObs, entry, join, require_width
from pyrl.networks.matmul import Linear
from pyrl.registry import NETWORKS

IMAGE_KEYS = ("rgb", "depth")

ImageSize = tuple[PositiveCount, PositiveCount]


class ImageEncoder(nn.Module):
    """Convolutions, then `fc` with a ReLU, then `final` if `out_channel` is set."""

    fc: nn.Linear

    def __init__(self, in_channel: int, image_size: tuple[int, int], smallest_side: int) -> None:
        super().__init__()
        if min(image_size) < smallest_side:
            raise invalid(
                "image_size",
                f"is {list(image_size)}, but {type(self).__name__} needs at least {smallest_side} pixels a "
                "side. Use larger images.",
            )
        self.in_channel = in_channel
        self.image_size = tuple(image_size)
        self._where = key_path("in_channel"), key_path("image_size")

    def add_output_layers(self, width: int, out_feature_size: int, out_channel: int | None) -> None:
        self.fc = Linear(width, out_feature_size)
        self.final = nn.Identity() if out_channel is None else nn.Linear(out_feature_size, out_channel)

    def convolve(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def reads(self, key: str) -> bool:
        return key in IMAGE_KEYS

    def forward(self, obs: TensorObs) -> Tensor:
        return self.final(self.fc(self.convolve(self._images(obs)).relu().flatten(1)).relu())

    def _images(self, obs: TensorObs) -> Tensor:
        """Colours in [0, 1], then depths in metres."""
        dtype = self.fc.weight.dtype
        parts = [obs["depth"].to(dtype)] if "depth" in obs else []
        if "rgb" in obs or not parts:
            parts.insert(0, entry(obs, "rgb", type(self).__name__).to(dtype) / 255)
        if parts[0].shape[2:] != self.image_size:
            raise InputError(
                f"{self._where[1]} is {list(self.image_size)}, but an image has shape "
                f"{tuple(parts[0].shape[1:])}. Images are (channels, height, width); use 'image_size'."
            )
        images = join(parts, dim=1)
        require_width(images, self.in_channel, self._where[0], axis=1)
        # Both oneDNN and cuDNN convolve and pool fastest in this layout.
        return images.contiguous(memory_format=torch.channels_last)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.inner = nn.Conv2d(channels, channels, 3, padding=1)
        self.outer = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.outer(self.inner(images.relu()).relu_())


@NETWORKS.register_module()
class IMPALA(ImageEncoder):
    """A stem that takes 4x4 patches, then three stages that each halve the image."""

    CHANNELS = 64
    PATCH = 4
    STAGES = 3

    def __init__(
        self,
        in_channel: PositiveCount,
        image_size: ImageSize,
        out_feature_size: PositiveCount = 256,
        out_channel: PositiveCount | None = None,
    ) -> None:
        super().__init__(in_channel, image_size, smallest_side=self.PATCH)
        channels, stages = self.CHANNELS, range(self.STAGES)
        self.stem = nn.Conv2d(in_channel, channels, self.PATCH, stride=self.PATCH)
        # Grouped by role and not by stage, which is the order of ManiSkill2-Learn's optimizer state.
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in stages)
        self.first_blocks = nn.ModuleList(ResidualBlock(channels) for _ in stages)
        self.second_blocks = nn.ModuleList(ResidualBlock(channels) for _ in stages)
        pixels = math.prod(math.ceil(side // self.PATCH / 2**self.STAGES) for side in image_size)
        self.add_output_layers(channels * pixels, out_feature_size, out_channel)

    def convolve(self, images: Tensor) -> Tensor:
        images = self.stem(images)
        for conv, first, second in zip(self.convs, self.first_blocks, self.second_blocks, strict=True):
            images = second(first(functional.max_pool2d(conv(images), 3, stride=2, padding=1)))
        return images


@NETWORKS.register_module()
class NatureCNN(ImageEncoder):
    """The three convolutions of DQN."""

    # Channels, kernel and stride.
    LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))

    def __init__(
        self,
        in_channel: PositiveCount,
        image_size: ImageSize,
        out_feature_size: PositiveCount = 512,
        out_channel: PositiveCount | None = None,
    ) -> None:
        super().__init__(in_channel, image_size, smallest_side=32)
        self.convs = nn.ModuleList()
        # The layers need 36 pixels a side, and data sets often have 32.
        sides = [max(side, 36) for side in image_size]
        self._padding = (0, sides[1] - image_size[1], 0, sides[0] - image_size[0])
        channels = in_channel
        for outputs, kernel, stride in self.LAYERS:
            self.convs.append(nn.Conv2d(channels, outputs, kernel, stride))
            channels, sides = outputs, [(side - kernel) // stride + 1 for side in sides]
        self.add_output_layers(channels * math.prod(sides), out_feature_size, out_channel)

    def convolve(self, images: Tensor) -> Tensor:
        if any(self._padding):
            images = functional.pad(images, self._padding)
        for conv in self.convs:
            images = conv(images).relu_()
        return images
