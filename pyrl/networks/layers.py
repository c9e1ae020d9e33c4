"""What `norm_cfg`, `act_cfg` and `linear_init_cfg` may name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyrl.config.schema import Cfg, Fraction, Positive, construct, invalid
from pyrl.errors import suggest

RELU: Cfg = {"type": "ReLU"}

Initializer = Callable[[Tensor], object]


class ChannelsLastBatchNorm(nn.BatchNorm1d):
    """BatchNorm over every axis but the last, so that it takes vectors and points alike."""

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.flatten(0, -2)).view_as(values)


def _layer_norm(width: int, eps: Positive = 1e-5, elementwise_affine: bool = True) -> nn.Module:
    return nn.LayerNorm(width, eps, elementwise_affine)


def _batch_norm(width: int, eps: Positive = 1e-5, momentum: Fraction = 0.1, affine: bool = True) -> nn.Module:
    return ChannelsLastBatchNorm(width, eps, momentum, affine)


def _xavier(
    layer: nn.Linear,
    gain: Positive = 1,
    bias: float = 0,
    distribution: Literal["normal", "uniform"] = "normal",
) -> None:
    fill = nn.init.xavier_normal_ if distribution == "normal" else nn.init.xavier_uniform_
    _initialize(layer, partial(fill, gain=gain), bias)


def _orthogonal(layer: nn.Linear, gain: Positive = 1, bias: float = 0) -> None:
    _initialize(layer, partial(nn.init.orthogonal_, gain=gain), bias)


def _constant(layer: nn.Module, val: float, bias: float = 0) -> None:
    _initialize(layer, partial(nn.init.constant_, val=val), bias)


@torch.no_grad()
def _initialize(layer: Any, fill_weight: Initializer, bias: float) -> None:
    if layer.weight is not None:
        fill_weight(layer.weight)
    if layer.bias is not None:
        layer.bias.fill_(bias)


_NORMS = {"LN": _layer_norm, "LN1d": _layer_norm, "BN": _batch_norm, "BN1d": _batch_norm}
_ACTIVATIONS = {
    name: getattr(nn, name)
    for name in ("ELU", "GELU", "LeakyReLU", "Mish", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softplus", "Tanh")
}
_LINEAR_INITS = {"xavier_init": _xavier, "orthogonal_init": _orthogonal, "constant_init": _constant}
_NORM_INITS = {"constant_init": _constant}


def make_norm(cfg: Cfg | None, width: int) -> nn.Module | None:
    return None if cfg is None else _construct_one_of(_NORMS, cfg, "norm_cfg", width=width)


def make_activation(cfg: Cfg | None) -> nn.Module:
    return nn.Identity() if cfg is None else _construct_one_of(_ACTIVATIONS, cfg, "act_cfg")


def initialize_linear(layer: nn.Linear, cfg: Cfg | None) -> None:
    if cfg is not None:
        _construct_one_of(_LINEAR_INITS, cfg, "linear_init_cfg", layer=layer)


def initialize_norm(layer: nn.Module, cfg: Cfg | None) -> None:
    if cfg is not None:
        _construct_one_of(_NORM_INITS, cfg, "norm_init_cfg", layer=layer)


def needs_bias(bias: bool | Literal["auto"], norm: nn.Module | None) -> bool:
    """Under "auto", a layer has no bias of its own where the norm after it has one."""
    return getattr(norm, "bias", None) is None if bias == "auto" else bias


def _construct_one_of(known: Mapping[str, Any], cfg: Cfg, key: str, **supplied: Any) -> Any:
    options = dict(cfg)
    name = options.pop("type", None)
    if not isinstance(name, str) or name not in known:
        raise invalid(f"{key}.type", f"is {name!r}, which is not supported. {suggest(name, known)}")
    return construct(known[name], options, key, **supplied)
