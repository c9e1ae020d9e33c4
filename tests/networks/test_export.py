import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from pyrl.errors import InputError, RunError
from pyrl.policies.export import export_policy
from pyrl.sim.make import make_env
from tests.networks.helpers import (
    CLOUD,
    GoldenAgent,
    agent_cfg,
    build_policy,
    make_spec,
    mlp,
    pointnet,
    random_obs,
    visuomotor,
)

RUN_WITHOUT_PYRL = """
import sys
sys.modules["pyrl"] = None
import numpy as np, torch
model, obs, out = sys.argv[1:]
obs = {key: torch.from_numpy(value) for key, value in reversed(list(np.load(obs).items()))}
np.save(out, torch.export.load(model).module()(obs).numpy())
"""


@pytest.fixture(params=[".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
def target(request, tmp_path):
    if request.param == ".onnx":
        pytest.importorskip("onnxruntime")
    return tmp_path / f"policy{request.param}"


def export_and_load(policy, target):
    """A function from NumPy observations to actions, and the description."""
    description = json.loads(export_policy(policy, policy.spec, target).read_text())
    if target.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(target, options)
        assert {each.name: each.shape for each in session.get_inputs()} == {
            key: entry["shape"] for key, entry in description["inputs"].items()
        }
    else:
        module = torch.export.load(target).module()

    def act(obs):
        inputs = {key: obs[key].astype(entry["dtype"]) for key, entry in description["inputs"].items()}
        if target.suffix == ".onnx":
            return session.run(["actions"], inputs)[0]
        return module({key: torch.from_numpy(value) for key, value in inputs.items()}).numpy()

    return act, description


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pointnet_dapg", "impala_ppo", "frameminers_dapg", "state_sac"])
def test_exported_golden_policies_give_the_golden_actions(golden, target, name):
    agent = GoldenAgent.load(golden, name)
    act, _ = export_and_load(agent.policy, target)
    np.testing.assert_allclose(act(agent.obs), agent.arrays["eval_action"], rtol=0, atol=1e-4)


def test_keypoints_are_exported_for_any_number_of_points(target):
    encoder = dict(type="PointKeypoints", feat_dim="pcd_all_channel", num_keypoints=4)
    policy = build_policy(agent_cfg(visuomotor(encoder, inputs="12 + agent_shape")), make_spec(CLOUD))
    obs = random_obs(make_spec(CLOUD | {"xyz": (17, 3), "rgb": (17, 3)}), 3)
    obs["rgb"] = obs["rgb"] / 255
    np.testing.assert_allclose(export_and_load(policy, target)[0](obs), policy.act(obs), rtol=0, atol=1e-4)


def test_batch_size_and_point_count_are_free(target):
    policy = build_policy(agent_cfg(visuomotor(pointnet(feature_transform=[1, 2]))), make_spec(CLOUD))
    act, description = export_and_load(policy, target)
    assert description["inputs"] == {
        "xyz": {"shape": ["batch", "points", 3], "dtype": "float32"},
        "rgb": {"shape": ["batch", "points", 3], "dtype": "float32", "range": [0, 1]},
        "state": {"shape": ["batch", 30], "dtype": "float32"},
    }
    for count, points in [(1, 1), (1, 300), (5, 17)]:
        obs = random_obs(make_spec(CLOUD | {"xyz": (points, 3), "rgb": (points, 3)}), count)
        obs["rgb"] = obs["rgb"] / 255
        np.testing.assert_allclose(act(obs), policy.act(obs), rtol=0, atol=1e-4)
    assert policy.actor.encoder.layers.tuned and all(each.requires_grad for each in policy.parameters())


def test_discrete_actions_from_a_normalised_dict(target):
    spec = make_spec({"arm/angles": (3,), "goal": (2,), "time": ()}, num_choices=4)
    policy = build_policy(
        agent_cfg(mlp("obs_shape", 32, 4), dict(type="CategoricalHead"), obs_norm=True), spec
    )
    policy.normalizer.stats.var.fill_(0.01)
    act, description = export_and_load(policy, target)
    obs = random_obs(spec, 20)
    np.testing.assert_array_equal(act(obs), policy.act(obs))
    assert description["output"] == {
        "name": "actions",
        "shape": ["batch"],
        "dtype": "int64",
        "num_choices": 4,
    }


@pytest.mark.slow
def test_the_file_runs_where_pyrl_cannot_be_imported(tmp_path):
    policy = build_policy(agent_cfg(visuomotor(pointnet())), make_spec(CLOUD))
    paths = [tmp_path / name for name in ("policy.pt2", "obs.npz", "actions.npy")]
    export_policy(policy, policy.spec, paths[0])
    obs = {key: value for key, value in random_obs(policy.spec, 3).items() if key in policy.inputs}
    obs["rgb"] = obs["rgb"] / np.float32(255)
    np.savez(paths[1], **obs)
    subprocess.run([sys.executable, "-c", RUN_WITHOUT_PYRL, *paths], check=True, cwd=tmp_path)
    np.testing.assert_allclose(np.load(paths[2]), policy.act(obs), rtol=0, atol=1e-4)


@pytest.mark.maniskill2
def test_the_description_names_the_wrappers_and_cameras(tmp_path):
    changes = {"camera_cfgs": {"width": 64}, "extra_wrappers": [{"type": "ThinCloud", "n_points": 8}]}
    with closing(make_env({"env_name": "PickCube-v0", "obs_mode": "pointcloud", **changes})) as env:
        spec = env.spec
    policy = build_policy(agent_cfg(visuomotor(pointnet())), spec)
    described = json.loads(export_policy(policy, spec, tmp_path / "policy.pt2").read_text())["env"]
    assert {key: described[key] for key in changes} == changes


def test_an_unknown_suffix_is_refused(tmp_path):
    policy = build_policy(agent_cfg(mlp(3, 2)), make_spec({"state": (3,)}))
    with pytest.raises(InputError, match=r"\.onnx or \.pt2"):
        export_policy(policy, policy.spec, tmp_path / "policy.pth")


def test_a_network_that_cannot_be_traced_leaves_no_file(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, obs):
            return obs["state"] if obs["state"].sum() > 0 else -obs["state"]

    policy = build_policy(agent_cfg(mlp(2, 2)), make_spec({"state": (2,)}))
    policy.actor.backbone = Branching()
    with pytest.raises(RunError, match="must be traceable"):
        export_policy(policy, policy.spec, tmp_path / "policy.pt2")
    assert list(tmp_path.iterdir()) == []


def test_an_entry_that_no_column_comes_from_is_no_input(target):
    spec = make_spec({"privileged": (2,), "state": (3,)})
    policy = build_policy(agent_cfg(mlp(3, 8, "action_shape") | dict(columns=["state"]), obs_norm=True), spec)
    act, _ = export_and_load(policy, target)
    obs = random_obs(spec, 5)
    np.testing.assert_allclose(act({"state": obs["state"]}), policy.act(obs), atol=1e-6)
