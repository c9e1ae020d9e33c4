"""ResNet, ConvMLP, the transformer, and pretrained encoders."""

import importlib.util
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import pyrl
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.networks.pretrained import PretrainedEncoder, architectures_from
from pyrl.networks.resnet import PoolFeatures
from pyrl.registry import NETWORKS, build
from pyrl.spaces import ArraySpec, EnvSpec
from tests.runs import checkpoint

IMAGES = EnvSpec(
    {"rgb": ArraySpec((6, 28, 28), "uint8"), "state": ArraySpec((2,), "float32")}, (-1.0,), (1.0,)
)
CLOUD = EnvSpec({"xyz": ArraySpec((7, 3), "float32"), "rgb": ArraySpec((7, 3), "uint8")})
HEADS = dict(embed_dim=8, num_heads=2, latent_dim=4)
MLP = dict(type="LinearMLP", mlp_spec=[8, 16, 8], norm_cfg=None)


def network(spec, **cfg):
    return build(NETWORKS, cfg, "visual_nn_cfg", spec=spec)


@pytest.mark.parametrize("depth, weights", [(18, 11_176_512), (50, 23_508_032)])
def test_a_resnet_has_as_many_weights_as_the_published_one(depth, weights):
    resnet = network(EnvSpec({"rgb": ArraySpec((3, 8, 8), "uint8")}), type="ResNet", depth=depth)
    assert sum(parameter.numel() for parameter in resnet.layers.parameters()) == weights


def test_keypoints_are_where_a_feature_is():
    pool, maps = PoolFeatures(torch.Size([1, 1, 3, 5]), "keypoints", 2), torch.zeros(1, 1, 1, 3, 5)
    pool.linear, maps[..., 0, 3] = torch.nn.Identity(), 50
    pool.linear.weight = pool.scores.weight.data.fill_(1)
    torch.testing.assert_close(pool(maps).view(-1, 2), torch.tensor([-1, 0.5]).expand(32, 2))


@pytest.mark.parametrize(
    "cfg",
    [
        dict(type="ConvMLP", mlp_spec=[6, 16, 8]),
        dict(type="TransformerEncoder", block_cfg=dict(attention_cfg=HEADS, mlp_cfg=MLP), num_blocks=2),
        dict(type="TransformerEncoder", block_cfg=dict(attention_cfg=HEADS, mlp_cfg=MLP), pooling_cfg=HEADS),
    ],
)
def test_a_set_encoder_reads_every_point_in_any_order(cfg):
    encoder = network(CLOUD, **cfg)
    obs = {"xyz": torch.randn(2, 7, 3), "rgb": torch.randint(255, (2, 7, 3), dtype=torch.uint8)}
    assert encoder(obs).shape == (2, 8)
    torch.testing.assert_close(encoder({key: value.flip(1) for key, value in obs.items()}), encoder(obs))
    assert not torch.allclose(encoder({key: value[:, :3] for key, value in obs.items()}), encoder(obs))


def test_conv_mlp_is_a_convolution_of_width_one():
    mlp, values = network(CLOUD, type="ConvMLP", mlp_spec=[6, 8]), torch.randn(2, 6, 7)
    weight, bias = mlp.parameters()
    torch.testing.assert_close(mlp(values), torch.nn.functional.conv1d(values, weight[..., None], bias))


def test_a_users_class_keeps_a_name_that_pyrl_has_too():
    class ResNet(torch.nn.Identity):
        pass

    ours = pyrl.registry.entries(NETWORKS)["ResNet"]
    with mock.patch.dict(NETWORKS.module_dict):
        NETWORKS.register_module(module=ResNet)
        # pyrl's own may be imported before or after the user's.
        NETWORKS.register_module(module=ours)
        assert type(network(CLOUD, type="ResNet")) is ResNet


def test_a_missing_extra_is_named():
    with (
        mock.patch.object(importlib.util, "find_spec", return_value=None),
        pytest.raises(pyrl.InputError, match="pretrained needs transformers.*pretrained extra"),
    ):
        network(IMAGES, type="PretrainedEncoder", pretrained="microsoft/resnet-18")


def small_model(kind, folder):
    import transformers

    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    else:
        config = transformers.Dinov2Config(
            hidden_size=12, num_hidden_layers=1, num_attention_heads=2, image_size=42
        )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def image_run(folder, encoder, **keys):
    rng = np.random.default_rng(0)
    obs = {
        "rgb": rng.integers(255, size=(3, 6, 6, 28, 28), dtype=np.uint8),
        "state": np.ones((3, 6, 2), "f4"),
    }
    actions = rng.random((5, 1), np.float32)
    episodes = (Episode({key: x[n] for key, x in obs.items()}, actions + n, None, None) for n in range(3))
    write_demos(folder / "demos.h5", IMAGES, episodes)
    demos = dict(type="ReplayMemory", buffer_filenames=str(folder / "demos.h5"))
    agent_cfg = dict(
        type="ChunkedBC", obs_steps=2, action_steps=2, batch_size=4, visual_nn_cfg=encoder, **keys
    )
    return dict(
        agent_cfg=agent_cfg | {"demo_replay_cfg": demos},
        train_cfg=dict(total_steps=6, n_log=3),
        log_cfg=dict(tensorboard=False),
    )


@pytest.mark.pretrained
@pytest.mark.parametrize("kind", ["resnet", "dinov2"])
def test_frozen_features_are_computed_once_and_the_checkpoint_needs_no_model(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "cache"))
    config = image_run(
        tmp_path, dict(type="PretrainedEncoder", pretrained=small_model(kind, tmp_path / "model"))
    )
    features, shown = PretrainedEncoder.features, []

    def counted(self, obs):
        shown.append(int(obs["rgb"].flatten(1).any(1).sum()))
        return features(self, obs)

    with mock.patch.object(PretrainedEncoder, "features", counted):
        for name in ("first", "second"):
            pyrl.run(config, work_dir=tmp_path / name, seed=0)
    assert sum(shown) == 18
    with mock.patch("pyrl.agents.common.chunked.ChunkedImitation.frozen_encoders", lambda _: []):
        pyrl.run(config, work_dir=tmp_path / "live", seed=0)
    cached, live = (checkpoint(tmp_path / name)["agent"]["policy"] for name in ("first", "live"))
    torch.testing.assert_close(cached, live, atol=2e-3, rtol=0)

    obs = {"rgb": np.full((1, 6, 28, 28), 7, np.uint8), "state": np.ones((1, 2))}
    before = pyrl.load_policy(tmp_path / "first/models/model_final.ckpt").act(obs)
    shutil.rmtree(tmp_path / "model")
    assert (pyrl.load_policy(tmp_path / "first/models/model_final.ckpt").act(obs) == before).all()
    with architectures_from(cached):
        critics = network(IMAGES, **config["agent_cfg"]["visual_nn_cfg"]).backbone.state_dict()
    assert all(x.equal(cached[f"network.encoder.encoders.0.backbone.{name}"]) for name, x in critics.items())
    longer = {"train_cfg.total_steps": 9}
    assert pyrl.run(config, work_dir=tmp_path / "first", auto_resume=True, cfg_options=longer).step == 9
    with pytest.raises(pyrl.InputError, match="model', whose weights cannot be loaded.*Give a name"):
        pyrl.run(config, dry_run=True)


@pytest.mark.pretrained
@pytest.mark.parametrize("frozen", [True, False])
def test_only_an_unfrozen_backbone_learns_and_its_batch_statistics_stay(frozen, tmp_path):
    from safetensors.torch import load_file

    encoder = dict(
        type="PretrainedEncoder", pretrained=small_model("resnet", tmp_path / "model"), frozen=frozen
    )
    pyrl.run(image_run(tmp_path, encoder, obs_aug=dict(shift=1)), work_dir=tmp_path / "run")
    trained = pyrl.load_policy(tmp_path / "run/models/model_final.ckpt").network.encoder.encoders[0].backbone
    original = load_file(tmp_path / "model/model.safetensors")
    moved = {
        name.rpartition(".")[2] for name, x in trained.state_dict().items() if not x.equal(original[name])
    }
    assert moved == (set() if frozen else {"weight", "bias"})


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name, shape", [("microsoft/resnet-18", (512, 1, 1)), ("facebook/dinov2-small", (384, 2, 2))]
)
def test_a_model_from_the_hub_gives_each_cameras_features(name, shape):
    import transformers

    rgb = torch.randint(255, (1, 6, 28, 28), dtype=torch.uint8)
    features = network(IMAGES, type="PretrainedEncoder", pretrained=name, pooling="mean").features(
        {"rgb": rgb}
    )
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    own = transformers.AutoModel.from_pretrained(name)((rgb[:, 3:] / 255 - mean) / std).last_hidden_state[0]
    assert features.shape == (1, 2, *shape)
    wanted = own[1:].T.reshape(shape) if "dino" in name else own
    torch.testing.assert_close(features[0, 1].float(), wanted, atol=1e-2, rtol=1e-2)
