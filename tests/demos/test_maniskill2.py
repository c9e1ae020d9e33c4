"""Converting real ManiSkill2 recordings."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

from pyrl.cli.main import main
from pyrl.data.batch import SampleSpec
from pyrl.data.buffer_config import Recording
from pyrl.data.formats.scanning import scan
from pyrl.demos.convert import Conversion, convert, read_sources, replay
from pyrl.demos.record import record_raw
from pyrl.errors import InputError
from pyrl.sim.make import make_env
from pyrl.sim.vec.setup import WorkerSetup
from tests.data.demo_samples import in_order
from tests.runs import REPOSITORY, rows, run_command

pytestmark = pytest.mark.maniskill2

STATE = dict(env_name="PickCube-v0", obs_mode="state", control_mode="pd_ee_delta_pose", reward_mode="dense")
CLOUD = {
    **STATE,
    "obs_mode": "pointcloud",
    "obs_frame": "ee",
    "n_goal_points": 50,
    "camera_backend": "embree",
}


@pytest.fixture
def raw(golden):
    return golden / "raw_demo" / "trajectory.h5"


def replayed(env_cfg, path, number, with_states=True, **changes):
    env, file = make_env(env_cfg), scan(path)
    assert env.spec
    (source,) = read_sources(file, [file.episodes[number]], keep_failed=True, with_states=with_states)
    return replay(env, source._replace(**changes))


def convert_state(raw, output, *flags):
    files = ["--traj-name", raw, "--json-name", raw.with_suffix(".json"), "--output-name", output]
    return main(["demos", "convert_state", "--env-name", "PickCube-v0", *map(str, files), *flags])


def test_convert_state_gives_what_maniskill2_learn_gave(raw, golden, tmp_path):
    flags = ["--obs-mode", "state", "--control-mode", "pd_ee_delta_pose"]
    assert convert_state(raw, tmp_path / "out.h5", *flags) == 0
    fields = SampleSpec(("obs", "actions", "rewards", "dones"))
    ours, theirs = (in_order(path, fields) for path in (tmp_path / "out.h5", golden / "converted_state.h5"))
    np.testing.assert_allclose(ours.obs["state"], theirs.obs["state"], atol=1e-5)
    np.testing.assert_array_equal(ours.actions, theirs.actions)
    np.testing.assert_array_equal(ours.dones, theirs.dones)
    # Theirs come from simulating a step again, which does not quite reach the recorded state.
    assert np.median((ours.rewards - theirs.rewards).abs()) < 1e-3
    stamp = (tmp_path / "out.h5").stat().st_mtime_ns
    assert convert_state(raw, tmp_path / "out.h5") == 0 and (tmp_path / "out.h5").stat().st_mtime_ns == stamp


def test_replayed_rewards_are_those_of_playing_the_episode(raw):
    restored, played = (replayed(STATE, raw, 1, with_states) for with_states in (True, False))
    np.testing.assert_allclose(restored.rewards, played.rewards, atol=1e-3)


def test_point_clouds_have_the_keys_and_values_of_maniskill2_learn(raw, golden):
    episode = replayed(CLOUD, raw, 1)
    with h5py.File(golden / "converted_pointcloud.h5", "r") as file:
        theirs = {key.removeprefix("dict_str_"): v[()] for key, v in file["traj_1/dict_str_obs"].items()}
    assert {key: v[:-1].shape for key, v in episode.obs.items()} == {
        key: v.shape for key, v in theirs.items()
    }
    for key in theirs.keys() - {"xyz", "rgb"}:
        np.testing.assert_allclose(episode.obs[key][:-1], theirs[key], atol=1e-4)
    np.testing.assert_allclose(episode.obs["xyz"][:-1].mean(1), theirs["xyz"].mean(1), atol=0.03)


@pytest.mark.parametrize("with_states", [True, False], ids=["states", "actions alone"])
def test_another_controller_is_converted_and_not_mislabelled(raw, with_states):
    episode = replayed({**STATE, "control_mode": "pd_joint_delta_pos"}, raw, 1, with_states)
    assert episode.actions.shape[1] == 8 and episode.success[-1]


def test_actions_that_do_not_fit_their_controller_are_refused(raw):
    with pytest.raises(
        InputError, match=r"traj_0: its actions have shape \(7,\), which is not that of pd_joint"
    ):
        replayed(STATE, raw, 0, control_mode="pd_joint_pos")


def test_the_frame_obj_is_refused(raw, tmp_path, capsys):
    assert convert_state(raw, tmp_path / "out.h5", "--obs-frame", "obj") == 2
    assert "obs_frame" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_enable_seg_adds_segmentation_to_point_clouds(raw, tmp_path):
    flags = ["--control-mode", "pd_ee_delta_pose", "--max-num-traj", "1", "--n-points", "64", "--enable-seg"]
    assert convert_state(raw, tmp_path / "out.h5", *flags) == 0
    assert len(np.unique(in_order(tmp_path / "out.h5").obs["segs"][0].numpy(), axis=0)) > 2


@pytest.mark.slow
def test_a_raw_episode_is_drawn_by_the_simulator(raw, tmp_path):
    assert main(["demos", "inspect", str(raw), "--picture", str(tmp_path / "a.png")]) == 0
    picture = np.asarray(Image.open(tmp_path / "a.png"))
    assert (picture[:320, :320] != picture[320:, -320:]).any(2).mean() > 0.01


@pytest.mark.slow
def test_our_recording_is_maniskills_layout_and_converts_alike_in_any_number_of_processes(raw, tmp_path):
    path = tmp_path / "raw.h5"
    record_raw(path, WorkerSetup({**CLOUD, "control_mode": "pd_joint_pos"}), Recording(num=4), num_procs=1)
    with h5py.File(path, "r") as ours, h5py.File(raw, "r") as theirs:
        assert set(ours["traj_0"]) == set(theirs["traj_0"])
        assert all(ours["traj_0"][k].dtype == v.dtype for k, v in theirs["traj_0"].items() if k != "obs")
    ours, theirs = (json.loads(each.with_suffix(".json").read_text()) for each in (path, raw))
    # The one more key is where ManiSkill3's tools look.
    assert ours["episodes"][0].keys() == theirs["episodes"][0].keys() | {"success"}
    assert ours["env_info"].keys() == theirs["env_info"].keys()
    for count in (1, 2):
        tally = convert(scan(path), tmp_path / f"{count}.h5", WorkerSetup(CLOUD), Conversion(), count)
        assert tally.kept == 4
    assert (tmp_path / "1.h5").read_bytes() == (tmp_path / "2.h5").read_bytes()


@pytest.mark.slow
def test_training_starts_from_a_pd_joint_pos_file_of_maniskills_own_recorder(tmp_path):
    folder = tmp_path / "mes démos, v2"
    subprocess.run(
        [sys.executable, "-m", "tests.demos.stock_recorder", folder, "5"], cwd=REPOSITORY, check=True
    )
    source = scan(folder / "trajectory.h5")
    assert source.identity["control_mode"] == "pd_joint_pos"
    options = [f"agent_cfg.demo_replay_cfg.buffer_filenames={source.path}", "agent_cfg.clone_cfg.steps=2"]
    options += ["train_cfg.total_steps=20", "train_cfg.n_steps=20", "agent_cfg.batch_size=10"]
    options += ["rollout_cfg.num_procs=1", "eval_cfg=None", "log_cfg.tensorboard=False"]
    arguments = ["quickstart", "--work-dir", "run", "--cfg-options", *options]
    outcome = run_command(*arguments, cwd=tmp_path, env={"PYRL_DEMO_DIR": ""})
    assert outcome.returncode == 0, outcome.stderr
    assert np.isfinite(rows(tmp_path / "run")[-1]["dapg/demo_nll_loss"])
    (converted,) = map(scan, (tmp_path / "demos").glob("*.h5"))
    assert converted.identity["control_mode"] == "pd_ee_delta_pose"
    assert [e.seed for e in converted.episodes] == [e.seed for e in source.episodes if e.success]
    assert len(converted.episodes) >= 4 and all(episode.success for episode in converted.episodes)
