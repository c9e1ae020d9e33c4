"""Files that other tools wrote are read correctly, or refused for the right reason."""

import h5py
import numpy as np
import pytest

from pyrl.data.formats.contents import summarize
from pyrl.data.formats.hdf5 import open_hdf5
from pyrl.data.formats.reading import EpisodeReader
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.sidecar import read_sidecar
from pyrl.errors import InputError
from tests.data.demo_samples import TRANSITIONS, in_order, prepare

# Layout, task, controller, episodes, steps, successes.
READ = {
    "reference/raw_demo/trajectory.h5": ("ManiSkill2", "PickCube-v0", "pd_ee_delta_pose", 3, 81, 3),
    "reference/converted_state.h5": ("ManiSkill2-Learn", None, None, 3, 81, 3),
    "reference/shuffled_state.h5": ("ManiSkill2-Learn", None, None, 3, 81, 3),
    "reference/converted_pointcloud.h5": ("ManiSkill2-Learn", None, None, 2, 29, 1),
    "reference/converted_rgbd.h5": ("ManiSkill2-Learn", None, None, 1, 4, None),
    "reference/eval_trajectory.h5": ("ManiSkill2-Learn", None, None, 1, 5, 0),
    "samples/maniskill2_custom_task/trajectory.h5": (
        *("ManiSkill2", "PickCube-v3", "constvel_ee_delta_pose", 10, 92, 10),
    ),
    "samples/maniskill3_pickcube/trajectory.h5": (
        "ManiSkill3",
        "PickCube-v1",
        "pd_joint_delta_pos",
        2,
        100,
        0,
    ),
    "samples/planned_pickcube/trajectory.h5": ("ManiSkill2", "PickCube-v0", "pd_joint_pos", 20, 2049, 20),
}
REFUSED = {
    "samples/aborted_recordings/no_episodes.h5": "holds no episodes",
    "samples/aborted_recordings/truncated.h5": "is truncated",
    "samples/maniskill2_official_metadata/trajectory.json": "trajectory.h5, which is missing",
    "samples/maniskill2_official_metadata": "no .h5 or .hdf5 file",
    "samples/maniskill3_pickcube/trajectory.h5": "no successful episode",
    "reference/raw_demo/trajectory.h5": r"no observations, so it needs its simulator \(PickCube-v0\)",
}
WITH_OBSERVATIONS = sorted(
    READ.keys() - {"reference/raw_demo/trajectory.h5", "samples/planned_pickcube/trajectory.h5"}
)


def plain_arrays(group):
    found = {}
    group.visititems(
        lambda name, item: (
            found.update({name.replace("dict_str_", ""): item[()]})
            if isinstance(item, h5py.Dataset)
            else None
        )
    )
    return found


def test_the_tables_here_cover_every_file(test_data):
    files = [*test_data.glob("samples/**/*.h5"), *test_data.glob("reference/**/*.h5")]
    assert {str(path.relative_to(test_data)) for path in files} <= READ.keys() | REFUSED.keys()


@pytest.mark.parametrize("name", READ)
def test_a_file_is_described(test_data, name):
    summary = summarize(scan(test_data / name))
    keys = ("layout", "task", "control_mode", "episodes", "steps", "successes")
    assert tuple(summary[key] for key in keys) == READ[name]


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_trained_on_is_refused_by_name(test_data, name):
    with pytest.raises(InputError, match=REFUSED[name]) as refusal:
        prepare(test_data / name)
    assert name in str(refusal.value)


@pytest.mark.parametrize("name", WITH_OBSERVATIONS)
def test_training_gets_the_stored_numbers(test_data, name):
    with h5py.File(test_data / name, "r") as file:
        episodes = [plain_arrays(file[f"traj_{n}"]) for n in range(READ[name][3])]
    if not any(key.startswith("obs") for key in episodes[0]):
        assert not scan(test_data / name).obs
        return
    batch = in_order(test_data / name)
    np.testing.assert_array_equal(batch.actions, np.concatenate([each["actions"] for each in episodes]))
    assert len(batch.obs) == sum(key.startswith("obs") for key in episodes[0])
    for key, values in batch.obs.items():
        stored = np.concatenate([e.get(f"obs/{key}", e.get("obs"))[: len(e["actions"])] for e in episodes])
        scale = 255 if key == "rgb" and stored.dtype.kind == "f" else 1
        np.testing.assert_allclose(values, stored * scale, rtol=1e-6)


def test_the_next_observation_of_an_evaluation_file_is_its_own(golden):
    batch = in_order(golden / "eval_trajectory.h5", TRANSITIONS)
    with h5py.File(golden / "eval_trajectory.h5", "r") as file:
        stored = plain_arrays(file["traj_0"])
    np.testing.assert_allclose(batch.next_obs["state"], stored["next_obs"], rtol=1e-6)
    np.testing.assert_allclose(batch.rewards, stored["rewards"].ravel(), rtol=1e-6)


def test_without_next_observations_each_last_step_is_left_out(golden):
    assert len(in_order(golden / "converted_state.h5", TRANSITIONS).actions) == 81 - 3


def test_the_frame_of_a_point_cloud_file_is_recognised(golden):
    assert scan(golden / "converted_pointcloud.h5").identity == {"obs_frame": "ee"}


def test_the_official_sidecar_gives_seeds_and_not_episode_numbers(samples):
    sidecar = read_sidecar(samples / "maniskill2_official_metadata" / "trajectory.json")
    assert (sidecar.env_name, sidecar.control_mode) == ("PickCube-v0", "pd_joint_pos")
    assert (len(sidecar.episodes), sum(episode.length for episode in sidecar.episodes)) == (1000, 98_400)
    assert sum(episode.group != f"traj_{episode.seed}" for episode in sidecar.episodes) == 875


def test_maniskill3_states_are_flattened_actors_first(samples):
    file = scan(samples / "maniskill3_pickcube" / "trajectory.h5")
    with open_hdf5(file.path) as handle:
        states = EpisodeReader(handle, file, file.episodes[1]).states()
        robot = handle["traj_1/env_states/articulations/panda"][()]
    assert states.shape == (51, 3 * 13 + 31)
    np.testing.assert_array_equal(states[:, -31:], robot)
    assert file.episodes[1].reset_options == {}
