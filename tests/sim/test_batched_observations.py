"""The torch observations of a batch, held to the NumPy ones of a single env."""

import numpy as np
import pytest
import torch

from pyrl.errors import InputError
from pyrl.sim import observations
from pyrl.sim.batched_observations import (
    Clouds,
    Images,
    pointcloud_observations,
    rgbd_observations,
    sample_clouds,
)
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.torch_env import select_envs

ENVS = 3
EXTRAS = [("tcp_pose", "goal_pos"), ("tcp_pose", "goal_pose", "bin_pos"), ("tcp_pose",), ("goal_pos",), ()]


def random_readings(keys):
    torch.manual_seed(0)

    def entry(key):
        if not key.endswith("pose"):
            return torch.randn(ENVS, 3)
        return torch.cat([torch.randn(ENVS, 3), torch.nn.functional.normalize(torch.randn(ENVS, 4))], 1)

    groups = {"agent": ("qpos", "qvel", "base_pose"), "extra": keys}
    return {group: {key: entry(key) for key in names} for group, names in groups.items()}


def one_env(readings, env):
    return {group: {key: rows[env].numpy() for key, rows in own.items()} for group, own in readings.items()}


def assert_row_equals(batch, env, single, **tolerance):
    assert list(batch) == list(single)
    for key, value in single.items():
        torch.testing.assert_close(batch[key][env], torch.from_numpy(value), **tolerance)


def numbered_clouds(valid):
    numbers = torch.arange(1, valid.shape[1] + 1).expand(len(valid), -1)[..., None].expand(-1, -1, 3)
    return Clouds(numbers.float(), numbers.byte(), valid)


@pytest.mark.parametrize("frame", ["base", "ee", "world"])
@pytest.mark.parametrize("keys", EXTRAS, ids="+".join)
def test_point_clouds_equal_those_of_one_env(keys, frame):
    readings, settings = random_readings(keys), EnvSettings("Task-v1", obs_frame=frame, n_points=20)
    clouds = Clouds(
        torch.randn(ENVS, 50, 3), torch.randint(256, (ENVS, 50, 3)).byte(), torch.rand(ENVS, 50) < 0.5
    )
    if frame == "ee" and "tcp_pose" not in keys:
        with pytest.raises(InputError, match="no tcp_pose"):
            pointcloud_observations(readings, clouds, settings, torch.Generator())
        return
    batch = pointcloud_observations(readings, clouds, settings, torch.Generator().manual_seed(1))
    xyz, rgb = sample_clouds(clouds, 20, torch.Generator().manual_seed(1))
    for env in range(ENVS):
        cloud = observations.Cloud(xyz[env].numpy(), rgb[env].numpy())
        single = observations.pointcloud_observation(one_env(readings, env), cloud, settings, None)
        assert_row_equals(batch, env, single, atol=1e-5, rtol=0)


def test_sampling_draws_valid_points_once_and_pads_short_and_empty_clouds():
    valid = torch.stack([torch.arange(30) % 2 == 0, torch.arange(30) < 3, torch.zeros(30, dtype=torch.bool)])
    xyz, rgb = sample_clouds(numbered_clouds(valid), 8, torch.Generator().manual_seed(0))
    full, short, empty = xyz[..., 0].tolist()
    assert torch.equal(xyz, rgb.float())
    assert len(set(full)) == 8 and all(number % 2 for number in full)
    assert sorted(short[:3]) == [1, 2, 3] and short == (short[:3] * 3)[:8] and empty == [0] * 8
    assert sample_clouds(numbered_clouds(valid), 40, torch.Generator())[0].shape == (3, 40, 3)


def test_every_valid_point_is_as_likely_as_any_other():
    valid = (torch.arange(30) >= 10).expand(4000, -1)
    xyz, _ = sample_clouds(numbered_clouds(valid), 5, torch.Generator().manual_seed(0))
    np.testing.assert_allclose(xyz[..., 0].long().flatten().bincount()[11:] / 4000, 5 / 20, atol=0.03)


def test_goal_points_are_green_and_lie_around_each_envs_own_goal():
    readings, clouds = random_readings(EXTRAS[0]), numbered_clouds(torch.ones(ENVS, 9, dtype=torch.bool))
    settings = EnvSettings("Task-v1", obs_frame="ee", n_points=4, n_goal_points=50)
    obs = pointcloud_observations(readings, clouds, settings, torch.Generator())
    distances = (obs["xyz"][:, 4:] - obs["frame_related_states"][:, 2:3]).norm(dim=2)
    assert 0.01 < distances.max() < 0.01 * 3**0.5 + 1e-5
    assert obs["rgb"][:, 4:].flatten(0, 1).unique(dim=0).tolist() == [[0, 255, 0]]
    with pytest.raises(InputError, match="n_goal_points is 50, but Task-v1 has no goal to show"):
        pointcloud_observations(random_readings(["tcp_pose"]), clouds, settings, torch.Generator())


@pytest.mark.parametrize("size", [None, (5, 4), (16, 12)])
def test_images_equal_those_of_one_env(size):
    readings, settings = random_readings(EXTRAS[0]), EnvSettings("Task-v1", img_size=size)
    images = {
        name: Images(torch.randint(256, (ENVS, 6, 8, 3)).byte(), torch.rand(ENVS, 6, 8, 1))
        for name in ("other", "base_camera", "hand_camera")
    }
    batch = rgbd_observations(readings, images, settings)
    for env in range(ENVS):
        own = {
            name: observations.Image(*(part[env].numpy() for part in pair)) for name, pair in images.items()
        }
        single = observations.rgbd_observation(one_env(readings, env), own, settings)
        # A blend that lands on a whole number may be rounded down on one side only.
        assert np.abs(single.pop("rgb").astype(int) - batch["rgb"][env].numpy()).max() <= bool(size)
        assert_row_equals({key: batch[key] for key in ("depth", "state")}, env, single, atol=1e-3, rtol=0)


def test_nothing_waits_for_the_device_or_leaves_it():
    """Tensors on the meta device have no values, so any look at one raises."""
    meta = torch.device("meta")
    readings = select_envs(random_readings(EXTRAS[1]), None, meta)
    clouds = Clouds(*(part.to(meta) for part in numbered_clouds(torch.ones(ENVS, 9, dtype=torch.bool))))
    settings = EnvSettings("Task-v1", obs_frame="ee", n_points=4, n_goal_points=2, img_size=(4, 4))
    pictures = {
        "eye": Images(torch.zeros(ENVS, 8, 8, 3).byte().to(meta), torch.zeros(ENVS, 8, 8, 1).to(meta))
    }
    for obs in (
        pointcloud_observations(readings, clouds, settings, None),
        rgbd_observations(readings, pictures, settings),
    ):
        assert {value.device for value in obs.values()} == {meta}
