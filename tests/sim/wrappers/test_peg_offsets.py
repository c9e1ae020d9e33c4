"""PegOffsets against the poses that SAPIEN itself computes."""

import numpy as np
import pytest

from pyrl.errors import InputError
from pyrl.sim.make import make_env

pytestmark = pytest.mark.maniskill2
WRAPPED = {"obs_mode": "state", "extra_wrappers": {"type": "PegOffsets"}}


def test_the_offsets_are_the_simulators_relative_poses():
    env = make_env({"env_name": "PegInsertionSide-v0", **WRAPPED})
    state, task = env.reset(3)["state"], env.native
    offsets = state[50:71].reshape(7, 3)
    head_in_hole = (task.box_hole_pose.inv() * task.peg_head_pose).p
    np.testing.assert_allclose(offsets[0], (task.tcp.pose.inv() * task.peg.pose).p, atol=1e-5)
    np.testing.assert_allclose(offsets[5], head_in_hole + [task.peg_half_size[0], 0, 0], atol=1e-5)
    assert np.linalg.norm(offsets[3]) == pytest.approx(np.linalg.norm(offsets[5]), abs=1e-5)
    assert state.shape == env.spec.obs["state"].shape


def test_another_task_is_refused():
    with pytest.raises(InputError, match="PegOffsets needs"):
        make_env({"env_name": "PickCube-v0", **WRAPPED})
