"""Whole runs of the chunked methods, and of residual RL on top of them."""

import logging

import h5py
import numpy as np
import pytest
import torch

import pyrl
from pyrl.agents.base import Context
from pyrl.agents.build import build_algorithm
from pyrl.engine.collector import Collector
from pyrl.sim.make import make_env
from pyrl.sim.vec.setup import WorkerSetup, open_vec_env
from tests.agents.test_chunked import SMALL
from tests.runs import EVALUATION, assert_same_agent, checkpoint, parsed, rows, toy_config
from tests.toys import write_reach_demos

BASE = dict(type="ChunkedBC", obs_steps=2, action_steps=4, **SMALL["ChunkedBC"])
Q_NETWORK = dict(num_heads=2, nn_cfg=dict(mlp_spec=["obs_shape + action_shape", 32, 1]))
SAC = {
    "agent_cfg.type": "ResidualSAC",
    "agent_cfg.critic_cfg": Q_NETWORK,
    "agent_cfg.actor_cfg.head_cfg.type": "TanhGaussianHead",
    "train_cfg": dict(n_steps=2, warm_steps=20, n_log=40, save_replay=True),
    "replay_cfg": dict(type="ReplayMemory", capacity=1000),
}


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return dict(
        type="ReplayMemory", buffer_filenames=write_reach_demos(tmp_path_factory.mktemp("d") / "a.h5", 40)
    )


def offline(demos, changes=(), **keys):
    agent_cfg = dict(_delete_=True, batch_size=16, demo_replay_cfg=demos, **keys)
    train_cfg = dict(_delete_=True, total_steps=12, n_log=6, n_checkpoint=6)
    return toy_config({"agent_cfg": agent_cfg, "train_cfg": train_cfg, "rollout_cfg": None, **dict(changes)})


def residual(demos, changes=()):
    keys = dict(type="ResidualPPO", base_cfg=BASE, clone_cfg=dict(steps=200, lr=0.02), demo_replay_cfg=demos)
    cfg = toy_config({"agent_cfg": keys, "train_cfg.total_steps": 80, **dict(changes)})
    for key in ("num_epoch", "critic_warmup_epoch") * (cfg["agent_cfg"]["type"] == "ResidualSAC"):
        del cfg["agent_cfg"][key]
    return cfg


class PowerCut(pyrl.Hook):
    def after_checkpoint(self, step, path):
        raise OSError("the power is cut")


def assert_the_loaded_policy_repeats(config, run, folder, label="final"):
    """Two workers interleaved these episodes, and it plays them one at a time."""
    policy, env = pyrl.load_policy(run / f"models/model_{label}.ckpt"), pyrl.make_env(config)
    with h5py.File(run / folder / "trajectory.h5") as file:
        assert len(file) == 4
        for episode in file.values():
            obs, _ = env.reset(seed=int(episode.attrs["seed"]))
            policy.reset()
            for expected in episode["actions"]:
                np.testing.assert_array_equal(action := policy.act(obs[None])[0], expected)
                obs, *_ = env.step(action)


@pytest.mark.parametrize("kind", SMALL)
def test_it_resumes_exactly_and_its_loaded_policy_repeats_the_evaluation(kind, demos, tmp_path):
    keys = SMALL[kind] | dict(dropout=0.1) if kind == "ACT" else SMALL[kind]
    config = offline(demos, type=kind, obs_steps=2, action_steps=4, **keys)
    scored = config | {"eval_cfg": EVALUATION | dict(num_procs=2, save_traj=True)}
    pyrl.run(scored, work_dir=tmp_path / "whole", seed=0)
    assert_the_loaded_policy_repeats(config, tmp_path / "whole", "eval_12")

    # The demonstrations say all that training needs to know of the env.
    del config["env_cfg"]
    config["agent_cfg"]["demo_replay_cfg"] = demos | dict(held_out=0)
    with pytest.raises(pyrl.RunError, match="the power is cut"):
        pyrl.run(config, work_dir=tmp_path / "halves", seed=0, hooks=[PowerCut()])
    pyrl.run(config, work_dir=tmp_path / "halves", auto_resume=True)
    assert_same_agent(tmp_path / "whole", tmp_path / "halves")


def test_stack_frame_and_a_window_of_steps_set_the_history_and_the_chunk(demos, tmp_path, caplog):
    windows = demos | {"sampling_cfg": dict(type="TStepTransition", horizon=2)}
    config = offline(windows, {"env_cfg.stack_frame": 3}, type="ChunkedBC", execute_steps=2)
    with caplog.at_level(logging.INFO, "pyrl"):
        pyrl.run(config, work_dir=tmp_path)
    state = pyrl.load_policy(tmp_path / "models/model_final.ckpt").initial_state(1)
    assert (state["history"].shape, state["queue"].shape) == ((1, 3, 5), (1, 2, 2))
    assert "stack_frame has no effect" not in next(tmp_path.glob("*.log")).read_text()
    with pytest.raises(pyrl.InputError, match="stack_frame is 3, but agent_cfg.obs_steps is 2"):
        pyrl.run(config, cfg_options={"agent_cfg.obs_steps": 2}, dry_run=True)
    with pytest.raises(pyrl.InputError, match="chunks of 30 actions, but the longest episode"):
        pyrl.run(offline(demos, type="ACT"), dry_run=True)


def test_a_residual_run_scores_its_clone_first_leaves_it_frozen_and_resumes_exactly(demos, tmp_path):
    config, whole = residual(demos), tmp_path / "whole"
    pyrl.run(config | {"eval_cfg": EVALUATION | dict(num_procs=2, save_traj=True)}, work_dir=whole, seed=0)
    assert rows(whole)[0]["test/success_rate"] == 1
    assert "lowered the success rate" not in next(whole.glob("*.log")).read_text()
    assert_the_loaded_policy_repeats(config, whole, "eval_80")
    first, last = (checkpoint(whole, label)["agent"]["policy"] for label in (0, "final"))
    moved = {name.partition(".")[0] for name in first if not torch.equal(first[name], last[name])}
    assert moved == {"actor", "normalizer", "is_trained"}
    clone, obs = pyrl.load_policy(whole / "models/model_0.ckpt"), np.full((1, 5), 0.3)
    assert (clone.act(obs) == clone.base.act(obs)).all()

    with pytest.raises(pyrl.RunError, match="the power is cut"):
        pyrl.run(config, work_dir=tmp_path / "halves", seed=0, hooks=[PowerCut()])
    pyrl.run(config, work_dir=tmp_path / "halves", auto_resume=True)
    assert_same_agent(whole, tmp_path / "halves")

    # One clone serves other algorithms, and other networks of its own.
    wider = {"agent_cfg.critic_cfg.nn_cfg.mlp_spec": ["obs_shape", 7, 1]}
    for name, changes in {"sac": SAC | {"train_cfg.total_steps": 22}, "wider": wider}.items():
        other = residual(demos, changes | {"agent_cfg.residual_scale": 0.5})
        pyrl.run(other, work_dir=tmp_path / name, resume_from=whole / "models/model_0.ckpt")
        assert "was trained with agent_cfg" not in next((tmp_path / name).glob("*.log")).read_text()
        policy = pyrl.load_policy(tmp_path / name / "models/model_final.ckpt")
        clone.reset()
        assert policy.reach.tolist() == [0.5, 0.5] and (policy.base.act(obs) == clone.act(obs)).all()


def test_a_run_that_ruins_its_clone_says_so_and_names_the_checkpoint_to_use(demos, tmp_path):
    reckless = {"agent_cfg.residual_scale": 2, "agent_cfg.actor_cfg.optim_cfg.lr": 1.0}
    config = residual(demos, SAC | reckless | {"eval_cfg": EVALUATION | dict(num=30, num_procs=1)})
    result = pyrl.run(config, work_dir=tmp_path, seed=0)
    log = next(tmp_path.glob("*.log")).read_text()
    before, after = rows(tmp_path)[0]["test/success_rate"], result.evaluation["success_rate"]
    assert f"lowered the success rate from {before:.2f} to {after:.2f}, so use" in log
    assert checkpoint(tmp_path, "best")["agent"]["policy"]["is_trained"] == 0


def test_a_base_that_is_still_being_cloned_starts_no_other_agent(demos):
    spec = make_env(dict(env_name="Reach-v9")).spec
    configs = (parsed(residual(demos, changes), spec=spec) for changes in ({}, SAC))
    ppo, sac = (build_algorithm(c.algorithm, c.agent, Context(spec, has_demos=True)) for c in configs)
    ppo.load_state_dict(ppo.state_dict())
    assert ppo.cloning.steps_left == 200
    with pytest.raises(pyrl.InputError, match="middle of cloning.*--auto-resume"):
        sac.load_state_dict(ppo.state_dict())


def test_residual_sac_takes_its_base_from_a_checkpoint_and_ramps_its_exploration_up(demos, tmp_path):
    config = residual(demos, SAC | {"agent_cfg.clone_cfg": None, "agent_cfg.demo_replay_cfg": None})
    with pytest.raises(pyrl.InputError, match="ResidualSAC has no base policy.*--resume-from"):
        pyrl.run(config, dry_run=True)
    pyrl.run(offline(demos, {"env_cfg": None}, **BASE), work_dir=tmp_path / "base")
    source = tmp_path / "base/models/model_final.ckpt"
    pyrl.run(config, work_dir=tmp_path / "run", resume_from=source, cfg_options={"agent_cfg.explore_ramp": 1})
    log = next((tmp_path / "run").glob("*.log")).read_text()
    assert "was trained with agent_cfg" not in log
    base = pyrl.load_policy(tmp_path / "run/models/model_final.ckpt").base
    torch.testing.assert_close(base.state_dict(), pyrl.load_policy(source).state_dict(), rtol=0, atol=0)
    assert [row["residual/chance"] for row in rows(tmp_path / "run")] == pytest.approx([31 / 80, 61 / 80])


def test_a_loss_that_the_base_lacks_is_refused(demos):
    with pytest.raises(pyrl.InputError, match="agent_cfg.clone_cfg.loss_type is 'nll'"):
        pyrl.run(residual(demos, {"agent_cfg.clone_cfg.loss_type": "nll"}), dry_run=True)


def test_the_residual_learns_from_what_the_base_saw_and_stays_within_its_bound(demos):
    spec = make_env(dict(env_name="Reach-v9")).spec
    config = parsed(residual(demos, {"agent_cfg.actor_cfg.head_cfg.init_log_std": 1}), spec=spec)
    agent = build_algorithm(config.algorithm, config.agent, Context(spec))
    setup = WorkerSetup(config.setup.env_cfg, pyrl.config.load.custom_imports(config.written))
    vec_env = open_vec_env(setup, 2, "cpu", {})
    try:
        collector = Collector(vec_env, torch.device("cpu"), agent.policy.initial_state)
        collector.reset(0)
        rollout, _ = collector.collect(61, agent.collect_actions)
    finally:
        vec_env.close()
    learned = agent.translate(rollout)
    # The features of an untrained base are the state itself, in the last observations too.
    assert len(learned.obs["state"]) > 63 and torch.equal(learned.obs["state"][:, :5], rollout.obs["state"])
    base_actions = learned.obs["state"][:61, 5:]
    torch.testing.assert_close(rollout.actions, (base_actions + 0.1 * learned.actions).clamp(-1, 1))
    assert learned.actions.abs().max() == 1
