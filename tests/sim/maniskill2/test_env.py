"""The real simulator with no Vulkan."""

import gymnasium
import numpy as np
import pytest
from scipy.spatial import KDTree

from benchmarks.bare import random_actions, stock_env
from pyrl.camera.points import PointSampler
from pyrl.registry import WRAPPERS
from pyrl.sim.maniskill2 import env as adapter
from pyrl.sim.maniskill2.simulator import sapien, sapien_env
from pyrl.sim.vec.jobs import run_jobs
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vulkan import choice as vulkan
from tests.sim.maniskill2.helpers import OPTIONS, look_around, make, marker_pixels, with_goal_in_view

STILL = np.zeros(7, np.float32)


@pytest.fixture(scope="module")
def envs():
    return {mode: make(mode, obs_frame="ee") for mode in ("state", "pointcloud", "rgbd")}


def at_golden_state(env, data):
    first = env.reset(int(data["seed"]))
    return first, env.set_state(data["env_state"])


def test_the_state_is_the_golden_one(envs, golden):
    data = np.load(golden / "wrapper_state.npz")
    first, obs = at_golden_state(envs["state"], data)
    np.testing.assert_allclose(first["state"], data["reset_obs"], atol=1e-5)
    np.testing.assert_allclose(obs["state"], data["obs"], atol=1e-5)


def test_the_cloud_is_a_sample_of_the_golden_one(envs, golden):
    data = np.load(golden / "wrapper_pointcloud.npz")
    obs = at_golden_state(envs["pointcloud"], data)[1]
    for key in ("state", "frame_related_states", "to_frames"):
        np.testing.assert_allclose(obs[key], data[f"ee/{key}"], atol=1e-5)
    assert len(np.unique(obs["xyz"], axis=0)) == 1200
    assert (KDTree(data["ee/full_xyz"]).query(obs["xyz"])[0] < 1e-3).mean() >= 0.995


def test_depth_is_the_golden_one(envs, golden):
    data = np.load(golden / "wrapper_rgbd.npz")
    first, obs = at_golden_state(envs["rgbd"], data)
    np.testing.assert_allclose(first["state"], data["reset_obs/state"], atol=1e-5)
    np.testing.assert_allclose(obs["state"], data["obs/state"], atol=1e-5)
    assert np.isclose(obs["depth"], data["obs/depth"], atol=2e-3, rtol=2e-3).mean() >= 0.99
    assert (obs["rgb"].shape, obs["rgb"].dtype) == ((6, 128, 128), np.uint8)


@pytest.mark.parametrize(
    "control_mode", ["pd_ee_delta_pose", "pd_joint_delta_pos", "pd_ee_target_delta_pos", "pd_joint_pos_vel"]
)
def test_the_quick_step_equals_the_task_s_own_bit_for_bit(control_mode):
    ours, stock = make("state", control_mode=control_mode), stock_env(control_mode=control_mode)
    ours.reset(3)
    stock.reset(seed=3)
    for action in 1.5 * random_actions(15, stock.action_space.shape[0]):
        step, (obs, reward, *_) = ours.step(action), stock.step(action)
        assert step.reward == reward and (step.obs["state"] == obs.astype(np.float32)).all()
    assert (ours.get_state() == stock.get_state()).all()


def test_a_task_s_own_work_between_substeps_still_runs():
    env, calls = make("state"), []
    env.native._after_simulation_step = lambda: calls.append(1)
    env.step(STILL)
    assert len(calls) == 25


@pytest.mark.parametrize("mode", ["pointcloud", "rgbd"])
def test_the_goal_marker_is_in_videos_and_never_in_observations(envs, mode):
    env = envs[mode]
    before = with_goal_in_view(env)
    frame = env.render(96)
    assert frame.shape == (96, 96, 3) and marker_pixels(frame) > 10
    for obs in (before, env.step(STILL).obs):
        rgb = obs["rgb"] if mode == "pointcloud" else obs["rgb"].reshape(2, 3, -1).swapaxes(1, 2)
        assert marker_pixels(rgb) == 0
    env.native.goal_site.unhide_visual()
    shown = env.step(STILL).obs["rgb"]
    env.native.goal_site.hide_visual()
    assert marker_pixels(shown if mode == "pointcloud" else shown[:3].T) > 10


def test_a_video_of_the_cameras_shows_the_marker_in_the_first_panel_only():
    env = make("state", render_mode="cameras")
    with_goal_in_view(env)
    frame = env.render(96)
    assert frame.shape == (96, 192, 3)
    assert marker_pixels(frame[:, :96]) > 10 and marker_pixels(frame[:, 96:]) == 0


@pytest.mark.parametrize("mode", ["pointcloud", "rgbd"])
def test_only_the_cameras_tell_where_the_cube_is(envs, mode):
    env = envs[mode]
    env.reset(0)
    before = env.set_state(env.get_state())
    env.native.obj.set_pose(sapien.Pose([0.08, 0.08, 0.02]))
    after = env.set_state(env.get_state())
    changed = {key for key in before if not np.allclose(before[key], after[key], atol=1e-5)}
    assert changed == {"rgb", "xyz" if mode == "pointcloud" else "depth"}


def test_the_seed_alone_decides_an_exact_episode_filmed_or_not(envs):
    def play(seed, film=False):
        clouds = [envs["pointcloud"].reset(seed, exact=True)["xyz"]]
        for action in random_actions(3):
            if film:
                envs["pointcloud"].render(16)
            clouds.append(envs["pointcloud"].step(action).obs["xyz"])
        return np.array(clouds)

    first, other, again = play(1), play(2), play(1, film=True)
    assert (first == again).all() and not np.allclose(first, other)


def test_a_step_draws_once_or_not_at_all(envs, monkeypatch):
    calls, sample = [], PointSampler.sample
    monkeypatch.setattr(PointSampler, "sample", lambda *args: calls.append(1) or sample(*args))
    envs["pointcloud"].step(STILL, observe=False)
    envs["pointcloud"].step(STILL)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("name", "size"),
    [("LiftCube-v0", 24), ("StackCube-v0", 24), ("PegInsertionSide-v0", 24), ("PlugCharger-v0", 24)],
)
def test_the_other_asset_free_tasks_give_clouds_as_their_spec_says(name, size):
    env = make("pointcloud", name, n_points=100)
    spec = env.spec
    env.reset(0)
    obs = env.step(STILL).obs
    assert {key: (value.shape, value.dtype.name) for key, value in obs.items()} == {
        key: (entry.shape, entry.dtype) for key, entry in spec.obs.items()
    }
    assert obs["state"].shape == (size,) and len(np.unique(obs["xyz"], axis=0)) == 100


def test_a_task_with_two_hands_a_goal_pose_and_textures(shelf):
    env = make("pointcloud", **shelf, obs_frame="ee", n_goal_points=5, enable_segmentation=True)
    obs = env.reset(0)
    shapes = {
        key: obs[key].shape
        for key in ("frame_related_states", "frame_goal_related_poses", "to_frames", "segs")
    }
    assert list(shapes.values()) == [(7, 3), (3, 7), (4, 4, 4), (1205, 4)]
    np.testing.assert_allclose(obs["xyz"][-5:], obs["frame_goal_related_poses"][[0] * 5, :3], atol=0.018)
    door = obs["segs"][:, 1] == env.native.cabinet.get_links()[1].id
    assert len(np.unique(obs["rgb"][door] // 64, axis=0)) > 5


@pytest.mark.parametrize(("mode", "key"), [("pointcloud_robot_seg", "seg"), ("rgbd_robot_seg", "segs")])
def test_the_robot_s_mask_leaves_out_the_cube(mode, key):
    obs = make(mode).reset(0)
    rgb = obs["rgb"] if key == "seg" else obs["rgb"].reshape(2, 3, -1).swapaxes(1, 2).reshape(-1, 3)
    mask, red, white = obs[key].ravel(), (rgb[:, 0] > 100) & (rgb[:, 1] < 60), rgb.min(axis=1) > 150
    assert red.any() and not mask[red].any() and white.any() and mask[white].all()


def test_camera_cfgs_move_and_resize_cameras():
    down = dict(p=[1, 1, 0.5], q=[0.5**0.5, 0, 0.5**0.5, 0], fov=0.5)
    obs = make(
        "rgbd", camera_cfgs=dict(width=24, height=16, base_camera=down, hand_camera=dict(far=0.1))
    ).reset(0)
    assert obs["rgb"].shape == (6, 16, 24) and 0 < obs["depth"][0].max() <= 0.1
    np.testing.assert_allclose(obs["depth"][1], 0.5, atol=1e-3)


def test_changes_to_the_scene_show_at_once():
    env = make("rgbd", camera_cfgs=dict(width=32, height=32))
    env.reset(0)
    env.native.obj.get_visual_bodies()[0].get_render_shapes()[0].material.set_base_color([0, 1, 0, 1])
    assert marker_pixels(env.step(STILL).obs["rgb"][:3].T) > 0
    env.native.obj.get_visual_bodies()[0].set_visibility(0)
    assert marker_pixels(env.step(STILL).obs["rgb"][:3].T) == 0


def test_extra_wrappers_sit_on_our_observations_and_episode_rules(envs, monkeypatch):
    class Halve(gymnasium.ObservationWrapper):
        def observation(self, obs):
            return obs / 2

    monkeypatch.setitem(WRAPPERS.module_dict, "Halve", Halve)
    env, plain = make("state", extra_wrappers=dict(type="Halve"), reward_scale=3, horizon=1), envs["state"]
    assert (env.reset(5, exact=True)["state"] == plain.reset(5, exact=True)["state"] / 2).all()
    step = env.step(STILL)
    assert step.truncated and step.reward == 3 * plain.step(STILL).reward


def test_sapien_is_left_as_it_was(envs):
    assert sapien_env.sapien is sapien
    scene = sapien.Engine().create_scene()
    assert type(scene) is sapien.Scene
    assert type(scene.create_actor_builder()) is sapien.ActorBuilder


def test_a_worker_imports_no_torch_and_sees_one_gpu_and_no_display(monkeypatch):
    monkeypatch.setenv("DISPLAY", ":0")
    env_cfg = dict(OPTIONS, env_name="PickCube-v0", obs_mode="pointcloud", camera_backend="embree")
    assert list(run_jobs(WorkerSetup(env_cfg, gpus=("3",)), look_around, [0], 1)) == [(False, "3", None)]


def test_vulkan_is_started_on_the_given_gpu_and_not_at_all_for_states(monkeypatch):
    asked = []

    def spy(task, options, vulkan, check):
        asked.append((vulkan, options.get("renderer_kwargs")))

    monkeypatch.setattr(adapter, "make_task", spy)
    monkeypatch.setattr(vulkan, "_has_nvidia_gpu", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    make("rgbd", camera_backend="vulkan")
    make("state", camera_backend="vulkan")
    assert asked == [(True, {"offscreen_only": True, "device": "cuda:0"}), (False, None)]
