import numpy as np
import pytest
import torch

from pyrl.compat.weights import own_name
from tests.networks.helpers import GOLDEN_NAMES, GoldenAgent, as_tensors


@pytest.fixture(scope="module", params=GOLDEN_NAMES)
def agent(request, golden):
    return GoldenAgent.load(golden, request.param)


def our_outputs(agent):
    """How to compute each array that a golden file may hold."""
    actor = agent.policy.actor
    obs = agent.policy.normalize(as_tensors(agent.obs))
    actions = torch.from_numpy(agent.arrays.get("actions", np.zeros(0)))
    distribution = actor.distribution(obs)
    squashed = agent.description["agent_cfg"]["type"] == "SAC"
    return {
        "eval_action": distribution.mode,
        "normalized_obs": lambda: obs["state"],
        "visual_feature": lambda: actor.encoder(obs),
        "backbone_output": lambda: actor.outputs(obs),
        "mean": lambda: distribution.mode() if squashed else distribution.mean,
        "std": lambda: distribution.std,
        "log_prob": lambda: distribution.log_prob(actions),
        "entropy": distribution.entropy,
        "value": lambda: agent.critic()(obs, features=actor.encode(obs)),
        "q": lambda: agent.critic()(obs, actions),
        "target_q": lambda: agent.critic("target_critic")(obs, actions),
    }


@pytest.mark.parametrize("with_gradient", [False, True])
def test_every_golden_output_matches(agent, with_gradient):
    with torch.set_grad_enabled(with_gradient):
        compute = our_outputs(agent)
        for name, expected in agent.arrays.items():
            if not name.startswith("obs") and name != "actions":
                ours = compute[name]().detach().numpy()
                np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5, err_msg=name)


def test_act_gives_the_golden_actions(agent):
    obs = agent.arrays.get("obs", agent.obs)
    np.testing.assert_allclose(agent.policy.act(obs), agent.arrays["eval_action"], rtol=0, atol=1e-5)


def test_parameters_are_in_the_order_of_the_stored_optimizers(agent):
    for optimizer, names in agent.description["optimizer_parameters"].items():
        if optimizer == "alpha_optim":
            continue
        network = agent.policy.actor if optimizer == "actor_optim" else agent.critic()
        theirs = [own_name(name).removeprefix("actor.").removeprefix("critic.values.0.") for name in names]
        ours = [name.removeprefix("values.0.") for name, _ in network.named_parameters()]
        if not any("visual_nn" in name for name in names):
            ours = [name for name in ours if "visual_nn" not in name]
        assert ours == [name.removeprefix("critic.") for name in theirs]
