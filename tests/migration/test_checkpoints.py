"""The golden checkpoints, through the doors that a user takes."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch

import pyrl
from pyrl.cli import permute_cameras
from pyrl.cli.main import main
from pyrl.compat import deferred_policy
from pyrl.config.text import config_source
from tests.networks.helpers import GOLDEN_NAMES
from tests.runs import REPOSITORY, checkpoint

PICK_CUBE = dict(type="gym", env_name="PickCube-v0", control_mode="pd_ee_delta_pose", reward_mode="dense")
CLOUDS = PICK_CUBE | dict(obs_mode="pointcloud", obs_frame="ee", n_points=1200, n_goal_points=50)
STATE = PICK_CUBE | dict(obs_mode="state", control_mode="pd_joint_delta_pos")
ENVS = dict.fromkeys(GOLDEN_NAMES, CLOUDS) | dict(
    impala_ppo=PICK_CUBE | dict(obs_mode="rgbd"),
    state_ppo=STATE,
    state_sac=STATE,
    # The env's clouds need not have the size of those that the policy is given.
    tiny_dapg=CLOUDS | dict(n_points=64),
)


def agent_of(golden, name):
    return dict(agent_cfg=json.loads((golden / f"{name}.json").read_text())["agent_cfg"])


def stored_io(golden, name):
    with np.load(golden / f"{name}_io.npz") as arrays:
        entries = {key.removeprefix("obs/"): arrays[key] for key in arrays if key.startswith("obs/")}
        return entries or arrays["obs"], arrays["eval_action"]


def assert_golden_actions(policy, golden, name):
    obs, actions = stored_io(golden, name)
    np.testing.assert_allclose(policy.act(obs), actions, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def describe_each_env_once():
    specs, describe = {}, deferred_policy.describe_env

    def remembered(setup):
        return specs.get(repr(setup)) or specs.setdefault(repr(setup), describe(setup))

    return remembered


@pytest.mark.maniskill2
@pytest.mark.parametrize(
    "name", [n if n == "pointnet_dapg" else pytest.param(n, marks=pytest.mark.slow) for n in GOLDEN_NAMES]
)
def test_load_policy_with_the_env(golden, name, describe_each_env_once, monkeypatch):
    monkeypatch.setattr(deferred_policy, "describe_env", describe_each_env_once)
    policy = pyrl.load_policy(golden / f"{name}.ckpt", agent_of(golden, name) | dict(env_cfg=ENVS[name]))
    assert policy.spec.identity["env_name"] == "PickCube-v0"
    assert_golden_actions(policy, golden, name)


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_load_policy_from_a_path_and_without_an_env(golden, name, tmp_path):
    (config := tmp_path / "config.py").write_text(config_source(agent_of(golden, name)))
    assert_golden_actions(pyrl.load_policy(str(golden / f"{name}.ckpt"), str(config)), golden, name)


def test_an_env_that_cannot_be_built_is_reported_and_weights_stay_strict(golden, caplog):
    cfg = agent_of(golden, "tiny_dapg") | dict(env_cfg=dict(env_name="OurRobot-v0"))
    policy, (obs, _) = pyrl.load_policy(golden / "tiny_dapg.ckpt", cfg), stored_io(golden, "tiny_dapg")
    assert "OurRobot-v0" in caplog.text
    with pytest.raises(pyrl.InputError, match="shapes are unknown.*OurRobot-v0"):
        _ = policy.spec
    with pytest.raises(pyrl.InputError, match="sizes differ"):
        policy.act(obs | dict(state=obs["state"][:, 1:]))
    with pytest.raises(pyrl.InputError, match="batch axis"):
        policy.act({key: value[0] for key, value in obs.items()})
    assert_golden_actions(policy, golden, "tiny_dapg")
    assert policy.act(obs | {key: obs[key][:, :9] for key in ("xyz", "rgb")}).shape == (len(obs["xyz"]), 7)


def test_a_config_is_asked_for(golden):
    with pytest.raises(pyrl.InputError, match="Give its config"):
        pyrl.load_policy(golden / "tiny_dapg.ckpt")


def five_gpu_command(golden, *options):
    """The user's own config, on the env that its golden checkpoint and demonstrations come from."""
    changes = [f"env_cfg.{key}={value}" for key, value in CLOUDS.items()]
    changes += [f"agent_cfg.demo_replay_cfg.buffer_filenames={golden / 'converted_pointcloud.h5'}", *options]
    config, weights = golden / "five_gpu_config.py", golden / "pointnet_dapg.ckpt"
    return ["run", str(config), "--device", "cpu", "--resume-from", str(weights), "--cfg-options", *changes]


@pytest.mark.slow
@pytest.mark.maniskill2
def test_evaluation_scores_the_golden_policy(golden, tmp_path):
    small = ["eval_cfg=dict(num=1, num_procs=1, save_video=False, save_traj=True)", "env_cfg.horizon=3"]
    assert main([*five_gpu_command(golden, *small), "--evaluation", "--work-dir", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "test/summary.json").read_text())["mean_length"] == 3
    policy = pyrl.load_policy(golden / "pointnet_dapg.ckpt", agent_of(golden, "pointnet_dapg"))
    with h5py.File(tmp_path / "test/trajectory.h5") as file:
        obs = {key: file[f"traj_0/obs/{key}"][:3] for key in ("xyz", "rgb", "state")}
        np.testing.assert_allclose(file["traj_0/actions"], policy.act(obs), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.maniskill2
def test_training_continues_with_the_stored_optimizer_state(golden, tmp_path):
    small = ["train_cfg=dict(total_steps=4, n_steps=4)", "rollout_cfg.num_procs=1", "eval_cfg=None"]
    small += ["agent_cfg=dict(batch_size=4, num_epoch=1)", "log_cfg.tensorboard=False"]
    assert main([*five_gpu_command(golden, *small), "--work-dir", str(tmp_path)]) == 0
    theirs = torch.load(golden / "pointnet_dapg.ckpt", weights_only=True)["state_dict"]
    ours = checkpoint(tmp_path)["agent"]
    assert ours["dapg_lambda"] == pytest.approx(0.995 * float(theirs["dapg_lambda"]))
    for name in ("actor", "critic"):
        old, new = theirs[f"{name}_optim"]["state"].values(), ours["optimizers"][name]["moments"].values()
        for before, after in zip(old, new, strict=True):
            assert after["step"] == before["step"] + 1
            # Adam's rule, solved for the gradient from the first moment, must give the second.
            first, second = (before[key].view_as(after[key]) for key in ("exp_avg", "exp_avg_sq"))
            gradient = (after["exp_avg"] - 0.9 * first) / 0.1
            expected = 0.999 * second + 0.001 * gradient.square()
            torch.testing.assert_close(after["exp_avg_sq"], expected, rtol=1e-3, atol=1e-12)


def test_swapping_the_cameras_of_weights_and_images_gives_the_same_actions(golden, tmp_path, capsys):
    content = torch.load(golden / "impala_ppo.ckpt", weights_only=True)
    stem = content["state_dict"]["actor.backbone.visual_nn.stem.weight"]
    content["state_dict"]["critic.values.0.backbone.visual_nn.stem.weight"] = stem
    content["state_dict"]["critic_optim"]["state"] = {0: dict(exp_avg=stem * 2)}
    torch.save(content, source := tmp_path / "model.ckpt")
    original = source.read_bytes()
    assert permute_cameras.main(["--model", str(source)]) == 0
    assert source.read_bytes() == original

    copy, (obs, actions) = tmp_path / "model_permuted_visual.pth", stored_io(golden, "impala_ppo")
    policy = pyrl.load_policy(copy, agent_of(golden, "impala_ppo"))
    swapped = obs | dict(rgb=np.roll(obs["rgb"], 3, axis=1), depth=obs["depth"][:, ::-1])
    np.testing.assert_allclose(policy.act(swapped), actions, rtol=0, atol=1e-5)
    state = torch.load(copy, weights_only=True)["state_dict"]
    new = state["critic.values.0.backbone.visual_nn.stem.weight"]
    assert not torch.equal(new, stem) and torch.equal(state["critic_optim"]["state"][0]["exp_avg"], new * 2)

    assert permute_cameras.main(["--model", str(source)]) == 0
    copy.write_text("mine")
    assert permute_cameras.main(["--model", str(source)]) == 2 and "--force" in capsys.readouterr().err
    assert permute_cameras.main(["--model", str(golden / "tiny_dapg.ckpt")]) == 2
    assert "IMPALA" in capsys.readouterr().err


def test_the_swapping_script_starts(tmp_path):
    script = REPOSITORY / "tools/permute_rgbd_agent_weights.py"
    assert "--model" in subprocess.check_output([sys.executable, script, "--help"], text=True, cwd=tmp_path)
