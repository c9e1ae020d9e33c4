"""Holds the tuned PointNet to the plain one."""

import copy

import h5py
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from pyrl.networks import matmul
from pyrl.networks.pointnet import cpu_kernel, fused, pooling
from pyrl.networks.pointnet.model import PointLayers, PointNet, _unpack


def trained_looking(widths, feature_transform=(), dtype=torch.float64, seed=0, **options):
    """A PointNet whose gains have both signs, and whose biases are not zero."""
    torch.manual_seed(seed)
    network = PointNet(6, widths, feature_transform, **options).to(dtype)
    for name, parameter in network.named_parameters():
        if "norm" in name:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.7)
    return network


def plain_twin(network):
    twin = copy.deepcopy(network)
    for module in twin.modules():
        if isinstance(module, PointLayers):
            module.tuned = False
    return twin


def clouds(batch, points, dtype=torch.float64):
    return {
        "xyz": torch.randn(batch, points, 3, dtype=dtype),
        "rgb": torch.rand(batch, points, 3, dtype=dtype),
    }


def outputs_and_gradients(network, obs, to_points):
    xyz = obs["xyz"].clone().requires_grad_(to_points)
    outputs = network(obs | {"xyz": xyz})
    inputs = [tensor for tensor in (xyz, *network.parameters()) if tensor.requires_grad]
    weights = torch.arange(outputs.numel(), device=outputs.device).view_as(outputs).sin().to(outputs.dtype)
    return [outputs, *torch.autograd.grad(outputs, inputs, weights)]


def assert_same_as_plain(network, obs, to_points=True, tolerance=1e-9):
    tuned, plain = (outputs_and_gradients(each, obs, to_points) for each in (network, plain_twin(network)))
    for ours, expected in zip(tuned, plain, strict=True):
        torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance * (1 + expected.abs().max().item()))


class LargestTensor(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@settings(max_examples=30)
@given(
    widths=st.lists(st.integers(3, 40), min_size=1, max_size=4),
    batch=st.integers(1, 5),
    points=st.integers(1, 70),
    to_points=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_outputs_and_gradients_equal_the_plain_ones(widths, batch, points, to_points, seed):
    assert_same_as_plain(trained_looking(widths, seed=seed), clouds(batch, points), to_points)


@pytest.mark.parametrize("feature_transform", [[1], [2], [1, 2]])
def test_gradients_reach_the_learned_transforms(feature_transform):
    assert_same_as_plain(trained_looking([8, 16, 32], feature_transform), clouds(3, 30))


@pytest.mark.parametrize("values", [32 * 7, 32 * 50, 32 * 120])
def test_chunks_of_a_cloud_or_of_a_batch_give_the_same(monkeypatch, values):
    monkeypatch.setattr(fused, "CPU_CHUNK_VALUES", values)
    monkeypatch.setattr(fused, "CPU_CHUNK_PAIRS", 64)
    assert_same_as_plain(trained_looking([8, 32]), clouds(5, 50))


def test_the_gpu_way_of_listing_winners_gives_the_same(monkeypatch):
    monkeypatch.setattr(fused, "distinct_winners", fused.repeated_winners)
    assert_same_as_plain(trained_looking([8, 16, 32]), clouds(4, 50))


@pytest.mark.parametrize(("onednn", "kernel"), [(True, False), (False, False), (True, True)])
def test_real_clouds_at_full_size_in_float32(golden, monkeypatch, onednn, kernel):
    if not kernel:
        monkeypatch.setattr(pooling, "checked_kernels", lambda *_: None)
    monkeypatch.setattr(matmul, "_mkl_is_held_back", lambda: onednn)
    with h5py.File(golden / "converted_pointcloud.h5", "r") as file:
        obs = {key: torch.tensor(file[f"traj_1/dict_str_obs/dict_str_{key}"][:6]) for key in ("xyz", "rgb")}
    network = trained_looking([64, 128, 512], dtype=torch.float32)
    torch.testing.assert_close(network(obs), plain_twin(network)(obs), rtol=0, atol=1e-5)
    # A near-tie may go to another point in float32, which moves the gradient a little.
    assert_same_as_plain(network, obs, to_points=False, tolerance=2e-3)


@settings(max_examples=25)
@given(
    widths=st.tuples(*3 * [st.sampled_from([3, 17, 63, 64, 65, 130])]),
    batch=st.integers(1, 3),
    points=st.sampled_from([1, 2, 95, 96, 97, 200]),
    seed=st.integers(0, 1000),
)
def test_the_cpu_kernel_finds_each_peak_and_a_point_that_has_it(widths, batch, points, seed):
    layers = trained_looking(widths, dtype=torch.float32, seed=seed).layers
    layers[0].norm.weight.data[0] = 0
    cloud = torch.randn(batch, points, 6).relu()
    peaks, winners = cpu_kernel.find_peaks(cloud, list(map(_unpack, layers)), True)
    every, last = copy.deepcopy(layers).double()(cloud.double()).float(), layers[-1].norm
    torch.testing.assert_close((peaks * last.weight + last.bias).relu(), every.amax(1), rtol=0, atol=1e-3)
    torch.testing.assert_close(every.gather(1, winners[:, None])[:, 0], every.amax(1), rtol=0, atol=1e-3)


@pytest.mark.parametrize("widths", [(6, 64, 128, 512), (3, 64, 128, 1024), (6, 32, 64, 128)])
def test_the_cpu_kernel_passes_its_first_use_check(widths):
    assert pooling.checked_kernels(pooling.cpu_kernels, widths, True, True, torch.device("cpu"))


def test_the_cpu_kernel_is_used_and_threads_change_nothing(monkeypatch):
    network, obs = trained_looking([32, 64, 128], dtype=torch.float32), clouds(40, 50, torch.float32)
    monkeypatch.setattr(pooling, "find_peaks", None)
    outputs = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        outputs.append(network(obs))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_cpu_kernel_hides_no_nan(value):
    network, obs = trained_looking([32, 64, 128], dtype=torch.float32), clouds(2, 200, torch.float32)
    obs["xyz"][1, 7, 0] = value
    outputs = network(obs)
    assert outputs[0].isfinite().all() and outputs[1].isnan().all()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_follows_new_clouds():
    network = trained_looking([32, 64, 128], dtype=torch.float32)
    traced, obs = torch.jit.trace(network, (clouds(2, 20, torch.float32),)), clouds(2, 20, torch.float32)
    torch.testing.assert_close(traced(obs), network(obs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("width", [3, 9])
def test_points_of_another_width_never_reach_a_kernel(width):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        trained_looking([32, 64, 128], dtype=torch.float32).layers.pool(torch.randn(2, 20, width))


def test_repeated_points_blank_clouds_and_zero_gains():
    network = trained_looking([8, 16, 32])
    for layer in list(network.layers)[:2]:
        layer.norm.weight.data[:2] = 0
    obs = {key: value.repeat(1, 3, 1) for key, value in clouds(3, 10).items()}
    for value in obs.values():
        value[0] = 0
    assert_same_as_plain(network, obs, to_points=False)
    torch.testing.assert_close(network.float()(obs), plain_twin(network)(obs), rtol=0, atol=1e-5)


def test_frozen_layers_get_no_gradient():
    network = trained_looking([8, 16, 32])
    network.layers[0].requires_grad_(False)
    assert_same_as_plain(network, clouds(2, 20), to_points=False)


def test_values_are_bit_for_bit_the_same_with_and_without_gradients():
    network, obs = trained_looking([64, 128, 256], dtype=torch.float32), clouds(3, 300, torch.float32)
    with torch.no_grad():
        acted = network(obs)
    assert torch.equal(network(obs), acted)


@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_nan_point_is_not_hidden(with_gradient):
    obs = clouds(2, 20)
    obs["xyz"][1, 7, 0] = torch.nan
    with torch.set_grad_enabled(with_gradient):
        outputs = trained_looking([8, 16])(obs)
    assert outputs[0].isfinite().all() and outputs[1].isnan().all()


@pytest.mark.parametrize(
    "options",
    [
        dict(norm_cfg=dict(type="BN1d")),
        dict(norm_cfg=None),
        dict(norm_cfg=dict(type="LN1d", elementwise_affine=False)),
        dict(act_cfg=dict(type="GELU")),
    ],
)
def test_other_layers_take_the_plain_path(options):
    network, obs = trained_looking([8, 16], **options), clouds(3, 20)
    expected = network.layers(torch.cat([obs["xyz"], obs["rgb"]], dim=-1)).amax(1)
    assert torch.equal(network(obs), expected)


def test_byte_colours_equal_float_colours():
    network, obs = trained_looking([8, 16]), clouds(2, 20)
    colours = torch.randint(0, 256, (2, 20, 3), dtype=torch.uint8)
    assert torch.equal(network(obs | {"rgb": colours}), network(obs | {"rgb": colours.double() / 255}))


def test_the_wide_layer_is_never_formed_for_the_whole_batch(monkeypatch):
    monkeypatch.setattr(fused, "CPU_CHUNK_VALUES", 400 * 128 // torch.get_num_threads())
    with LargestTensor() as operations:
        trained_looking([8, 16, 128])(clouds(16, 400)).sum().backward()
    assert operations.largest == 400 * 128


def test_off_the_cpu_nothing_is_read_back():
    """The meta device has no values, so an operation that needs one on the host fails there."""
    network = trained_looking([8, 16, 32], [1, 2]).to("meta")
    obs = {key: value.to("meta") for key, value in clouds(3, 20).items()}
    _, *gradients = outputs_and_gradients(network, obs, to_points=False)
    assert [each.shape for each in gradients] == [each.shape for each in network.parameters()]


def test_bfloat16_autocast_stays_close_and_trains():
    network, obs = trained_looking([16, 32], dtype=torch.float32), clouds(2, 50, torch.float32)
    exact, *exact_gradients = outputs_and_gradients(network, obs, to_points=False)
    with torch.autocast("cpu", torch.bfloat16):
        rough, *rough_gradients = outputs_and_gradients(network, obs, to_points=False)
    assert 0 < (rough - exact).abs().max() < 0.1
    for ours, expected in zip(rough_gradients, exact_gradients, strict=True):
        assert torch.cosine_similarity(ours.flatten(), expected.flatten(), dim=0) > 0.9


@pytest.mark.slow
def test_torch_compile_passes_over_the_tuned_path():
    network, obs = trained_looking([8, 16]), clouds(2, 20)
    traced = []
    compiled = torch.compile(network, backend=lambda graph, inputs: traced.append(graph.code) or graph)
    torch.testing.assert_close(
        outputs_and_gradients(compiled, obs, to_points=False),
        outputs_and_gradients(network, obs, to_points=False),
    )
    assert traced and not any("norm(" in code for code in traced)


@pytest.mark.gpu
def test_on_cuda_it_equals_the_plain_one_and_never_waits_for_the_device():
    network = trained_looking([64, 128, 512]).cuda()
    obs = {key: value.cuda() for key, value in clouds(8, 1250).items()}
    assert_same_as_plain(network, obs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        network(obs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("widths, points", [([64, 128, 512], 1250), ([32, 64, 128], 256)])
def test_a_clouds_output_does_not_depend_on_its_place_in_the_batch(widths, points):
    """Evaluation repeats exactly only if this holds."""
    network, obs = trained_looking(widths, dtype=torch.float32), clouds(7, points, torch.float32)
    with torch.no_grad():
        moved = network({key: value.roll(3, 0) for key, value in obs.items()})
        assert torch.equal(moved, network(obs).roll(3, 0))


def test_xyz_scale_changes_the_unit_of_positions_alone():
    obs = clouds(2, 9)
    scaled, unscaled = trained_looking([8, 16], xyz_scale=10), trained_looking([8, 16])
    torch.testing.assert_close(scaled(obs), unscaled(obs | {"xyz": 10 * obs["xyz"]}))
