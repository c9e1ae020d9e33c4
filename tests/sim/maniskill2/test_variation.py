"""`vary`, `point_sampling` and `critic_state`, on the real simulator."""

import numpy as np
import pytest

from pyrl.errors import InputError
from tests.sim.maniskill2.helpers import make

SMALL = dict(camera_cfgs=dict(width=48, height=48))
BLUE = dict(distractors=2, distractor_colours=[(0, 0, 1)])
EVERYTHING = dict(colours=True, light=0.4, camera_shift=0.01, camera_turn=0.03, **BLUE)


def mostly(channel, rgb):
    others = np.delete(rgb.astype(int), channel, axis=-1).max(-1)
    return rgb[..., channel] > np.maximum(2 * others, 60)


def colours(obs):
    return obs["rgb"].reshape(2, 3, -1).transpose(0, 2, 1)


@pytest.fixture(scope="module")
def plain():
    return make("rgbd", **SMALL)


@pytest.mark.parametrize(
    "vary, changes_depth",
    [
        (dict(colours=[(0, 0, 1)]), False),
        (dict(light=0.5), False),
        (dict(camera_turn=0.05), True),
        (BLUE, True),
    ],
    ids=["colours", "light", "cameras", "distractors"],
)
def test_each_key_changes_the_picture_and_not_the_physics(plain, vary, changes_depth):
    env, action = make("rgbd", vary=vary, **SMALL), np.float32([0, 0, 0.5, 0, 0, 0, 1])
    for each in (plain, env):
        each.reset(3, exact=True)
    before, after = plain.step(action).obs, env.step(action).obs
    assert (env.get_state() == plain.get_state()).all() and (after["state"] == before["state"]).all()
    assert (after["rgb"] != before["rgb"]).any() and (
        after["depth"] != before["depth"]
    ).any() == changes_depth
    assert mostly(2, colours(after)).any() == ("colours" in str(vary))
    if "colours" in vary:
        assert (mostly(2, colours(after)) == mostly(0, colours(before))).all()


def test_the_seed_decides_the_looks_whatever_came_before():
    env = make("rgbd", vary=EVERYTHING, **SMALL)
    assert env.spec.identity["vary"]["light"] == 0.4
    first, other, again = (env.reset(seed)["rgb"] for seed in (1, 2, 1))
    assert (
        (first == again).all() and (first == env.reset(1, exact=True)["rgb"]).all() and (first != other).any()
    )


@pytest.mark.slow
@pytest.mark.vulkan
def test_both_cameras_show_the_same_variation():
    embree, vulkan = (
        make("rgbd", camera_backend=name, vary=EVERYTHING, **SMALL) for name in ("embree", "vulkan")
    )
    for seed in (1, 2):
        ours, theirs = embree.reset(seed), vulkan.reset(seed)
        assert mostly(2, colours(theirs)).any()
        assert (abs(ours["rgb"].astype(int) - theirs["rgb"]) <= 8).mean() > 0.99


def test_the_first_view_shows_the_hole_and_stays_in_place_while_the_hand_moves():
    sampling = dict(first_view=96)
    env = make(
        "pointcloud_robot_seg", "PegInsertionSide-v0", n_points=128, obs_frame="ee", point_sampling=sampling
    )
    for seed in range(3):
        env.reset(seed)
        for _ in range(3):
            obs = env.step(np.full(env.spec.action.shape, 0.3)).obs
        assert obs["seg"].shape == (128, 2) and obs["seg"][:, 1].tolist() == [True] * 96 + [False] * 32
        task = env.native
        to_hole = (task.box_hole_pose.inv() * task.tcp.pose).to_transformation_matrix()
        depth, *across = np.abs(obs["xyz"][:96] @ to_hole[:3, :3].T + to_hole[:3, 3]).T
        on_a_wall = np.isclose(np.maximum(*across), task.box_hole_radius, atol=2e-4)
        # The hole is about 0.2% of the pixels that show anything.
        assert (on_a_wall & (depth < task.peg_half_size[0])).sum() >= 4
    with pytest.raises(InputError, match="first_view is 96, which leaves none of n_points=96"):
        make("pointcloud", n_points=96, point_sampling=sampling)


def test_point_sampling_gives_small_objects_their_share():
    counts = {}
    for name, sampling in {"uniform": None, "favouring": {}}.items():
        env = make("pointcloud", "StackCube-v0", n_points=128, point_sampling=sampling)
        clouds = [env.reset(seed) for seed in range(4)]
        assert all(len(np.unique(cloud["xyz"], axis=0)) == 128 for cloud in clouds)
        counts[name] = sum(mostly(channel, cloud["rgb"]).sum() for cloud in clouds for channel in (0, 1))
    assert counts["favouring"] > 3 * counts["uniform"] > 0
    with pytest.raises(InputError, match="candidates is 100, from which n_points=1200"):
        make("pointcloud", point_sampling=dict(candidates=100))


def test_wrappers_keep_which_actions_are_changes_unless_they_move_the_zero():
    shifted = dict(type="RescaleAction", min_action=0.0, max_action=1.0)
    assert make("state", extra_wrappers=dict(type="ClipAction")).spec.delta_actions == tuple(range(6))
    assert make("state", extra_wrappers=shifted).spec.delta_actions == ()


def test_the_critics_state_is_the_state_observation():
    both, state = (
        make("pointcloud", critic_state=True, relative_poses=True),
        make("state", relative_poses=True),
    )
    assert (both.reset(5)["critic_only_state"] == state.reset(5)["state"]).all()


@pytest.mark.parametrize(
    "mode, wanted", [("pd_ee_delta_pose", range(6)), ("pd_joint_pos", ()), ("pd_joint_vel", range(7))]
)
def test_the_env_says_which_actions_are_changes(mode, wanted):
    assert make("state", control_mode=mode).spec.delta_actions == tuple(wanted)
