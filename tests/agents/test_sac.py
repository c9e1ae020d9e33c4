import copy
import dataclasses

import numpy as np
import pytest
import torch

from pyrl.agents.gail import GAIL
from pyrl.agents.sac import SAC
from pyrl.data.batch import Rollout, compute_statistics
from pyrl.errors import InputError
from pyrl.spaces import EnvSpec
from tests.agents.helpers import (
    ADAM,
    CLOUD_SPEC,
    STATE_SPEC,
    FixedSampler,
    agent_cfg,
    assert_same,
    build_agent,
    make_agent,
    random_transitions,
)

BATCH = random_transitions(STATE_SPEC, 8)


class TextbookSAC:
    """The four steps of an update, one after another, with torch's own optimizers."""

    def __init__(self, agent):
        parts = (agent.policy.actor, agent.critic, agent.target_critic, agent.alpha)
        self.actor, self.critic, self.target, temperature = copy.deepcopy(parts)
        self.log_alpha = temperature.log_alpha
        self.optimizers = [
            torch.optim.Adam(self.critic.parameters(), ADAM["lr"]),
            torch.optim.Adam(self.actor.parameters(), ADAM["lr"]),
            torch.optim.Adam([self.log_alpha], 3e-4),
        ]

    def descend(self, index, loss):
        self.optimizers[index].zero_grad()
        loss.backward()
        self.optimizers[index].step()

    def update(self, batch, mask):
        alpha = self.log_alpha.exp().item()
        with torch.no_grad():
            actions, log_p = self.actor.distribution(batch.next_obs).rsample_with_log_prob()
            y = batch.rewards + 0.9 * mask * (
                self.target(batch.next_obs, actions).min(1).values - alpha * log_p
            )
        self.descend(0, sum((q - y).square().mean() for q in self.critic(batch.obs, batch.actions).T))
        actions, log_p = self.actor.distribution(batch.obs).rsample_with_log_prob()
        self.descend(1, (alpha * log_p - self.critic(batch.obs, actions).min(1).values).mean())
        self.descend(2, self.log_alpha.exp() * (-log_p.mean().item() + 2))
        for target, online in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            target.data = 0.9 * target.data + 0.1 * online.data


@pytest.mark.parametrize("ignore_dones", [True, False])
def test_updates_equal_the_textbook(ignore_dones):
    agent = make_agent("SAC", gamma=0.9, update_coeff=0.1, ignore_dones=ignore_dones)
    textbook = TextbookSAC(agent)
    assert BATCH.dones.any()
    for seed in range(5):
        torch.manual_seed(seed)
        agent.run_update(FixedSampler(BATCH, shuffled=False), None)
        torch.manual_seed(seed)
        textbook.update(BATCH, 1 if ignore_dones else 1 - BATCH.dones.float())
    assert_same(agent.policy.actor.state_dict(), textbook.actor.state_dict(), 1e-5)
    assert_same(agent.critic.state_dict(), textbook.critic.state_dict(), 1e-5)
    assert_same(agent.target_critic.state_dict(), textbook.target.state_dict(), 1e-5)
    assert_same(agent.log_alpha, textbook.log_alpha, 1e-6)


def test_the_target_moves_at_its_interval_and_a_fixed_temperature_stays():
    agent = make_agent(
        "SAC", target_update_interval=2, update_coeff=1, automatic_alpha_tuning=False, alpha=0.3
    )
    start = copy.deepcopy(agent.critic.state_dict())
    agent.run_update(FixedSampler(BATCH), None)
    assert_same(agent.target_critic.state_dict(), start)
    assert agent.run_update(FixedSampler(BATCH), None)["sac/alpha"] == pytest.approx(0.3)
    assert_same(agent.target_critic.state_dict(), agent.critic.state_dict())


def test_a_target_actor_keeps_infinite_action_bounds():
    agent = make_agent("PPO", EnvSpec(STATE_SPEC.obs, (-torch.inf,) * 2, (torch.inf,) * 2))
    target = agent.make_target(agent.policy.actor)
    agent.polyak_update(0.5)
    assert_same(target(BATCH.obs), agent.policy(BATCH.obs).detach())


def test_without_backup_entropy_the_target_holds_no_bonus():
    targets = []
    for options in (dict(backup_entropy=False), dict(alpha=0, automatic_alpha_tuning=False), {}):
        agent = make_agent("SAC", **options)
        targets.append(agent.run_update(FixedSampler(BATCH), None)["sac/q_target"])
    assert targets[0] == targets[1] != targets[2]


@pytest.mark.parametrize("detach", [True, False])
def test_one_encoder_serves_actor_heads_and_target(detach):
    agent = make_agent("SAC", CLOUD_SPEC, detach_actor_feature=detach)
    encoder = agent.policy.actor.encoder
    assert all(trunk.encoder is encoder for trunk in (*agent.critic.values, *agent.target_critic.values))
    before = encoder.layers[0].linear.weight.detach().clone()
    agent.run_update(FixedSampler(random_transitions(CLOUD_SPEC, 8)), None)
    steps = (encoder.layers[0].linear.weight.detach() - before).abs().max() / ADAM["lr"]
    assert steps == pytest.approx(1 if detach else 2, rel=0.01)


def test_demonstrations_make_up_their_share_of_each_batch():
    agent = make_agent("SAC", demo_ratio=0.5, demo_schedule=dict(type="linear"), gamma=0)
    assert (
        agent.needs_demos
        and "next_obs" in agent.demo_request(agent.cfg).fields
        and not make_agent("SAC").needs_demos
    )
    replay, demos = (
        FixedSampler(dataclasses.replace(BATCH, rewards=torch.full((8,), r))) for r in (0.0, 1.0)
    )
    shares = [agent.run_update(replay, demos, done)["sac/q_target"] for done in (0, 0.5, 1)]
    assert shares == [0.5, 0.25, 0] and replay.requests == [4, 6, 8]


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_only_the_demonstrations_are_imitated(micro_batch_size):
    agent = make_agent("SAC", demo_ratio=0.5, imitation_coeff=100, micro_batch_size=micro_batch_size)
    shown = torch.full_like(BATCH.actions, 0.5)
    replay, demos = (
        FixedSampler(dataclasses.replace(BATCH, actions=actions), shuffled=False)
        for actions in (-shown, shown)
    )

    def error():
        return (agent.policy(BATCH.obs) - shown)[:4].square().sum().item() / 8

    before = error()
    assert agent.run_update(replay, demos)["sac/imitation_loss"] == pytest.approx(before, rel=1e-5)
    for _ in range(5):
        agent.run_update(replay, demos)
    assert error() < before


def test_observing_feeds_the_normaliser():
    agent = make_agent("SAC", obs_norm=True)
    agent.observe(Rollout.from_transitions(BATCH), 0)
    assert_same(agent.policy.normalizer.stats.mean, BATCH.obs["state"].mean(0), 1e-6)


def test_discrete_actions_are_refused():
    with pytest.raises(InputError, match="needs continuous actions"):
        make_agent("SAC", EnvSpec(STATE_SPEC.obs, num_choices=2))


def test_gail_takes_every_key_of_sac():
    assert SAC.Config.model_fields.keys() <= GAIL.Config.model_fields.keys()


@pytest.mark.parametrize("clip_reward", [False, True])
def test_gail_mixes_the_rewards(clip_reward):
    agent = make_agent("GAIL", gamma=0, env_reward_proportion=0.3, clip_reward=clip_reward)
    learned = -agent.discriminator(BATCH.obs, BATCH.actions)[:, 0].sigmoid().log().detach()
    wanted = 0.3 * BATCH.rewards + 0.7 * learned
    if clip_reward:
        wanted = torch.minimum(wanted, torch.maximum(BATCH.rewards, torch.tensor(-0.5)))
    metrics = agent.run_update(FixedSampler(BATCH, shuffled=False), FixedSampler(BATCH))
    assert metrics["gail/q_target"] == pytest.approx(wanted.mean().item(), abs=1e-6)
    assert metrics["gail/discriminator_rewards"] == pytest.approx(learned.mean().item(), abs=1e-6)


@pytest.mark.parametrize(("by_episodes", "trained_after"), [(True, [1, 5]), (False, [2, 5])])
def test_the_discriminator_trains_at_its_interval_on_recent_samples(by_episodes, trained_after):
    agent = make_agent("GAIL", discriminator_update_freq=0.4, episode_based_discriminator_update=by_episodes)
    demos, trained = FixedSampler(BATCH), []
    for collection, episodes in enumerate([2, 1, 0, 0, 1, 2]):
        agent.observe(Rollout.from_transitions(BATCH), episodes)
        for _ in range(2):
            if "gail/discriminator_loss" in agent.run_update(FixedSampler(BATCH), demos):
                trained.append(collection)
    assert trained == trained_after and demos.requests == [4] * 4 and len(agent.recent) == 0


def test_gail_imitates_without_any_env_reward():
    agent = make_agent(
        "GAIL", batch_size=64, discriminator_batch_size=128, env_reward_proportion=0, gamma=0, alpha=0.02
    )
    expert = random_transitions(STATE_SPEC, 128)
    expert = dataclasses.replace(expert, actions=torch.tensor([0.6, -0.6]).expand(128, 2))
    for _ in range(150):
        own = dataclasses.replace(expert, actions=agent.collect_actions(expert.obs, {})[0])
        agent.observe(Rollout.from_transitions(own), 1)
        agent.run_update(FixedSampler(own), FixedSampler(expert))
    assert (agent.policy(expert.obs) - expert.actions).abs().mean() < 0.3


def test_use_demo_for_policy_update_takes_a_quarter():
    agent, demos = make_agent("GAIL", use_demo_for_policy_update=True), FixedSampler(BATCH)
    agent.run_update(FixedSampler(BATCH), demos)
    assert demos.requests == [2] and "rewards" in agent.demo_request(agent.cfg).fields


def with_constant_heads(**options):
    """Four Q heads whose values are 0, 1, 2 and 3 everywhere."""
    cfg = agent_cfg("SAC", gamma=1, backup_entropy=False, alpha=0, automatic_alpha_tuning=False, **options)
    cfg["critic_cfg"]["num_heads"] = 4
    agent = build_agent(cfg)
    for critic in (agent.critic, agent.target_critic):
        for value, head in enumerate(critic.values):
            head.backbone.mlp[-1].weight.data.zero_()
            head.backbone.mlp[-1].bias.data.fill_(value)
    return agent


def test_an_ensembles_target_is_the_lower_of_a_random_pair_and_its_actor_follows_the_mean():
    agent = with_constant_heads(target_heads=2, actor_q="mean")
    lows = torch.tensor([(agent._q_and_target(BATCH)[1] - BATCH.rewards).mean().round() for _ in range(600)])
    assert lows.long().bincount().tolist() == pytest.approx([300, 200, 100], abs=35)
    assert agent._actor_loss(BATCH, torch.zeros(8))[0].item() == -1.5
    with pytest.raises(InputError, match="target_heads is above critic_cfg.num_heads, 4"):
        with_constant_heads(target_heads=5)


def test_a_delayed_actor_steps_at_every_so_many_updates():
    agent = make_agent("SAC", actor_update_interval=3)
    logs = [agent.run_update(FixedSampler(BATCH), None) for _ in range(7)]
    assert [step for step, log in enumerate(logs) if "sac/actor_loss" in log] == [0, 3, 6]


@pytest.mark.parametrize("largest, limits", [((-0.2, 0.0), (0.25, 1.0)), ((0.9, 0.4), (1.0, 0.5))])
def test_actions_are_limited_to_a_multiple_of_the_demonstrated_ones(largest, limits):
    agent, demos = make_agent("SAC", action_limit=1.25), FixedSampler(BATCH)
    demos.statistics = lambda: compute_statistics([{"actions": np.array([largest, (0.1, 0.0)])}], "cpu")
    agent.prepare(demos)
    actions, *_ = agent.collect_actions({"state": torch.randn(5000, 3)}, {})
    assert actions.abs().amax(0).tolist() == pytest.approx(limits, rel=0.02)
    log = agent.run_update(demos, None)
    assert log["sac/target_entropy"] == pytest.approx(-2 + np.log(limits).sum())

    agent.cfg = agent.cfg.model_copy(update={"action_limit": 0.1})
    agent.prepare(demos)
    assert agent.policy.actor.head.ub.tolist() == pytest.approx(limits)
