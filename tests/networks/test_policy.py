import numpy as np
import pytest
import torch

from pyrl.errors import InputError
from pyrl.networks.actor_critic import build_critic
from pyrl.networks.inputs import point_features
from pyrl.registry import NETWORKS
from tests.networks.helpers import (
    CLOUD,
    IMAGES,
    agent_cfg,
    as_tensors,
    build_policy,
    make_spec,
    mlp,
    pointnet,
    random_obs,
    visuomotor,
)

STATE = {"state": (5,)}


def cnn(kind, **options):
    return (
        dict(type=kind, in_channel="image_channels", image_size="image_size", out_feature_size=16) | options
    )


@pytest.fixture
def cloud_policy():
    torch.manual_seed(0)
    return build_policy(agent_cfg(visuomotor(pointnet())), make_spec(CLOUD))


@pytest.fixture
def own_networks():
    @NETWORKS.register_module()
    class MeanOfPoints(torch.nn.Module):
        def __init__(self, width: int):
            super().__init__()
            self.linear = torch.nn.Linear(6, width)

        def forward(self, obs):
            return self.linear(point_features(obs)).mean(1)

    yield
    del NETWORKS.module_dict["MeanOfPoints"]


def test_act_needs_only_the_entries_in_use_and_takes_any_number_of_points(cloud_policy):
    obs = random_obs(cloud_policy.spec, 3)
    doubled = {key: np.concatenate([obs[key], obs[key][:, ::-1]], axis=1) for key in ("xyz", "rgb")}
    given = {
        "xyz": doubled["xyz"].astype(float),
        "rgb": doubled["rgb"] / 255,
        "state": obs["state"],
        "note": "x",
    }
    np.testing.assert_allclose(cloud_policy.act(given), cloud_policy(as_tensors(obs)).detach(), atol=1e-6)
    assert cloud_policy.training


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda obs: obs.pop("rgb"), "lacks rgb"),
        (
            lambda obs: obs.update(state=obs["state"][0]),
            r"state has shape \(30,\), but must be \(batch, 30\)",
        ),
        (lambda obs: obs.update(xyz=obs["xyz"][:, :0]), "not empty"),
        (lambda obs: obs.update(xyz=obs["xyz"][:, :9]), "number of points: xyz 9, rgb 40"),
        (lambda obs: obs.update(state=obs["state"][:2]), "batch size"),
        (lambda obs: obs.update(rgb=obs["rgb"].astype("float32")), r"must lie in \[0, 1\]"),
        (lambda obs: obs["state"].fill(np.nan), "finite numbers"),
    ],
)
def test_act_refuses_a_wrong_observation(cloud_policy, change, message):
    obs = random_obs(cloud_policy.spec, 3)
    change(obs)
    with pytest.raises(InputError, match=message):
        cloud_policy.act(obs)


def test_a_step_is_deterministic_unless_asked_to_sample(cloud_policy):
    obs = as_tensors(random_obs(cloud_policy.spec, 3))
    assert torch.equal(cloud_policy.step(obs, {}, True)[0], cloud_policy.step(obs, {}, True)[0])
    assert not torch.equal(cloud_policy.step(obs, {}, False)[0], cloud_policy.step(obs, {}, False)[0])


def test_an_mlp_joins_a_dict_in_the_order_of_its_keys():
    spec = make_spec({"goal": (2,), "arm/speed": (), "arm/angles": (2, 2)})
    policy, obs = build_policy(agent_cfg(mlp("obs_shape", 8, 2)), spec), random_obs(spec, 4)
    joined = np.hstack([obs["arm/angles"].reshape(4, 4), obs["arm/speed"][:, None], obs["goal"]])
    nested = {"goal": obs["goal"], "arm": {"speed": obs["arm/speed"], "angles": obs["arm/angles"]}}
    expected = policy.actor.backbone(torch.from_numpy(joined)).tanh().detach()
    np.testing.assert_allclose(policy.act(nested), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["IMPALA", "NatureCNN"])
@pytest.mark.parametrize("size", [(36, 36), (67, 97)])
def test_image_encoders_take_any_size_and_train_every_weight(kind, size):
    spec = make_spec({"rgb": (6, *size), "depth": (2, *size), "state": (5,)})
    actor = build_policy(agent_cfg(visuomotor(cnn(kind, out_feature_size=32, out_channel=16))), spec).actor
    actor.distribution(as_tensors(random_obs(spec, 2))).log_prob(torch.zeros(2, 2)).sum().backward()
    assert all(parameter.grad.any() for parameter in actor.parameters())


@pytest.mark.parametrize(
    "nn_cfg",
    [visuomotor(dict(type="MeanOfPoints", width=16)), dict(type="MeanOfPoints", width="action_shape")],
)
def test_a_users_own_network_serves_as_encoder_or_backbone(own_networks, nn_cfg):
    policy = build_policy(agent_cfg(nn_cfg), make_spec(CLOUD))
    obs = random_obs(policy.spec, 3)
    np.testing.assert_array_equal(
        policy.act(obs | {"rgb": obs["rgb"] / 255}), policy(as_tensors(obs)).detach()
    )


@pytest.mark.parametrize(
    "shapes, nn_cfg, message",
    [
        (STATE, mlp(7, 2), r"agent_cfg.actor_cfg.nn_cfg.mlp_spec.0 expects an input of width 7, but gets 5"),
        (
            STATE,
            mlp(5, 1),
            r"head_cfg \(GaussianHead\) takes 2 numbers per sample, but the network before it gives 1",
        ),
        (STATE, mlp(5), "needs an input width and an output width"),
        (STATE, mlp(5, 4, 2, act_cfg=dict(type="Relu")), "act_cfg.type is 'Relu'.*Did you mean"),
        (STATE, mlp(5, 4, 2, norm_cfg=dict(type="LN", epsilon=1)), "norm_cfg.epsilon is not a known key"),
        (STATE, mlp(5, 2, pretrained="a.ckpt"), "--resume-from"),
        (STATE, visuomotor(pointnet(feat_dim=6)), "needs the observation entry 'xyz'"),
        (
            CLOUD,
            visuomotor(pointnet(), inputs=16),
            "mlp_cfg.mlp_spec.0 expects an input of width 16, but gets 46",
        ),
        (CLOUD, visuomotor(pointnet(feat_dim=3)), "feat_dim expects an input of width 3, but gets 6"),
        (CLOUD, visuomotor(pointnet(global_feat=False)), "global_feat is False"),
        (CLOUD, visuomotor(None), "only suits a critic"),
        (
            IMAGES,
            visuomotor(cnn("IMPALA", in_channel=4)),
            "in_channel expects an input of width 4, but gets 8",
        ),
        (
            IMAGES,
            visuomotor(cnn("IMPALA", image_size=[48, 40])),
            r"image_size is \[48, 40\], but an image has",
        ),
        (IMAGES, visuomotor(cnn("NatureCNN", image_size=[31, 32])), "at least 32 pixels"),
    ],
)
def test_a_network_that_does_not_fit_is_refused_with_the_numbers(shapes, nn_cfg, message):
    with pytest.raises(InputError, match=message):
        build_policy(agent_cfg(nn_cfg), make_spec(shapes))


def test_a_users_network_that_does_not_fit_is_an_input_error(own_networks):
    with pytest.raises(InputError, match=r"actor_cfg does not fit this env's observation \(xyz \(40, 3\)\)"):
        build_policy(agent_cfg(dict(type="MeanOfPoints", width=2)), make_spec({"xyz": (40, 3)}))


def test_building_leaves_batch_statistics_alone():
    policy = build_policy(agent_cfg(mlp(5, 4, 2, norm_cfg=dict(type="BN1d"))), make_spec(STATE))
    assert policy.actor.backbone.mlp.norm0.num_batches_tracked == 0
    assert all(module.training for module in policy.modules())


def test_a_shared_encoder_runs_once_for_all_heads_and_not_at_all_given_features(cloud_policy):
    actor, calls = cloud_policy.actor, []
    cfg = dict(
        type="ContinuousCritic", num_heads=2, nn_cfg=visuomotor(None, 1, "16 + agent_shape + action_shape")
    )
    critic = build_critic(cfg, cloud_policy.spec, share_with=actor, takes_actions=True)
    obs, actions = as_tensors(random_obs(cloud_policy.spec, 3)), torch.ones(3, 2)
    features = actor.encode(obs)
    actor.encoder.register_forward_hook(lambda *_: calls.append(1))
    values = critic(obs, actions)
    assert values.shape == (3, 2) and torch.equal(values, critic(obs, actions, features))
    assert not torch.equal(values, critic(obs, -actions, features))
    assert len(calls) == 1


def test_a_critic_with_its_own_encoder_ignores_the_actors_features(cloud_policy):
    critic = build_critic(dict(type="ContinuousCritic", nn_cfg=visuomotor(pointnet(), 1)), cloud_policy.spec)
    obs = as_tensors(random_obs(cloud_policy.spec, 3))
    assert torch.equal(critic(obs), critic(obs, features=cloud_policy.actor.encode(obs)))


def test_critics_that_do_not_fit_are_refused(cloud_policy):
    spec = make_spec(STATE)
    with pytest.raises(InputError, match="but gives 3. End its mlp_spec with 1"):
        build_critic(dict(type="ContinuousCritic", nn_cfg=mlp(5, 3)), spec)
    with pytest.raises(InputError, match="width 5, but gets 7"):
        build_critic(dict(type="ContinuousCritic", nn_cfg=mlp(5, 1)), spec, takes_actions=True)
    with pytest.raises(InputError, match="no visual encoder to share"):
        build_critic({}, spec, share_with=build_policy(agent_cfg(mlp(5, 2)), spec).actor)
    with pytest.raises(InputError, match="cannot share an encoder"):
        build_critic(dict(type="ContinuousCritic", nn_cfg=mlp(5, 1)), spec, share_with=cloud_policy.actor)


def test_freezing_a_part():
    nn_cfg = visuomotor(pointnet()) | dict(freeze_visual_nn=True)
    actor = build_policy(agent_cfg(nn_cfg), make_spec(CLOUD)).actor
    assert all(each.requires_grad != ("visual_nn" in name) for name, each in actor.named_parameters())
