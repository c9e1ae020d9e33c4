from contextlib import closing

import numpy as np
import pytest

from pyrl.config.load import load_config
from pyrl.errors import InputError
from pyrl.sim.experts.base import find_expert
from pyrl.sim.make import make_env
from pyrl.sim.wrappers.clouds import RememberPoints
from tests.sim.wrappers.scenes import GREY, RED, Slides, cloud, row_of

SHADED_RED = (100, 10, 10)
HIDDEN = cloud((row_of(8, height=2), GREY))


def places(obs):
    return np.unique(obs["xyz"][8:].round(5), axis=0)


def test_hidden_points_stay_where_they_are_while_the_hand_moves():
    quarter_turn_and_up = [[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0.5], [0, 0, 0, 1]]
    first = cloud((np.float32([[1, 0, 0]]), RED), (row_of(7), GREY))
    env = RememberPoints(Slides(first, HIDDEN | {"to_frames": np.float32([quarter_turn_and_up])}), RED, 4)
    env.reset()
    obs = env.step(0)[0]
    assert env.observation_space.contains(obs)
    assert obs["xyz"][8:].tolist() == [[0, -1, -0.5]] * 4
    assert obs["rgb"].tolist() == [list(GREY)] * 8 + [list(RED)] * 4


def test_sightings_add_up_and_a_shaded_face_keeps_its_share():
    first = cloud((row_of(2, height=1), SHADED_RED), (row_of(6), GREY))
    env = RememberPoints(Slides(first, cloud((row_of(8), RED))), RED, 5)
    env.reset()
    assert sorted(places(env.step(0)[0])[:, 2].round()) == [0, 0, 0, 1, 1]


def test_a_reset_forgets():
    env = RememberPoints(Slides(cloud((row_of(8), RED)), HIDDEN), RED, 4)
    env.reset()
    assert (env.reset()[0]["rgb"] == GREY).all()


@pytest.mark.parametrize(("colour", "warnings"), [(RED, 0), (RED[::-1], 1)])
def test_a_colour_that_is_never_seen_gets_one_warning(colour, warnings, caplog):
    env = RememberPoints(Slides(cloud((row_of(8), RED)), *[HIDDEN] * 90), colour, 4)
    for _ in range(90):
        env.reset()
    assert caplog.text.count("has seen no point of colour") == warnings


@pytest.mark.parametrize("colour", [(0, 0, 0), (1, 2)])
def test_a_colour_without_a_hue_is_refused(colour):
    with pytest.raises(InputError, match="red, green and blue"):
        RememberPoints(Slides(HIDDEN), colour, 4)


@pytest.mark.maniskill2
def test_the_peg_config_still_shows_the_holes_floor_when_the_peg_is_in_it():
    with closing(make_env(load_config("few_demos/peg_pointcloud")["env_cfg"])) as env:
        obs, task = env.reset(0), env.native
        expert = find_expert("PegInsertionSide-v0")(env)
        while not task.evaluate()["success"]:
            obs, _, _, out_of_time, _ = env.step(expert.act(obs))
            assert not out_of_time
        to_hole = (task.box_hole_pose.inv() * task.tcp.pose).to_transformation_matrix()
        _, across, height = (obs["xyz"] @ to_hole[:3, :3].T + to_hole[:3, 3]).T
        floor = across[(abs(height + task.box_hole_radius) < 1e-4) & (abs(across) < task.box_hole_radius)]
    assert len(floor) >= 15
    assert abs(floor.min() + floor.max()) / 2 < 0.003
