import pytest
import torch

from pyrl.compat.weights import load_reference_policy, load_reference_weights
from pyrl.errors import InputError
from pyrl.networks.running_stats import RunningStats
from pyrl.networks.weights import load_weights
from tests.networks.helpers import GoldenAgent, build_policy


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda state: state.pop("bias"), "it lacks bias"),
        (lambda state: state.update(extra=torch.zeros(1)), "the network has no extra"),
        (lambda state: state.update(bias=torch.zeros(5)), r"bias \(\(5,\) in the checkpoint, \(2,\) in the"),
        (lambda state: state.update(bias="text"), "a str in the checkpoint"),
        (lambda state: state["bias"].fill_(torch.nan), "NaN in bias"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(change, message):
    layer, state = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2).state_dict()
    before = layer.weight.clone()
    change(state)
    with pytest.raises(InputError, match=message):
        load_weights(layer, state, "the layer")
    assert torch.equal(layer.weight, before)


def test_the_prefix_of_a_wrapped_agent_is_dropped(golden):
    agent = GoldenAgent.load(golden, "state_ppo")
    policy = build_policy(agent.description["agent_cfg"], agent.policy.spec)
    load_reference_policy(policy, {f"module.{name}": value for name, value in agent.state.items()})
    torch.testing.assert_close(policy.state_dict(), agent.policy.state_dict(), rtol=0, atol=0)


def test_the_actors_copy_of_a_shared_encoder_wins(golden):
    agent = GoldenAgent.load(golden, "tiny_dapg")
    name = "backbone.visual_nn.conv.mlp.layer0.norm.bias"
    agent.state[f"critic.values.0.{name}"] = agent.state[f"actor.{name}"] + 1
    encoder = agent.critic().values[0].encoder
    assert torch.equal(encoder.layers[0].norm.bias, agent.state[f"actor.{name}"])


def test_return_statistics_load(golden):
    state, stats = GoldenAgent.load(golden, "tiny_dapg").state, RunningStats()
    load_reference_weights(stats, state, "rew_rms")
    assert stats.var == state["rew_rms._var"] and stats.count == state["rew_rms.n"]


def test_another_network_or_a_missing_normaliser_is_refused(golden):
    tiny, state_ppo = (GoldenAgent.load(golden, name) for name in ("tiny_dapg", "state_ppo"))
    with pytest.raises(InputError, match="does not fit the actor"):
        load_reference_policy(tiny.policy, GoldenAgent.load(golden, "pointnet_bc").state)
    with pytest.raises(InputError, match="obs_norm=True"):
        load_reference_policy(tiny.policy, state_ppo.state)
