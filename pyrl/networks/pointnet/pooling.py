"""The tuned PointNet as one differentiable operation: per-point layers, then the maximum over points.

It runs as compiled kernels, Triton's on a GPU and numba's on a CPU, once those have agreed with the plain
layers on a small batch.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from pyrl.networks.matmul import product_dtype
from pyrl.networks.pointnet.fused import Layer, Peaks, backpropagate, find_peaks

logger = logging.getLogger(__name__)

# The error, relative to its norm, that the first-use check allows a result: in float32, and below that.
_TOLERANCES = {True: 1e-3, False: 0.1}
_TIE, _KINK = 0.01, 1e-4
_MIN_CPU_KERNEL_WEIGHTS, _MAX_CPU_KERNEL_INPUTS = 4096, 128


class Passes(NamedTuple):
    find_peaks: Callable[[Tensor, Sequence[Layer], bool], Peaks]
    backpropagate: Callable[..., tuple[Tensor | None, list[Tensor | None]]]


def pool_points(points: Tensor, layers: Sequence[Layer]) -> Tensor:
    """(B, points, inputs) to (B, outputs), with the same values whether or not gradients are on."""
    # torch.compile would unroll the loops over chunks. As a decorator, `disable` would slow every import.
    pool = torch.compiler.disable(_pool_points) if torch.compiler.is_compiling() else _pool_points
    return pool(points, layers)


def _pool_points(points: Tensor, layers: Sequence[Layer]) -> Tensor:
    points = points.to(layers[0].weight.dtype)
    product, passes = product_dtype(points), None
    if points.dtype == torch.float32 and points.numel():
        widths = (points.shape[2], *(len(layer.weight) for layer in layers))
        if points.is_cuda:
            exact = product == torch.float32 and torch.get_float32_matmul_precision() == "highest"
            passes = checked_kernels(triton_kernels, widths, exact, points.requires_grad, points.device)
        elif points.is_cpu and product == torch.float32 and _suits_cpu_kernel(widths):
            passes = checked_kernels(cpu_kernels, widths, True, points.requires_grad, points.device)
    # Autocast's float16 has too little range for the folded weights, so only its bfloat16 is followed.
    dtype = torch.bfloat16 if product == torch.bfloat16 else points.dtype
    return pool_with(passes or Passes(partial(find_peaks, dtype=dtype), backpropagate), points, layers)


def _suits_cpu_kernel(widths: Sequence[int]) -> bool:
    """A tiny network does not repay loading numba, and a wide one's weights outgrow the first cache."""
    return widths[-2] * widths[-1] >= _MIN_CPU_KERNEL_WEIGHTS and max(widths[:-1]) <= _MAX_CPU_KERNEL_INPUTS


def pool_with(passes: Passes, points: Tensor, layers: Sequence[Layer]) -> Tensor:
    tensors = [tensor for layer in layers for tensor in layer.tensors]
    with_winners = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (points, *tensors))
    return _Pool.apply(points, passes, [layer.eps for layer in layers], with_winners, *tensors).relu()


def cpu_kernels(exact: bool) -> Passes:
    from pyrl.networks.pointnet import cpu_kernel

    return Passes(cpu_kernel.find_peaks, backpropagate)


def triton_kernels(exact: bool) -> Passes:
    from pyrl.networks.pointnet import kernels as point_kernels

    return Passes(
        partial(point_kernels.find_peaks, exact=exact), partial(point_kernels.backpropagate, exact=exact)
    )


@cache
def checked_kernels(
    kernels: Callable[[bool], Passes],
    widths: tuple[int, ...],
    exact: bool,
    to_points: bool,
    device: torch.device,
) -> Passes | None:
    """The kernels for such layers, or None, with a warning, if they fail or differ from the plain layers."""
    try:
        # The caller may have turned gradients off, or autocast on.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            error = _largest_error(kernels(exact), widths, to_points, device)
        if error <= _TOLERANCES[exact]:
            return kernels(exact)
        cause = f"their results differ from the plain layers' by {error:.2g}"
    except Exception as failure:
        cause = f"they do not run here ({type(failure).__name__}: {str(failure).strip()[-300:]})"
    logger.warning("PointNet runs without its compiled kernels, and so more slowly: %s.", cause)
    return None


def _largest_error(passes: Passes, widths: Sequence[int], to_points: bool, device: torch.device) -> float:
    """Of the outputs and of every gradient, against float64 on the CPU."""
    # A generator of its own leaves the run's random streams alone.
    randn = partial(
        torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu"
    )
    wanted = [randn(3, 150, widths[0])]
    for inputs, outputs in pairwise(widths):
        wanted += [randn(outputs, inputs), randn(outputs), randn(outputs)]
    given = [tensor.to(device, torch.float32) for tensor in wanted]
    for tensor in wanted[not to_points :] + given[not to_points :]:
        tensor.requires_grad_()
    epsilons, weights = [1e-6] * (len(widths) - 1), randn(3, widths[-1])
    plain, clear = wanted[0], torch.ones(3, 150, dtype=torch.bool, device="cpu")
    for index, (weight, gain, bias, eps) in enumerate(_layers(wanted[1:], epsilons), start=1):
        plain = functional.layer_norm(functional.linear(plain, weight), gain.shape, gain, bias, eps)
        if index < len(epsilons):
            clear &= plain.abs().amin(2) > _KINK
        plain = plain.relu()
    # Rounding decides the gradient where two points nearly tie, or where the winner is at a ReLU's kink.
    best, places = plain.detach().topk(2, dim=1)
    weights *= (best[:, 0] - best[:, 1] > _TIE) & clear.gather(1, places[:, 0])
    plain, fast = plain.amax(1), pool_with(passes, given[0], _layers(given[1:], epsilons))
    (plain * weights).sum().backward()
    (fast * weights.to(fast)).sum().backward()
    with torch.no_grad():
        pairs = [(fast, plain), (pool_with(passes, given[0], _layers(given[1:], epsilons)), plain)]
        pairs += [(a.grad, b.grad) for a, b in zip(given, wanted, strict=True) if b.grad is not None]  # type: ignore[misc]
        errors = torch.stack([(a.to(b) - b).norm() / (b.norm() + 1e-3) for a, b in pairs])
    return errors.max().item()


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: Tensor, passes: Passes, epsilons: list[float], with_winners: bool, *tensors: Tensor
    ) -> Tensor:
        layers = _layers(tensors, epsilons)
        # Triton launches on the current GPU, whichever holds the tensors.
        with at_own_precision(points), torch.cuda.device_of(points):
            standardized, winners = passes.find_peaks(points, layers, with_winners)
        ctx.passes, ctx.epsilons = passes, epsilons
        ctx.save_for_backward(points, winners, standardized, *tensors)
        return torch.addcmul(layers[-1].bias, standardized, layers[-1].gain)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        points, winners, standardized, *tensors = ctx.saved_tensors
        layers = _layers(tensors, ctx.epsilons)
        with at_own_precision(points), torch.cuda.device_of(points):
            points_grad, grads = ctx.passes.backpropagate(
                points, layers, winners, standardized, grad, ctx.needs_input_grad[0]
            )
        return points_grad, None, None, None, *grads


def _layers(tensors: Sequence[Tensor], epsilons: Sequence[float]) -> list[Layer]:
    return [Layer(*parts) for parts in zip(tensors[::3], tensors[1::3], tensors[2::3], epsilons, strict=True)]


def at_own_precision(points: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if points.is_cuda else "cpu", enabled=False)
