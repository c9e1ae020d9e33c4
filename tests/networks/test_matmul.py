"""Holds the oneDNN products to torch's own."""

import pytest
import torch
from torch.nn import functional

from pyrl.networks import matmul


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setattr(matmul, "_mkl_is_held_back", lambda: True)
    torch.manual_seed(0)
    return [torch.randn(shape).requires_grad_() for shape in [(300, 130), (100, 130), (100,)]]


def test_the_onednn_operators_of_this_torch_work():
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("oneDNN is used on x86 only")
    assert matmul._onednn_works()


def derivatives(linear, tensors):
    outputs = linear(*tensors)
    first = torch.autograd.grad(outputs.square().mean(), tensors, create_graph=True)
    second = torch.autograd.grad(first[0].square().sum(), tensors)
    return [outputs, *first, *second]


@pytest.mark.parametrize("with_bias", [True, False])
def test_values_and_two_orders_of_derivatives(tensors, with_bias):
    tensors = tensors if with_bias else tensors[:2]
    ours, exact = (derivatives(linear, tensors) for linear in (matmul.linear, functional.linear))
    for one, other in zip(ours, exact, strict=True):
        assert (one - other).norm() < 1e-5 * other.norm()


def test_sliced_inputs_and_a_broadcast_gradient(tensors):
    wide = torch.randn(300, 260)[:, ::2]
    gradients = [
        torch.autograd.grad(linear(wide, *tensors[1:]).sum(), tensors[1:])
        for linear in (matmul.linear, functional.linear)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


@pytest.mark.parametrize("uses", [1, 100])
def test_a_multiplier_takes_any_number_of_rows(tensors, uses):
    values, weight = tensors[0].detach(), tensors[1].detach()
    multiply = matmul.multiplier(weight, len(values), uses)
    for rows in (values, values[:7]):
        torch.testing.assert_close(multiply(rows), rows @ weight.T, rtol=0, atol=1e-4)


def test_autocast_is_followed(tensors):
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul.linear(*tensors).dtype == torch.bfloat16
