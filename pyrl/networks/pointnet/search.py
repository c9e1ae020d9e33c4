"""The forward pass of the tuned PointNet: finds each channel's largest value, and the point that has it.

A layer is relu(gain * standardize(weight @ x) + bias). Here it is rearranged so that little is left
beside its matrix product:

- Centring the weight's columns centres the output, so the deviation is just the output's length.
- relu(gain * n + bias) = |gain| * relu(sign(gain) * n + bias / |gain|). The sign moves into this layer's
  weight, and |gain| into the next one's.
- The last |gain|, bias and ReLU keep the order of values, so they are applied after the maximum.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pyrl.networks.matmul import multiplier

# Values in the widest layer of one piece. A CPU thread's piece stays in its cache; a GPU's fills the card.
CPU_PIECE_VALUES = 768 * 1024
GPU_PIECE_VALUES = 128 * 1024 * 1024
# Stands in for a gain of zero. What it changes is far below the rounding of the sum that it enters.
_SMALLEST_GAIN = 1e-20


class Layer(NamedTuple):
    """Linear without a bias, LayerNorm, ReLU."""

    weight: Tensor
    gain: Tensor
    bias: Tensor
    eps: float

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weight, self.gain, self.bias


class Peaks(NamedTuple):
    """For each cloud and channel of the last layer, what the winning point has and which it is."""

    # Before the gain and the bias.
    standardized: Tensor
    winners: Tensor | None


class _Folded(NamedTuple):
    multiply: Callable[[Tensor], Tensor]
    # LayerNorm's eps, as an addition to the squared length of a row.
    floor: Tensor
    shift: Tensor

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Centred outputs, and for each row the factor that gives it length 1."""
        centred = self.multiply(rows)
        length = torch.linalg.vector_norm(centred, dim=1, keepdim=True)
        return centred, torch.addcmul(self.floor, length, length).rsqrt_()


def find_peaks(points: Tensor, layers: Sequence[Layer], with_winners: bool, dtype: torch.dtype) -> Peaks:
    """Search (B, points, inputs) clouds, one piece at a time. The products are computed in `dtype`."""
    _keep_pieces_on_the_heap()
    clouds, count, _ = points.shape
    budget = CPU_PIECE_VALUES * torch.get_num_threads() if points.is_cpu else GPU_PIECE_VALUES
    rows = max(1, budget // max(len(layer.weight) for layer in layers))
    clouds_at_once = max(1, min(clouds, rows // count))
    points_at_once = math.ceil(count / math.ceil(count / rows))
    folded = _fold(layers, dtype, clouds_at_once * points_at_once, uses=clouds * count // rows)
    gain = layers[-1].gain
    # Filled in place: small results that outlive each piece would keep the heap from reusing its memory.
    units = gain.new_empty(clouds, len(gain))
    winners = torch.empty_like(units, dtype=torch.int64) if with_winners else None
    for start in range(0, clouds, clouds_at_once):
        piece = slice(start, start + clouds_at_once)
        units[piece], places = _search_clouds(points[piece].to(dtype), folded, points_at_once, with_winners)
        if winners is not None:
            winners[piece] = places
    return Peaks(units.mul_(_signs(gain) * math.sqrt(len(gain))), winners)


@cache
def _keep_pieces_on_the_heap() -> None:
    """Stop glibc from handing each piece's memory back to the system, to be faulted in for the next.

    Its thresholds for that grow to the largest block freed so far, up to 32 MiB. This block is never touched.
    """
    torch.empty(30 * 1024 * 1024, dtype=torch.uint8, device="cpu")


def _signs(gain: Tensor) -> Tensor:
    return torch.ones_like(gain).copysign_(gain)


def _fold(layers: Sequence[Layer], dtype: torch.dtype, rows: int, uses: int) -> list[_Folded]:
    folded = []
    input_scale = torch.ones_like(layers[0].weight[0])
    for weight, gain, bias, eps in layers:
        matrix = (weight - weight.mean(0)).mul_(input_scale).mul_(_signs(gain)[:, None])
        input_scale = gain.abs().clamp_(min=_SMALLEST_GAIN) * math.sqrt(len(gain))
        floor = gain.new_full((1,), eps * len(gain), dtype=dtype)
        folded.append(
            _Folded(multiplier(matrix.to(dtype), rows, uses), floor, (bias / input_scale).to(dtype))
        )
    return folded


def _search_clouds(
    clouds: Tensor, folded: Sequence[_Folded], points_at_once: int, with_winners: bool
) -> tuple[Tensor, Tensor]:
    first, *others = clouds.split(points_at_once, dim=1)
    best, winners = _largest(_unit_outputs(first, folded), with_winners)
    for index, part in enumerate(others, start=1):
        values, places = _largest(_unit_outputs(part, folded), with_winners)
        if with_winners:
            winners = torch.where(values > best, places + index * points_at_once, winners)
        best = torch.maximum(best, values)
    return best, winners


def _unit_outputs(points: Tensor, folded: Sequence[_Folded]) -> Tensor:
    rows = points.flatten(0, 1)
    for layer in folded[:-1]:
        centred, factor = layer(rows)
        rows = torch.addcmul(layer.shift, centred, factor, out=centred).relu_()
    centred, factor = folded[-1](rows)
    return centred.mul_(factor).unflatten(0, points.shape[:2])


def _largest(values: Tensor, with_winners: bool) -> tuple[Tensor, Tensor]:
    """The maximum over axis 1, and its place. The place is left empty unless `with_winners`."""
    if not with_winners:
        return values.amax(1), torch.empty(0)
    if not values.is_cpu:
        return values.max(1)
    # On a CPU, max with indices is a scalar loop, whereas pooling a channels-last image is vectorised.
    image = values.unsqueeze(2).permute(0, 3, 1, 2)
    best, places = functional.max_pool2d(image, (values.shape[1], 1), return_indices=True)
    return best.flatten(1), places.flatten(1)
