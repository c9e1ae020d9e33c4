"""A run reads its config and builds its networks several times, but says each thing once."""

from collections import Counter

import pytest

import pyrl
from pyrl.sim.vec import worker
from tests.launch.test_ranks import algorithm
from tests.runs import EVALUATION, toy_config
from tests.toys import write_reach_demos

IDLE = {
    "env_cfg.stack_frame": 2,
    "eval_cfg.use_log": True,
    "agent_cfg.actor_cfg.nn_cfg.norm_init_cfg": dict(type="constant_init", val=1),
    "agent_cfg.critic_cfg.nn_cfg.norm_init_cfg": dict(type="constant_init", val=1),
    "agent_cfg.demo_replay_cfg.keys_map.moves": "actions",
}


def messages(work_dir, pattern):
    (log,) = work_dir.glob(pattern)
    lines = (line for line in log.read_text().splitlines() if line[:4].isdecimal())
    return Counter(line[20:].removeprefix("[rank 1] ") for line in lines)


@pytest.mark.parametrize("gpu_ids", [[0], pytest.param([0, 1], marks=pytest.mark.slow)], ids=["one", "two"])
def test_training_and_evaluation_say_nothing_twice(tmp_path, gpu_ids):
    worker.logged_warnings.clear()
    changes = {
        **algorithm("SAC", write_reach_demos(tmp_path / "demos.h5")),
        "env_cfg.warning": "A texture is missing.",
        "train_cfg.total_steps": 28,
        "eval_cfg": {**EVALUATION, "env_cfg": dict(horizon=9)},
    }
    flags = dict(cfg_options=IDLE, work_dir=tmp_path / "run", gpu_ids=gpu_ids, device="cpu")
    pyrl.run(toy_config(changes), **flags)
    pyrl.run(toy_config(changes), evaluation=True, **flags)
    training, evaluation = (messages(tmp_path / "run", name) for name in ("*-train.log", "*-eval-test.log"))
    assert [text for log in (training, evaluation) for text, count in log.items() if count > 1] == []
    assert {text.partition(" has no effect")[0] for text in training if "no effect" in text} == IDLE.keys()
    assert "Warning: A texture is missing." in training
    assert any("actor_cfg.nn_cfg.norm_init_cfg has no effect" in text for text in evaluation)


@pytest.mark.maniskill2
def test_recording_demonstrations_does_not_name_an_ignored_key_again(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PYRL_DEMO_DIR", str(tmp_path))
    pyrl.run("ppo_dapg_state", cfg_options={"env_cfg.stack_frame": 2}, dry_run=True)
    said = capfd.readouterr().err
    assert "Training would record" in said and said.count("stack_frame has no effect") == 1
