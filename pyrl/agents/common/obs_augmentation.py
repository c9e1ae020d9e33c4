"""`agent_cfg.obs_aug`: disturbs the images and clouds of each sampled batch, on the learner's device."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrl.config.schema import Count, Fraction, NonNegative, Section, no_effect
from pyrl.data.batch import Batch, TensorObs
from pyrl.networks.inputs import POINT_KEYS
from pyrl.spaces import EnvSpec, channel_axis, is_image


class ObsAugmentation(Section):
    """A sample's history, and its stacked colours and depths, are shifted and tinted alike."""

    shift: Count = 0
    colour: Fraction = 0.0
    grey: Fraction = 0.0
    jitter: NonNegative = 0.0
    dropout: Fraction = 0.0

    def report_idle_keys(self, spec: EnvSpec) -> None:
        has_images, has_cloud = any(is_image(*entry) for entry in spec.obs.items()), "xyz" in spec.obs
        applies = {"shift": has_images, "jitter": has_cloud, "dropout": has_cloud}
        idle = [key for key, value in self if value and not applies.get(key, has_images or has_cloud)]
        no_effect(*(f"obs_aug.{key}" for key in idle), because="the observation has nothing of that kind")

    def __call__(self, obs: TensorObs, spec: EnvSpec) -> TensorObs:
        if "xyz" in obs:
            return obs | self._cloud(obs)
        changed, some = dict(obs), next(iter(obs.values()))
        stacked = self._offsets(some)
        for key, entry in spec.obs.items():
            if key in obs and is_image(key, entry):
                images, axis = obs[key], channel_axis(entry.shape)
                if self.shift:
                    offsets = stacked if key in ("rgb", "depth", "segs") else self._offsets(some)
                    images = _shifted(images, offsets, -3 if axis == -1 else -2)
                if axis is not None and entry.dtype == "uint8" and entry.shape[axis] % 3 == 0:
                    images = self._tinted(images.movedim(axis, -1)).movedim(-1, axis)
                changed[key] = images
        return changed

    def _cloud(self, obs: TensorObs) -> TensorObs:
        points = {key: obs[key] for key in POINT_KEYS if key in obs}
        if self.dropout:
            # A dropped point becomes a copy of the last kept one. That keeps the shape, and shifts no mean.
            is_kept = torch.rand_like(obs["xyz"][..., :1]) >= self.dropout
            rows = torch.arange(is_kept.shape[-2], device=is_kept.device)[:, None]
            rows = (rows * is_kept).cummax(dim=-2).values
            points = {key: value.gather(-2, rows.expand_as(value)) for key, value in points.items()}
        if self.jitter:
            points["xyz"] = points["xyz"] + self.jitter * torch.randn_like(points["xyz"])
        if "rgb" in points:
            points["rgb"] = self._tinted(points["rgb"])
        return points

    def _offsets(self, like: Tensor) -> Tensor:
        return torch.randint(-self.shift, self.shift + 1, (2, len(like)), device=like.device)

    def _tinted(self, colours: Tensor) -> Tensor:
        """Bytes with the channels last: a random saturation and brightness, and a weaker tint."""
        if not (self.colour or self.grey):
            return colours
        count, device = len(colours), colours.device
        draws = 2 * torch.rand(count, 1, 5, device=device) - 1
        saturation = (1 + self.colour * draws[..., :1]) * (
            torch.rand(count, 1, 1, device=device) >= self.grey
        )
        gains = (1 + self.colour * draws[..., 1:2]) * (1 + self.colour / 2 * draws[..., 2:])
        mixing = (saturation * torch.eye(3, device=device) + (1 - saturation) / 3) * gains
        mixed = colours.reshape(count, -1, 3).float() @ mixing
        return mixed.round_().clamp_(0, 255).to(colours.dtype).view(colours.shape)


def changes_images(augmentation: ObsAugmentation | None) -> bool:
    return bool(augmentation and (augmentation.shift or augmentation.colour or augmentation.grey))


def _shifted(images: Tensor, offsets: Tensor, rows_axis: int) -> Tensor:
    """By whole pixels. The edge is repeated."""
    for axis, own in zip((rows_axis, rows_axis + 1), offsets, strict=True):
        size, shape = images.shape[axis], [len(images)] + [1] * (images.ndim - 1)
        shape[axis] = size
        sources = (torch.arange(size, device=images.device) + own[:, None]).clamp_(0, size - 1)
        images = images.gather(axis, sources.view(shape).expand_as(images))
    return images


class Augmented:
    """Stands in for a stream of demonstrations or a replay buffer."""

    def __init__(self, source: Any, augmentation: ObsAugmentation, spec: EnvSpec) -> None:
        self._source, self._augment, self._spec = source, augmentation, spec

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self._source)

    def sample(self, count: int) -> Batch:
        batch = self._source.sample(count)
        following = batch.next_obs and self._augment(batch.next_obs, self._spec)
        return replace(batch, obs=self._augment(batch.obs, self._spec), next_obs=following)
