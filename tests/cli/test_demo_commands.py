"""`pyrl demos inspect` and `merge`, and ManiSkill2-Learn's tools, on files alone."""

import json
import shutil
import subprocess
import sys

import h5py
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

import pyrl
from pyrl.cli.main import main
from pyrl.data.formats.scanning import scan
from tests.data.demo_samples import in_order, labels, write_ours, write_recording, write_robomimic
from tests.runs import REPOSITORY, rows, toy_config


@pytest.fixture
def demos(capsys, tmp_path, monkeypatch):
    """Runs `pyrl demos ...` in an empty folder, and gives its output, or its message if it must fail."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["demos", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_inspect_tells_what_a_file_holds(demos, samples):
    path = samples / "maniskill2_custom_task" / "trajectory.h5"
    summary = json.loads(demos("inspect", path, "--json"))
    assert (summary["episodes"], summary["steps"], summary["file_bytes"]) == (10, 92, path.stat().st_size)
    text = demos("inspect", path)
    for fact in ("ManiSkill2", "PickCube-v3", "constvel_ee_delta_pose", "obs/state", "10 (100%)", "111 kB"):
        assert fact in text


@pytest.mark.parametrize(("name", "width"), [("converted_pointcloud.h5", 320), ("converted_rgbd.h5", 640)])
def test_inspect_draws_an_episode(demos, golden, name, width):
    demos("inspect", golden / name, "--picture", "a.png", "--video", "a.mp4")
    picture = np.asarray(Image.open("a.png"))
    assert picture.shape == (640, 3 * width, 3) and (picture[:320, :width] != picture[320:, -width:]).any()
    assert imageio_ffmpeg.count_frames_and_secs("a.mp4")[0] == scan(golden / name).episodes[0].length


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("inspect gone.h5", "gone.h5, which does not exist"),
        ("inspect .", "Inspect one at a time"),
        ("inspect a.h5 --picture p.png --episode 2", "--episode is 2"),
        ("inspect a.h5 --picture a.h5", "must be a file that ends in .png"),
        ("inspect a.h5 --video a.h5/v.mp4", "no writable folder"),
        ("inspect a.h5 --picture p.png", "nothing to show"),
        ("merge a.h5 a.h5 slow.h5 --force", "control_mode is 'slow', and the other's is 'fast'"),
        ("merge out.h5 a.h5 raw.h5", "its layout is 'ManiSkill2'"),
        ("merge a.h5 a.h5 --force", "would replace the input"),
        ("merge raw.hdf5 raw.h5 --force", "would replace the input raw.json"),
        ("merge slow.h5 a.h5", "add --force"),
        ("merge out.txt a.h5", "ends in .h5"),
        ("convert raw.h5 raw.h5 --config sac/pendulum --force", "would replace the input"),
        ("convert raw.h5 out.h5 --config sac/pendulum --num-procs 0", "--num-procs"),
        ("record out.h5 --config quickstart --num 0", "--num"),
        ("merge_h5 --source-dir . --pattern none* --output-file out.h5", "Nothing under . matches"),
    ],
)
def test_a_wrong_command_is_refused_and_changes_nothing(demos, tmp_path, arguments, cause):
    write_ours(tmp_path / "a.h5", [2, 3])
    write_ours(tmp_path / "slow.h5", [2], control_mode="slow")
    write_recording(tmp_path / "raw.h5")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in demos(*arguments.split(), status=2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_merge_keeps_the_order_and_the_record_and_can_be_repeated(demos, tmp_path):
    first, _ = write_ours(tmp_path / "a.h5", [2, 1]), write_ours(tmp_path / "b.h5", [1], first=5)
    for _ in range(2):
        assert "3 episodes kept" in demos("merge", "out.h5", "b.h5", "a.h5")
    assert labels(in_order(tmp_path / "out.h5")) == [5000, 0, 1, 1000]
    assert scan(tmp_path / "out.h5").spec == scan(first).spec


def test_merge_h5_keeps_episodes_whose_numbers_have_gaps(demos, golden, tmp_path):
    (tmp_path / "set" / "deep").mkdir(parents=True)
    shutil.copyfile(golden / "converted_state.h5", "set/part_0.h5")
    shutil.copyfile(golden / "shuffled_state.h5", "set/deep/part_1.h5")
    with h5py.File("set/part_0.h5", "r+") as file:
        file.move("traj_1", "traj_10")
    demos("merge_h5", "--source-dir", "set", "--pattern", "part_*", "--output-file", "out.h5")
    assert [episode.length for episode in scan(tmp_path / "out.h5").episodes] == [25, 23, 33, 33, 25, 23]
    assert len(in_order(tmp_path / "out.h5").actions) == 162


def test_merge_trajectory_joins_the_sidecars_too(demos, tmp_path):
    write_recording(tmp_path / "one" / "trajectory.h5", numbers=(0, 7))
    write_recording(tmp_path / "two" / "trajectory.h5", numbers=(3,))
    demos("merge_trajectory", "-i", "one", "two", "-o", "all/trajectory.h5")
    episodes = scan(tmp_path / "all" / "trajectory.h5").episodes
    assert [(e.group, e.seed) for e in episodes] == [("traj_0", 50), ("traj_1", 57), ("traj_2", 53)]


def test_shuffle_demo_runs_as_a_script(tmp_path):
    source, target = write_ours(tmp_path / "a.h5", [1] * 12), tmp_path / "b.h5"
    script = [sys.executable, REPOSITORY / "tools" / "shuffle_demo.py"]
    subprocess.run([*script, "--source-file", source, "--target-file", target, "--seed", "1"], check=True)
    assert labels(in_order(source)) == sorted(labels(in_order(target))) != labels(in_order(target))


@pytest.mark.parametrize("name", ["convert_state", "merge_h5", "merge_trajectory"])
def test_each_script_leads_to_its_own_flags(name):
    script = [sys.executable, REPOSITORY / "tools" / f"{name}.py", "--help"]
    assert subprocess.check_output(script, text=True).startswith(f"usage: {name}.py")


@pytest.mark.parametrize("kind", ["robomimic", "custom task"])
def test_a_file_whose_simulator_is_absent_can_be_cloned(tmp_path, request, kind):
    if kind == "robomimic":
        path = write_robomimic(tmp_path / "lift.hdf5")
    else:
        path = request.getfixturevalue("samples") / "maniskill2_custom_task" / "trajectory.h5"
    actor = toy_config()["agent_cfg"]["actor_cfg"]
    buffer = dict(type="ReplayMemory", buffer_filenames=str(path))
    config = dict(
        agent_cfg=dict(type="BC", batch_size=32, actor_cfg=actor, demo_replay_cfg=buffer),
        train_cfg=dict(total_steps=60, n_steps=0, n_updates=20),
        log_cfg=dict(tensorboard=False),
    )
    logged = rows(pyrl.run(config, work_dir=tmp_path / "run", seed=0).work_dir)
    loss = next(key for key in logged[0] if "loss" in key)
    assert logged[-1][loss] < logged[0][loss]
