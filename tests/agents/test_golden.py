"""The same numbers as ManiSkill2-Learn."""

import json

import numpy as np
import pytest
import torch

from pyrl.agents.ppo import Minibatch
from pyrl.compat.checkpoint import ReferenceCheckpoint, load_reference_algorithm
from pyrl.compat.weights import own_name
from pyrl.data.batch import Batch, Rollout
from pyrl.errors import InputError
from tests.agents.helpers import (
    FixedSampler,
    as_rollout,
    assert_same,
    collect,
    golden_agent,
    make_agent,
    random_transitions,
    section,
    weights,
)


@pytest.fixture(scope="module")
def math(golden):
    return np.load(golden / "ppo_math.npz")


def parameter(agent, reference_name):
    owner, _, name = reference_name.partition(".")
    network = agent.policy.actor if owner == "actor" else agent.networks[owner]
    return network.state_dict(keep_vars=True)[own_name(name)]


@pytest.mark.parametrize("rew_norm", [0, 1])
@pytest.mark.parametrize("ignore_dones", [0, 1])
def test_advantages_and_returns(math, rew_norm, ignore_dones):
    constants = dict(gamma=float(math["gae/gamma"]), lmbda=float(math["gae/lmbda"]))
    agent = make_agent("PPO", rew_norm=rew_norm, ignore_dones=ignore_dones, adv_norm=False, **constants)
    for call in (0, 1):
        given = {key: value[:, 0] for key, value in section(math, f"gae/input{call}/").items()}
        wanted = section(math, f"gae/rew_norm{rew_norm}_ignore_dones{ignore_dones}/call{call}/")
        cuts = given["episode_dones"].bool() | given["is_truncated"].bool()
        rollout = Rollout({}, 1, torch.arange(40, 80), None, given["rewards"], given["dones"], cuts, {})
        targets, _ = agent.compute_returns(
            rollout, torch.cat([given["critic_values"], given["critic_next_values"]])
        )
        for name, found in zip(("advantages", "returns", "old_values"), targets, strict=True):
            assert_same(found, wanted[name][:, 0].float(), 1e-5)
        if rew_norm:
            assert_same(agent.rew_rms.mean, wanted["rms_mean"], 1e-5)
            assert_same(agent.rew_rms.var, wanted["rms_var"], 1e-5)
            assert agent.rew_rms.count == wanted["rms_n"]


def reduce_golden_minibatch(agent, math):
    given = section(math, "minibatch/")
    columns = [given[name].flatten() for name in ("old_log_p", "advantages", "returns", "old_values")]
    batch = Minibatch(section(math, "minibatch/obs/"), None, given["actions"], *columns)
    demos = Batch(section(math, "minibatch/demo/obs/"), given["demo/actions"])
    step = agent.phases["joint"]
    step.begin()
    step.accumulate(*agent.joint_loss(batch, demos, torch.tensor(agent.dapg_lambda)), 1)
    return step.reduce()


@pytest.mark.parametrize(
    ("variant", "options"),
    [("default", {}), ("detach", dict(detach_actor_feature=True)), ("value_clip", dict(critic_clip=0.2))],
)
def test_the_terms_of_one_step(golden, math, variant, options):
    agent = golden_agent(golden, "pointnet_dapg", **options)
    report = reduce_golden_minibatch(agent, math)
    report["grad/clipped_grad_norm"] = report["grad/grad_norm"] * agent.phases["joint"].apply()
    names = [key.removeprefix(f"loss/{variant}/") for key in math if key.startswith(f"loss/{variant}/")]
    wanted = {name: float(math[f"loss/{variant}/{name}"]) for name in names if "/" in name}
    assert len(wanted) == 17
    assert {name: report[name] for name in wanted} == pytest.approx(wanted, rel=1e-5, abs=1e-5)


def test_one_step_continues_from_the_stored_optimizer_state(golden, math):
    agent = golden_agent(golden, "pointnet_dapg")
    parameters = [parameter(agent, str(name)) for name in math["loss/default/param_names"]]
    before = [entry.detach().clone() for entry in parameters]
    reduce_golden_minibatch(agent, math)
    agent.phases["joint"].apply()
    gradients = [float(entry.grad.norm()) for entry in parameters]
    steps = [float((entry.detach() - old).norm()) for entry, old in zip(parameters, before, strict=True)]
    assert gradients == pytest.approx(math["loss/default/clipped_grad_norm_per_param"], abs=1e-5)
    assert steps == pytest.approx(math["loss/default/step_norm_per_param"], rel=1e-4)
    assert agent.updates == 1, "a trained critic is not warmed up again"


@pytest.mark.parametrize("options", [{}, dict(micro_batch_size=7)], ids=["whole", "accumulated"])
def test_two_whole_updates(golden, options):
    arrays = np.load(golden / "ppo_update.npz")
    agent = golden_agent(golden, "tiny_dapg", **options)
    demos = FixedSampler(Batch(section(arrays, "demo/obs/"), torch.from_numpy(arrays["demo/actions"])))
    for update in ("update0", "update1"):
        given = section(arrays, f"{update}/rollout/")
        obs, next_obs = (section(arrays, f"{update}/rollout/{name}/") for name in ("obs", "next_obs"))
        batch = Batch(obs, given["actions"], given["rewards"][:, 0], next_obs, given["dones"][:, 0])
        cuts = (given["episode_dones"].bool() | given["is_truncated"].bool())[:, 0]
        metrics = agent.run_update(as_rollout(batch, cuts), demos)
        after = section(arrays, f"{update}/after/")
        assert agent.dapg_lambda == pytest.approx(float(after.pop("dapg_lambda")))
        for name, wanted in after.items():
            assert_same(parameter(agent, name).detach(), wanted.view_as(parameter(agent, name)), 1e-5)
        wanted = {name: float(value) for name, value in section(arrays, f"{update}/log/").items()}
        assert {name: float(metrics[name]) for name in wanted} == pytest.approx(wanted, rel=1e-5, abs=1e-5)


def test_a_checkpoint_with_statistics_that_the_config_lacks_is_refused(golden):
    with pytest.raises(InputError, match="holds rew_rms"):
        golden_agent(golden, "tiny_dapg", rew_norm=False)


def test_stored_optimizer_state_reaches_sac_and_its_temperature(golden):
    state = torch.load(golden / "state_sac.ckpt", weights_only=True)["state_dict"]
    orders = json.loads((golden / "state_sac.json").read_text())["optimizer_parameters"]
    for optimizer, names in orders.items():
        state[optimizer]["state"] = {
            place: dict(step=7, exp_avg=state[name], exp_avg_sq=state[name] ** 2)
            for place, name in enumerate(names)
        }
    agent = golden_agent(golden, "state_sac", load=False)
    load_reference_algorithm(agent, ReferenceCheckpoint(state))
    assert agent.optimizers.keys() == {"actor", "critic", "alpha"}
    for optimizer in agent.optimizers.values():
        stored = optimizer.state_dict()["moments"]
        assert_same({name: stored[name]["exp_avg"] for name in stored}, optimizer.named)


def test_a_sac_checkpoint_gives_the_stored_q_values(golden):
    agent = golden_agent(golden, "state_sac")
    io = section(np.load(golden / "state_sac_io.npz"), "")
    with torch.no_grad():
        assert_same(agent.critic({"state": io["obs"]}, io["actions"]), io["q"], 1e-5)
        assert_same(agent.target_critic({"state": io["obs"]}, io["actions"]), io["target_q"], 1e-5)
    stored = torch.load(golden / "state_sac.ckpt", weights_only=True)["state_dict"]["log_alpha"]
    assert_same(agent.log_alpha.detach(), stored)


@pytest.mark.parametrize(
    "name",
    ["pointnet_dapg", "impala_ppo", "frameminers_dapg", "tiny_dapg", "state_ppo", "state_sac", "pointnet_bc"],
)
def test_every_checkpoint_trains_on(golden, name):
    agent = golden_agent(golden, name, batch_size=2, **({"max_kl": None} if "impala" in name else {}))
    before = weights(agent)
    sampler = FixedSampler(random_transitions(agent.spec, 2))
    metrics = agent.run_update(collect(agent, 2) if agent.runner == "on_policy" else sampler, sampler)
    assert all(np.isfinite(float(value)) for value in metrics.values())
    changed = {key for key, value in weights(agent).items() if not torch.equal(value, before[key])}
    matrices = {key for key in before if key.endswith(".weight") and not key.startswith("target")}
    assert matrices <= changed
