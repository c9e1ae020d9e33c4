"""Each key of ManiSkill2-Learn's agents and networks has its default, and changes what is learned."""

import copy
from dataclasses import dataclass, field, replace
from functools import cache

import pytest
import torch

from pyrl.spaces import ArraySpec, EnvSpec
from tests.agents.helpers import BOUNDS, CLOUD_SPEC, STATE_SPEC, iterate, mlp, weights
from tests.migration.helpers import checked_agent, config_of

# In place of a default, for a key that the group's config has to set.
GIVEN = object()


@dataclass
class Group:
    cfg: dict
    section: str
    # Each key's default in ManiSkill2-Learn, another value, and perhaps changes without which that is idle.
    keys: dict
    spec: EnvSpec = STATE_SPEC
    changes: dict = field(default_factory=dict)


def with_arrays(spec, **shapes):
    arrays = {key: ArraySpec(shape, "uint8" if key == "rgb" else "float32") for key, shape in shapes.items()}
    return replace(spec, obs=spec.obs | arrays)


def without(cfg, *keys):
    return cfg | {"agent_cfg": {key: value for key, value in cfg["agent_cfg"].items() if key not in keys}}


def replaced(**section):
    return dict(_delete_=True, **section)


IMAGE_SPEC = with_arrays(EnvSpec(STATE_SPEC.obs, *BOUNDS), rgb=(3, 8, 8), depth=(1, 8, 8))
FRAME_SPEC = with_arrays(CLOUD_SPEC, state=(6,), frame_related_states=(1, 3), to_frames=(2, 4, 4))
ACTOR, CRITIC = "agent_cfg.actor_cfg", "agent_cfg.critic_cfg"
ENCODER = f"{ACTOR}.nn_cfg.visual_nn_cfg"
POINTNET = dict(type="PointNet", feat_dim="pcd_all_channel", mlp_spec=[8, 8], feature_transform=[])
FRAMEMINERS = dict(
    type="FrameMiners", num_frames=2, vis_feat_dim=8, action_dim="action_shape", robot_state_dim="agent_shape"
)
OWN_ENCODER = {"critic_cfg.nn_cfg.visual_nn_cfg": POINTNET}
SHARED = {"shared_backbone": True, "critic_cfg.nn_cfg.visual_nn_cfg": None}
PHASES = {"num_epoch": -1, "actor_epoch": 1, "critic_epoch": 1}
SAC_KEYS = dict(
    update_coeff=(0.005, 0.5),
    target_update_interval=(1, 2),
    alpha=(0.2, 0.5),
    automatic_alpha_tuning=(True, False),
    alpha_optim_cfg=(GIVEN, dict(type="SGD", lr=0.1)),
    target_entropy=(None, 3.0),
)
GROUPS = {
    "PPO": Group(
        config_of("PPO"),
        "agent_cfg",
        dict(
            gamma=(0.99, 0.5),
            lmbda=(0.95, 0.5),
            critic_warmup_epoch=(0, 1),
            max_kl=(None, 1e-9),
            eps_clip=(0.2, 1e-3),
            critic_coeff=(0.5, 2),
            entropy_coeff=(0, 0.5),
            max_grad_norm=(0.5, 1e-3),
            obs_norm=(False, True),
            rew_norm=(True, False),
            adv_norm=(True, False),
            recompute_value=(True, False),
            ignore_dones=(True, False),
            dual_clip=(None, 1.001),
            critic_clip=(False, 1e-3),
            dapg_lambda=(0.1, 1),
            dapg_damping=(0.995, 0.5),
            num_mini_batch=(-1, 1),
            actor_epoch=(-1, 2, PHASES),
            critic_epoch=(-1, 2, PHASES),
            rms_grad_clip=(None, 0.1),
        ),
    ),
    "PPO sizes": Group(
        without(config_of("PPO"), "batch_size", "num_epoch"),
        "agent_cfg",
        dict(batch_size=(256, 12), num_epoch=(10, 1)),
    ),
    "PPO encoders": Group(
        without(config_of("PPO", CLOUD_SPEC, num_epoch=1, batch_size=24), "shared_backbone"),
        "agent_cfg",
        dict(shared_backbone=(False, True), detach_actor_feature=(True, False, SHARED)),
        CLOUD_SPEC,
        OWN_ENCODER,
    ),
    "PPO regression": Group(
        config_of("PPO", CLOUD_SPEC, batch_size=24, visual_state_coeff=1, visual_state_mlp_cfg=mlp(8, 2)),
        "agent_cfg",
        dict(visual_state_coeff=(GIVEN, 5), visual_state_mlp_cfg=(GIVEN, mlp(8, 4, 2))),
        with_arrays(CLOUD_SPEC, visual_state=(2,)),
    ),
    "BC": Group(
        without(config_of("BC"), "batch_size"),
        "agent_cfg",
        dict(batch_size=(128, 4), max_grad_norm=(None, 1e-9), loss_type=("mse_loss", "smooth_l1_loss")),
    ),
    "SAC": Group(
        without(config_of("SAC"), "batch_size"),
        "agent_cfg",
        dict(batch_size=(128, 4), gamma=(0.99, 0.5), ignore_dones=(True, False), **SAC_KEYS),
    ),
    "SAC encoders": Group(
        without(config_of("SAC", CLOUD_SPEC), "shared_backbone"),
        "agent_cfg",
        dict(shared_backbone=(False, True), detach_actor_feature=(False, True, SHARED)),
        CLOUD_SPEC,
        OWN_ENCODER,
    ),
    "GAIL": Group(
        without(config_of("GAIL"), "batch_size", "discriminator_batch_size", "discriminator_update_n"),
        "agent_cfg",
        dict(
            batch_size=(256, 4),
            gamma=(0.95, 0.5),
            ignore_dones=(False, True),
            discriminator_cfg=(GIVEN, dict(nn_cfg=mlp(5, 1))),
            discriminator_batch_size=(512, 4),
            discriminator_update_freq=(GIVEN, 0.125),
            discriminator_update_n=(5, 1),
            episode_based_discriminator_update=(True, False),
            env_reward_proportion=(0.3, 0.9),
            clip_reward=(False, True),
            use_demo_for_policy_update=(False, True),
            **SAC_KEYS,
        ),
    ),
    "ContinuousActor": Group(
        config_of("BC"),
        ACTOR,
        dict(
            nn_cfg=(GIVEN, mlp(3, 2)),
            mlp_cfg=(None, mlp(2, 2)),
            head_cfg=(GIVEN, replaced(type="BasicHead")),
            optim_cfg=(GIVEN, dict(type="RMSprop")),
            lr_scheduler_cfg=(None, dict(type="ExponentialLR", gamma=0.5)),
        ),
    ),
    "optim_cfg": Group(config_of("BC"), f"{ACTOR}.optim_cfg", dict(param_cfg=(None, {".*linear0": None}))),
    "ContinuousCritic": Group(
        config_of("SAC"), CRITIC, dict(mlp_cfg=(None, mlp(1, 1)), num_heads=(GIVEN, 3))
    ),
    "LinearMLP": Group(
        config_of("BC"),
        f"{ACTOR}.nn_cfg",
        dict(
            mlp_spec=(GIVEN, [3, 2]),
            norm_cfg=(dict(type="LN1d", eps=1e-5), None),
            act_cfg=(dict(type="ReLU"), dict(type="Tanh")),
            bias=("auto", True),
            inactivated_output=(True, False),
            zero_init_output=(False, True),
            linear_init_cfg=(None, dict(type="xavier_init")),
            norm_init_cfg=(None, dict(type="constant_init", val=2)),
        ),
        changes={"": replaced(type="LinearMLP", mlp_spec=[3, 8, 2])},
    ),
    "xavier_init": Group(
        config_of("BC"),
        f"{ACTOR}.nn_cfg.linear_init_cfg",
        dict(gain=(1, 2), bias=(0, 1), distribution=("normal", "uniform")),
        changes={"type": "xavier_init"},
    ),
    "Visuomotor": Group(
        config_of("BC", CLOUD_SPEC),
        f"{ACTOR}.nn_cfg",
        dict(
            visual_nn_cfg=(GIVEN, dict(mlp_spec=[8])),
            mlp_cfg=(GIVEN, mlp(11, 2)),
            freeze_visual_nn=(False, True),
            freeze_mlp=(False, True),
        ),
        CLOUD_SPEC,
    ),
    "PointNet": Group(
        config_of("BC", CLOUD_SPEC),
        ENCODER,
        dict(
            mlp_spec=(GIVEN, [4, 8]),
            feature_transform=([1], [1, 2]),
            norm_cfg=(dict(type="LN1d", eps=1e-6), dict(type="LN1d", eps=0.1)),
            act_cfg=(dict(type="ReLU"), dict(type="GELU")),
        ),
        CLOUD_SPEC,
        {"": replaced(type="PointNet", feat_dim=6, mlp_spec=[8, 8])},
    ),
    "IMPALA": Group(
        config_of("BC", CLOUD_SPEC, batch_size=1),
        ENCODER,
        dict(out_feature_size=(256, 16), out_channel=(GIVEN, None, {"out_feature_size": 8})),
        IMAGE_SPEC,
        {"": replaced(type="IMPALA", in_channel="image_channels", image_size="image_size", out_channel=8)},
    ),
    "FrameMiners": Group(
        config_of("BC", CLOUD_SPEC),
        f"{ACTOR}.nn_cfg",
        dict(num_frames=(GIVEN, 1), visual_nn_cfg=(GIVEN, dict(mlp_spec=[8]))),
        FRAME_SPEC,
        {"": replaced(**FRAMEMINERS, visual_nn_cfg=POINTNET)},
    ),
    "GaussianHead": Group(
        config_of("PPO"),
        f"{ACTOR}.head_cfg",
        dict(init_log_std=(-0.5, -1), log_std_bound=([-20, 2], [-20, -1]), clip_return=(True, False)),
    ),
    "TanhGaussianHead": Group(
        config_of("SAC"), f"{ACTOR}.head_cfg", dict(epsilon=(1e-6, 0.1), log_std_bound=([-20, 2], [-20, -1]))
    ),
    "TanhHead": Group(
        config_of("BC"),
        f"{ACTOR}.head_cfg",
        dict(noise_std=(0.1, 0.5)),
        changes={"": replaced(type="TanhHead")},
    ),
}


def learned(name, changes):
    """The weights after two iterations."""
    group = GROUPS[name]
    cfg = copy.deepcopy(group.cfg)
    dotted = {f"{group.section}.{key}".rstrip("."): value for key, value in (group.changes | changes).items()}
    agent = checked_agent(cfg, dotted, group.spec)
    for seed in range(2):
        if hasattr(agent, "recent"):
            # A collection in which no episode ends, which only a count of collections sees.
            observe = agent.observe
            agent.observe = lambda rollout, _, ended=seed, observe=observe: observe(rollout, ended)
        iterate(agent, seed)
        vars(agent).pop("observe", None)
    return weights(agent)


@cache
def unchanged(name):
    return learned(name, {})


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("name", GROUPS)
def test_the_defaults_are_the_references(name):
    defaults = {key: row[0] for key, row in GROUPS[name].keys.items() if row[0] is not GIVEN}
    assert same(learned(name, defaults), unchanged(name))


@pytest.mark.parametrize(("name", "key"), [(name, key) for name in GROUPS for key in GROUPS[name].keys])
def test_the_key_changes_what_is_learned(name, key):
    _, other, *needed = GROUPS[name].keys[key]
    before = learned(name, needed[0]) if needed else unchanged(name)
    assert not same(learned(name, dict(*needed) | {key: other}), before)


def test_obs_norm_takes_a_dict_of_observations():
    agent = checked_agent(config_of("PPO", CLOUD_SPEC, obs_norm=True), spec=CLOUD_SPEC)
    iterate(agent, 0)
    assert agent.policy.normalizer.widths == {"state": 3} and agent.policy.normalizer.stats.count == 24
