"""The backward pass of the tuned PointNet, which touches only the points that won a channel.

The early layers run again on those few points. The last layer is never formed: each of its channels
takes a gradient from one point, and what LayerNorm spreads over the others has a closed form in the
small Gram matrix of the weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pyrl.networks.matmul import linear
from pyrl.networks.pointnet.search import Layer

# (Cloud, channel) pairs in one piece.
CPU_PIECE_PAIRS = 8 * 1024
GPU_PIECE_PAIRS = 256 * 1024
# oneDNN generates code for each shape that it meets, so the number of winners is rounded up to this.
_ROW_MULTIPLE = 64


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
    pairs = CPU_PIECE_PAIRS * torch.get_num_threads() if points.is_cpu else GPU_PIECE_PAIRS
    step = max(1, pairs // winners.shape[1])
    for start in range(0, len(points), step):
        piece = slice(start, start + step)
        won = _list_winners(winners[piece], points.shape[1])
        rows = points[piece].detach().flatten(0, 1).index_select(0, won.places).requires_grad_(to_points)
        with torch.enable_grad():
            hidden = _run(rows, early)
        hidden_grad = last_layer.backward(hidden.detach(), won, standardized[piece], grad[piece] * last.gain)
        if hidden.requires_grad:
            hidden.backward(hidden_grad)
        if points_grad is not None and rows.grad is not None:
            points_grad[piece].flatten(0, 1).index_add_(0, won.places, rows.grad)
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
