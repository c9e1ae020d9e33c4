"""A list of tasks in `env_name`."""

import numpy as np
import pytest

import pyrl
from pyrl.sim.make import make_env
from tests.runs import EVALUATION, rows, toy_config
from tests.toys import write_reach_demos

TASKS = ["Reach-v9", "MirroredReach-v9"]


def config(files, changes=()):
    demos = dict(type="ReplayMemory", buffer_filenames=files)
    agent_cfg = dict(
        type="ChunkedBC", action_steps=2, hidden_sizes=[64, 64], optim_cfg=dict(type="Adam", lr=0.01)
    )
    return toy_config(
        {
            "env_cfg.env_name": TASKS,
            "agent_cfg": dict(_delete_=True, demo_replay_cfg=demos, **agent_cfg),
            "train_cfg": dict(_delete_=True, total_steps=400, n_log=400),
            "rollout_cfg": None,
            "eval_cfg": EVALUATION | dict(num=20),
            **dict(changes),
        }
    )


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path / "cache"))
    return [write_reach_demos(tmp_path / f"{name}.h5", 100, env_name=name) for name in TASKS]


def test_one_policy_solves_two_tasks_that_only_their_id_tells_apart(files, tmp_path):
    summary = pyrl.run(config(files[::-1]), work_dir=tmp_path / "run", seed=0).evaluation
    assert {task: own["num"] for task, own in summary["tasks"].items()} == dict.fromkeys(TASKS, 10)
    for task in TASKS:
        assert (
            rows(tmp_path / "run")[-1][f"test/{task}/success_rate"]
            == summary["tasks"][task]["success_rate"]
            >= 0.9
        )


def test_a_task_without_demonstrations_and_a_file_of_another_task_are_refused(files, tmp_path):
    with pytest.raises(pyrl.InputError, match="no demonstrations of MirroredReach-v9"):
        pyrl.run(config(files[:1]), dry_run=True)
    other = write_reach_demos(tmp_path / "other.h5", env_name="WiderReach-v9")
    with pytest.raises(pyrl.InputError, match="other.h5 is of WiderReach-v9, but env_cfg.env_name lists"):
        pyrl.run(config([*files, other]), dry_run=True)


@pytest.mark.parametrize(
    "tasks, message",
    [
        (
            ["Reach-v9", "WiderReach-v9"],
            r"differ in shape: state \(5,\) and \(6,\). Set env_cfg.pad_tasks=True",
        ),
        (["Reach-v9", "Pendulum-v1"], "Reach-v9 and Pendulum-v1, whose actions differ"),
        (["Reach-v9", "Reach-v9"], "lists Reach-v9 twice"),
        (["Reach-v9", "Raech-v9"], "Did you mean 'Reach-v9'"),
        ([], "env_name is"),
    ],
)
def test_tasks_that_do_not_go_together_are_refused(tasks, message):
    with pytest.raises(pyrl.InputError, match=message):
        assert make_env(dict(env_name=tasks)).spec


def test_a_shorter_state_is_padded_before_the_id():
    env = make_env(dict(env_name=["Reach-v9", "WiderReach-v9"], pad_tasks=True))
    for seed, name, tail in [(4, "Reach-v9", [0, 1, 0]), (7, "WiderReach-v9", [0, 1])]:
        alone = make_env(dict(env_name=name)).reset(seed)["state"]
        assert (env.reset(seed)["state"] == np.append(alone, tail)).all()
