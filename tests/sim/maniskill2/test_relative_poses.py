import numpy as np
import pytest

from pyrl.errors import InputError
from pyrl.sim.make import make_env
from pyrl.sim.observations import relative_poses

QUARTER_TURN = [np.sqrt(0.5), 0, 0, np.sqrt(0.5)]


def test_poses_are_given_as_the_hand_sees_them():
    extra = {
        "tcp_pose": np.array([1, 0, 0, *QUARTER_TURN]),
        "obj_pose": np.array([1, 0.02, 0, *QUARTER_TURN]),
        "goal_pos": np.array([0, 0.02, 0]),
        "tcp_to_goal_pos": np.zeros(3),
        "size": np.ones(3),
    }
    parts = relative_poses(extra)
    assert list(parts) == ["up_in_hand", "obj_pose_in_hand", "goal_pos_in_hand", "obj_pose_to_goal_pos"]
    expected = [0.02, 0, 0, np.tanh(1), 0, 0, 1, 0, 0, 1, 0, 0]
    np.testing.assert_allclose(parts["obj_pose_in_hand"], expected, atol=1e-9)
    pair = parts["obj_pose_to_goal_pos"]
    np.testing.assert_allclose([pair[:3], pair[12:15]], [[0, 1, 0], [-1, 0, 0]], atol=1e-9)


@pytest.mark.maniskill2
def test_they_follow_the_whole_state_under_their_own_names():
    cfg = dict(env_name="PegInsertionSide-v0", obs_mode="state")
    plain, longer = make_env(cfg), make_env(cfg | dict(relative_poses=True))
    start, _ = longer.spec.state_names["relative/peg_pose_in_hand"]
    state = longer.reset(3)["state"]
    np.testing.assert_array_equal(state[:50], plain.reset(3)["state"])
    in_hand = longer.native.tcp.pose.inv() * longer.native.peg.pose
    np.testing.assert_allclose(state[start : start + 3], in_hand.p, atol=1e-5)
    with pytest.raises(InputError, match="needs obs_mode 'state'"):
        make_env(cfg | dict(relative_poses=True, obs_mode="pointcloud", camera_backend="embree"))


def test_other_simulators_refuse_them():
    with pytest.raises(InputError, match="is for ManiSkill2 tasks"):
        make_env(dict(env_name="Pendulum-v1", relative_poses=True))
