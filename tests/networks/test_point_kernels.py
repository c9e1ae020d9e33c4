"""PointNet's Triton kernels: on a GPU, and without one under Triton's interpreter and its compiler."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch

from pyrl.networks.pointnet.fused import Peaks, backpropagate, find_peaks
from pyrl.networks.pointnet.model import PointLayers, _unpack
from pyrl.networks.pointnet.pooling import Passes, checked_kernels, pool_with, triton_kernels
from tests.conftest import REPOSITORY

# Widths from the input on; clouds; points. They cover padding, hidden layers too wide for the kernels, none
# at all, one point, and tiles that end in the middle.
SHAPES = [
    ((6, 64, 128, 40), 2, 70),
    ((7, 20, 33, 50, 70), 3, 129),
    ((5, 16, 200, 33), 2, 65),
    ((5, 200, 16, 9), 2, 30),
    ((6, 40), 18, 1),
]
FULL_SIZE = [((6, 64, 128, 512), 70, 1250), ((6, 32, 64, 128), 300, 256), ((9, 64, 128, 1024), 1, 20_000)]


def errors(widths, clouds, count, device="cpu", exact=True):
    """Of the outputs, and the worst of the gradients, against the plain layers in float64."""
    torch.manual_seed(0)
    fast = PointLayers(widths, dict(type="LN1d", eps=1e-6), dict(type="ReLU"), tuned=True).to(device)
    for layer in fast:
        layer.norm.weight.data.normal_()[0] = 0
        layer.norm.bias.data.normal_(std=0.3)
    plain = copy.deepcopy(fast).double()
    # Units that float16 could not hold as they are.
    points = (1e5 * torch.randn(clouds, count, widths[0], device=device)).requires_grad_()
    every = plain(points.double())
    found, wanted = pool_with(triton_kernels(exact), points, list(map(_unpack, fast))), every.amax(1)
    weights = 1e-9 * torch.randn_like(wanted)
    if count > 1:
        weights *= every.detach().topk(2, dim=1).values.diff(dim=1)[:, 0] < (-1e-4 if exact else -0.02)
    ours = torch.autograd.grad((found * weights).sum(), [points, *fast.parameters()])
    theirs = torch.autograd.grad((wanted * weights).sum(), [points, *plain.parameters()])
    relative = lambda a, b: ((a - b).norm() / b.norm()).item()  # noqa: E731
    return relative(found, wanted), max(map(relative, ours, theirs))


def outputs_that_are_nan(device="cpu"):
    """For each of two clouds, of which the second has one bad point."""
    layers = PointLayers((6, 16, 32), dict(type="LN1d"), dict(type="ReLU"), tuned=True).to(device)
    points = torch.randn(2, 20, 6, device=device)
    points[1, 7, 0] = torch.nan
    return pool_with(triton_kernels(True), points, list(map(_unpack, layers))).isnan().sum(1).tolist()


def in_a_child(*arguments, **variables):
    command, env = [sys.executable, *arguments], os.environ | variables
    done = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.triton
def test_under_the_interpreter_values_and_gradients_are_the_plain_ones():
    # Triton chooses the interpreter as it is imported.
    script = (
        f"import json, {__name__} as t, pyrl.networks.pointnet.kernels as k; k.POINTS_AT_ONCE = 260;"
        "print(json.dumps([t.errors(*shape) for shape in t.SHAPES] "
        " + [t.errors(*t.SHAPES[0], exact=False), t.outputs_that_are_nan()]))"
    )
    *exact, rough, spoiled = in_a_child("-c", script, TRITON_INTERPRET="1")
    assert all(values < 2e-6 and gradients < 2e-5 for values, gradients in exact), exact
    assert 1e-5 < rough[0] < 2e-3 and rough[1] < 0.05
    assert spoiled == [0, 32]


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize(
    ("capability", "tiling", "shared_memory"), [(80, "large", 163), (86, "small", 99), (90, "large", 227)]
)
def test_the_kernels_compile_for_the_tensor_cores_and_fit(capability, tiling, shared_memory, tmp_path):
    module = "tests.networks.compile_kernels"
    compiled = in_a_child("-m", module, str(capability), tiling, TRITON_CACHE_DIR=str(tmp_path))
    assert {name for name, _, _ in compiled} == {"_hidden", "_search", "_last_backward", "_hidden_backward"}
    assert all(uses_mma and shared <= shared_memory * 1024 for _, shared, uses_mma in compiled), compiled


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES + FULL_SIZE, ids=str)
def test_on_a_gpu_they_have_float32s_precision(shape):
    values, gradients = errors(*shape, device="cuda")
    # Among thousands of winners, a ReLU's input may round to the other side of 0.
    assert values < 5e-6 and gradients < (5e-5 if shape in SHAPES else 2e-3)


@pytest.mark.gpu
def test_on_a_gpu_they_pass_their_check_repeat_exactly_and_let_nan_through():
    widths, device = (6, 64, 128, 512), torch.device("cuda")
    assert all(checked_kernels(triton_kernels, widths, exact, False, device) for exact in (True, False))
    layers = PointLayers(widths, dict(type="LN1d"), dict(type="ReLU"), tuned=True).to(device)
    points = torch.randn(9, 300, 6, device=device)
    first, second = (
        torch.autograd.grad(layers.pool(points).sum(), layers[0].linear.weight) for _ in range(2)
    )
    assert torch.equal(first[0], second[0])
    layers[0].linear.weight.data[3, 2] = torch.nan
    assert layers.pool(points).isnan().all()
    assert outputs_that_are_nan(device) == [0, 32]


def plain_search(points, layers, with_winners):
    return find_peaks(points, layers, with_winners, points.dtype)


def wrong_search(*arguments):
    standardized, winners = plain_search(*arguments)
    return Peaks(standardized * 1.01, winners)


def wrong_gradients(*arguments):
    points_grad, grads = backpropagate(*arguments)
    return points_grad, [-grads[0], *grads[1:]]


@pytest.mark.parametrize(
    ("passes", "said"),
    [
        (Passes(plain_search, backpropagate), None),
        (Passes(wrong_search, backpropagate), "differ from the plain"),
        (Passes(plain_search, wrong_gradients), "differ from the plain"),
        (Passes(plain_search, lambda *_: 1 / 0), "do not run here (ZeroDivisionError"),
    ],
)
def test_the_first_use_check_yields_to_torch_with_a_warning(passes, said, caplog):
    random_state = torch.get_rng_state()
    with torch.no_grad():
        chosen = checked_kernels.__wrapped__(
            lambda exact: passes, (6, 16, 32), True, True, torch.device("cpu")
        )
    assert (chosen, caplog.text) == (passes, "") if said is None else chosen is None and said in caplog.text
    assert torch.equal(torch.get_rng_state(), random_state)
