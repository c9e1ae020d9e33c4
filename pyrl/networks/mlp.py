"""Fully connected networks, and the names by which `columns` chooses a part of their input."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyrl.config.schema import Cfg, Count, PositiveCount, invalid, key_path, no_effect
from pyrl.errors import InputError, suggest
from pyrl.networks import layers
from pyrl.networks.inputs import TensorObs, as_vectors, flat_vector, require_width
from pyrl.networks.matmul import Linear
from pyrl.registry import NETWORKS
from pyrl.spaces import STATE, EnvSpec

LAYER_NORM: Cfg = {"type": "LN1d"}
# Despite its name, zero_init_output only shrinks the last weights.
SMALL_OUTPUT_GAIN = 0.01

FEATURES, ACTION = "features", "action"
_CHOICE = re.compile(r"(.+?)(?:\[ *(-?[0-9]{1,9})? *(:)? *(-?[0-9]{1,9})? *\])?", re.DOTALL)

# The columns of each named part of an input.
Layout = dict[str, range]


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
        columns: Sequence[Count | str] | None = None,
        *,
        spec: EnvSpec | None = None,
    ) -> None:
        super().__init__()
        if len(mlp_spec) < 2:
            raise invalid("mlp_spec", f"is {list(mlp_spec)}, but needs an input width and an output width.")
        self._where = key_path("mlp_spec.0")
        if len(mlp_spec) == 2 and inactivated_output:
            no_effect("norm_cfg", "act_cfg", "norm_init_cfg", because="the only layer is the plain output")
        elif norm_cfg is None:
            no_effect("norm_init_cfg", because="norm_cfg is None")
        self._spec, self._choices, self._choices_key = spec, columns, key_path("columns")
        # Known once the first input has been seen: its named parts, and the widths of its entries.
        self.layout: Layout | None = None
        self._widths: dict[str, int] = {}
        self.register_buffer("columns", None, persistent=False)
        if columns is not None and not any(isinstance(choice, str) for choice in columns):
            self._require_count(len(columns), mlp_spec[0])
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
        if self.layout is None and self._choices is not None:
            if isinstance(inputs, Tensor):
                self.name_inputs({"": inputs.shape[-1]})
            else:
                self.name_inputs({key: as_vectors(inputs[key]).shape[1] for key in sorted(inputs)})
        if isinstance(inputs, Tensor):
            values = inputs
        else:
            some = next(iter(inputs.values()))
            # An entry that no column comes from may be absent.
            blank = {k: some.new_zeros(some.shape[0], w) for k, w in self._widths.items() if k not in inputs}
            values = flat_vector(inputs | blank, first.weight.dtype)
        if self.columns is not None:
            values = self._chosen(values, self.columns)
        require_width(values, first.in_features, self._where)
        return self.mlp(values)

    def name_inputs(self, widths: Mapping[str, int]) -> None:
        """Find `columns` in an input that is made of these entries."""
        self.layout = input_layout(widths, self._spec)
        if self._choices is None:
            return
        first: Any = self.mlp.linear0
        named = {name: columns for name, columns in self.layout.items() if name}
        columns = find_columns(self._choices, named, self._choices_key)
        self._require_count(len(columns), first.in_features)
        self.columns, self._last_column = torch.tensor(columns, device=first.weight.device), max(columns)
        self._widths = dict(widths)
        self._unread = {key for key in widths if set(columns).isdisjoint(self.layout.get(key, ()))}

    def reads(self, key: str) -> bool:
        return self.columns is None or key not in self._unread

    def _require_count(self, count: int, width: int) -> None:
        if count != width:
            raise InputError(f"{self._where} is {width}, but columns names {count}. Make them agree.")

    def _chosen(self, values: Tensor, columns: Tensor) -> Tensor:
        if self._last_column >= values.shape[-1]:
            raise InputError(
                f"{self._choices_key} names {self._last_column}, but the input's columns are 0 to "
                f"{values.shape[-1] - 1}."
            )
        return values.index_select(-1, columns)


@torch.no_grad()
def _shrink(layer: nn.Linear) -> None:
    layer.weight.mul_(SMALL_OUTPUT_GAIN)
    if layer.bias is not None:
        layer.bias.zero_()


def input_layout(widths: Mapping[str, int], spec: EnvSpec | None) -> Layout:
    """For these entries side by side. What `state` has beyond the env's width is a Q function's action."""
    layout, start = {}, 0
    for key, width in widths.items():
        layout[key], start = range(start, start + width), start + width
    if STATE in layout and spec is not None:
        whole, own = layout[STATE], math.prod(spec.obs[STATE].shape) if STATE in spec.obs else 0
        parts = {name: whole[first:stop] for name, (first, stop) in spec.state_names.items()}
        layout = {ACTION: whole[own:]} | parts | layout | {STATE: whole[:own]}
    return {name: columns for name, columns in layout.items() if columns}


def find_columns(choices: Sequence[int | str], layout: Layout, where: str) -> list[int]:
    """A choice is a column's number, or a name with an optional index or slice, as in "agent/qpos[7:9]"."""
    columns: list[int] = []
    for choice in choices:
        columns += [choice] if isinstance(choice, int) else _named(choice, layout, where)
    return columns


def _named(choice: str, layout: Layout, where: str) -> range:
    match = _CHOICE.fullmatch(choice)
    name, first, colon, stop = match.groups() if match else (choice, None, None, None)
    if name not in layout:
        hint = suggest(name, layout) if layout else "Names serve a backbone, or a Visuomotor's mlp_cfg."
        raise InputError(f"{where} names {name!r}, which is no part of this network's input. {hint}")
    whole, ends = layout[name], [None if end is None else int(end) for end in (first, stop)]
    if not colon and ends[0] is not None:
        ends[1] = ends[0] + 1 or None
    chosen = whole[ends[0] : ends[1]]
    if not chosen or any(abs(end or 0) > len(whole) for end in ends):
        raise InputError(f"{where} names {choice!r}, but {name} has {len(whole)} numbers, counted from 0.")
    return chosen


def describe_columns(columns: Sequence[int], layout: Layout) -> str:
    """Columns under the narrowest names that hold them, in the form that `find_columns` takes."""
    narrowest = {
        column: name for name in sorted(layout, key=lambda n: -len(layout[n])) for column in layout[name]
    }
    runs: list[tuple[str, int, int]] = []
    for column in columns:
        name = narrowest[column]
        at = layout[name].index(column)
        start = runs.pop()[1] if runs and (runs[-1][0], runs[-1][2]) == (name, at) else at
        runs.append((name, start, at + 1))
    return ", ".join(
        name if stop - start == len(layout[name]) else f"{name}[{start}:{stop}]" for name, start, stop in runs
    )
