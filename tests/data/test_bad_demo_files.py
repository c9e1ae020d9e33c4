"""Bad or unfitting demonstrations are refused before training, by file and cause."""

import gzip
import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest

from pyrl.config.placeholders import resolve_placeholders
from pyrl.data.buffer_config import BufferConfig
from pyrl.data.formats.scanning import scan
from pyrl.demos.merge import merge
from pyrl.demos.prepare import prepare_demos, spec_from_demos
from pyrl.errors import InputError
from pyrl.sim.vec.setup import WorkerSetup
from tests.data.demo_samples import (
    TRANSITIONS,
    counting_spec,
    edit_sidecar,
    in_order,
    labels,
    open_stream,
    prepare,
    write_arrays,
    write_ours,
    write_recording,
)

OBS = {"obs": np.zeros((4, 2))}


def in_file(change):
    def spoil(path):
        with h5py.File(path, "r+") as file:
            change(file)

    return spoil


def replaced(name, **dataset):
    def change(file):
        del file[name]
        file.create_dataset(name, **dataset)

    return in_file(change)


def linked(link):
    return in_file(lambda file: file.__setitem__("traj_0/more", link))


def virtual(file):
    layout = h5py.VirtualLayout((4,), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "x", (4,))
    file.create_virtual_dataset("traj_0/more", layout)


def in_episode(**values):
    return lambda path: edit_sidecar(path, lambda document: document["episodes"][1].update(values))


def never_closed(libver):
    def spoil(path):
        with h5py.File(path, "w", libver=libver) as file:
            file["traj_0/actions"] = np.zeros((3000, 1))
            as_left_by_a_kill = path.read_bytes()
        path.write_bytes(as_left_by_a_kill)

    return spoil


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 99\n"
FAULTS = {
    "empty": (lambda path: path.write_bytes(b""), "is empty"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:3000]), "is truncated"),
    "web page": (lambda path: path.write_text("<html>Quota exceeded</html>"), "not an HDF5 file"),
    "pointer": (lambda path: path.write_text(POINTER), "`git lfs pull`"),
    "pointer sidecar": (lambda path: path.with_suffix(".json").write_text(POINTER), "`git lfs pull`"),
    "archive": (lambda path: path.write_bytes(gzip.compress(path.read_bytes())), "an archive. Unpack it"),
    "never closed": (never_closed("earliest"), "never closed"),
    "never closed, new header": (never_closed("latest"), "never closed"),
    "states only": (lambda path: write_arrays(path, {"data/demo_0/actions": [[0.0]]}), "states_to_obs"),
    "foreign": (lambda path: write_arrays(path, {"weights/w": [1.0]}), "no demonstrations: it has weights"),
    "no episodes": (lambda path: write_arrays(path, {}), "holds no episodes"),
    "no sidecar": (lambda path: path.with_suffix(".json").unlink(), r"a\.json is missing"),
    "cut sidecar": (lambda path: path.with_suffix(".json").write_text('{"env_'), "not valid JSON"),
    "deep sidecar": (lambda path: path.with_suffix(".json").write_text("[" * 10**5), "not valid JSON"),
    "foreign sidecar": (lambda path: path.with_suffix(".json").write_text("{}"), "env_info is missing"),
    "other sidecar": (in_episode(elapsed_steps=9), "holds 3 actions, but the .json gives it 9"),
    "absent episode": (in_episode(episode_id=7), "does not hold, the first being traj_7"),
    "repeated episode": (in_episode(episode_id=0), "episode_id twice"),
    "seed as text": (in_episode(episode_seed="1"), r"episodes\[1\].episode_seed is '1'"),
    "two controllers": (in_episode(control_mode="slow"), "mixes the controllers 'fast' and 'slow'"),
    "NaN": (
        replaced("traj_1/actions", data=[[0], [np.nan], [0]]),
        "traj_1 has NaN .* actions, first at step 1",
    ),
    "NaN reward": (in_file(lambda f: f.create_dataset("traj_1/rewards", data=[0, 0, np.inf])), "rewards"),
    "NaN obs": (replaced("traj_1/obs", data=np.full((4, 2), np.nan)), "traj_1 has NaN .* obs/state"),
    "no actions": (in_file(lambda file: file.pop("traj_1/actions")), "traj_1 has no actions"),
    "short obs": (replaced("traj_1/obs", data=np.zeros((2, 2))), r"obs/state of shape \(2, 2\)"),
    "no success": (lambda path: write_recording(path, more=OBS, success=False), "no successful episode"),
    "many rows": (replaced("traj_0/actions", shape=(10**12, 1), dtype="f4", chunks=(8, 1)), "absurd shape"),
    "wide rows": (replaced("traj_0/obs", shape=(4, 10**11), dtype="f4", chunks=(1, 8)), "absurd shape"),
    "unwritten": (replaced("traj_0/obs", shape=(4, 10**7), dtype="f4", chunks=(1, 8)), "absurd shape"),
    "external link": (linked(h5py.ExternalLink("other.h5", "/")), "traj_0/more is a link"),
    "soft link": (linked(h5py.SoftLink("/traj_0")), "traj_0/more is a link"),
    "virtual array": (in_file(virtual), "traj_0/more is a link"),
    "external bytes": (replaced("traj_0/obs", shape=(4, 2), dtype="f4", external="other.bin"), "is a link"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, fault):
    spoil, cause = FAULTS[fault]
    spoil(write_recording(tmp_path / "a.h5", more=OBS))
    with pytest.raises(InputError, match=cause) as refusal:
        prepare(tmp_path / "a.h5")
    assert str(tmp_path / "a.") in str(refusal.value)


def test_all_bad_files_are_reported_together(tmp_path):
    (tmp_path / "a.h5").touch()
    (tmp_path / "b.h5").write_text("text")
    with pytest.raises(InputError, match=r"(?s)2 problems.*a.h5 is empty.*b.h5 is not"):
        prepare(tmp_path)


def test_a_nan_observation_is_never_served(tmp_path):
    path = write_recording(tmp_path / "a.h5", more={"obs": np.full((4, 2), np.nan)})
    with pytest.raises(InputError, match="traj_0 has NaN or infinite values in obs/state"):
        in_order(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_sidecars_and_awkward_paths_just_work(tmp_path, encoding):
    path = write_recording(tmp_path / "mes démos, v2" / "prise 1.état.h5", more=OBS)
    sidecar = path.with_suffix(".json")
    sidecar.write_bytes(sidecar.read_text().replace("\n", "\r\n").encode(encoding))
    assert prepare(path) == [path] and [episode.seed for episode in scan(path).episodes] == [50, 51]


def test_names_are_not_evaluated_and_scalars_are_not_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    name = "dict_int_open('evaluated', 'w')"
    arrays = {"dict_str_actions": [[5.0]], f"dict_str_obs/{name}": [[1.0]]}
    pickled = np.void(pickle.dumps(Marker()))
    path = write_arrays(
        tmp_path / "a.h5",
        {"meta/x": pickled, "traj_0/x": pickled} | {f"traj_0/{k}": v for k, v in arrays.items()},
    )
    batch = in_order(path)
    assert labels(batch) == [5] and list(batch.obs) == ["open('evaluated', 'w')"]
    assert list(tmp_path.iterdir()) == [path]


def test_a_later_format_version_is_refused(tmp_path):
    in_file(lambda file: file.attrs.update(version=2))(write_ours(tmp_path / "a.h5", [2]))
    with pytest.raises(InputError, match="format version 2, and this pyrl reads version 1"):
        prepare(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("key", "stored", "wanted"),
    [
        ("env_name", "Count-v0", "Other-v0"),
        ("control_mode", "fast", "slow"),
        ("obs_frame", "ee", "base"),
        ("n_points", 1200, 600),
        ("n_goal_points", 50, -1),
        ("reward_mode", "dense", "sparse"),
    ],
)
def test_a_mismatch_names_the_key_and_both_values(tmp_path, key, stored, wanted):
    path = write_ours(tmp_path / "a.h5", [2], **{key: stored})
    with pytest.raises(InputError, match=f"its {key} is {stored!r}, but env_cfg.{key} is {wanted!r}"):
        prepare(path, counting_spec(**{key: wanted}), TRANSITIONS)


def test_a_mismatch_of_shapes_names_both(tmp_path):
    path = write_ours(tmp_path / "a.h5", [2])
    with pytest.raises(InputError, match=r"obs/state has shape \(2,\), but the env's has \(3,\)"):
        prepare(path, counting_spec(width=3))
    with pytest.raises(InputError, match=r"actions have shape \(1,\), but the env's \(2,\)"):
        prepare(path, replace(counting_spec(), action_low=(-1, -1), action_high=(1, 1)))


def test_what_means_the_same_or_is_not_used_is_no_mismatch(tmp_path, caplog):
    path = write_ours(tmp_path / "a.h5", [2], obs_frame="world")
    assert prepare(path, counting_spec(obs_frame="base", reward_mode="sparse")) == [path]
    assert not caplog.text


def test_another_camera_or_package_version_only_warns(tmp_path, caplog):
    path = write_ours(tmp_path / "a.h5", [2], camera_backend="vulkan", versions={"sapien": "2.2.1"})
    assert prepare(path, counting_spec(camera_backend="embree", versions={"sapien": "2.2.2"})) == [path]
    assert all(word in caplog.text for word in ("vulkan", "embree", "2.2.1", "2.2.2"))


def test_other_wrappers_with_the_same_shapes_warn(tmp_path, caplog):
    path = write_ours(tmp_path / "a.h5", [2], extra_wrappers=[{"type": "ThinCloud", "cell": 0.01}])
    assert prepare(path, counting_spec(extra_wrappers=[{"type": "ThinCloud", "cell": 0.04}])) == [path]
    assert all(word in caplog.text for word in ("extra_wrappers", "0.01", "0.04"))


@pytest.mark.parametrize("has_them", ["file", "env"])
def test_wrappers_on_one_side_only_warn(has_them, tmp_path, caplog):
    wrapped = {"file": {}, "env": {}, has_them: dict(extra_wrappers=[{"type": "ClipAction"}])}
    prepare(write_ours(tmp_path / "a.h5", [2], **wrapped["file"]), counting_spec(**wrapped["env"]))
    assert all(word in caplog.text for word in ("extra_wrappers", "ClipAction", "[]"))


def test_a_file_with_no_record_says_what_could_not_be_checked(tmp_path, caplog):
    arrays = {"traj_0/obs": np.zeros((1, 2)), "traj_0/actions": [[0.0]], "traj_0/dones": [[True]]}
    path = write_arrays(tmp_path / "a.h5", arrays)
    assert prepare(path, counting_spec()) == [path]
    assert "could not check for env_name='Count-v0', control_mode='fast'" in caplog.text
    with pytest.raises(InputError, match="it has no rewards, which the agent needs"):
        prepare(path, counting_spec(), TRANSITIONS)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (dict(capacity=4, dynamic_loading=False), "holds 4 and has dynamic_loading=False"),
        (dict(max_memory=10), "no room for two steps"),
        (dict(max_memory="lots"), "max_memory"),
        (dict(keys=["obs"]), "demos.keys leaves out actions"),
        (dict(capacity=0), "capacity is 0"),
        (dict(sampling_cfg=dict(horizon=-1)), "horizon is -1"),
    ],
)
def test_buffer_keys_that_cannot_work_are_refused(tmp_path, keys, cause):
    with pytest.raises(InputError, match=cause):
        prepare(write_ours(tmp_path / "a.h5", [9]), **keys)


def test_float_colours_up_to_255_are_not_read_as_white(tmp_path):
    cloud = {"traj_0/obs/xyz": np.zeros((1, 4, 3)), "traj_0/obs/rgb": np.full((1, 4, 3), 90.0)}
    with pytest.raises(InputError, match="floats up to 90 in obs/rgb"):
        prepare(write_arrays(tmp_path / "a.h5", {**cloud, "traj_0/actions": [[0.0]]}))


@pytest.mark.parametrize("scale", [1.0, 0.1])
def test_a_reward_scale_that_cannot_be_checked_is_mentioned(tmp_path, caplog, scale):
    memory = BufferConfig(buffer_filenames=str(write_ours(tmp_path / "a.h5", [2])))
    setup = WorkerSetup({"env_name": "Count-v0", "reward_scale": scale})
    prepare_demos(memory, setup, counting_spec(), TRANSITIONS, key="demos", num_procs=1)
    assert ("reward_scale" in caplog.text) == (scale != 1)


@pytest.mark.parametrize("bad", [3, -1, 0.5])
def test_a_discrete_action_must_be_one_of_the_envs_choices(tmp_path, bad):
    arrays = {f"traj_{number}/obs": np.zeros((3, 2)) for number in (0, 1)}
    path = write_arrays(
        tmp_path / "a.h5", {**arrays, "traj_0/actions": [0, 1, 2], "traj_1/actions": [2, bad, 0]}
    )
    with pytest.raises(InputError, match=f"traj_1 has {bad} in its actions at step 1, .* choices are 0 to 2"):
        prepare(path, replace(counting_spec(), num_choices=3))


def test_choices_are_not_guessed_from_an_absurd_action(tmp_path):
    path = write_arrays(tmp_path / "a.h5", {"traj_0/obs": np.zeros((2, 2)), "traj_0/actions": [0, 10**12]})
    with pytest.raises(InputError, match="discrete actions as large as 1e"):
        prepare(path)


def test_images_that_a_network_would_misread_are_refused_with_the_cause(tmp_path):
    def spec_with(key):
        arrays = {"data/demo_0/actions": [[0.0]], f"data/demo_0/obs/{key}": np.zeros((1, 12, 12, 3), "u1")}
        arrays["data/demo_0/obs/wide_image"] = np.zeros((1, 12, 16, 3), "u1")
        return spec_from_demos([write_arrays(tmp_path / f"{key}.hdf5", arrays)])

    with pytest.raises(InputError, match="channels last"):
        spec_with("rgb")
    with pytest.raises(InputError, match="wide_image, wrist_image are not colour pictures of one size"):
        resolve_placeholders(dict(in_channel="image_channels"), spec_with("wrist_image"), "nn_cfg")


def test_many_files_share_one_warning_of_each_kind(tmp_path, caplog):
    for number in range(5):
        arrays = {
            "traj_0/obs": np.zeros((1, 2)),
            "traj_0/actions": [[number / 9]],
            "traj_0/success": [number > 1],
        }
        write_arrays(tmp_path / f"{number}.h5", arrays)
    prepare(tmp_path, counting_spec())
    unchecked, failed = caplog.messages
    assert "does not record" in unchecked and "4 more of the files" in unchecked
    assert "1 of its 1 episodes failed" in failed and "1 more of the files" in failed


CHANGES = {
    "same shapes": lambda path: write_ours(path, [10] * 6, first=7),
    "shorter": lambda path: write_ours(path, [4] * 6),
    "fewer": lambda path: write_ours(path, [10]),
    "in place": in_file(lambda file: file["traj_5/actions"].write_direct(np.ones((10, 1), "f4"))),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_streamed_file_that_changes_stops_the_stream(tmp_path, change):
    path = write_ours(tmp_path / "a.h5", [10] * 6)
    with open_stream([path], capacity=20, synchronized=True) as stream:
        stream.sample(5)
        CHANGES[change](path)
        with pytest.raises(InputError, match="a.h5 (changed|was deleted or moved) after pyrl had checked it"):
            stream.sample(20)


def test_files_that_repeat_the_episodes_of_others_are_named(tmp_path, caplog):
    parts = [write_ours(tmp_path / "a.h5", [3, 4]), write_ours(tmp_path / "b.h5", [3, 4], first=2)]
    # The same seeds, with other actions.
    write_ours(tmp_path / "c.h5", [5, 4])
    prepare(tmp_path, counting_spec())
    assert caplog.messages == []
    merge(tmp_path / "whole.h5", parts)
    parts[1].unlink()
    prepare(tmp_path, counting_spec())
    (warning,) = caplog.messages
    assert "a.h5 has the same actions" in warning and "twice" in warning
