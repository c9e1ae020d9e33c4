"""The scripted experts solve their tasks, in each common controller."""

import pytest

from pyrl.data.buffer_config import Recording
from pyrl.demos.record import record_episode
from pyrl.errors import InputError
from pyrl.sim.experts.base import find_expert
from pyrl.sim.make import make_env

CONTROL_MODES = (
    *("pd_ee_delta_pos", "pd_ee_target_delta_pose", "pd_ee_target_delta_pos"),
    *("pd_joint_pos", "pd_joint_delta_pos", "pd_joint_target_delta_pos", "pd_joint_vel"),
)


def successes(task, seeds, control_mode="pd_ee_delta_pose"):
    env = make_env(dict(env_name=task, obs_mode="state", control_mode=control_mode, reward_mode="sparse"))
    assert env.spec
    return sum(record_episode(env, Recording(num=1, seed=seed)) is not None for seed in seeds)


@pytest.mark.maniskill2
@pytest.mark.parametrize("task", ["PickCube-v0", "LiftCube-v0", "StackCube-v0", "PegInsertionSide-v0"])
def test_each_expert_solves_its_task(task):
    assert successes(task, [0]) == 1


@pytest.mark.maniskill2
@pytest.mark.parametrize("control_mode", CONTROL_MODES)
def test_each_controller_can_be_recorded(control_mode):
    assert successes("PickCube-v0", [0], control_mode) == 1


@pytest.mark.slow
@pytest.mark.maniskill2
@pytest.mark.parametrize("task", ["StackCube-v0", "PegInsertionSide-v0"])
def test_nine_in_ten_episodes_succeed(task):
    assert successes(task, range(1, 11)) >= 9


def test_a_task_with_no_expert_is_told_which_have_one():
    with pytest.raises(InputError, match="'PlugCharger-v0'; there is one for .*StackCube-v0"):
        find_expert("PlugCharger-v0")
