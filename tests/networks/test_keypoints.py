import pytest
import torch

from pyrl.errors import InputError
from pyrl.networks.pointnet.keypoints import PointKeypoints


def test_a_keypoint_that_favours_red_is_the_middle_of_the_red_points():
    network = PointKeypoints(6, num_keypoints=2, mlp_spec=[], xyz_scale=10)
    layer = network.scores.mlp.linear0
    layer.weight.data.zero_()[0, 3] = 10
    xyz = torch.tensor([[[1.0, 0, 0], [3, 2, 0], [-1, 4, 3]]])
    rgb = torch.tensor([[[255, 0, 0], [255, 0, 0], [0, 0, 255]]], dtype=torch.uint8)
    torch.testing.assert_close(network({"xyz": xyz, "rgb": rgb}), torch.tensor([[20.0, 10, 0, 10, 20, 10]]))


def test_the_order_of_points_does_not_matter():
    network, obs = PointKeypoints(6), {"xyz": torch.randn(2, 9, 3), "rgb": torch.rand(2, 9, 3)}
    backwards = {key: value.flip(1) for key, value in obs.items()}
    torch.testing.assert_close(network(obs), network(backwards), rtol=0, atol=1e-4)


def test_a_wrong_width_is_named():
    with pytest.raises(InputError, match="feat_dim expects an input of width 6, but gets 3"):
        PointKeypoints(6)({"xyz": torch.zeros(1, 4, 3)})


def test_the_output_and_its_gradient_are_those_of_a_plain_softmax_with_a_squashed_copy():
    torch.manual_seed(0)
    network = PointKeypoints(3, num_keypoints=4, xyz_scale=20, near=0.02).double()
    xyz = torch.randn(2, 50, 3, dtype=torch.float64)
    with torch.no_grad():
        network.scores.mlp.linear2.weight *= 10
    plain = (network.scores(20 * xyz).mT.softmax(2) @ xyz).flatten(1)
    outputs = network({"xyz": xyz}), torch.cat([20 * plain, (plain / 0.02).tanh()], 1)
    torch.testing.assert_close(*outputs)
    first = network.scores.mlp.linear0.weight
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), first) for each in outputs))


def test_mixed_precision_does_not_round_the_keypoints():
    network, obs = PointKeypoints(3), {"xyz": torch.randn(2, 9, 3)}
    with torch.autocast("cpu", torch.bfloat16):
        mixed = network(obs)
    assert torch.equal(mixed, network(obs))
