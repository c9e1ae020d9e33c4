"""Tall matrix products on the fastest library at hand.

`torch.mm` always calls MKL on x86, which does not use the widest instructions of AMD processors.
oneDNN ships in the same wheel, goes by instruction set alone, and is as fast on Intel's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Below these sizes the fixed cost of a oneDNN call outweighs its speed.
_MIN_ROWS = 128
_MIN_WIDTH = 32
# Rearranging a matrix for oneDNN once pays from this many products on.
_MIN_USES_TO_PACK = 4


def multiplier(weight: Tensor, rows: int, uses: int = 1) -> Callable[[Tensor], Tensor]:
    """`values -> values @ weight.T` without gradients, for `uses` calls on about `rows` rows each."""
    if not _suits_onednn(weight, rows):
        return lambda values: functional.linear(values, weight)
    if uses >= _MIN_USES_TO_PACK:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return lambda values: _onednn_linear(values, weight)


def product(values: Tensor, weight: Tensor) -> Tensor:
    """`values @ weight.T` for two matrices, with gradients."""
    return _Product.apply(values, weight)


def transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` for two tall matrices, without gradients."""
    if _suits_onednn(right, len(right)) and min(left.shape[1], right.shape[1]) >= _MIN_WIDTH:
        return _onednn_linear(left.T, right.T)
    return left.T @ right


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(values, weight)
        return multiplier(weight, len(values))(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:  # type: ignore[override]
        values, weight = ctx.saved_tensors
        return (
            multiplier(weight.T, len(grad))(grad) if ctx.needs_input_grad[0] else None,
            transposed_product(grad, values) if ctx.needs_input_grad[1] else None,
        )


def _suits_onednn(matrix: Tensor, rows: int) -> bool:
    return (
        matrix.device.type == "cpu"
        and matrix.dtype == torch.float32
        and rows >= _MIN_ROWS
        and min(matrix.shape) >= _MIN_WIDTH
        and bool(torch.backends.mkldnn.enabled)
        and _onednn_works()
    )


def _onednn_linear(values: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(values, weight, None, "none", [], "")


@cache
def _onednn_works() -> bool:
    """These operators are torch.compile's and not public, so they are tried before they are trusted."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    matrix = torch.arange(16, dtype=torch.float32, device="cpu").view(4, 4)
    try:
        forms = (matrix.T, torch.ops.mkldnn._reorder_linear_weight(matrix.T.contiguous(), 4))
        expected = (matrix.double() @ matrix.double()).float()
        return all(torch.equal(_onednn_linear(matrix, weight), expected) for weight in forms)
    except (AttributeError, RuntimeError, TypeError):
        return False
