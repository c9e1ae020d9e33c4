from contextlib import closing

import numpy as np
import pytest

from pyrl.errors import InputError
from pyrl.sim.make import make_env
from pyrl.sim.wrappers.clouds import ThinCloud
from tests.sim.wrappers.scenes import GREY, RED, Slides, cloud, row_of

GREEN = (20, 200, 20)


def thinned(obs, **options):
    env = ThinCloud(Slides(obs), **options)
    result = env.reset()[0]
    assert env.observation_space.contains(result)
    return result


def count(obs, colour):
    return int((obs["rgb"] == colour).all(axis=1).sum())


def test_a_crowded_cell_counts_once():
    obs = thinned(cloud((row_of(500, spacing=1e-6, height=1), RED), (row_of(9), GREEN)), n_points=10)
    assert (count(obs, RED), count(obs, GREEN)) == (1, 9)
    assert obs["state"].tolist() == [1, 2]


def test_too_many_cells_are_thinned_all_over():
    places = thinned(cloud((row_of(400), RED)), n_points=100)["xyz"][:, 0]
    assert len(set(places)) == 100
    assert np.histogram(places, 4, (0, 8))[0].min() >= 15


def test_greys_are_dropped_and_the_rest_repeated():
    obs = thinned(cloud((row_of(50, height=1), GREY), (row_of(3), RED)), n_points=12, min_chroma=60)
    assert count(obs, RED) == 12
    assert np.unique(obs["xyz"], axis=0, return_counts=True)[1].tolist() == [4, 4, 4]


def test_a_wholly_grey_cloud_is_kept():
    obs = thinned(cloud((row_of(50), GREY)), n_points=12, min_chroma=60)
    assert len(np.unique(obs["xyz"], axis=0)) == 12


@pytest.mark.parametrize(("greens", "kept"), [(4, 4), (40, 10)])
def test_even_colours_give_a_rare_colour_its_share(greens, kept):
    obs = cloud((row_of(400, height=1), RED), (row_of(greens), GREEN))
    assert count(thinned(obs, n_points=20, even_colours=True), GREEN) == kept


def test_labels_stay_with_their_points():
    obs = cloud((row_of(30, height=1), GREEN), (row_of(30), RED))
    obs = thinned(obs | {"seg": obs["xyz"][:, 2:].round()}, n_points=20)
    assert obs["seg"][:, 0].tolist() == (obs["rgb"] == GREEN).all(axis=1).tolist()


def test_it_cannot_keep_more_than_there_are():
    with pytest.raises(InputError, match="keep 6 points of only 5"):
        thinned(cloud((row_of(5), RED)), n_points=6)


@pytest.mark.maniskill2
def test_a_state_is_refused():
    with pytest.raises(InputError, match="ThinCloud needs a point cloud"):
        make_env(dict(env_name="PickCube-v0", extra_wrappers=dict(type="ThinCloud", n_points=8)))


@pytest.mark.maniskill2
@pytest.mark.parametrize("obs_mode", ["pointcloud", "pointcloud_robot_seg"])
def test_stackcubes_points_go_to_both_cubes(obs_mode):
    thin = dict(type="ThinCloud", n_points=64, min_chroma=60)
    with closing(make_env(dict(env_name="StackCube-v0", obs_mode=obs_mode, extra_wrappers=thin))) as env:
        assert env.spec.identity["extra_wrappers"] == [thin]
        xyz, task = env.reset(0)["xyz"], env.native
        world = xyz + task.agent.robot.pose.p
        near = [np.linalg.norm(world - cube.pose.p, axis=1) < 0.035 for cube in (task.cubeA, task.cubeB)]
    assert min(each.sum() for each in near) >= 20
    assert np.any(near, axis=0).sum() >= 62
