import pytest
import torch

from pyrl.errors import InputError
from pyrl.networks.mlp import LinearMLP


def names(network):
    return [name.removeprefix("mlp.") for name, _ in network.named_parameters()]


def test_by_default_hidden_layers_have_a_norm_in_place_of_a_bias():
    expected = ["linear0.weight", "norm0.weight", "norm0.bias", "linear1.weight", "linear1.bias"]
    assert names(LinearMLP([3, 4, 2])) == expected
    assert "linear0.bias" in names(LinearMLP([3, 4, 2], bias=True))
    assert names(LinearMLP([3, 4, 2], norm_cfg=None, bias=False)) == ["linear0.weight", "linear1.weight"]


def test_an_activated_output_is_normalised_and_rectified():
    network, inputs = LinearMLP([3, 6], inactivated_output=False), torch.randn(5, 3)
    expected = torch.nn.functional.layer_norm(inputs @ network.mlp.linear0.weight.T, (6,)).relu()
    torch.testing.assert_close(network(inputs), expected)


def test_zero_init_output_shrinks_the_last_layer_a_hundredfold():
    last_layers = []
    for option in (False, True):
        torch.manual_seed(0)
        last_layers.append(LinearMLP([3, 4, 2], zero_init_output=option).mlp.linear1)
    torch.testing.assert_close(last_layers[1].weight * 100, last_layers[0].weight)
    assert not last_layers[1].bias.any()


@pytest.mark.parametrize("kind", ["xavier_init", "orthogonal_init"])
def test_initialisers_take_a_gain_and_a_bias(kind):
    torch.manual_seed(0)
    layer = LinearMLP([100, 100], linear_init_cfg=dict(type=kind, gain=3, bias=0.5)).mlp.linear0
    assert layer.weight.std().item() == pytest.approx(0.3, rel=0.03)
    assert (layer.bias == 0.5).all()


def test_only_the_chosen_columns_are_read():
    network, inputs = LinearMLP([2, 3], columns=[4, 1]), torch.randn(6, 5)
    torch.testing.assert_close(network(inputs), network.mlp.linear0(inputs[:, [4, 1]]))
    with pytest.raises(InputError, match="names 4, but the input's columns are 0 to 3"):
        network(inputs[:, :4])
    with pytest.raises(InputError, match="is 3, but columns names 2"):
        LinearMLP([3, 3], columns=[4, 1])
