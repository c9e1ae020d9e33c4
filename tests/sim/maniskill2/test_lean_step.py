"""The shortcuts beside the methods of ManiSkill2 that they stand in for."""

import gymnasium
import numpy as np
import pytest

from benchmarks.bare import OPTIONS, stock_env
from pyrl.sim.experts.base import find_expert
from pyrl.sim.make import make_env
from pyrl.sim.maniskill2.patches import make_task
from pyrl.sim.maniskill2.simulator import panda, registration


@pytest.mark.parametrize(
    "mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pose", "pd_ee_delta_pos", "pd_joint_delta_pos"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_actions_within_and_past_their_bounds_give_the_stock_numbers(mode, dtype):
    ours = make_env({**OPTIONS, "env_name": "PickCube-v0", "control_mode": mode}).native
    stock = stock_env(control_mode=mode)
    for env in (ours, stock):
        env.reset(seed=0, options=dict(reconfigure=True))
    for action in np.random.default_rng(0).normal(0, 0.7, (15, *stock.action_space.shape)).astype(dtype):
        step, expected = ours.step(action), stock.step(action)
        np.testing.assert_equal(step, expected)
        assert step[0].dtype == expected[0].dtype


@pytest.mark.parametrize("name", ["StackCube-v0", "PegInsertionSide-v0"])
def test_a_grasp_is_judged_as_the_stock_robot_judges_it(name):
    env = make_env({**OPTIONS, "env_name": name})
    obs, expert, verdicts = env.reset(0), find_expert(name)(env), set()
    agent = env.native.agent
    for _ in range(30):
        obs = env.step(expert.act(obs)).obs
        for actor in env.native._actors:
            for limits in ((), (1e-6, 30), (1e-6, 2), (0.03, 85), (0, 91)):
                verdict = agent.check_grasp(actor, *limits)
                assert verdict == panda.Panda.check_grasp(agent, actor, *limits)
                verdicts.add((limits, verdict))
    assert {((), True), ((), False)} <= verdicts


def test_a_robot_keeps_its_own_grasp_check_and_a_state_may_hold_plain_numbers():
    class Robot(panda.Panda):
        def check_grasp(self, actor, **_):
            return "its own"

    class Task(registration.REGISTERED_ENVS["PickCube-v0"].cls):
        SUPPORTED_ROBOTS = {"panda": Robot}

        def _get_obs_extra(self):
            return {"flag": True, "number": 0.5, "empty": {}}

    task = make_task(Task, OPTIONS, vulkan=False, check=lambda task: None)
    assert task.agent.check_grasp(task.obj) == "its own"
    assert task.get_obs()[-2:].tolist() == [1, 0.5]


def test_a_patched_class_and_changed_bounds_are_honoured(monkeypatch):
    monkeypatch.setattr(panda.Panda, "check_grasp", lambda *_, **__: "patched")
    task = make_env({**OPTIONS, "env_name": "PickCube-v0"}).native
    assert task.agent.check_grasp(task.obj) == "patched"
    arm = task.agent.controller.controllers["arm"]
    arm._action_space = gymnasium.spaces.Box(-0.01, 0.01, (6,))
    assert arm._preprocess_action(np.ones(6))[0] == pytest.approx(0.01)
