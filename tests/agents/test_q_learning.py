"""DDPG, TD3, TD3+BC and IQL: their losses by hand, what they learn, and going on online."""

import dataclasses

import pytest
import torch

from pyrl.errors import InputError
from pyrl.spaces import EnvSpec
from tests.agents.helpers import (
    ADAM,
    STATE_SPEC,
    FixedSampler,
    assert_same,
    build_agent,
    iterate,
    mlp,
    random_transitions,
    through_a_file,
    weights,
)
from tests.conftest import REPOSITORY

KINDS = ["DDPG", "TD3", "TD3BC", "OnlineTD3BC", "IQL", "OnlineIQL"]


def make(kind, spec=STATE_SPEC, seed=0, **options):
    head = dict(type="GaussianHead", predict_std=False) if "IQL" in kind else dict(type="TanhHead")
    critic = dict(type="ContinuousCritic", optim_cfg=ADAM)
    cfg = dict(
        type=kind,
        batch_size=8,
        actor_cfg=dict(type="ContinuousActor", nn_cfg=mlp(3, 16, 2), head_cfg=head, optim_cfg=ADAM),
        critic_cfg=critic | dict(nn_cfg=mlp(5, 32, 1), num_heads=1 if kind == "DDPG" else 2),
    )
    cfg |= dict(value_cfg=critic | dict(nn_cfg=mlp(3, 16, 1))) if "IQL" in kind else {}
    return build_agent(cfg | options, spec, seed=seed)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_after_every_iteration_is_exact_and_every_metric_is_described(kind):
    alone, resumed = make(kind), make(kind)
    for seed in range(3):
        assert_same(metrics := iterate(alone, seed), iterate(resumed, seed))
        state, resumed = through_a_file(resumed.state_dict()), make(kind, seed=seed + 1)
        resumed.load_state_dict(state)
    assert_same(weights(alone), weights(resumed))
    page = (REPOSITORY / "docs/offline_rl.md").read_text()
    own = [name.partition("/")[2] for name in metrics if name.startswith(alone.prefix)]
    assert own and [name for name in own if f"`{name}`" not in page] == []


@pytest.mark.parametrize("kind", ["DDPG", "TD3", "IQL"])
def test_the_target_bootstraps_from_the_lowest_q_or_the_value_and_not_past_an_ending(kind):
    options = dict(gamma=0.5, reward_scale=2, reward_shift=-1, obs_norm=False)
    agent = make(kind, **options, **(dict(target_noise_clip=0) if kind == "TD3" else {}))
    iterate(agent, 0)
    batch = random_transitions(STATE_SPEC, 32)
    if kind == "IQL":
        after = agent.value(batch.next_obs)[:, 0]
    else:
        after = agent.target_critic(batch.next_obs, agent.target_actor(batch.next_obs)).min(1).values
    target = 2 * batch.rewards - 1 + torch.where(batch.dones, 0, 0.5 * after)
    expected = sum((q - target).square().mean() for q in agent.critic(batch.obs, batch.actions).T)
    assert batch.dones.any()
    assert_same(agent.critic_loss(batch)[0], expected, 1e-5)


def test_td3_delays_its_actor_and_its_targets():
    agent, changed = make("TD3", policy_delay=3), []
    for seed in range(4):
        before = weights(agent)
        iterate(agent, seed)
        changed.append({k.partition(".")[0] for k, v in weights(agent).items() if not v.equal(before[k])})
    everything = {"critic", "policy", "target_critic", "target_actor"}
    assert changed == [everything, {"critic"}, {"critic"}, everything]


def test_the_td3_bc_loss_is_the_papers_in_units_of_the_action_range():
    agent = make("TD3BC", EnvSpec(STATE_SPEC.obs, (-4.0, -4.0), (4.0, 4.0)), obs_norm=False)
    batch = random_transitions(STATE_SPEC, 32)
    actions = agent.policy.actor(batch.obs)
    q = agent.critic(batch.obs, actions)[:, 0]
    expected = -2.5 / q.abs().mean() * q.mean() + 0.5 * ((actions - batch.actions) / 4).square().mean()
    assert_same(agent.constrained_loss(batch, torch.tensor(0.5))[0], expected, 1e-5)


def test_the_iql_losses_are_the_papers():
    agent = make("IQL", obs_norm=False, expectile=0.9, beta=8, max_weight=1.5)
    batch = random_transitions(STATE_SPEC, 64)
    advantage = agent.target_critic(batch.obs, batch.actions).min(1).values - agent.value(batch.obs)[:, 0]
    log_p = agent.policy.actor.distribution(batch.obs).log_prob(batch.actions)
    terms = agent.value_and_actor_loss(batch)[1]
    assert advantage.min() < 0 and (8 * advantage).exp().max() > 1.5
    assert_same(terms["iql/value_loss"], ((0.9 - (advantage < 0).float()).abs() * advantage**2).mean(), 1e-6)
    assert_same(terms["iql/actor_loss"], -((8 * advantage).exp().clamp(max=1.5) * log_p).mean(), 1e-6)


@pytest.mark.parametrize("kind", ["DDPG", "TD3BC", "IQL"])
def test_it_finds_the_better_of_two_behaviours_where_cloning_would_give_their_mean(kind):
    batch, is_good = random_transitions(STATE_SPEC, 256), torch.arange(256) % 2 == 0
    actions = torch.where(is_good, 0.6, -0.6)[:, None].repeat(1, 2)
    mixed = dataclasses.replace(
        batch, actions=actions, rewards=is_good.float(), dones=torch.ones(256, dtype=bool)
    )
    agent, data = make(kind, batch_size=64, update_coeff=0.2), FixedSampler(mixed)
    for _ in range(200):
        agent.run_update(None if agent.runner == "offline" else data, data)
    assert agent.policy(batch.obs).mean() > 0.4


@pytest.mark.parametrize("kind", ["TD3BC", "IQL"])
def test_going_online_keeps_every_network_and_the_statistics_and_mixes_the_data_in(kind):
    offline, online = make(kind), make(f"Online{kind}", seed=1)
    iterate(offline, 0)
    online.load_state_dict(through_a_file(offline.state_dict()))
    online.begin_new_run()
    assert_same(weights(offline), weights(online))
    iterate(online, 1, demos := FixedSampler(random_transitions(STATE_SPEC, 16)))
    assert demos.requests == [4]
    assert_same(offline.policy.normalizer.state_dict(), online.policy.normalizer.state_dict())


def test_what_cannot_work_is_refused():
    with pytest.raises(InputError, match="needs continuous actions"):
        make("TD3BC", EnvSpec(STATE_SPEC.obs, num_choices=2))
    actor = dict(type="ContinuousActor", nn_cfg=mlp(3, 2), head_cfg=dict(type="TanhHead"), optim_cfg=ADAM)
    with pytest.raises(InputError, match="IQL needs log-probabilities"):
        make("IQL", actor_cfg=actor)
