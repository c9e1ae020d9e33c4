"""Each layout gives the same transitions, and the files that a user names are the files that are read."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from pyrl.data.batch import SampleSpec
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.search import find_files
from pyrl.demos.prepare import read_start_states, spec_from_demos
from pyrl.errors import InputError
from tests.data.demo_samples import (
    TRANSITIONS,
    counting_episode,
    edit_sidecar,
    in_order,
    labels,
    prepare,
    write_arrays,
    write_ours,
    write_recording,
    write_robomimic,
)

VERSION_1 = Path(__file__).parent.parent / "fixtures" / "demos_v1.h5"
FOUR_ROWS = np.arange(8.0).reshape(4, 2)


@pytest.mark.parametrize(
    ("more", "keys"),
    [
        ({}, []),
        ({"obs": None}, []),
        ({"obs": FOUR_ROWS}, ["state"]),
        ({"obs/agent/qpos": FOUR_ROWS, "obs/extra/tcp": FOUR_ROWS}, ["agent/qpos", "extra/tcp"]),
    ],
    ids=["none", "empty", "flat", "nested"],
)
def test_a_recording_may_have_any_kind_of_observation(tmp_path, more, keys):
    path = write_recording(tmp_path / "a.h5", more=more)
    assert list(scan(path).obs) == keys and scan(path).steps == 6
    for key in keys:
        batch = in_order(path, SampleSpec(("obs", "actions", "next_obs", "dones")))
        assert batch.obs[key][:, 0].tolist() == [0, 2, 4] * 2
        assert batch.next_obs[key][:, 0].tolist() == [2, 4, 6] * 2
        assert batch.dones.tolist() == [False, False, True] * 2


@pytest.mark.parametrize(
    ("layout", "depth", "flags"),
    [
        (Layout.MANISKILL2, np.uint16(1536), []),
        (Layout.MANISKILL3, np.int16(1500), ["terminated", "truncated"]),
    ],
)
def test_depth_comes_in_metres(tmp_path, layout, depth, flags):
    more = {"obs/camera/depth": np.full((4, 2, 2, 1), depth), **dict.fromkeys(flags, np.zeros(3, bool))}
    path = write_recording(tmp_path / "a.h5", more=more)
    assert scan(path).layout is layout
    assert in_order(path).obs["camera/depth"].unique().tolist() == [1.5]


def test_episodes_come_in_the_order_of_their_numbers_or_of_the_sidecar(tmp_path):
    assert labels(in_order(write_ours(tmp_path / "a.h5", [1] * 12))) == list(range(0, 12_000, 1000))
    path = write_recording(tmp_path / "b.h5", numbers=(2, 10, 0))
    assert [(e.group, e.seed) for e in scan(path).episodes] == [
        ("traj_2", 52),
        ("traj_10", 60),
        ("traj_0", 50),
    ]


def test_reset_options_are_found_beside_the_seed_or_nested(tmp_path):
    def change(document):
        document["episodes"][0]["reset_kwargs"]["model_id"] = "mug"
        document["episodes"][1]["reset_kwargs"]["options"] = {"model_id": "can"}

    edit_sidecar(write_recording(tmp_path / "a.h5"), change)
    assert [e.reset_options["model_id"] for e in scan(tmp_path / "a.h5").episodes] == ["mug", "can"]


def test_robomimic(tmp_path):
    path = write_robomimic(tmp_path / "lift.hdf5")
    assert (scan(path).layout, scan(path).task) == (Layout.ROBOMIMIC, "Lift")
    batch = in_order(path, TRANSITIONS)
    assert labels(batch) == [1000 * number + step for number in (0, 2, 10) for step in range(4)]
    assert batch.next_obs["object"][:, 1].tolist() == [1, 2, 3, 4] * 3
    assert batch.obs["robot0_eef_pos"][:, 1].tolist() == [0, -1, -2, -3] * 3
    assert (batch.rewards.tolist(), batch.dones.tolist()) == ([0, 1, 2, 3] * 3, [0, 0, 0, 1] * 3)


def test_minari_is_found_by_its_id(tmp_path, monkeypatch):
    columns = dict(observations=FOUR_ROWS, actions=[0, 2, 1], rewards=[1.0, 2, 3], terminations=[False] * 3)
    path = write_arrays(
        tmp_path / "maze/easy-v0/data/main_data.hdf5", {f"episode_0/{k}": v for k, v in columns.items()}
    )
    path.with_name("metadata.json").write_text(json.dumps({"env_spec": json.dumps({"id": "Maze-v0"})}))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert prepare("minari:maze/easy-v0") == [path]
    assert (scan(path).task, spec_from_demos([path]).num_choices) == ("Maze-v0", 3)
    assert in_order(path, TRANSITIONS).next_obs["state"][:, 0].tolist() == [2, 4, 6]


def test_a_flat_file_is_cut_into_episodes_and_its_keys_can_be_renamed(tmp_path):
    episode = counting_episode(0, 6)
    arrays = {"seen": episode.obs["state"][:6], "actions": episode.actions}
    path = write_arrays(tmp_path / "a.h5", {**arrays, "episode_dones": [0, 1, 0, 0, 0, 1]})
    assert [episode.length for episode in scan(path).episodes] == [2, 4]
    assert in_order(path, keys_map={"seen": "obs"}, num_samples=5).obs["state"][:, 1].tolist() == [
        0,
        1,
        2,
        3,
        4,
    ]


def test_a_file_of_format_version_1_stays_readable():
    """Two scripted PickCube episodes of 16 + 4 points. The file is never regenerated."""
    file = scan(VERSION_1)
    assert (file.layout, file.task, file.identity["obs_frame"]) == (Layout.PYRL, "PickCube-v0", "ee")
    assert (file.spec.obs["xyz"].shape, file.spec.obs["rgb"].dtype) == ((20, 3), "uint8")
    assert [(episode.seed, episode.success) for episode in file.episodes] == [(0, True), (1, True)]
    batch, (first, _) = in_order(VERSION_1, TRANSITIONS), read_start_states([VERSION_1])
    with h5py.File(VERSION_1, "r") as stored:
        episode = stored["traj_0"]
        steps = len(episode["actions"])
        np.testing.assert_array_equal(batch.obs["xyz"][:steps], episode["obs/xyz"])
        np.testing.assert_array_equal(batch.next_obs["rgb"][steps - 1], episode["final_obs/rgb"][0])
        np.testing.assert_array_equal(batch.actions[:steps], episode["executed_actions"])
        np.testing.assert_array_equal(in_order(VERSION_1).actions[:steps], episode["actions"])
    assert first.states.shape == (steps + 1, 73) and batch.dones[steps - 1]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    for name in ("set/d10.h5", "set/d2.h5", "set/sub/é, [x].hdf5", "set/.d.h5.parts/0.h5", "set/notes.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "list.txt").write_bytes("\ufeffset/d10.h5\r\n\r\nset/sub\r\n".encode())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("names", "found"),
    [
        ("set/sub/é, [x].hdf5", ["é, [x]"]),
        (["set/d10.h5", "~/set/d2.h5", "./set/d10.h5"], ["d10", "d2"]),
        ("set", ["d2", "d10", "é, [x]"]),
        ("set/d*", ["d2", "d10"]),
        ("**/*.hdf5", ["é, [x]"]),
        ("list.txt", ["d10", "é, [x]"]),
    ],
)
def test_names_may_be_paths_lists_folders_or_patterns(tree, names, found):
    assert [path.stem for path in find_files(names, "key")] == found


@pytest.mark.parametrize("name", ["gone.h5", "set/*.h6"])
def test_a_missing_name_is_never_skipped(tree, name):
    with pytest.raises(InputError, match="does not exist") as refusal:
        find_files(["set/d2.h5", name], "key")
    assert name in str(refusal.value)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


def test_a_folder_is_searched_deeper_when_its_top_holds_nothing_but_the_cache(tmp_path):
    files = touch(tmp_path, "v0/rigid_body/Drawer-v1/9/link_1/t.h5", "v0/rigid_body/Drawer-v1/10/link_0/t.h5")
    touch(tmp_path, "t-0123456789ab.cached.h5")
    (tmp_path / "v0" / "up").symlink_to(tmp_path)
    assert find_files(str(tmp_path), "key") == find_files(str(files[0].parents[2]), "key") == files


@pytest.mark.parametrize("pattern", ["", "*.h5", "**/*"])
def test_cached_files_are_found_only_by_their_full_names(tmp_path, pattern):
    cached, *_ = touch(tmp_path, "a-0123456789ab.cached.h5", "b-0123456789ab.h5", ".b-0123456789ab.h5.lock")
    with pytest.raises(InputError, match="only files of pyrl's cache"):
        find_files(str(tmp_path / pattern), "key")
    assert find_files(str(cached), "key") == [cached]
    assert touch(tmp_path, "mine-202601311200.h5") == find_files(str(tmp_path / pattern), "key")


@pytest.mark.parametrize("pattern", ["exp [v2]/demos/*.h5", "exp [v2]/*/[a-c]*", "*/demos/a [1]*.h5"])
def test_brackets_in_a_name_are_no_pattern(tmp_path, pattern):
    wanted, _ = touch(tmp_path, "exp [v2]/demos/a [1].h5", "exp 2/demos/b.h5")
    assert find_files(str(tmp_path / pattern), "key") == [wanted]


def test_a_d4rl_table_ends_its_episodes_at_terminals_and_timeouts(tmp_path):
    seen = np.float32([0, 1, 10, 11, 12, 20])[:, None]
    arrays = dict(observations=seen, actions=seen, rewards=np.zeros(6))
    arrays |= dict(terminals=np.float32([0, 1, 0, 0, 0, 0]), timeouts=np.arange(6) == 4)
    path = write_arrays(tmp_path / "a.hdf5", {**arrays, "next_observations": seen + 1})
    assert scan(path).layout is Layout.D4RL
    assert [(e.length, e.success) for e in scan(path).episodes] == [(2, None), (3, None), (1, None)]
    batch = in_order(path, TRANSITIONS)
    assert batch.next_obs["state"][:, 0].tolist() == [1, 2, 11, 12, 13, 21]
    assert batch.dones.tolist() == [False, True, False, False, False, False]
    assert prepare(bare := write_arrays(tmp_path / "b.hdf5", arrays)) == [bare]


@pytest.mark.parametrize("group", ["traj_", "data/demo_", "episode_"])
@pytest.mark.parametrize(
    "mark", ["an attribute", "success", "is_success", "info/success", "infos/goal_achieved"]
)
def test_success_is_found_wherever_it_is_marked(tmp_path, group, mark):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, success in enumerate([False, True]):
            episode = file.create_group(f"{group}{number}")
            episode.update(obs=np.zeros((2, 1)), actions=np.zeros((2, 1)))
            if mark == "an attribute":
                episode.attrs["success"] = success
            else:
                episode[mark] = [False, success]
    assert [episode.success for episode in scan(tmp_path / "a.h5").episodes] == [False, True]


def test_maniskill3s_mark_of_failure_counts(tmp_path):
    path = write_recording(tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        del file["traj_0/success"]
    edit_sidecar(path, lambda document: document["episodes"][0].update(info=None, fail=True))
    assert [episode.success for episode in scan(path).episodes] == [False, True]


READ_EVERY_EPISODE = """
import sys, threading
from pathlib import Path
from pyrl.data.formats.scanning import scan
from pyrl.data.batch import SampleSpec
from pyrl.data.demo_set import DemoSet, Segment
import psutil

before = psutil.Process().memory_info().rss
file = scan(Path(sys.argv[1]))
demos = DemoSet([file], file.spec, SampleSpec())
demos.read([Segment(n, 0, length) for n, length in enumerate(demos.lengths)], 100, threading.Event())
peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
print(demos.steps, int(peak.split()[1]) * 1024 - before)
"""


@pytest.mark.slow
def test_many_short_episodes_take_little_memory_to_read(tmp_path):
    path = write_ours(tmp_path / "a.h5", [3])
    with h5py.File(path, "r+") as file:
        for number in range(1, 2000):
            file.copy("traj_0", f"traj_{number}")
    output = subprocess.check_output([sys.executable, "-c", READ_EVERY_EPISODE, path], text=True)
    rows, peak_bytes = map(int, output.split())
    # It takes 28 MB, and 88 MB if HDF5's cache of headers may reach its usual limit.
    assert rows == 6000 and peak_bytes < 55e6
