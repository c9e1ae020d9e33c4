"""The tuned PointNet's two passes in torch operations, for wherever no compiled kernel runs.

The forward pass finds each channel's largest value, and the point that has it. A layer is
relu(gain * standardize(weight @ x) + bias). It is rearranged so that little is left beside its product:

- Centring the weight's columns centres the output, so the deviation is just the output's length.
- relu(gain * n + bias) = |gain| * relu(sign(gain) * n + bias / |gain|). The sign moves into this layer's
  weight, and |gain| into the next one's.
- The last |gain|, bias and ReLU keep the order of values, so they are applied after the maximum.

The backward pass touches only the points that won a channel, and runs the early layers again on those few.
The last layer is never formed: each of its channels takes a gradient from one point, and what LayerNorm
spreads over the others has a closed form in the small Gram matrix of the weight.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pyrl.networks.matmul import linear, multiplier

# Values in the widest layer of one chunk. A CPU thread's chunk stays in its cache; a GPU's keeps it busy.
CPU_CHUNK_VALUES = 768 * 1024
GPU_CHUNK_VALUES = 128 * 1024 * 1024
# Stands in for a gain of zero. What it changes is far below the rounding of the sum that it enters.
SMALLEST_GAIN = 1e-20
# (Cloud, channel) pairs in one chunk.
CPU_CHUNK_PAIRS = 8 * 1024
GPU_CHUNK_PAIRS = 256 * 1024
# oneDNN generates code for each shape that it meets, so the number of winners is rounded up to this.
_ROW_MULTIPLE = 64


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
    """Search (B, points, inputs) clouds, one chunk at a time. The products are computed in `dtype`."""
    _keep_chunks_on_the_heap()
    clouds, count, _ = points.shape
    budget = CPU_CHUNK_VALUES * torch.get_num_threads() if points.is_cpu else GPU_CHUNK_VALUES
    rows = max(1, budget // max(len(layer.weight) for layer in layers))
    clouds_at_once = max(1, min(clouds, rows // count))
    points_at_once = math.ceil(count / math.ceil(count / rows))
    folded = _fold(layers, dtype, clouds_at_once * points_at_once, uses=clouds * count // rows)
    gain = layers[-1].gain
    # Filled in place: small results that outlive each chunk would keep the heap from reusing its memory.
    units = gain.new_empty(clouds, len(gain))
    winners = torch.empty_like(units, dtype=torch.int64) if with_winners else None
    for start in range(0, clouds, clouds_at_once):
        chunk = slice(start, start + clouds_at_once)
        units[chunk], places = _search_clouds(points[chunk].to(dtype), folded, points_at_once, with_winners)
        if winners is not None:
            winners[chunk] = places
    return Peaks(units.mul_(_signs(gain) * math.sqrt(len(gain))), winners)


@cache
def _keep_chunks_on_the_heap() -> None:
    """Stop glibc from handing each chunk's memory back to the system, to be faulted in for the next.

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
        input_scale = gain.abs().clamp_(min=SMALLEST_GAIN) * math.sqrt(len(gain))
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


class Winners(NamedTuple):
    """The winning points of some clouds, and the (cloud, channel) pairs that each of them won."""

    # Places among all the points of these clouds.
    places: Tensor
    # (clouds, channels): which of `places` won each pair.
    of_pair: Tensor
    # The flat indices of the pairs, grouped by winner, and where each winner's group starts.
    pairs: Tensor
    starts: Tensor


def distinct_winners(places: Tensor) -> Winners:
    """List each winning point once. On a real cloud, a hundred or so points share all the channels."""
    ordered, pairs = places.flatten().sort()
    distinct, groups, sizes = ordered.unique_consecutive(return_inverse=True, return_counts=True)
    of_pair = torch.empty_like(groups).scatter_(0, pairs, groups).view_as(places)
    padding = (0, -len(distinct) % _ROW_MULTIPLE)
    sizes = functional.pad(sizes, padding)
    return Winners(functional.pad(distinct, padding), of_pair, pairs, sizes.cumsum(0) - sizes)


def repeated_winners(places: Tensor) -> Winners:
    """List a point once for each pair that it won: more rows, but a number that the host knows."""
    each = torch.arange(places.numel(), device=places.device)
    return Winners(places.flatten(), each.view_as(places), each, each)


def backpropagate(
    points: Tensor,
    layers: Sequence[Layer],
    winners: Tensor,
    standardized: Tensor,
    grad: Tensor,
    to_points: bool,
) -> tuple[Tensor | None, list[Tensor | None]]:
    """Gradients of the points if wanted, and of each layer's weight, gain and bias in turn.

    `grad` is that of the pooled values before the last ReLU.
    """
    *early, last = layers
    early = [_as_leaves(layer) for layer in early]
    last_layer = _LastLayer(last)
    points_grad = points.new_zeros(points.shape) if to_points else None
    pairs = CPU_CHUNK_PAIRS * torch.get_num_threads() if points.is_cpu else GPU_CHUNK_PAIRS
    step = max(1, pairs // winners.shape[1])
    for start in range(0, len(points), step):
        chunk = slice(start, start + step)
        won = _list_winners(winners[chunk], points.shape[1])
        rows = points[chunk].detach().flatten(0, 1).index_select(0, won.places).requires_grad_(to_points)
        with torch.enable_grad():
            hidden = _run(rows, early)
        hidden_grad = last_layer.backward(hidden.detach(), won, standardized[chunk], grad[chunk] * last.gain)
        if hidden.requires_grad:
            hidden.backward(hidden_grad)
        if points_grad is not None and rows.grad is not None:
            points_grad[chunk].flatten(0, 1).index_add_(0, won.places, rows.grad)
    early_grads = [tensor.grad for layer in early for tensor in layer.tensors]
    return points_grad, [*early_grads, last_layer.weight_grad(), (grad * standardized).sum(0), grad.sum(0)]


def _as_leaves(layer: Layer) -> Layer:
    """The same values, gathering gradients of their own."""
    weight, gain, bias = (tensor.detach().requires_grad_() for tensor in layer.tensors)
    return Layer(weight, gain, bias, layer.eps)


def _list_winners(winners: Tensor, points_per_cloud: int) -> Winners:
    places = winners + points_per_cloud * torch.arange(len(winners), device=winners.device)[:, None]
    return distinct_winners(places) if places.is_cpu else repeated_winners(places)


def _run(rows: Tensor, layers: Sequence[Layer]) -> Tensor:
    for weight, gain, bias, eps in layers:
        rows = functional.layer_norm(linear(rows, weight), gain.shape, gain, bias, eps).relu_()
    return rows


class _LastLayer:
    """Gradients of n = (W h)[channel] * r, where W is centred and r = (h' W'W h / width + eps) ** -0.5."""

    def __init__(self, layer: Layer) -> None:
        self.weight = layer.weight - layer.weight.mean(0)
        self.eps = layer.eps
        self.gram = linear(self.weight.T, self.weight.T) / len(self.weight)
        self._direct_grad = torch.zeros_like(self.weight)
        self._gram_grad = torch.zeros_like(self.gram)

    def backward(self, hidden: Tensor, won: Winners, standardized: Tensor, grad: Tensor) -> Tensor:
        """Take in the gradient of n for some clouds, and return that of `hidden`, their winners' h."""
        pulled = linear(hidden, self.gram)
        inverse_variance = 1 / (torch.linalg.vecdot(pulled, hidden).clamp_(min=0) + self.eps)
        # Through W h: every pair joins one row of W and one row of `hidden`.
        pair_grad = grad * inverse_variance.sqrt()[won.of_pair]
        self._direct_grad += functional.embedding_bag(
            won.of_pair.T.contiguous(), hidden, mode="sum", per_sample_weights=pair_grad.T.contiguous()
        )
        channels = won.pairs % len(self.weight)
        hidden_grad = functional.embedding_bag(
            channels, self.weight, won.starts, mode="sum", per_sample_weights=pair_grad.flatten()[won.pairs]
        )
        # Through r: one number for each winner.
        shrink = torch.zeros_like(inverse_variance)
        shrink.scatter_add_(0, won.of_pair.flatten(), (grad * standardized).flatten())
        shrink = shrink.mul_(inverse_variance)[:, None]
        self._gram_grad -= linear((hidden * shrink).T, hidden.T)
        return hidden_grad.addcmul_(pulled, shrink, value=-1)

    def weight_grad(self) -> Tensor:
        through_gram = linear(self.weight, self._gram_grad) / len(self.weight)
        centred_grad = self._direct_grad + through_gram
        return centred_grad - centred_grad.mean(0)
