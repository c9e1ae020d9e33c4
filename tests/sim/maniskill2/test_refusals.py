import numpy as np
import pytest

from pyrl.errors import InputError
from tests.sim.maniskill2.helpers import make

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
        (lambda task: cube_look(task).set_base_color([1, 0, 0, 0.5]), "transparent"),
        (lambda task: cube_look(task).set_normal_texture_from_file("bumps.png"), "normal maps"),
        (lambda task: task.obj.get_visual_bodies()[0].set_visibility(0.5), "half-visible"),
    ],
)
def test_a_scene_that_cannot_be_drawn_still_gives_states(change, feature):
    env = make("state")
    change(env.native)
    assert env.step(np.zeros(7, np.float32)).obs["state"].shape == (51,)
    with pytest.raises(InputError, match=feature + TO_VULKAN):
        env.render(32)


def test_the_state_of_another_task_is_refused():
    with pytest.raises(InputError, match=r"shape \(73,\), not \(70,\)"):
        make("state").set_state(np.zeros(70))
