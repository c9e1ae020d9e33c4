import dataclasses

import pytest
import torch

from pyrl.errors import InputError
from pyrl.spaces import ArraySpec, EnvSpec
from tests.agents.helpers import (
    ADAM,
    CLOUD_SPEC,
    STATE_SPEC,
    FixedSampler,
    agent_cfg,
    assert_same,
    build_agent,
    collect,
    make_agent,
    mlp,
    random_transitions,
    weights,
)


def policy_weights(agent):
    return {name: value for name, value in weights(agent).items() if name.startswith("policy.")}


def encoded_samples(agent):
    """A list that receives the sample count of each pass through the encoder."""
    counts = []
    agent.policy.actor.encoder.register_forward_hook(lambda _, __, output: counts.append(len(output)))
    return counts


def action_error(agent, spec):
    unseen = random_transitions(spec, 200, seed=999)
    return (agent.policy(unseen.obs) - unseen.actions).abs().mean()


def test_learns_a_rewarded_action():
    agent = make_agent("PPO", batch_size=128, num_epoch=4, gamma=0, obs_norm=True)
    before = action_error(agent, STATE_SPEC)

    def reward(obs, actions):
        return -(actions - 0.5 * obs["state"][:, :1].tanh()).square().sum(1)

    for seed in range(15):
        agent.run_update(collect(agent, 256, seed, reward), None)
    assert action_error(agent, STATE_SPEC) < min(0.1, before / 3)


def test_learns_a_discrete_choice():
    spec = EnvSpec(STATE_SPEC.obs, num_choices=2)
    cfg = agent_cfg("PPO", batch_size=128, num_epoch=4, gamma=0)
    cfg["actor_cfg"]["head_cfg"] = dict(type="CategoricalHead")
    agent = build_agent(cfg, spec)
    for seed in range(12):
        rollout = collect(agent, 256, seed, lambda obs, choice: (choice == (obs["state"][:, 0] > 0)).float())
        agent.run_update(rollout, None)
    unseen = random_transitions(spec, 200, seed=999)
    assert (agent.policy(unseen.obs) == unseen.actions).float().mean() > 0.9


def test_reusing_what_acting_computed_changes_nothing_and_saves_a_pass():
    results = []
    for reuse in (True, False):
        agent = make_agent("PPO", CLOUD_SPEC)
        rollout = collect(agent, 24)
        assert set(rollout.extras) == {"features"}
        assert (rollout.actions.abs() == 1).any(), "some actions are clipped"
        counts = encoded_samples(agent)
        rollout = rollout if reuse else dataclasses.replace(rollout, extras={})
        agent.run_update(rollout, FixedSampler(random_transitions(CLOUD_SPEC, 5)))
        results.append((weights(agent), counts))
    assert_same(results[0][0], results[1][0], 1e-5)
    # The final observations; an epoch with rollout and demo samples in one pass; all values; another epoch.
    assert results[0][1] == [24, 16, 16, 16, 48, 16, 16, 16]
    assert results[1][1] == [24, *results[0][1]]


@pytest.mark.parametrize("spec", [STATE_SPEC, CLOUD_SPEC], ids=["state", "cloud"])
def test_old_log_probabilities_are_the_acting_policys_in_every_update_on_a_rollout(spec):
    agent = make_agent("PPO", spec, obs_norm=True, num_epoch=1, batch_size=24)
    for seed in range(2):
        rollout = collect(agent, 24, seed)
        obs = agent.policy.normalize({key: value[:24] for key, value in rollout.obs.items()})
        acting = agent.policy.actor.distribution(obs).log_prob(rollout.actions).mean().item()
        first, second = (agent.run_update(rollout, None) for _ in range(2))
        assert [first["ppo/old_log_p"], second["ppo/old_log_p"]] == pytest.approx([acting] * 2, abs=1e-5)
        assert first["ppo/approx_kl"] < 1e-9 < second["ppo/approx_kl"]
    assert agent.policy.normalizer.stats.count == 48


@pytest.mark.parametrize("spec", [STATE_SPEC, CLOUD_SPEC], ids=["state", "cloud"])
def test_the_normaliser_takes_each_step_once_and_the_first_ratio_is_one(spec):
    agent = make_agent("PPO", spec, obs_norm=True, num_epoch=1, batch_size=24)
    rollout = collect(agent, 24)
    assert agent.policy.normalizer.stats.count == 0
    metrics = agent.run_update(rollout, None)
    assert_same(agent.policy.normalizer.stats.mean, rollout.obs["state"][:24].mean(0), 1e-6)
    assert metrics["ppo/max_p_ratio"] == pytest.approx(1, abs=1e-5)


def test_cloning_fits_the_whole_policy_but_not_its_spread():
    cfg = agent_cfg("PPO", CLOUD_SPEC, obs_norm=True, clone_cfg=dict(steps=120, lr=0.02, batch_size=32))
    cfg["actor_cfg"]["optim_cfg"] = ADAM | dict(param_cfg={"(.*?)visual_nn(.*?)": None})
    agent, demos = build_agent(cfg, CLOUD_SPEC), FixedSampler(random_transitions(CLOUD_SPEC, 300))
    assert agent.needs_demos
    before = policy_weights(agent)
    while agent.is_pretraining:
        agent.cloning.step(demos)
    assert action_error(agent, CLOUD_SPEC) < 0.05
    kept = {name for name, value in policy_weights(agent).items() if torch.equal(value, before[name])}
    assert kept == {f"policy.actor.head.{name}" for name in ("log_std", "lb", "ub", "scale", "bias")}
    assert agent.policy.normalizer.stats.count == 300


def test_cloning_leaves_a_shared_encoder_alone_that_the_critics_config_freezes():
    cfg = agent_cfg("PPO", CLOUD_SPEC, clone_cfg=dict(steps=1))
    cfg["critic_cfg"]["nn_cfg"]["freeze_visual_nn"] = True
    agent = build_agent(cfg, CLOUD_SPEC)
    before = policy_weights(agent)
    agent.cloning.step(FixedSampler(random_transitions(CLOUD_SPEC, 8)))
    changed = {name for name, value in policy_weights(agent).items() if not torch.equal(value, before[name])}
    assert changed and all("final_mlp" in name for name in changed)


def test_after_cloning_the_warm_up_leaves_the_policy_untouched_and_encodes_once():
    cfg = agent_cfg(
        "PPO", CLOUD_SPEC, obs_norm=True, clone_cfg=dict(steps=1), critic_warmup_epoch=4, num_epoch=0
    )
    cfg["critic_cfg"]["optim_cfg"] = dict(type="AdamW", lr=0.01, weight_decay=0.5)
    agent = build_agent(cfg, CLOUD_SPEC)
    agent.cloning.step(FixedSampler(random_transitions(CLOUD_SPEC, 30)))
    rollout, before, counts = collect(agent, 24), weights(agent), encoded_samples(agent)
    agent.run_update(rollout, None)
    changed = {name for name, value in weights(agent).items() if not torch.equal(value, before[name])}
    assert all("final_mlp" in name and name.startswith("critic") or "rew_rms" in name for name in changed)
    assert len(changed) == 4 + 3 and sum(counts) == 48
    assert "ppo/critic_mse" not in agent.run_update(collect(agent, 24), None), "it happens once"


def test_kept_features_train_the_critic_as_a_frozen_encoder_does():
    cfg = agent_cfg("PPO", CLOUD_SPEC, critic_warmup_epoch=3, num_epoch=0)
    kept = build_agent(cfg, CLOUD_SPEC)
    kept.load_state_dict({"policy": kept.policy.state_dict()})
    cfg["actor_cfg"]["nn_cfg"]["freeze_visual_nn"] = True
    plain = build_agent(cfg, CLOUD_SPEC)
    for agent in (kept, plain):
        torch.manual_seed(1)
        agent.run_update(collect(agent, 24), None)
    assert_same(weights(kept), weights(plain), 1e-5)


def test_a_kl_stop_drops_the_step_and_the_later_epochs_but_damps_the_demo_weight():
    stopped = make_agent("PPO", batch_size=24, num_epoch=5, max_kl=1e-9, dapg_damping=0.5)
    single = make_agent("PPO", batch_size=24, num_epoch=1)
    for agent in (single, stopped):
        torch.manual_seed(1)
        metrics = agent.run_update(collect(agent, 24), FixedSampler(random_transitions(STATE_SPEC, 5)))
    assert metrics["ppo/num_actor_epoch"] == 2 and stopped.dapg_lambda == 0.05
    assert_same(policy_weights(stopped), policy_weights(single))
    assert_same(stopped.critic.state_dict(), single.critic.state_dict())


def test_a_shared_encoder_that_both_optimizers_name_is_stepped_once():
    agent = make_agent("PPO", CLOUD_SPEC, batch_size=24, num_epoch=1, detach_actor_feature=False)
    name = "policy.actor.backbone.visual_nn.layers.0.linear.weight"
    before = weights(agent)[name]
    agent.run_update(collect(agent, 24), None)
    assert (weights(agent)[name] - before).abs().max() == pytest.approx(ADAM["lr"], rel=1e-2)


@pytest.mark.parametrize(("critic_epoch", "actor_epoch"), [(2, 0), (0, 2), (1, 3)])
def test_separate_phases_train_their_own_network(critic_epoch, actor_epoch):
    agent = make_agent("PPO", num_epoch=-1, critic_epoch=critic_epoch, actor_epoch=actor_epoch)
    before, demos = weights(agent), FixedSampler(random_transitions(STATE_SPEC, 5))
    agent.run_update(collect(agent, 20), demos)
    moved = {name.split(".")[0] for name, x in weights(agent).items() if not torch.equal(x, before[name])}
    assert ("critic" in moved, "policy" in moved) == (critic_epoch > 0, actor_epoch > 0)
    assert demos.requests == [8] * 3 * actor_epoch


def test_num_mini_batch_and_recompute_value():
    agent = make_agent("PPO", num_epoch=3, num_mini_batch=2, recompute_value=False, critic_warmup_epoch=2)
    demos = FixedSampler(random_transitions(STATE_SPEC, 5))
    agent.run_update(collect(agent, 40), demos)
    assert len(demos.requests) == 6 and agent.rew_rms.count == 2 * 40


def test_critic_clip_true_clips_at_eps_clip():
    results = []
    for clip in (True, 0.01, False):
        agent = make_agent("PPO", critic_clip=clip, eps_clip=0.01)
        results.append(agent.run_update(collect(agent, 24), None)["ppo/critic_err"])
    assert results[0] == results[1] != results[2]


def test_the_entropy_bonus_widens_the_policy():
    agent = make_agent("PPO", entropy_coeff=100.0)
    agent.run_update(collect(agent, 24), None)
    assert (agent.policy.actor.head.log_std > -0.5 + 5 * ADAM["lr"]).all()


def test_schedules_follow_the_progress():
    agent = make_agent("PPO", lr_schedule=dict(type="linear"), dapg_schedule=dict(end=0.5), dapg_damping=1)
    demos = FixedSampler(random_transitions(STATE_SPEC, 5))
    metrics = agent.run_update(collect(agent, 8), demos, 0.25)
    assert (metrics["ppo/lr"], metrics["dapg/demo_lambda"]) == pytest.approx((0.75 * ADAM["lr"], 0.05))
    before, sampled = policy_weights(agent), len(demos.requests)
    agent.run_update(collect(agent, 8), demos, 1)
    assert_same(policy_weights(agent), before)
    assert len(demos.requests) == sampled, "demonstrations of weight 0 are not sampled"


def test_the_visual_state_is_regressed_from_the_encoder_and_never_reaches_the_policy():
    spec = dataclasses.replace(CLOUD_SPEC, obs=CLOUD_SPEC.obs | {"visual_state": ArraySpec((2,), "float32")})
    agent = make_agent("PPO", spec, visual_state_coeff=1.0, visual_state_mlp_cfg=mlp(8, 2), num_epoch=10)
    rollout = collect(agent, 24)
    rollout.obs["visual_state"].fill_(1)
    first, second = (agent.run_update(rollout, None)["ppo/visual_state_loss"] for _ in range(2))
    assert second < first / 2 and "visual_state" not in agent.policy.inputs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(lambda_=0.9), "agent_cfg.lambda_ is not a known key"),
        (dict(dual_clip=1), "agent_cfg.dual_clip"),
        (dict(num_epoch=-1), "both of the others"),
        (dict(actor_epoch=2), "num_epoch=-1"),
        (dict(shared_backbone=True), "no visual encoder"),
        (dict(clone_cfg=dict(step=3)), "agent_cfg.clone_cfg.step is not a known key. Did you mean 'steps'"),
        (dict(visual_state_coeff=1), "Set both or neither"),
        (dict(visual_state_coeff=1, visual_state_mlp_cfg=mlp(8, 2)), "entry 'visual_state'"),
        (
            dict(actor_cfg=agent_cfg("PPO")["actor_cfg"] | dict(head_cfg=dict(type="TanhHead"))),
            "deterministic",
        ),
        (dict(critic_cfg=agent_cfg("PPO")["critic_cfg"] | dict(num_heads=2)), "must be 1 for PPO"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        make_agent("PPO", **options)
