"""What the tasks with downloaded objects and other robots need, on stand-ins."""

import ctypes
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from mani_skill.utils.registration import REGISTERED_ENVS, register_env
from mani_skill.utils.wrappers import RecordEpisode

from pyrl.demos.convert import replay
from pyrl.errors import InputError
from pyrl.sim.make import make_env
from pyrl.sim.maniskill3.simulator import sapien
from tests.sim.maniskill3.test_demos import sources, stock

pytestmark = pytest.mark.maniskill3

CHEST = dict(env_name="ChestOfDrawers-v1", control_mode="pd_joint_delta_pos")
# The constructor's seed gives one drawer, and this one three.
SEED = 2


@register_env(CHEST["env_name"], max_episode_steps=9, override=True)
class ChestOfDrawers(REGISTERED_ENVS["PushCube-v1"].cls):
    def _load_scene(self, options):
        super()._load_scene(options)
        builder = self.scene.create_articulation_builder()
        builder.initial_pose = sapien.Pose([0, 0.5, 0.3])
        body = builder.create_link_builder()
        body.set_name("body")
        for index in range(1 + int(self._episode_seed[0]) % 3):
            drawer = builder.create_link_builder(body)
            drawer.set_name(f"drawer_{index}")
            drawer.set_joint_name(f"slide_{index}")
            drawer.set_joint_properties("prismatic", [[0, 1]], sapien.Pose(), sapien.Pose())
        self.chest = builder.build("chest", fix_root_link=True)


def record(folder, env_name, control_mode, action):
    env = stock(env_name, control_mode=control_mode)
    recorder = RecordEpisode(env, folder, trajectory_name="raw", save_video=False)
    recorder.reset(seed=SEED, options=dict(reconfigure=True))
    if hasattr(env.unwrapped, "chest"):
        env.unwrapped.chest.set_qvel(np.array([[0.1, 0.2, 0.3]]))
    for _ in range(6):
        recorder.step(np.array(action, np.float32))
    last = env.unwrapped.get_state_dict()
    recorder.close()
    return folder / "raw.h5", last


def rewrite_chest(path, padding):
    """As a batch on a GPU whose largest chest has five drawers, and with the parts in another order."""
    with h5py.File(path, "r+") as file:
        group = file["traj_0/env_states/articulations"]
        parts = {name: group.pop(name)[()] for name in list(group)}
        parts["chest"] = np.insert(parts["chest"], [16, 16, 19, 19], padding, axis=1)
        for name in reversed(parts):
            group[name] = parts[name]


def test_a_recording_is_replayed_whatever_its_joint_count_order_and_padding(tmp_path):
    path, last = record(tmp_path, **CHEST, action=[0.3] * 8)
    env = make_env(CHEST)
    assert env.state_parts()["articulations/chest"] == 13 + 2
    plain = replay(env, sources(path)[0])
    assert last["articulations"]["chest"][0, 15] > 0.01
    np.testing.assert_allclose(env.native.chest.get_state(), last["articulations"]["chest"], atol=1e-5)

    rewrite_chest(path, padding=0)
    np.testing.assert_array_equal(replay(env, sources(path)[0]).states, plain.states)
    other = replay(make_env({**CHEST, "control_mode": "pd_joint_pos"}), sources(path)[0])
    np.testing.assert_allclose(other.states[0], plain.states[0])

    rewrite_chest(path, padding=0.5)
    with pytest.raises(InputError, match="traj_0: .* for articulations/chest, but this scene has 19"):
        replay(env, sources(path)[0])


def test_an_arm_with_no_gripper_takes_the_same_way_in_another_controller(tmp_path):
    path, last = record(tmp_path, "PushT-v1", "pd_joint_delta_pos", [0.3, -0.3, 0, 0, 0, 0, 0])
    env = make_env(dict(env_name="PushT-v1", control_mode="pd_joint_target_delta_pos"))
    episode = replay(env, sources(path)[0])
    assert episode.actions.shape[1] == 7
    np.testing.assert_allclose(
        episode.states[6, -14:-7], last["articulations"]["panda_stick"][0, 13:20], atol=0.01
    )


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (dict(robot_init_qpos_noise="small"), "robot_init_qpos_noise is 'small', but must be"),
        (dict(robot_uids=5), "env_cfg.robot_uids"),
        (dict(sensor_configs=dict(width="wide")), "cannot be built with env_cfg.sensor_configs=.*'wide'"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(keys, said):
    with pytest.raises(InputError, match=said):
        make_env(dict(env_name="PushCube-v1", **keys))


@pytest.mark.parametrize(("has_driver", "said"), [(False, "driver's libcuda.so"), (True, "no zip file")])
def test_gpu_physics_that_cannot_load_is_named_before_any_work(has_driver, said, tmp_path, monkeypatch):
    def load(name):
        if not has_driver:
            raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("pyrl.sim.maniskill3.env.visible_gpu", lambda: "0")
    monkeypatch.setattr(ctypes, "CDLL", load)
    monkeypatch.setattr("requests.get", lambda url: SimpleNamespace(content=b"<html>Forbidden"))
    with pytest.raises(InputError, match=said):
        make_env(dict(env_name="PushCube-v1", sim_backend="gpu"))
