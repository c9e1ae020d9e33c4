"""Tasks of OpenAI's gym, in its last interface and in the one before, through shimmy."""

import importlib

import numpy as np
import pytest

import pyrl
from pyrl.errors import InputError
from pyrl.sim.make import make_env
from tests.runs import REPOSITORY

pytestmark = pytest.mark.old_gym


@pytest.fixture
def walk():
    importlib.import_module("tests.old_gym_tasks")
    return lambda **keys: make_env(dict(env_name="Walk-v9", **keys))


def test_the_prefix_chooses_gyms_own_task():
    import gym

    ours = make_env(dict(env_name="gym:Pendulum-v1", g=3.0))
    theirs = gym.make("Pendulum-v1", g=3.0, disable_env_checker=True)
    assert (ours.spec.horizon, ours.spec.action_high) == (200, (2,))
    assert isinstance(ours.native.gym_env, gym.Env)
    np.testing.assert_array_equal(ours.reset(4)["state"], theirs.reset(seed=4)[0])
    action = np.array([1.5], np.float32)
    np.testing.assert_array_equal(ours.step(action).obs["state"], theirs.step(action)[0])
    with pytest.raises(InputError, match="gym has no task 'Pendulun-v1'. Did you mean 'Pendulum-v1'"):
        make_env(dict(env_name="gym:Pendulun-v1"))


@pytest.mark.parametrize(
    ("keys", "action", "steps", "terminated"),
    [({}, 1, 4, True), (dict(stride=0.5), 1, 2, True), ({}, 0, 6, False), (dict(horizon=9), 0, 9, False)],
)
def test_done_is_told_from_the_time_limit(walk, keys, action, steps, terminated):
    env = walk(**keys)
    env.reset(0)
    *earlier, last = (env.step(np.array(action)) for _ in range(steps))
    assert not any(step.terminated or step.truncated for step in earlier)
    assert (last.terminated, last.truncated, last.info["success"]) == (terminated, not terminated, terminated)


def test_an_old_task_is_seeded_and_is_drawn_only_on_request(walk):
    env = walk()
    assert env.reset(1)["state"] == env.reset(1)["state"] != env.reset(2)["state"]
    env.step(np.array(1))
    assert (env.render(16) == 7).all() and env.native.frames == 1


def test_ppo_learns_an_old_task(tmp_path):
    changes = {
        "custom_imports": dict(imports=["tests.old_gym_tasks"], paths=[str(REPOSITORY)]),
        "env_cfg.env_name": "Walk-v9",
        "train_cfg": dict(total_steps=2048, n_steps=512),
        "rollout_cfg.num_procs": 1,
        "eval_cfg.num": 5,
        "eval_cfg.num_procs": 1,
    }
    result = pyrl.run("gymnasium/ppo_cartpole", seed=0, work_dir=str(tmp_path), cfg_options=changes)
    assert result.evaluation["success_rate"] == 1
