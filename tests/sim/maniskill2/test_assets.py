"""The tasks that need a download, on stand-ins for their assets."""

import json
import shutil

import gymnasium as gym
import h5py
import numpy as np
import pytest

from pyrl.cli.main import main
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.writing import write_episode, write_raw_episode
from pyrl.demos.episode_recorder import EpisodeRecorder
from pyrl.registry import WRAPPERS
from pyrl.sim.maniskill2.cameras import EmbreeCameras
from pyrl.sim.maniskill2.control import joint_targets
from pyrl.sim.vec import worker
from pyrl.sim.vec.eval_worker import EvalWorker
from pyrl.sim.vec.jobs import run_jobs
from pyrl.sim.vec.setup import WorkerSetup
from tests.sim.maniskill2.helpers import OPTIONS, look_around, make
from tests.sim.maniskill2.stand_ins import write_stand_ins


def share_of(rgb, hue):
    """Of these (..., 3) colours, the share that has this hue and is not grey."""
    hue, rgb = np.array(hue) - np.mean(hue), rgb - rgb.mean(axis=-1, keepdims=True)
    along = rgb @ hue / np.linalg.norm(hue)
    return ((along > 15) & (along > 0.9 * np.linalg.norm(rgb, axis=-1))).mean()


@pytest.mark.parametrize(
    ("kind", "hue"), [("scan", (255, 220, 0)), ("drawer", (200, 110, 40)), ("chair", (40, 200, 200))]
)
def test_a_cloud_has_the_colours_of_the_textures(stand_ins, kind, hue):
    assert share_of(make("pointcloud", **stand_ins[kind]).reset(3)["rgb"], hue) > 0.02


def test_a_cloud_sees_through_glass_as_a_picture_does(stand_ins):
    keys = dict(stand_ins["door"], camera_cfgs=dict(width=48, height=32))
    cloud, picture = make("pointcloud", **keys).reset(3)["rgb"], make("rgbd", **keys).reset(3)["rgb"]
    colours = set(map(tuple, picture.reshape(-1, 3, 32 * 48).swapaxes(1, 2).reshape(-1, 3)))
    assert np.mean([tuple(colour) in colours for colour in cloud]) > 0.99


@pytest.mark.parametrize("kind", ["scan", "egad", "clutter"])
def test_a_half_visible_marker_is_in_videos_and_not_in_observations(stand_ins, kind):
    env = make("rgbd", **stand_ins[kind])
    env.reset(3)
    before = EmbreeCameras(env.native).images()
    assert share_of(env.render(192), (0, 255, 0)) > 0
    np.testing.assert_equal(EmbreeCameras(env.native).images(), before)


@pytest.mark.parametrize("kind", ["drawer", "chair", "bucket"])
def test_a_state_run_needs_no_image(tmp_path, kind):
    keys = write_stand_ins(tmp_path)[kind]
    for folder in list(tmp_path.glob("*/images")):
        shutil.rmtree(folder)
    env = make("state", camera_backend="vulkan", **keys)
    env.reset(0)
    assert np.isfinite(env.step(np.zeros(env.spec.action.shape, np.float32)).reward)


def test_the_faucet_s_axis_and_position_stay_in_the_world_frame(stand_ins):
    env = make("pointcloud", **stand_ins["faucet"], obs_frame="ee")
    state, task = env.reset(0)["state"], env.native
    np.testing.assert_allclose(state[-6:], [*task.target_joint_axis, *task.target_link_pos], atol=1e-6)


@pytest.mark.slow
def test_several_simulators_name_a_normal_map_once(tmp_path, caplog):
    keys = write_stand_ins(tmp_path)["scan"]
    (tmp_path / "models/011_fruit/textured.mtl").write_text("newmtl bumpy\nnorm texture_map.png")
    worker.logged_warnings.clear()
    setup = WorkerSetup(dict(keys, **OPTIONS, obs_mode="pointcloud", camera_backend="embree"))
    assert len(list(run_jobs(setup, look_around, range(2), num_procs=2))) == 2
    assert caplog.text.count("leaves out normal maps") == 1


@pytest.mark.parametrize("kind", ["drawer", "chair", "bucket"])
def test_the_seed_decides_a_reward_that_samples_a_mesh(stand_ins, kind):
    env = make("state", **stand_ins[kind])
    first, second = (played(env, np.zeros(env.spec.action.shape), 1)[1].reward for _ in range(2))
    assert first == second


def test_a_model_s_id_may_be_a_number(stand_ins):
    assert make("state", **{**stand_ins["drawer"], "model_ids": 1001}).native.model_id == "1001"


def played(env, action, steps, before_each=lambda: None):
    recorder = EpisodeRecorder(env, 0)
    for _ in range(steps):
        before_each()
        step = recorder.step(action)
    return recorder.episode(), step


def replayed(env, episode):
    recorder = EpisodeRecorder(env, 0, start=episode.states[0])
    for action, state in zip(episode.actions, episode.states[1:], strict=True):
        step = recorder.step(action, lands_in=state)
    return recorder.episode(), step


def test_a_replay_rewards_the_turning_of_a_faucet(stand_ins):
    env = make("state", **stand_ins["faucet"])
    episode, _ = played(env, np.zeros(7), 4, lambda: env.native.faucet.set_qvel([20.0]))
    assert np.diff(episode.obs["state"][:, -1]).max() < -0.01
    np.testing.assert_allclose(replayed(env, episode)[0].rewards, episode.rewards, atol=1e-4)


def test_a_replay_sees_that_a_drawer_still_moves(stand_ins):
    env = make("state", **{**stand_ins["drawer"], "model_ids": "1000"})
    episode, last = played(
        env, np.zeros(env.spec.action.shape), 3, lambda: env.native.cabinet.set_qvel([1, 1])
    )
    assert not last.info["cabinet_static"] and not replayed(env, episode)[1].info["cabinet_static"]


def test_a_replay_follows_a_goal_that_moves():
    env = make("state")
    episode, _ = played(env, np.zeros(7), 2)
    episode.states[-1, -3:] = [0.1, 0.2, 0.3]
    replayed(env, episode)
    np.testing.assert_allclose(env.native.goal_pos, [0.1, 0.2, 0.3])


@pytest.mark.parametrize("with_states", [True, False])
@pytest.mark.parametrize(
    ("kind", "mode", "action"),
    [
        ("scoop", "pd_joint_delta_pos", [0.4, 0, 0, 0.2, 0, 0, 0.5]),
        ("stick", "pd_ee_delta_pose_demo", [0.01, 0.03, 0, 0, 0, 0.02]),
    ],
)
def test_an_arm_with_no_gripper_takes_the_same_way_in_another_controller(kind, mode, action, with_states):
    name = f"ReachWith{kind.title()}-v0"
    recorder, env = make("state", name, control_mode=mode), make("state", name)
    episode, _ = played(recorder, action, 12)
    env.reset(0, exact=True)
    targets = joint_targets(env.native, mode, episode.actions, episode.states if with_states else None)
    env.reset(0, exact=True)
    start = env.native.tcp.pose.p
    for converted in env.backend.track_joint_targets(env.native, targets):
        env.step(converted)
    assert np.linalg.norm(recorder.native.tcp.pose.p - start) > 0.1
    np.testing.assert_allclose(env.native.tcp.pose.p, recorder.native.tcp.pose.p, atol=0.01)


def test_only_the_first_state_of_a_soft_body_is_kept(tmp_path):
    env = make("state")
    env.native.__class__ = type("MPMBaseEnv", (type(env.native),), {})
    episode, _ = played(env, np.zeros(7), 3)
    for write in (write_raw_episode, write_episode):
        with h5py.File(tmp_path / "soft.h5", "w") as file:
            write(file.create_group("traj_0"), episode)
            assert file["traj_0"].get("env_states", file["traj_0"].get("env_init_state")).size == 73
    env.horizon, player = 2, EvalWorker([env])
    player.begin(0, None, keep_trajectory=True)
    assert len([player.step(np.zeros(7, np.float32)) for _ in range(2)][-1].states) == 1


def test_a_wrapper_reaches_the_task_as_in_gymnasium():
    @WRAPPERS.register_module(force=True)
    class CubeHeight(gym.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.set_wrapper_attr("goal_thresh", 10.0)

        def reward(self, reward):
            assert self.get_wrapper_attr("obj") is self.env.unwrapped.obj
            return self.env.unwrapped.obj.pose.p[2]

    env = make("state", extra_wrappers=dict(type="CubeHeight"))
    env.reset(0)
    step = env.step(np.zeros(7, np.float32))
    assert step.reward == pytest.approx(0.02, abs=1e-3) and step.info["is_obj_placed"]


def record_raw(path, keys, mode):
    """One short episode, in the layout of the official files."""
    env = make("none", **{**keys, "control_mode": mode})
    episode, _ = played(env, np.full(env.spec.action.shape, 0.2), 4)
    with h5py.File(path, "w") as file:
        write_raw_episode(file.create_group("traj_0"), episode)
    listed = dict(episode_id=0, episode_seed=0, reset_kwargs=dict(seed=0), control_mode=mode, elapsed_steps=4)
    about = dict(env_id=keys["env_name"], env_kwargs=dict(keys, control_mode=mode))
    del about["env_kwargs"]["env_name"]
    path.with_suffix(".json").write_text(json.dumps(dict(env_info=about, episodes=[listed])))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scan", "drawer", "chair", "faucet", "scoop"])
def test_each_kind_converts_trains_and_films(stand_ins, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "cache"))
    keys = stand_ins[kind]
    record_raw(tmp_path / "raw.h5", keys, keys.get("control_mode", "pd_joint_delta_pos"))
    demos = dict(buffer_filenames=str(tmp_path / "raw.h5"), allow_failed=True)
    sections = dict(
        _base_="ppo_dapg",
        custom_imports=dict(imports=[write_stand_ins.__module__]),
        env_cfg=dict(
            keys, camera_backend="embree", horizon=4, n_points=64, n_goal_points=-1, obs_frame="base"
        ),
        agent_cfg=dict(batch_size=4, demo_replay_cfg=demos),
        rollout_cfg=dict(num_procs=1),
        replay_cfg=dict(capacity=8),
        train_cfg=dict(total_steps=8, n_steps=8),
        eval_cfg=dict(num=1, num_procs=1, save_video=True, video_size=32),
    )
    (tmp_path / "task.py").write_text("".join(f"{name} = {value!r}\n" for name, value in sections.items()))
    assert (
        main(["run", str(tmp_path / "task.py"), "--work-dir", str(tmp_path / "run"), "--device", "cpu"]) == 0
    )
    (converted,) = (tmp_path / "cache").rglob("*.h5")
    assert scan(converted).obs["xyz"].shape == (64, 3)
    assert len(list(tmp_path.glob("run/eval_8/videos/*.mp4"))) == 1
