"""The tuned PointNet as one differentiable operation: per-point layers, then the maximum over points."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyrl.networks.point_gradients import backpropagate
from pyrl.networks.point_search import Layer, find_peaks
from pyrl.networks.products import product_dtype


def pool_points(points: Tensor, layers: Sequence[Layer]) -> Tensor:
    """(B, points, inputs) to (B, outputs), with the same values whether or not gradients are on."""
    # torch.compile would unroll the loops over pieces. As a decorator, `disable` would slow every import.
    pool = torch.compiler.disable(_pool_points) if torch.compiler.is_compiling() else _pool_points
    return pool(points, layers)


def _pool_points(points: Tensor, layers: Sequence[Layer]) -> Tensor:
    tensors = [tensor for layer in layers for tensor in layer.tensors]
    with_winners = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (points, *tensors))
    epsilons = [layer.eps for layer in layers]
    return _Pool.apply(points.to(tensors[0].dtype), epsilons, with_winners, *tensors).relu()


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: Tensor, epsilons: list[float], with_winners: bool, *tensors: Tensor
    ) -> Tensor:
        layers = _layers(tensors, epsilons)
        # Autocast's float16 has too little range for the folded weights, so only its bfloat16 is followed.
        dtype = torch.bfloat16 if product_dtype(points) == torch.bfloat16 else points.dtype
        with torch.autocast(_autocast_device(points), enabled=False):
            standardized, winners = find_peaks(points, layers, with_winners, dtype)
        ctx.epsilons = epsilons
        ctx.save_for_backward(points, winners, standardized, *tensors)
        return torch.addcmul(layers[-1].bias, standardized, layers[-1].gain)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        points, winners, standardized, *tensors = ctx.saved_tensors
        layers = _layers(tensors, ctx.epsilons)
        with torch.autocast(_autocast_device(points), enabled=False):
            points_grad, grads = backpropagate(
                points, layers, winners, standardized, grad, ctx.needs_input_grad[0]
            )
        return points_grad, None, None, *grads


def _layers(tensors: Sequence[Tensor], epsilons: Sequence[float]) -> list[Layer]:
    return [Layer(*parts) for parts in zip(tensors[::3], tensors[1::3], tensors[2::3], epsilons, strict=True)]


def _autocast_device(points: Tensor) -> str:
    return "cuda" if points.is_cuda else "cpu"
