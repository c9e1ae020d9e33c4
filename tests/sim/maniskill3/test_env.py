"""One ManiSkill3 env, against the stock one."""

import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from mani_skill.utils.registration import REGISTERED_ENVS, register_env

from pyrl.errors import InputError
from pyrl.sim.experts.base import find_expert
from pyrl.sim.make import make_env
from pyrl.sim.maniskill3.simulator import assets
from pyrl.sim.maniskill3.task import own_renderer, plan_task
from pyrl.sim.settings import EnvSettings

pytestmark = pytest.mark.maniskill3

PICK = dict(env_name="PickCube-v1", control_mode="pd_ee_delta_pose")
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (50, 7)).astype(np.float32)


def stock(obs_mode):
    renderer = own_renderer(plan_task(EnvSettings("PickCube-v1")))
    return gym.make(
        "PickCube-v1", obs_mode=obs_mode, control_mode=PICK["control_mode"], render_backend=renderer
    )


def play_expert(env, seed):
    obs, expert = env.reset(seed, exact=True), find_expert(env.settings.env_name)(env)
    states = []
    while True:
        step = env.step(expert.act(obs))
        states.append(env.get_state())
        if step.terminated or step.truncated:
            return step, np.array(states)


def test_state_rewards_and_the_time_limit_are_the_stock_envs():
    ours, theirs = make_env(PICK), stock("state")
    assert (ours.spec.obs["state"].shape, ours.spec.horizon) == ((42,), 50)
    first = theirs.reset(seed=2**31 + 5, options=dict(reconfigure=True))[0]
    np.testing.assert_array_equal(ours.reset(2**31 + 5, exact=True)["state"], first[0])
    for action in ACTIONS:
        step, (obs, reward, terminated, truncated, info) = ours.step(action), theirs.step(action)
        np.testing.assert_array_equal(step.obs["state"], obs[0])
        assert step[1:4] == (float(reward), bool(terminated), bool(truncated))
        assert step.info["success"] is bool(info["success"])
    assert step.truncated


def test_an_exact_reset_leaves_no_trace_of_earlier_episodes():
    env = make_env(PICK)
    expected = play_expert(make_env(PICK), 3)[1]
    play_expert(env, 1)
    np.testing.assert_array_equal(play_expert(env, 3)[1], expected)


def test_a_state_is_restored_and_a_foreign_one_refused():
    env = make_env(PICK)
    env.reset(1)
    step = env.step(ACTIONS[0])
    state = env.get_state()
    env.reset(2)
    np.testing.assert_allclose(env.set_state(state)["state"], step.obs["state"], atol=1e-5)
    with pytest.raises(InputError, match=r"has shape \(70,\), not \(69,\)"):
        env.set_state(state[1:])


def test_a_cloud_is_the_stock_one_without_table_ground_or_goal():
    ours = make_env(dict(PICK, obs_mode="pointcloud", obs_frame="base", n_points=4000))
    obs = ours.reset(4, exact=True)
    theirs = stock("pointcloud")
    cloud = {key: value[0] for key, value in theirs.reset(seed=4)[0]["pointcloud"].items()}
    names = {label: part.name for label, part in theirs.unwrapped.segmentation_id_map.items()}
    seen = np.array([names.get(label, "nothing") for label in cloud["segmentation"][:, 0].tolist()])
    wanted = np.array([name == "cube" or name.startswith("panda") for name in seen])
    expected = cloud["xyzw"][wanted, :3] - theirs.unwrapped.agent.robot.pose.p
    distances = torch.cdist(
        torch.from_numpy(obs["xyz"]), expected, compute_mode="donot_use_mm_for_euclid_dist"
    )
    assert (seen == "cube").sum() > 10 and max(distances.amin(0).max(), distances.amin(1).max()) < 1e-5
    np.testing.assert_array_equal(obs["rgb"], cloud["rgb"][wanted][distances.argmin(1)])
    np.testing.assert_array_equal(ours.reset(4, exact=True)["xyz"], obs["xyz"])


def test_images_are_the_stock_ones_in_bytes_and_metres():
    obs = make_env(dict(PICK, obs_mode="rgbd")).reset(4, exact=True)
    picture = stock("rgbd").reset(seed=4)[0]["sensor_data"]["base_camera"]
    np.testing.assert_array_equal(obs["rgb"], picture["rgb"][0].permute(2, 0, 1))
    np.testing.assert_allclose(obs["depth"][0], picture["depth"][0, ..., 0].clamp(min=0) / 1000, rtol=1e-3)


@pytest.mark.parametrize("obs_mode", ["pointcloud", "rgbd"])
def test_a_visual_policy_is_told_neither_the_cubes_pose_nor_its_contacts(obs_mode, monkeypatch):
    env = make_env(dict(PICK, obs_mode=obs_mode))
    before = env.reset(0)
    state = env.get_state()
    assert list(env.state_parts())[1] == "actors/cube"
    state[13:15] += 0.05
    monkeypatch.setattr(env.native.agent, "is_grasping", lambda _: torch.tensor([True]))
    after = env.set_state(state)
    np.testing.assert_allclose(after["state"], before["state"], atol=1e-6)
    assert not np.array_equal(after["rgb"], before["rgb"])


def test_a_frame_shows_the_goal_and_changes_no_observation():
    env = make_env(dict(PICK, obs_mode="rgbd", render_mode="cameras"))

    def play(filmed):
        env.reset(0, exact=True)
        frames = [env.render(size) for size in (96, 128)] if filmed else []
        return env.step(ACTIONS[0]).obs, frames

    (plain, _), (filmed, frames) = play(False), play(True)
    assert all(np.array_equal(plain[key], filmed[key]) for key in plain)
    assert [frame.shape for frame in frames] == [(96, 192, 3), (128, 256, 3)]
    red, green, blue = frames[1].astype(int).transpose(2, 0, 1)
    is_goal = (green > red + 60) & (green > blue + 60)
    assert is_goal[:, :128].any() and not is_goal[:, 128:].any()


@pytest.mark.parametrize(
    ("task", "mode", "seeds"),
    [
        ("PickCube-v1", "pd_ee_delta_pose", 8),
        ("PushCube-v1", "pd_ee_delta_pose", 8),
        ("PushCube-v1", "pd_joint_delta_pos", 1),
        *(("PickCube-v1", f"pd_{mode}", 1) for mode in ("ee_delta_pos", "joint_pos", "joint_delta_pos")),
        *(("PickCube-v1", f"pd_{mode}", 1) for mode in ("ee_target_delta_pose", "joint_target_delta_pos")),
    ],
)
def test_the_scripted_experts_succeed_within_the_time_limit(task, mode, seeds):
    env = make_env(dict(env_name=task, control_mode=mode))
    assert all(play_expert(env, seed)[0].info["success"] for seed in range(seeds))


def test_a_users_own_task_is_found_with_its_arguments():
    @register_env("SmallTarget-v7", max_episode_steps=9, radius=0.05)
    class SmallTarget(REGISTERED_ENVS["PushCube-v1"].cls):
        def __init__(self, *arguments, radius, **options):
            self.goal_radius = radius
            super().__init__(*arguments, **options)

    env = make_env(dict(env_name="SmallTarget-v7", radius=0.03, robot_init_qpos_noise=0))
    assert (env.native.goal_radius, env.spec.horizon) == (0.03, 9)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (dict(env_name="PickCube-v0"), "ManiSkill2 task: that is not installed here; run `make setup`"),
        (dict(env_name="PikCube-v1"), "Did you mean 'PickCube-v1'"),
        (dict(env_name="TwoRobotPickCube-v1", control_mode=None), "several robots"),
        (dict(control_mode="pd_hover"), "env_cfg.control_mode is 'pd_hover'.*pd_ee_delta_pose"),
        (dict(obs_mode="rgb+state"), r"env_cfg.obs_mode is 'rgb\+state'.*state, pointcloud, rgbd"),
        (dict(reward_mode="denser"), "env_cfg.reward_mode is 'denser'.*normalized_dense"),
        (dict(robot_uids="pandaa"), "env_cfg.robot_uids is 'pandaa'.*panda"),
        (dict(num_envs=16), "Set rollout_cfg.num_envs"),
        (dict(camera_cfgs={}), "calls it sensor_configs"),
        (dict(enable_shadows=True), "Did you mean 'enable_shadow'"),
        (dict(camera_backend="embree"), "Vulkan only"),
        (dict(sensor_configs=dict(eye=dict(width=64))), "'eye' is neither a camera"),
        (dict(sim_config=dict(frequency=5)), "env_cfg.sim_config.*frequency"),
        (dict(sim_config=dict(sim_freq=70)), "env_cfg.sim_config.*not divisible"),
        (
            dict(env_name="PushCube-v1", obs_mode="pointcloud", n_goal_points=5),
            "has no goal to show. Set it to -1",
        ),
    ],
)
def test_bad_keys_get_one_clear_error(keys, said):
    with pytest.raises(InputError, match=said):
        _ = make_env({**PICK, **keys}).spec


def test_a_task_without_its_assets_says_how_to_get_them(monkeypatch):
    monkeypatch.setattr(assets, "is_data_source_downloaded", lambda _: False)
    with pytest.raises(InputError, match="download_asset PickSingleYCB-v1"):
        make_env(dict(env_name="PickSingleYCB-v1"))


def test_without_vulkan_the_command_says_what_to_install(tmp_path):
    absent = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(tmp_path / "absent.json"))
    command = ["-m", "pyrl", "demos", "record", "out.h5", "--config", "maniskill3/quickstart", "--num", "1"]
    done = subprocess.run(
        [sys.executable, *command], env={**os.environ, **absent}, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "needs a Vulkan device" in done.stderr and "make setup-ms3" in done.stderr


@pytest.mark.parametrize("obs_mode", ["state", "pointcloud", "rgbd"])
def test_every_number_of_the_state_has_a_name(obs_mode):
    env = make_env(dict(env_name="PickCube-v1", obs_mode=obs_mode))
    names, state = env.spec.state_names, env.reset(3)["state"]
    assert sorted(column for span in names.values() for column in range(*span)) == list(range(len(state)))
    np.testing.assert_array_equal(state[slice(*names["agent/qpos"])], env.native.agent.robot.qpos[0])
    env.close()
