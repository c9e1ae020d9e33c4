"""The shipped Gymnasium configs learn."""

import pytest

import pyrl
from tests.runs import REPOSITORY

ONE_PROCESS = {"rollout_cfg.num_procs": 1, "rollout_cfg.envs_per_proc": 8, "eval_cfg.num_procs": 1}


def test_ppo_learns_a_dict_of_actions_with_far_and_one_sided_bounds(tmp_path):
    changes = {
        "custom_imports": dict(imports=["tests.gymnasium_tasks"], paths=[str(REPOSITORY)]),
        "env_cfg": dict(env_name="Thermostat-v9"),
        "train_cfg": dict(total_steps=4096, n_steps=256),
        "agent_cfg.actor_cfg.optim_cfg.lr": 3e-3,
        "eval_cfg.save_video": False,
    }
    result = pyrl.run(
        "_base_/ppo_gymnasium", seed=0, work_dir=str(tmp_path), cfg_options=ONE_PROCESS | changes
    )
    # An untrained policy gets -1.25, and the best that ignores the observation -0.5.
    assert result.evaluation["mean_reward"] > -0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "solved"),
    [("ppo_cartpole", 475), pytest.param("ppo_inverted_pendulum", 950, marks=pytest.mark.mujoco)],
)
def test_a_shipped_config_solves_its_task(tmp_path, config, solved):
    result = pyrl.run(f"gymnasium/{config}", seed=0, work_dir=str(tmp_path), cfg_options={"eval_cfg.num": 10})
    assert result.evaluation["mean_reward"] >= solved
