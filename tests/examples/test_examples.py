"""Each example, from outside the package, trains, resumes, evaluates and loads."""

import ast
import csv
import re
import subprocess
import sys

import h5py
import numpy as np
import pytest

import pyrl
from tests.runs import REPOSITORY, assert_same_agent, checkpoint, rows, toy_config
from tests.toys import write_reach_demos

EXAMPLES = REPOSITORY / "examples"
MOST_LINES = {"redq": 120, "chunked_bc": 150, "csv_logger": 25, "prioritized_replay": 60, "toy_backend": 60}
SMALL = {
    "train_cfg": dict(n_eval=None, n_checkpoint=None),
    "eval_cfg": dict(num=3, num_procs=2, save_traj=True, save_video=False),
    "log_cfg.tensorboard": False,
}
ON_POLICY = {
    "train_cfg.n_steps": 80,
    "agent_cfg": dict(batch_size=40, num_epoch=1, critic_warmup_epoch=0),
    "rollout_cfg": dict(num_procs=1, envs_per_proc=2),
}
OFF_POLICY = {
    "train_cfg.warm_steps": 40,
    "train_cfg.n_log": 80,
    "train_cfg.save_replay": True,
    "rollout_cfg.num_procs": 1,
    "env_cfg.horizon": 20,
}
# For each example: what makes it small, and a metric that shows that it learned.
CASES = {
    "redq": (OFF_POLICY, "redq/actor_loss"),
    "prioritized_replay": (OFF_POLICY, "sac/critic_loss"),
    "csv_logger": (ON_POLICY, "ppo/actor_loss"),
    "toy_backend": (ON_POLICY, "ppo/actor_loss"),
    "chunked_bc": ({"train_cfg.n_log": 80}, "chunked_bc/loss"),
}


def on_reach(folder, episodes=6):
    return {
        "custom_imports": dict(imports=["chunked_bc", "tests.toys"], paths=[str(EXAMPLES), str(REPOSITORY)]),
        "env_cfg": dict(_delete_=True, env_name="Reach-v9"),
        "agent_cfg.width": 64,
        "agent_cfg.demo_replay_cfg.buffer_filenames": write_reach_demos(folder / "demos.h5", episodes),
    }


@pytest.mark.parametrize("name", CASES)
def test_it_trains_resumes_evaluates_and_loads(name, tmp_path):
    config, run, (changes, learned) = EXAMPLES / f"{name}_config.py", tmp_path / "run", CASES[name]
    changes = {**SMALL, **changes, **(on_reach(tmp_path) if name == "chunked_bc" else {})}
    flags = dict(work_dir=run, seed=0, device="cpu")
    for total in (80, 160):
        unscored = {**changes, "train_cfg.total_steps": total, "eval_cfg": None}
        assert pyrl.run(config, cfg_options=unscored, auto_resume=True, **flags).step == total
    assert [row["step"] for row in rows(run) if np.isfinite(row[learned])] == [80, 160]
    assert checkpoint(run)["agent"]["updates"] == rows(run)[-1]["train/total_updates"]
    assert pyrl.run(config, cfg_options=changes, evaluation=True, **flags).evaluation["num"] == 3

    # Two workers interleaved these episodes. The loaded policy must take the same actions, one at a time.
    policy, env = pyrl.load_policy(run / "models/model_final.ckpt"), pyrl.make_env(config, changes)
    with h5py.File(run / "test/trajectory.h5") as file:
        assert len(file) == 3
        for episode in file.values():
            obs, _ = env.reset(seed=int(episode.attrs["seed"]))
            policy.reset()
            for expected in episode["actions"]:
                np.testing.assert_allclose(action := policy.act(obs[None])[0], expected, atol=1e-6)
                obs, *_ = env.step(action)
    if name == "csv_logger":
        with (run / "curve.csv").open() as file:
            curve = [(int(line["step"]), float(line["value"])) for line in csv.DictReader(file)]
        assert curve == [(row["step"], row["env/lens_mean"]) for row in rows(run)]


@pytest.mark.parametrize("name", CASES)
def test_it_is_short_and_imports_only_public_names(name):
    source = (EXAMPLES / f"{name}.py").read_text()
    assert len(source.splitlines()) <= MOST_LINES[name]
    public = set(re.findall(r"\w+", (REPOSITORY / "docs/api.md").read_text()))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pyrl"):
            assert node.module in ("pyrl.registry", "pyrl.spaces")
            assert {alias.name for alias in node.names} <= public
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "pyrl":
            assert node.attr in public & set(pyrl.__all__)


@pytest.mark.slow
def test_the_chunked_policy_learns_and_resumes_bit_for_bit(tmp_path):
    config = EXAMPLES / "chunked_bc_config.py"
    changes = {**SMALL, **on_reach(tmp_path, 200), "eval_cfg.num": 20, "eval_cfg.num_procs": 1}
    changes |= {"train_cfg.total_steps": 600, "train_cfg.n_checkpoint": 300, "agent_cfg.batch_size": 64}
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    assert pyrl.run(config, cfg_options=changes, work_dir=whole, seed=0).evaluation["success_rate"] >= 0.9

    changes["eval_cfg"] = None

    class Crash(pyrl.Hook):
        def after_checkpoint(self, step, path):
            raise OSError("the power is cut")

    with pytest.raises(pyrl.RunError, match="the power is cut"):
        pyrl.run(config, cfg_options=changes, work_dir=halves, seed=0, hooks=[Crash()])
    pyrl.run(config, cfg_options=changes, work_dir=halves, auto_resume=True)
    assert_same_agent(whole, halves)

    # A checkpoint runs no code, so a new process must be told where the class is.
    load = f"import pyrl; pyrl.load_policy({str(whole / 'models/model_final.ckpt')!r}"
    refused = subprocess.run([sys.executable, "-c", f"{load})"], capture_output=True, text=True, cwd=tmp_path)
    assert "is built by HistoryBC, which is not registered. Import the module" in refused.stderr
    subprocess.run([sys.executable, "-c", f"{load}, {str(whole / 'config.py')!r})"], check=True, cwd=tmp_path)


def test_the_csv_logger_ends_a_run_at_its_target(tmp_path):
    hook = dict(type="CsvLogger", metric="train/total_updates", stop_at=2)
    changes = {**SMALL, **ON_POLICY, "custom_hooks": [hook]}
    result = pyrl.run(EXAMPLES / "csv_logger_config.py", cfg_options=changes, work_dir=tmp_path)
    assert (result.step, result.evaluation["num"]) == (160, 3)
    assert (tmp_path / "curve.csv").read_text() == "step,value\n80,1\n160,2\n"


@pytest.mark.slow
def test_td3_solves_pendulum(tmp_path):
    changes = {"train_cfg.n_eval": None, "eval_cfg.num": 20, "eval_cfg.num_procs": 1}
    result = pyrl.run("td3/pendulum", cfg_options=changes, work_dir=tmp_path, seed=0)
    assert result.evaluation["mean_reward"] > -300


def test_the_algorithm_of_the_extending_page_learns(tmp_path):
    page = (REPOSITORY / "docs/extending.md").read_text()
    (tmp_path / "reinforce.py").write_text(re.search(r"# reinforce.py\n(.*?)```", page, re.DOTALL)[1])
    cfg = toy_config(
        {
            "train_cfg": dict(total_steps=30_000, n_steps=1000),
            "agent_cfg.actor_cfg.optim_cfg.lr": 0.02,
            "rollout_cfg.envs_per_proc": 40,
        }
    )
    cfg["agent_cfg"] = dict(
        type="Reinforce", batch_size=1000, obs_norm=True, actor_cfg=cfg["agent_cfg"]["actor_cfg"]
    )
    cfg["custom_imports"] = dict(imports=["reinforce", "tests.toys"], paths=[str(tmp_path), str(REPOSITORY)])
    pyrl.run(cfg, work_dir=tmp_path / "run", seed=0)
    returns = [row["env/rewards_mean"] for row in rows(tmp_path / "run")]
    assert np.mean(returns[-5:]) > np.mean(returns[:5]) + 5
