"""Turns an observation into the one tensor that each kind of network starts from."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from pyrl.errors import InputError
from pyrl.spaces import CRITIC_STATE, STATE, EnvSpec, channel_axis

TensorObs = dict[str, Tensor]

POINT_KEYS = ("xyz", "rgb", "seg")


def entry(obs: TensorObs, key: str, reader: str) -> Tensor:
    if key not in obs:
        raise InputError(
            f"{reader} needs the observation entry {key!r}, but there is only: {', '.join(obs)}. "
            "Choose a network that suits env_cfg.obs_mode."
        )
    return obs[key]


def require_width(values: Tensor, width: int, where: str, axis: int = -1) -> None:
    """`where` is the config key that declared `width`."""
    if values.shape[axis] != width:
        raise InputError(
            f"{where} expects an input of width {width}, but gets {values.shape[axis]}. "
            f"Set it to {values.shape[axis]}, or use a placeholder such as '512 + agent_shape'."
        )


def as_vectors(values: Tensor) -> Tensor:
    """(B, ...) as (B, width); an entry that is a single number gets width 1."""
    return values.unsqueeze(1) if values.ndim == 1 else values.flatten(1)


def join(parts: list[Tensor], dim: int = -1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def flat_vector(obs: TensorObs, dtype: torch.dtype = torch.float32) -> Tensor:
    """Every entry, flattened and joined in the alphabetical order of the keys."""
    return join([as_vectors(obs[key]).to(dtype) for key in sorted(obs)])


def point_features(obs: TensorObs, dtype: torch.dtype = torch.float32) -> Tensor:
    """(B, points, channels): position, colour in [0, 1], then segmentation."""
    parts = [entry(obs, "xyz", "A point-cloud network").to(dtype)]
    if "rgb" in obs:
        parts.append(obs["rgb"].to(dtype) if obs["rgb"].is_floating_point() else obs["rgb"].to(dtype) / 255)
    if "seg" in obs:
        parts.append(obs["seg"].to(dtype))
    return join(parts)


def channels_first(images: Tensor) -> Tensor:
    """A batch of images of any layout as (B, channels, H, W)."""
    axis = channel_axis(tuple(images.shape[1:]))
    return images[:, None] if axis is None else images.movedim(axis, 1)


def with_actions(obs: TensorObs, actions: Tensor) -> TensorObs:
    """The observation as a Q function sees it: the action is appended to the state."""
    parts = [as_vectors(obs[STATE]), actions] if STATE in obs else [actions]
    return {**obs, STATE: join(parts)}


def for_policy(obs: TensorObs) -> TensorObs:
    """Without what only a critic may read."""
    return {key: value for key, value in obs.items() if key != CRITIC_STATE}


def keys_read(network: nn.Module, keys: Iterable[str]) -> set[str]:
    """Which of these observation entries `network` uses: all, unless it has a `reads` method."""
    offered: Collection[str] = set(keys)
    reads = getattr(network, "reads", None)
    return {key for key in offered if reads is None or reads(key)}


def blank_obs(spec: EnvSpec, count: int, device: torch.device | None = None) -> TensorObs:
    return {
        key: torch.zeros((count, *array.shape), dtype=getattr(torch, array.dtype), device=device)
        for key, array in spec.obs.items()
    }
