"""Each format's reader: what it gives, and what it refuses."""

import json
import pickle
import shutil
import struct
import zipfile
from dataclasses import replace

import h5py
import numpy as np
import pytest

from pyrl.data.data_sets import data_set
from pyrl.data.data_sets.data_set import Selection
from pyrl.data.data_sets.pictures import decode_image
from pyrl.data.data_sets.tfrecord import write_record
from pyrl.data.formats.scanning import scan, select
from pyrl.data.formats.search import find_files
from pyrl.demos.importing import open_source, summarize_data_set
from pyrl.errors import InputError
from pyrl.spaces import ArraySpec
from tests.data.data_set_samples import (
    CAMERA,
    LENGTHS,
    TASKS,
    actions,
    edit_json,
    encoded,
    imported,
    pictures,
    states,
    write_calvin,
    write_json,
    write_lerobot,
    write_rlds,
    write_video,
    write_zarr,
)
from tests.data.demo_samples import TRANSITIONS, in_order, prepare, write_arrays, write_robomimic

needs_extras = pytest.mark.data_sets
WRITERS = {
    "v2": lambda path: write_lerobot(path, "v2.1"),
    "v3": write_lerobot,
    "png": lambda path: write_lerobot(path, "v2.0", "image"),
    "rlds": write_rlds,
    "calvin": write_calvin,
    "zarr": write_zarr,
    "zarr.zip": write_zarr,
}
VIDEO = f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
TABLE = "data/chunk-000/episode_000001.parquet"
SHARD = "toy-train.tfrecord-00001-of-00002"
STEP = "training/episode_0358494.npz"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n"


def kinds(*names):
    return [pytest.param(name, marks=[] if name == "calvin" else needs_extras) for name in names]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("sets")


@pytest.fixture
def sample(originals, tmp_path):
    """A copy that the test may damage."""

    def copy(kind):
        if not (original := originals / kind).exists():
            WRITERS[kind](original)
        return (shutil.copytree if original.is_dir() else shutil.copy)(original, tmp_path / f"set.{kind}")

    return copy


@pytest.mark.parametrize("kind", kinds(*WRITERS))
def test_each_format_gives_its_steps_in_order_however_they_are_cut(sample, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(data_set, "_PIECE_BYTES", 3 * 32 * 48 * 3 + 500)
    episodes = imported(sample(kind), tmp_path / "out.h5")
    assert [len(episode.actions) for episode in episodes] == list(LENGTHS)
    for number, episode in enumerate(episodes):
        vector, picture = sorted(episode.obs.values(), key=np.ndim)
        rows = LENGTHS[number] + (kind == "rlds")
        np.testing.assert_array_equal(episode.actions, actions(number, LENGTHS[number]))
        np.testing.assert_array_equal(vector, states(number, rows))
        assert (vector.dtype, picture.dtype) == (np.float32, np.uint8)
        assert np.abs(picture - pictures(number, rows).astype(int)).max() <= (4 if kind[0] == "v" else 0)


@pytest.mark.parametrize("kind", kinds("v2", "v3", "rlds"))
def test_language_success_and_endings_are_kept(sample, tmp_path, kind):
    episodes = imported(sample(kind), tmp_path / "out.h5", obs_keys=())
    assert [dict(e.instructions) for e in episodes] == [
        {0: TASKS[0]},
        {0: TASKS[0], 3: TASKS[1]},
        {0: TASKS[0]},
    ]
    assert [np.flatnonzero(e.dones).tolist() for e in episodes] == [[], [5], []]
    assert [bool(e.success.any()) for e in episodes] == [False, True, False]
    assert episodes[1].rewards.tolist() == [0, 1, 2, 3, 4, 5]


@needs_extras
def test_av1_video_is_read(tmp_path):
    episodes = imported(
        write_lerobot(tmp_path / "set", codec="libaom-av1 -cpu-used 8"), tmp_path / "out.h5", num=2
    )
    assert np.abs(episodes[1].obs[CAMERA] - pictures(1, 6).astype(int)).max() <= 4


@needs_extras
def test_without_a_last_observation_an_ending_is_still_learned_from_and_a_cut_is_not(sample, tmp_path):
    imported(sample("v3"), tmp_path / "out.h5", obs_keys=("observation.state",))
    batch = in_order(tmp_path / "out.h5", TRANSITIONS)
    assert batch.actions[:, 0].tolist() == [0, 1, 2, *range(100, 106), *range(200, 204)]
    assert batch.actions[batch.dones, 0].tolist() == [105]
    assert 105 not in in_order(tmp_path / "out.h5", replace(TRANSITIONS, ignore_dones=True)).actions


@needs_extras
def test_success_may_also_mark_the_endings(sample, tmp_path):
    source = sample("v3")
    plain = imported(source, tmp_path / "a.h5", obs_keys=("observation.state",))
    ending = imported(
        source, tmp_path / "b.h5", obs_keys=("observation.state",), keys_map={"next.success": "dones"}
    )
    for before, after in zip(plain, ending, strict=True):
        assert after.success.tolist() == after.dones.tolist() == before.success.tolist()


def test_a_renamed_entry_takes_a_role_but_never_another_entrys_place(sample, tmp_path):
    path = write_robomimic(tmp_path / "lift.hdf5", numbers=[0])
    with h5py.File(path, "r+") as file:
        for name in ("absolute", "targets"):
            file[f"data/demo_0/{name}"] = np.full((4, 1), 7.0)
    for name in ("absolute", "targets"):
        assert (in_order(path, keys_map={name: "actions"}).actions == 7).all()
    for source, old, new in [
        (path, "object", "robot0_eef_pos"),
        (sample("calvin"), "rel_actions", "robot_obs"),
    ]:
        with pytest.raises(InputError, match=f"to join the two, add {new}={new}"):
            open_source(source, Selection(keys_map={old: new}))


def test_robomimics_endings_may_be_called_time_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "cache"))
    (path,) = prepare(
        write_robomimic(tmp_path / "lift.hdf5"), fields=TRANSITIONS, keys_map={"dones": "truncated"}
    )
    assert in_order(path, TRANSITIONS).dones.tolist() == [False] * 12


def test_a_depth_image_is_not_clipped_to_bytes():
    with pytest.raises(ValueError, match="more than 8 bits"):
        decode_image(encoded(np.full((2, 2), 500, np.uint16)), ArraySpec((2, 2, 1), "uint8"))


@pytest.mark.parametrize(
    ("kind", "split", "lengths"),
    [("calvin", "validation", [4])]
    + [pytest.param(kind, "val", [5], marks=needs_extras) for kind in ("v2", "v3")],
)
def test_a_split_is_chosen_by_name(sample, tmp_path, kind, split, lengths):
    path = sample(kind)
    assert [len(e.actions) for e in imported(path, tmp_path / "out.h5", split=split)] == lengths
    with pytest.raises(InputError, match=f"has no split 'valid'. Did you mean '{split}'"):
        open_source(path, Selection("valid"))


@needs_extras
def test_rlds_defaults_to_train_or_else_to_the_only_split_that_is_there(tmp_path):
    assert open_source(write_rlds(tmp_path / "a", ["val", "train"]), Selection()).source.split == "train"
    assert open_source(write_rlds(tmp_path / "b", ["val"]), Selection()).source.split == "val"
    with pytest.raises(InputError, match="toy-train.tfrecord-00000-of-00002 is missing"):
        open_source(write_rlds(tmp_path / "c", ["val", "test"]), Selection())


@needs_extras
def test_a_reward_on_the_last_rlds_step_is_pointed_out_and_can_be_kept(tmp_path, caplog):
    path = write_rlds(tmp_path / "set", last_reward=9.0)
    assert imported(path, tmp_path / "a.h5")[1].rewards[-1] == 5 and "--keep-last-step" in caplog.text
    kept = imported(path, tmp_path / "b.h5", keep_last_step=True)[1]
    assert (kept.rewards[-1], np.flatnonzero(kept.dones).tolist(), len(kept.obs["state"])) == (9, [6], 7)


def test_a_key_map_renames_joins_and_chooses_the_action(sample, tmp_path):
    keys_map = {"rel_actions": "actions", "robot_obs": "state", "actions": "state", "rgb_static": "front"}
    episode = imported(sample("calvin"), tmp_path / "out.h5", keys_map=keys_map)[1]
    np.testing.assert_array_equal(episode.actions, actions(1, 6) / 1000)
    np.testing.assert_array_equal(episode.obs["state"], np.hstack([states(1, 6), actions(1, 6)]))
    assert episode.obs.keys() == {"state", "front"}
    assert scan(tmp_path / "out.h5").spec.action_high == (1, 1)


class _Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_calvins_pickles_are_never_loaded_and_its_language_comes_from_json(sample, tmp_path, caplog):
    path, bomb = sample("calvin"), np.array([_Bomb(tmp_path / "ran")])
    (annotations := path / "training/lang_annotations").mkdir()
    np.save(annotations / "auto_lang_ann.npy", bomb)
    assert len(imported(path, tmp_path / "a.h5")) == 3 and "in a pickle" in caplog.text
    write_json(annotations / "auto_lang_ann.json", {"ann": ["push"], "indx": [[358494, 358496]]})
    [episode] = imported(path, tmp_path / "b.h5", split="training_language")
    assert (episode.actions[:, 0].tolist(), episode.instructions) == ([101, 102, 103], {0: "push"})
    np.savez(path / STEP, **(dict(np.load(path / STEP)) | {"robot_obs": bomb}))
    with pytest.raises(InputError, match=f"{STEP}: robot_obs holds a pickle"):
        imported(path, tmp_path / "c.h5")
    assert len(imported(path, tmp_path / "d.h5", obs_keys=("rgb_static",))) == 3
    assert not (tmp_path / "ran").exists()


@needs_extras
def test_a_zarr_codec_that_unpickles_is_never_run(sample, tmp_path):
    path = sample("zarr")
    edit_json(path / "data/state/.zarray", lambda header: header.update(compressor={"id": "pickle"}))
    (path / "data/state/0.0").write_bytes(pickle.dumps(_Bomb(tmp_path / "ran")))
    with pytest.raises(InputError, match="state/.zarray names the codec pickle"):
        imported(path, tmp_path / "a.h5")
    assert len(imported(path, tmp_path / "b.h5", obs_keys=("img",))) == 3 and not (tmp_path / "ran").exists()


@needs_extras
@pytest.mark.parametrize("codec", ["Zstd", "LZ4", "Zlib", "GZip", None])
def test_zarr_is_read_with_any_usual_codec_and_order(tmp_path, codec):
    import numcodecs

    rewards = np.float32(np.arange(15) == 9), dict(chunks=4, write_empty_chunks=False)
    options = dict(compressor=codec and getattr(numcodecs, codec)(), order="F", dimension_separator="/")
    episode = imported(write_zarr(tmp_path / "a.zarr", {"reward": rewards}, **options), tmp_path / "a.h5")[1]
    np.testing.assert_array_equal(episode.obs["img"], pictures(1, 6))
    assert episode.rewards.tolist() == [0, 0, 0, 0, 0, 1] and not episode.dones.any()


@needs_extras
def test_zarr_images_in_jpeg_2000_are_read(sample, tmp_path):
    folder = sample("zarr") / "data/img"
    changes = dict(chunks=[1, 32, 48, 3], dtype="|u1", compressor={"id": "imagecodecs_jpeg2k"})
    edit_json(folder / ".zarray", lambda header: header.update(changes))
    for step, picture in enumerate(pictures(0, 4)):
        (folder / f"{step}.0.0.0").write_bytes(encoded(picture, "JPEG2000"))
    np.testing.assert_array_equal(
        imported(folder.parents[1], tmp_path / "a.h5", num=1)[0].obs["img"], pictures(0, 4)
    )


def _flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def _changed(**changes):
    return lambda path: edit_json(path, lambda document: document.update(changes))


def _replaced(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


def _huge_record(path):
    write_record(path, struct.pack("<Q", 2**40))
    path.write_bytes(path.read_bytes()[12:])


def _huge_array(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("actions.npy", "w") as stream:
        np.lib.format.write_array_header_1_0(stream, dict(descr="<f8", fortran_order=False, shape=(10**12,)))


def _truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


BULK = [("v2", VIDEO), ("v2", TABLE), ("rlds", SHARD), ("calvin", STEP), ("zarr", "data/action/1.0")]
FAULTS = [
    *((kind, name, lambda path: path.unlink(), "is missing") for kind, name in BULK),
    *((kind, name, lambda path: path.write_bytes(POINTER), "git lfs pull") for kind, name in BULK),
    *((kind, name, _truncate, "is damaged") for kind, name in BULK),
    ("v2", "meta/info.json", lambda path: path.write_bytes(POINTER), "git lfs pull"),
    ("v2", "meta/info.json", lambda path: path.unlink(), "is missing"),
    ("v2", "meta/info.json", _changed(codebase_version="v4.0"), "codebase_version v4.0"),
    ("v2", "meta/info.json", _changed(data_path="../{episode_index}"), "outside the data set"),
    ("v2", "meta/info.json", _changed(data_path="{episode_index.__class__}"), "must be a path with fields"),
    ("v2", "meta/info.json", _replaced("[32, 48, 3]", "[99999, 99999, 3]"), "absurd size"),
    ("v2", "meta/info.json", _replaced('"bool"', '"bol"'), "next.done has the unknown dtype 'bol'"),
    ("v2", "meta/episodes.jsonl", _replaced('"length": 6', '"length": 7'), "holds 6 steps of episode 1"),
    ("v2", VIDEO, lambda path: write_video(path, pictures(1, 3)), "ends before frame"),
    ("v2", VIDEO, lambda path: write_video(path, pictures(1, 6, (16, 16))), "frames of 16 x 16"),
    (
        "v2",
        VIDEO,
        lambda path: path.write_text("ffconcat version 1.0\nfile episode_000000.mp4\n"),
        "is damaged",
    ),
    ("v3", "meta/episodes/chunk-000/file-001.parquet", lambda path: path.unlink(), "is missing"),
    ("rlds", SHARD, _flip, "bad checksum"),
    ("rlds", SHARD, _huge_record, "the limit is"),
    ("rlds", "dataset_info.json", _changed(fileFormat="array_record"), "fileFormat array_record"),
    ("rlds", "features.json", _replaced('"48"', '"480000000"'), "absurd size"),
    ("calvin", STEP, _huge_array, "is damaged|the limit is"),
    ("calvin", "training/ep_start_end_ids.npy", lambda path: np.save(path, [[0, 10**12]]), "at most"),
    ("zarr", "data/state/.zarray", _changed(shape=[10**12, 2]), "absurd size"),
    ("zarr", "data/state/.zarray", _changed(chunks=[10**10, 2]), "the limit is"),
    ("zarr", "data/state/.zarray", _changed(zarr_format=4), "zarr_format is 4"),
    ("zarr", "meta/episode_ends/.zarray", lambda path: path.unlink(), "begin with a dot"),
]


@pytest.mark.parametrize(
    ("kind", "name", "damage", "cause"),
    [pytest.param(*f, marks=[] if f[0] == "calvin" else needs_extras, id=f"{f[0]}-{f[3]}") for f in FAULTS],
)
def test_a_fault_gets_one_message_that_names_the_file(sample, tmp_path, kind, name, damage, cause):
    path = sample(kind)
    damage(path / name)
    with pytest.raises(InputError, match=cause) as refusal:
        imported(find_files(str(path), "SRC")[0], tmp_path / "out.h5")
    assert str(path / name) in str(refusal.value) and "\n" not in str(refusal.value)
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


@needs_extras
def test_a_missing_camera_is_an_error_only_where_it_is_used(sample, tmp_path, caplog):
    (path := sample("v2")).joinpath(VIDEO).unlink()
    assert len(imported(path, tmp_path / "a.h5", obs_keys=("observation.state",))) == 3
    assert CAMERA in imported(path, tmp_path / "b.h5", num=1)[0].obs
    assert summarize_data_set(open_source(path, Selection()))["steps"] == 15
    shutil.rmtree(path / "videos")
    assert imported(path, tmp_path / "c.h5")[0].obs.keys() == {"observation.state"}
    assert f"lists {CAMERA}, but has no file of it" in caplog.text
    with pytest.raises(InputError, match="episode_000000.mp4 is missing"):
        imported(path, tmp_path / "d.h5", obs_keys=(CAMERA,))


@needs_extras
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["png", "rlds", "zarr"])
def test_json_as_windows_saves_it_gives_the_same_file(sample, tmp_path, kind, encoding):
    imported(path := sample(kind), tmp_path / "a.h5")
    for file in [*path.rglob("*.json*"), *path.rglob(".zarray")]:
        text = (
            file.read_text(encoding="utf-8")
            .replace('"fps": 10', '"fps": "10.0"')
            .replace('"bool"', '" Bool"')
        )
        file.write_bytes(f"{text}\n".replace("\n", "\r\n").encode(encoding))
    imported(path, tmp_path / "b.h5")
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()


def test_a_folder_above_a_set_finds_it_and_a_part_of_it_names_the_set(sample, tmp_path):
    path = sample("calvin")
    assert find_files(str(tmp_path), "SRC") == [path]
    assert len(imported(path / "validation", tmp_path / "out.h5")) == 1
    assert find_files(str(tmp_path), "SRC") == [tmp_path / "out.h5"]
    with pytest.raises(InputError, match=f"part of CALVIN data. Name the set's folder, {path / 'training'}"):
        find_files(str(path / STEP), "SRC")


def test_robomimic_has_splits_language_and_renamed_entries(tmp_path):
    path = write_robomimic(tmp_path / "lift.hdf5")
    with h5py.File(path, "r+") as file:
        file["mask/valid"] = np.array([b"demo_10", b"demo_2"])
        file["data/demo_2"].attrs["ep_meta"] = json.dumps({"lang": "lift the cube"})
    batch = in_order(path, split="valid")
    assert batch.actions[::4, 0].tolist() == [2000, 10000]
    keys_map = {"object": "state", "robot0_eef_pos": "state"}
    first = imported(path, tmp_path / "out.h5", split="valid", keys_map=keys_map)[0]
    assert (first.obs["state"][-1].tolist(), first.instructions) == ([2, 4, -2, -4], {0: "lift the cube"})
    assert scan(path, {"object": "cube"}).obs.keys() == {"cube", "robot0_eef_pos"}


def test_a_d4rl_table_without_next_observations_keeps_its_endings_and_drops_its_cuts(tmp_path):
    seen = np.arange(8, dtype=np.float32)[:, None]
    arrays = dict(observations=seen, actions=seen, rewards=np.zeros((8, 1)), terminals=np.arange(8) == 1)
    marked = write_arrays(tmp_path / "a.hdf5", {**arrays, "timeouts": np.arange(8) == 4})
    bare = write_arrays(tmp_path / "b.hdf5", arrays)
    imported(marked, tmp_path / "c.h5")
    for path, keys in [(marked, {}), (bare, {"episode_steps": 3}), (tmp_path / "c.h5", {})]:
        assert prepare(path, fields=TRANSITIONS, **keys) == [path]
        batch = in_order(path, TRANSITIONS, **keys)
        assert batch.actions[:, 0].tolist() == [0, 1, 2, 3, 5, 6]
        assert batch.next_obs["state"][~batch.dones, 0].tolist() == [1, 3, 4, 6, 7]
    assert [episode.length for episode in select(scan(bare), None, 4).episodes] == [2, 4, 2]
    with pytest.raises(InputError, match="episode_steps=1000"):
        prepare(bare, fields=TRANSITIONS)


@needs_extras
def test_the_real_push_t_set_is_what_zarr_reads(samples):
    import zarr

    [path] = find_files(str(samples / "zarr_pusht"), "SRC")
    theirs, ours = zarr.open(str(path), "r"), open_source(path, Selection())
    episodes = [ours.open(index) for index in range(ours.count)]
    assert (
        np.cumsum([episode.steps for episode in episodes]).tolist() == theirs["meta/episode_ends"][:].tolist()
    )
    pieces = [piece for episode in episodes for piece in episode.pieces]
    for name, key in {"actions": "action", "obs/state": "state", "obs/keypoint": "keypoint"}.items():
        np.testing.assert_array_equal(
            np.concatenate([piece[name] for piece in pieces]), theirs["data"][key][:]
        )
    assert (ours.count, len(theirs["data/action"])) == (206, 25_650)


@needs_extras
def test_the_real_lerobot_set_is_what_its_tables_and_its_video_hold(samples, tmp_path):
    import imageio_ffmpeg
    import pyarrow.parquet as pq

    path, camera = samples / "lerobot_gr1", "observation.images.ego_view"
    episodes = imported(path, tmp_path / "out.h5", obs_keys=("observation.state",))
    for episode, file in zip(episodes, sorted(path.rglob("*.parquet")), strict=True):
        np.testing.assert_array_equal(episode.actions, np.float32(pq.read_table(file)["action"].to_pylist()))
    assert sum(len(episode.actions) for episode in episodes) == 2096
    assert episodes[0].instructions == {0: "pick the pear from the counter and place it in the plate"}
    video = imageio_ffmpeg.read_frames(path / f"videos/chunk-000/{camera}/episode_000000.mp4")
    frames, ours = list(video)[1:], open_source(path, Selection(obs_keys=(camera,))).open(0).pieces
    # Its timestamps begin at the second frame.
    assert [frame.tobytes() for piece in ours for frame in piece[f"obs/{camera}"]] == [
        *frames[1:],
        frames[-1],
    ]


@needs_extras
def test_the_real_rlds_set_has_the_steps_that_its_source_states(samples):
    summary = summarize_data_set(open_source(find_files(str(samples / "rlds_bridge"), "SRC")[0], Selection()))
    assert (summary["episodes"], summary["steps"], summary["actions"]["shape"]) == (25, 250, (7,))
    assert "put cup from counter or drying rack into sink" in summary["instructions"]
