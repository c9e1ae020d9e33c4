import shutil

import numpy as np
import pytest

from pyrl.camera import world
from pyrl.errors import InputError
from tests.sim.maniskill2.helpers import make
from tests.sim.maniskill2.stand_ins import write_stand_ins

TO_VULKAN = ".*camera_backend='vulkan'"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(env_name="Excavate-v0", control_mode=None), "soft bodies" + TO_VULKAN),
        (dict(shader_dir="rt"), "shaders 'rt'" + TO_VULKAN),
        (dict(enable_shadow=True), "shadows" + TO_VULKAN),
        (dict(camera_cfgs=dict(use_stereo_depth=True)), "stereo depth" + TO_VULKAN),
        (dict(camera_cfgs=dict(hand_camera=dict(use_stereo_depth=True))), "stereo depth" + TO_VULKAN),
        (dict(env_name="PickCub-v0"), "Did you mean 'PickCube-v0'"),
        (dict(env_name="PickSingleYCB-v0"), "needs files.*MS2_ASSET_DIR"),
        (dict(n_point=5), "env_cfg.n_point .*'n_points'"),
        (dict(obs_mode="pointclod"), "obs_mode.*'pointcloud'"),
        (dict(control_mode="pd_ee_dleta_pose"), "control_mode.*'pd_ee_delta_pose'"),
        (dict(reward_mode="shaped"), "reward_mode.*sparse"),
        (dict(robot="ur5"), "robot.*panda"),
        (dict(robot="xmate3_robotiq"), "needs files.*download_asset xmate3_robotiq"),
        (dict(obj_init_rot_z="no"), "obj_init_rot_z is 'no', but must be True or False"),
        (dict(robot_init_qpos_noise="small"), "robot_init_qpos_noise is 'small', but must be a finite"),
        (dict(robot_init_qpos_noise=[0.1, 0.2]), r"cannot be built with env_cfg.robot_init_qpos_noise=\[0.1"),
        (dict(render_config=3), "render_config is 3, but must be a dict"),
        (dict(sim_freq=10), "sim_freq.*below control_freq"),
        (dict(camera_cfgs=dict(widht=5)), "camera_cfgs.widht.*'width'"),
        (dict(camera_cfgs=dict(base_cam=dict(width=5))), "camera_cfgs.base_cam .*'base_camera'"),
        (dict(camera_cfgs=dict(width=100_000)), "limit is 4096"),
        (dict(camera_cfgs=dict(width=dict(far=1))), "camera_cfgs.width"),
        (dict(camera_cfgs=dict(pose=[0, 0, 1])), "camera_cfgs.pose is not a known key"),
        (dict(camera_cfgs=dict(fov=90)), "fov.*radians"),
        (dict(camera_cfgs=dict(near=20)), "near=20.*far=10"),
        (dict(camera_cfgs=dict(q=[0, 0, 0, 0])), "quaternion"),
        (dict(camera_cfgs=dict(hide_link=True)), "hide_link for base_camera"),
        (dict(camera_cfgs=dict(hand_camera=dict(actor_uid="paw"))), "paw.*actor_uid"),
        (dict(camera_cfgs=dict(texture_names=["Color"])), "must include"),
        (dict(camera_cfgs=dict(hand_camera=dict(width=8))), "differ in size"),
    ],
)
def test_a_bad_env_cfg_is_refused_by_name_before_the_first_step(keys, message):
    with pytest.raises(InputError, match=message):
        make(**{"obs_mode": "rgbd", **keys}).spec  # noqa: B018


def cube_look(task):
    return task.obj.get_visual_bodies()[0].get_render_shapes()[0].material


@pytest.mark.parametrize(
    ("change", "feature"),
    [
        (lambda task: task._scene.add_spot_light([0, 0, 1], [0, 0, -1], 0.5, 1, [1, 1, 1]), "spot lights"),
        (lambda task: task._scene.set_environment_map("sky.ktx"), "environment maps"),
    ],
)
def test_a_scene_that_cannot_be_drawn_still_gives_states(change, feature):
    env = make("state")
    change(env.native)
    assert env.step(np.zeros(7, np.float32)).obs["state"].shape == (51,)
    with pytest.raises(InputError, match=feature + TO_VULKAN):
        env.render(32)


def test_what_a_material_is_drawn_without_is_named_once(caplog):
    world._warn_once.cache_clear()
    env = make("rgbd")
    for seed in range(2):
        plain = env.reset(seed, exact=True)["rgb"]
        cube_look(env.native).set_normal_texture_from_file("bumps.png")
        assert (env.set_state(env.get_state())["rgb"] == plain).all()
    assert caplog.text.count("leaves out normal maps") == 1


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("scan", dict(model_ids=["011_fruit"], obj_init_rot="much"), "obj_init_rot is 'much', but must be"),
        ("scan", dict(asset_root=5), "asset_root is 5, but must be text"),
        ("egad", dict(model_ids="A00_1"), r"cannot be built with .*model_ids='A00_1'|'A00_0'"),
        ("drawer", dict(fixed_target_link_idx="top"), "fixed_target_link_idx is 'top', but must be a whole"),
        ("drawer", dict(fixed_target_link_idx=7), "cannot be built with .*link_idx=7.*AssertionError"),
        ("drawer", dict(model_ids={"a": 1}), "model_ids is {'a': 1}, but must be"),
        ("faucet", dict(model_json="absent.json"), "needs files.*absent.json"),
    ],
)
def test_a_bad_argument_of_a_task_with_assets_is_named(stand_ins, kind, keys, message):
    with pytest.raises(InputError, match=message):
        make("state", **{**stand_ins[kind], **keys})


@pytest.mark.parametrize("name", ["partnet.json", "5000/mobility_cvx.urdf", "5000/textured_objs/body-0.obj"])
def test_a_damaged_asset_is_named(tmp_path, name):
    keys = write_stand_ins(tmp_path)["faucet"]
    (tmp_path / name).write_text("<html>Not found")
    with pytest.raises(InputError, match=name):
        make("rgbd", **keys).spec  # noqa: B018


def test_a_model_that_only_a_later_episode_would_draw_is_refused_at_once(tmp_path):
    keys = write_stand_ins(tmp_path)["faucet"]
    shutil.copytree(tmp_path / "5000", tmp_path / "5001")
    with pytest.raises(InputError, match="model_ids has '5001'.*'5000'"):
        make("state", **{**keys, "model_ids": [5000, 5001]})


def test_a_bug_in_a_task_that_was_given_no_arguments_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(type(make("state").native).__mro__[1], "_load_actors", lambda task: task.typo)
    with pytest.raises(AttributeError, match="typo"):
        make("state")


def test_the_state_of_another_task_is_refused():
    with pytest.raises(InputError, match=r"shape \(73,\), not \(70,\)"):
        make("state").set_state(np.zeros(70))
