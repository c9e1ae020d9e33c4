"""Large matrix products on the fastest library at hand.

`torch.mm` always calls MKL on x86, which does not use the AVX-512 instructions of AMD processors.
oneDNN ships in the same wheel, and does. On other processors its calls only cost more.
The choice follows from the processor and not from a timing, so that runs repeat bit for bit.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Below these sizes the fixed cost of a oneDNN call outweighs its speed.
_MIN_MULTIPLICATIONS = 3_000_000
_MIN_SIDE = 32
# Rearranging a matrix for oneDNN once pays from this many products on.
_MIN_USES_TO_PACK = 4


class Linear(nn.Linear):
    def forward(self, values: Tensor) -> Tensor:
        return linear(values, self.weight, self.bias)


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, gradients included."""
    if values.ndim == 2 and values.dtype == weight.dtype and _suits_onednn(weight, values.shape[0]):
        return _OneDnnLinear.apply(values, weight, bias)
    return functional.linear(values, weight, bias)


def multiplier(weight: Tensor, rows: int, uses: int) -> Callable[[Tensor], Tensor]:
    """`values -> values @ weight.T` without gradients, for `uses` calls on about `rows` rows each."""
    if not _suits_onednn(weight, rows):
        return lambda values: functional.linear(values, weight)
    if uses >= _MIN_USES_TO_PACK:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return lambda values: _onednn_linear(values, weight)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(values, weight)
        # Of a strided weight, oneDNN has fast kernels only for the plain and the transposed one.
        return _onednn_linear(values, weight if weight.T.is_contiguous() else weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        to_values, to_weight, to_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.T) if to_values else None,
            linear(grad.T, values.T) if to_weight else None,
            grad.sum(0) if to_bias else None,
        )


def _suits_onednn(weight: Tensor, rows: int) -> bool:
    return (
        # A compiler or an exporter picks its own kernels, and must not see a test of the batch size.
        not torch.compiler.is_compiling()
        and weight.is_cpu
        and _mkl_is_held_back()
        and rows * weight.numel() >= _MIN_MULTIPLICATIONS
        and min(rows, *weight.shape) >= _MIN_SIDE
        and weight.dtype == product_dtype(weight) == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and _onednn_works()
    )


def product_dtype(like: Tensor) -> torch.dtype:
    """The type in which torch multiplies such matrices just now, which autocast may have changed."""
    empty = like.new_empty(0, 0)
    return (empty @ empty).dtype


def _onednn_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")


@cache
def _mkl_is_held_back() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    description = Path("/proc/cpuinfo")
    return description.exists() and "AuthenticAMD" in description.read_text()


@cache
def _onednn_works() -> bool:
    """These operators are torch.compile's and not public, so they are tried before they are trusted."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    matrix = torch.arange(16, dtype=torch.float32, device="cpu").view(4, 4)
    try:
        forms = (matrix.T, torch.ops.mkldnn._reorder_linear_weight(matrix.T.contiguous(), 4))
        return all(torch.equal(_onednn_linear(matrix, weight), matrix @ matrix) for weight in forms)
    except (AttributeError, RuntimeError, TypeError):
        return False
