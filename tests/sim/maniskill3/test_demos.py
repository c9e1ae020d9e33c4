"""Raw ManiSkill3 demonstrations: ManiSkill3's own, ours, and their conversion."""

import json

import gymnasium as gym
import h5py
import numpy as np
import pytest
from mani_skill.trajectory.utils import dict_to_list_of_dicts
from mani_skill.utils.wrappers import RecordEpisode

from pyrl.cli.main import main
from pyrl.data.buffer_config import Augmentation
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.scanning import scan
from pyrl.demos import augment
from pyrl.demos.convert import read_sources, replay
from pyrl.errors import InputError
from pyrl.sim.experts.base import find_expert
from pyrl.sim.make import make_env
from pyrl.sim.maniskill3.task import own_renderer, plan_task
from pyrl.sim.settings import EnvSettings

pytestmark = pytest.mark.maniskill3


def stock(task, **arguments):
    return gym.make(task, render_backend=own_renderer(plan_task(EnvSettings(task))), **arguments)


def sources(path, with_states=True):
    file = scan(path)
    return list(read_sources(file, list(file.episodes), keep_failed=True, with_states=with_states))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Written by ManiSkill3's own recorder, in the controller of the official motion-planned sets."""
    folder, guide = (
        tmp_path_factory.mktemp("stock"),
        make_env(dict(env_name="PickCube-v1", control_mode="pd_joint_pos")),
    )
    recorder = RecordEpisode(
        stock("PickCube-v1", control_mode="pd_joint_pos"),
        folder,
        trajectory_name="raw",
        save_video=False,
        record_reward=True,
    )
    for seed in (11, 12):
        guide.reset(seed, exact=True)
        recorder.reset(seed=seed, options=dict(reconfigure=True))
        expert = find_expert("PickCube-v1")(guide)
        for _ in range(26):
            guide.step(action := expert.act({}))
            recorder.step(action)
    recorder.close()
    return folder / "raw.h5"


def test_a_replay_gives_the_recorded_observations_and_rewards(recording):
    env = make_env(dict(env_name="PickCube-v1", control_mode="pd_joint_pos"))
    with h5py.File(recording) as file:
        for source in sources(recording):
            episode, recorded = replay(env, source), file[source.entry.group]
            assert episode.success[-1]
            np.testing.assert_allclose(episode.obs["state"], recorded["obs"], atol=1e-4)
            np.testing.assert_allclose(episode.rewards, recorded["rewards"], atol=0.02)


@pytest.mark.parametrize(
    ("mode", "with_states"),
    [
        ("pd_ee_delta_pose", True),
        ("pd_ee_delta_pose", False),
        ("pd_ee_target_delta_pos", True),
        ("pd_joint_delta_pos", True),
    ],
)
def test_episodes_still_succeed_in_another_controller(recording, mode, with_states):
    env = make_env(dict(env_name="PickCube-v1", control_mode=mode))
    for source in sources(recording, with_states):
        episode = replay(env, source)
        assert episode.success[-1] and np.abs(episode.actions).max() <= 1
        assert episode.actions.shape[1:] == env.spec.action.shape


def test_a_controller_that_cannot_be_converted_is_refused(recording):
    source = sources(recording)[0]
    with pytest.raises(InputError, match="raw.h5: traj_0: env_cfg.control_mode is 'pd_joint_vel'"):
        replay(make_env(dict(env_name="PickCube-v1", control_mode="pd_joint_vel")), source)
    with pytest.raises(InputError, match="'pd_joint_vel' cannot be converted"):
        replay(make_env(dict(env_name="PickCube-v1")), source._replace(control_mode="pd_joint_vel"))


def test_a_public_recording_is_observed_as_it_was_and_as_point_clouds(samples):
    path = samples / "maniskill3_pickcube" / "trajectory.h5"
    # Its seed is wrong, so only the stored states can give this episode.
    source = sources(path)[1]
    with h5py.File(path) as file:
        recorded = file["traj_1/obs"][()]
    np.testing.assert_allclose(
        replay(make_env(dict(env_name="PickCube-v1")), source).obs["state"], recorded, atol=1e-3
    )
    short = source._replace(actions=source.actions[:3], labels=source.labels[:3], success=source.success[:3])
    clouds = replay(make_env(dict(env_name="PickCube-v1", obs_mode="pointcloud")), short).obs
    assert clouds["xyz"].shape == (4, 1200, 3)
    np.testing.assert_allclose(clouds["state"][:, :18], recorded[:4, :18], atol=1e-5)


def test_the_commands_record_what_maniskill3_reads_and_convert_it(tmp_path):
    raw, ready = tmp_path / "raw.h5", tmp_path / "ready.h5"
    config = [
        "--num-procs",
        "1",
        "--config",
        "maniskill3/quickstart",
        "--cfg-options",
        "env_cfg.env_name=PushCube-v1",
    ]
    assert main(["demos", "record", str(raw), "--num", "2", *config]) == 0
    assert scan(raw).layout is Layout.MANISKILL3
    listed = json.loads(raw.with_suffix(".json").read_text())
    env = stock(listed["env_info"]["env_id"], **listed["env_info"]["env_kwargs"])
    with h5py.File(raw) as file:
        for episode in listed["episodes"]:
            recorded = file[f"traj_{episode['episode_id']}"]
            env.reset(**episode["reset_kwargs"])
            assert episode["success"] and not env.unwrapped.evaluate()["success"]
            env.unwrapped.set_state_dict(dict_to_list_of_dicts(recorded["env_states"])[-1])
            assert env.unwrapped.evaluate()["success"]

    assert (
        main(["demos", "convert", str(raw), str(ready), *config, "env_cfg.control_mode=pd_joint_delta_pos"])
        == 0
    )
    converted = scan(ready)
    assert [episode.success for episode in converted.episodes] == [True, True]
    assert (converted.action.shape, converted.obs["state"].shape) == ((8,), (35,))


def test_a_recording_is_retraced_from_its_own_start_and_from_new_ones(recording):
    env = make_env(dict(env_name="PickCube-v1", obs_mode="state", control_mode="pd_ee_delta_pose"))
    assert env.spec
    routes = [augment._read_route(env, source) for source in sources(recording)]
    assert [(part.held, part.landmark[:6]) for part in routes[0][0]] == [
        (None, "object"),
        ("object 1", "marker"),
    ]
    tries = augment._tries(scan(recording).episodes, routes, 3, Augmentation(), restores=True)
    kept = [episode for episode in (augment._retrace(env, each) for each in tries) if episode]
    assert len(kept) >= 5 and all(episode.success[-1] for episode in kept)
