"""Fully connected networks."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyrl.config.arguments import invalid, key_path
from pyrl.config.values import Cfg, Count, PositiveCount
from pyrl.errors import InputError
from pyrl.networks import layers
from pyrl.networks.inputs import TensorObs, flat_vector, require_width
from pyrl.networks.products import Linear
from pyrl.registry import NETWORKS

LAYER_NORM: Cfg = {"type": "LN1d"}
# Despite its name, zero_init_output only shrinks the last weights.
SMALL_OUTPUT_GAIN = 0.01


@NETWORKS.register_module()
class LinearMLP(nn.Module):
    """Linear, norm and activation layers over the last axis. An observation is flattened first."""

    REFUSED_KEYS = {"pretrained": "load trained weights with --resume-from and --resume-keys-map"}
    columns: Tensor | None

    def __init__(
        self,
        mlp_spec: Sequence[PositiveCount],
        norm_cfg: Cfg | None = LAYER_NORM,
        act_cfg: Cfg | None = layers.RELU,
        bias: bool | Literal["auto"] = "auto",
        inactivated_output: bool = True,
        zero_init_output: bool = False,
        linear_init_cfg: Cfg | None = None,
        norm_init_cfg: Cfg | None = None,
        columns: Sequence[Count] | None = None,
    ) -> None:
        super().__init__()
        if len(mlp_spec) < 2:
            raise invalid("mlp_spec", f"is {list(mlp_spec)}, but needs an input width and an output width.")
        self._where = key_path("mlp_spec.0")
        if columns is not None and len(columns) != mlp_spec[0]:
            raise invalid(
                "mlp_spec.0", f"is {mlp_spec[0]}, but columns names {len(columns)}. Make them agree."
            )
        self._last_column = max(columns or [-1]), key_path("columns")
        self.register_buffer("columns", None if columns is None else torch.tensor(columns), persistent=False)
        self.mlp = nn.Sequential()
        for index, width in enumerate(mlp_spec[1:]):
            activated = index < len(mlp_spec) - 2 or not inactivated_output
            norm = layers.make_norm(norm_cfg, width) if activated else None
            linear = Linear(mlp_spec[index], width, bias=layers.needs_bias(bias, norm))
            layers.initialize_linear(linear, linear_init_cfg)
            self.mlp.add_module(f"linear{index}", linear)
            if norm is not None:
                layers.initialize_norm(norm, norm_init_cfg)
                self.mlp.add_module(f"norm{index}", norm)
            if activated:
                activation = layers.make_activation(act_cfg)
                if isinstance(activation, nn.ReLU):
                    # Neither a product nor a norm needs its own output for its gradient.
                    activation.inplace = True
                self.mlp.add_module(f"act{index}", activation)
        if zero_init_output:
            _shrink(linear)

    def forward(self, inputs: Tensor | TensorObs) -> Tensor:
        first: Any = self.mlp.linear0
        values = inputs if isinstance(inputs, Tensor) else flat_vector(inputs, first.weight.dtype)
        if self.columns is not None:
            values = self._chosen(values, self.columns)
        require_width(values, first.in_features, self._where)
        return self.mlp(values)

    def _chosen(self, values: Tensor, columns: Tensor) -> Tensor:
        last, where = self._last_column
        if last >= values.shape[-1]:
            raise InputError(
                f"{where} names {last}, but the input's columns are 0 to {values.shape[-1] - 1}."
            )
        return values.index_select(-1, columns)


@torch.no_grad()
def _shrink(layer: nn.Linear) -> None:
    layer.weight.mul_(SMALL_OUTPUT_GAIN)
    if layer.bias is not None:
        layer.bias.zero_()
