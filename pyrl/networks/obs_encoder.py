"""Any observation as one vector: its clouds and images through encoders, and the rest standardised."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pyrl.config.schema import Cfg, invalid, no_effect
from pyrl.errors import suggest
from pyrl.networks.inputs import POINT_KEYS, TensorObs, as_vectors, blank_obs, channels_first, keys_read
from pyrl.networks.pretrained import PretrainedEncoder
from pyrl.networks.running_stats import OBS_CLIP
from pyrl.registry import NETWORKS, build
from pyrl.spaces import ArraySpec, EnvSpec, describe_obs, is_image, vector_keys

# In decimetres, positions are about as large as colours.
_POINTNET = {"type": "PointNet", "mlp_spec": [32, 64, 128], "feature_transform": [], "xyz_scale": 10}
_RESNET = {"type": "ResNet", "depth": 10, "base_channels": 16, "pooling": "keypoints"}

# The minimum, maximum, mean and deviation of each column.
Stats = tuple[Tensor, Tensor, Tensor, Tensor]


class Scaler(nn.Module):
    """Maps each column to mean 0 and deviation 1, or to [-1, 1], by the statistics of a data set."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, parts: Sequence[Stats], to_range: bool, least: float) -> None:
        """`least` keeps a column that hardly varies from being blown up to noise."""
        low, high, mean, std = (torch.cat([x.flatten() for x in each]) for each in zip(*parts, strict=True))
        self.centre.copy_((high + low) / 2 if to_range else mean)
        self.scale.copy_(((high - low) / 2 if to_range else std).clamp(min=least))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale

    def undo(self, values: Tensor) -> Tensor:
        return values.to(self.scale.dtype) * self.scale + self.centre


class ObsEncoder(nn.Module):
    """A cloud, ManiSkill's stacked images, and each other camera get an encoder, or one of each listed."""

    def __init__(
        self, spec: EnvSpec, visual_nn_cfg: Cfg | Sequence[Cfg] | None, keys: Sequence[str] | None
    ) -> None:
        super().__init__()
        for key in keys or ():
            if key not in spec.obs:
                raise invalid("obs_keys", f"names {key!r}, which is not observed. {suggest(key, spec.obs)}")
        offered = {key: spec.obs[key] for key in sorted(keys or spec.obs)}
        self.vector_keys = vector_keys(offered)
        self.scaler = Scaler(sum(math.prod(offered[key].shape) for key in self.vector_keys))
        self.encoders: Any = nn.ModuleList()
        # For each encoder, the entries that it gets, by the names that it knows.
        self._views: list[dict[str, str]] = []
        for view in _visual_views(offered):
            self._add_encoders(view, spec, visual_nn_cfg)
        if not self._views:
            no_effect("visual_nn_cfg", because="no image or cloud is observed")
        used = {*self.vector_keys, *(key for view in self._views for key in view.values())}
        if unread := [key for key in keys or () if key not in used]:
            raise invalid("obs_keys", f"names {unread[0]!r}, which no encoder reads. Remove it.")
        if not used:
            raise invalid("obs_keys", "leaves nothing to observe. Check it, and env_cfg.obs_mode.")
        self.inputs = {key: entry for key, entry in spec.obs.items() if key in used}
        with torch.no_grad():
            widths = [part.shape[1] for part in self.eval()._parts(blank_obs(spec, 2))]
        counts = [getattr(encoder, "num_tokens", 1) for encoder in self.encoders] + [1]
        # How a transformer is to cut each part of the features: into so many tokens, of such a width.
        self.tokens = [(count, width // count) for count, width in zip(counts, widths, strict=False)]
        self.width = sum(widths)

    def fit(self, statistics: Mapping[str, Stats], least_std: float) -> None:
        if self.vector_keys:
            self.scaler.fit([statistics[key] for key in self.vector_keys], False, least_std)

    def frozen_encoders(self) -> list[PretrainedEncoder]:
        """Those whose images nothing else reads."""
        return [
            encoder
            for encoder, view in zip(self.encoders, self._views, strict=True)
            if isinstance(encoder, PretrainedEncoder)
            and encoder.frozen
            and sum(encoder.source in other.values() for other in self._views) == 1
        ]

    def forward(self, obs: TensorObs) -> Tensor:
        return torch.cat(self._parts(obs), dim=1)

    def _parts(self, obs: TensorObs) -> list[Tensor]:
        dtype = self.scaler.scale.dtype
        parts = [
            encoder(obs if isinstance(encoder, PretrainedEncoder) else _seen(obs, view)).to(dtype)
            for encoder, view in zip(self.encoders, self._views, strict=True)
        ]
        if self.vector_keys:
            vectors = torch.cat([as_vectors(obs[key]).to(dtype) for key in self.vector_keys], dim=1)
            parts.append(self.scaler(vectors).clamp(-OBS_CLIP, OBS_CLIP))
        return parts

    def _add_encoders(self, view: dict[str, str], spec: EnvSpec, cfg: Cfg | Sequence[Cfg] | None) -> None:
        seen = _seen(blank_obs(spec, 1), view)
        own = replace(spec, obs=describe_obs({name: value[0].numpy() for name, value in seen.items()}))
        if cfg is None and "xyz" in view:
            cfg = _POINTNET | {"feat_dim": sum(entry.shape[-1] for entry in own.obs.values())}
        elif cfg is None:
            # The stem quarters an image, and each further stage halves it. Keypoints need some places left.
            side = min(next(iter(own.obs.values())).shape[1:])
            cfg = _RESNET | {"num_stages": 1 + (side >= 32) + (side >= 64)}
        listed = [cfg] if isinstance(cfg, Mapping) else cfg
        for number, each in enumerate(listed):
            key = "visual_nn_cfg" if len(listed) == 1 else f"visual_nn_cfg.{number}"
            self.encoders.append(encoder := build(NETWORKS, each, key, spec=own))
            self._views.append({name: view[name] for name in sorted(keys_read(encoder, view))})
            if not self._views[-1]:
                raise invalid(
                    f"{key}.type",
                    f"is {each['type']!r}, which cannot read {', '.join(view.values())}. Choose an encoder "
                    "that suits the observation, or leave that out with obs_keys.",
                )
            if isinstance(encoder, PretrainedEncoder):
                encoder.source = view["rgb"]


def _visual_views(offered: Mapping[str, ArraySpec]) -> list[dict[str, str]]:
    if "xyz" in offered:
        return [{key: key for key in POINT_KEYS if key in offered}]
    # The ids of a segmentation change from scene to scene.
    images = [key for key, entry in offered.items() if is_image(key, entry) and key != "segs"]
    stacked = {key: key for key in images if key in ("rgb", "depth")}
    apart = [
        {"rgb" if offered[key].dtype == "uint8" else "depth": key} for key in images if key not in stacked
    ]
    return [stacked, *apart] if stacked else apart


def _seen(obs: TensorObs, view: Mapping[str, str]) -> TensorObs:
    return {name: obs[key] if "xyz" in view else channels_first(obs[key]) for name, key in view.items()}
