"""Each kind of agent learns the toy task through `pyrl.run`, one from outside the package too."""

import copy

import numpy as np
import pytest
import torch

import pyrl
from pyrl.registry import AGENTS
from tests.agents.helpers import mlp
from tests.runs import EVALUATION, checkpoint, rows, toy_config
from tests.toys import write_reach_demos

SCORED = {"eval_cfg": {**EVALUATION, "num": 20}}
ADAM = dict(type="Adam", lr=5e-3)
Q = dict(type="ContinuousCritic", nn_cfg=mlp("obs_shape + action_shape", 32, 32, 1), optim_cfg=ADAM)
SAC = {
    "agent_cfg": dict(
        _delete_=True,
        type="SAC",
        batch_size=64,
        gamma=0.7,
        alpha=0.02,
        update_coeff=0.05,
        ignore_dones=False,
        actor_cfg=dict(
            type="ContinuousActor",
            head_cfg=dict(type="TanhGaussianHead"),
            nn_cfg=mlp("obs_shape", 32, "action_shape * 2"),
            optim_cfg=ADAM,
        ),
        critic_cfg=Q | dict(num_heads=2),
    ),
    "train_cfg": dict(total_steps=1600, warm_steps=400, n_steps=16, n_updates=6),
    "replay_cfg": dict(type="ReplayMemory", capacity=2000),
    "rollout_cfg.envs_per_proc": 8,
}


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    path = write_reach_demos(tmp_path_factory.mktemp("demos") / "reach.h5", episodes=60)
    return {"agent_cfg.demo_replay_cfg": dict(type="ReplayMemory", buffer_filenames=path)}


@pytest.mark.slow
def test_sac_learns(tmp_path):
    assert pyrl.run(toy_config(SAC | SCORED), work_dir=tmp_path, seed=0).evaluation["success_rate"] >= 0.8


@pytest.mark.slow
def test_gail_learns_from_the_discriminators_reward_alone(tmp_path):
    # In episodes of one step, only the action can tell the expert from the policy.
    path = write_reach_demos(tmp_path / "first_steps.h5", episodes=200, horizon=1)
    changes = copy.deepcopy(SAC) | {"env_cfg.horizon": 1}
    changes["agent_cfg"] |= dict(
        type="GAIL",
        env_reward_proportion=0,
        gamma=0,
        alpha=0.1,
        discriminator_cfg=Q | dict(optim_cfg=dict(type="Adam", lr=1e-3)),
        discriminator_batch_size=64,
        demo_replay_cfg=dict(type="ReplayMemory", buffer_filenames=path, allow_failed=True),
    )
    result = pyrl.run(toy_config(changes), work_dir=tmp_path / "run", seed=0)
    states = np.random.default_rng(0).uniform(-1, 1, (200, 5)) * [1, 1, 1, 1, 0]
    actions = pyrl.load_policy(result.work_dir / "models/model_final.ckpt").act(states)
    # Standing still would be off by 0.88.
    assert np.abs(actions - np.clip(4 * (states[:, 2:4] - states[:, :2]), -1, 1)).mean() < 0.4


@AGENTS.register_module(force=True)
class RewardWeighted(pyrl.Algorithm):
    """Reward-weighted regression, on nothing but the base class and torch."""

    class Config(pyrl.Algorithm.Config):
        actor_cfg: dict
        epochs: int

    runner = "on_policy"

    def __init__(self, cfg, context):
        super().__init__(cfg, context)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.02)

    def update(self, rollout, demos, progress):
        state = rollout.obs["state"][: len(rollout)]
        gain = rollout.rewards + (state[:, 2:4] - state[:, :2]).norm(dim=1)
        for _ in range(self.cfg.epochs):
            errors = (self.policy({"state": state}) - rollout.actions).square().sum(1)
            loss = ((20 * gain).softmax(0) * errors).sum()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return {"own/loss": loss.detach()}

    def extra_state(self):
        return {"optimizer": self.optimizer.state_dict()}

    def load_extra_state(self, state):
        self.optimizer.load_state_dict(state["optimizer"])


def test_an_agent_from_outside_learns_logs_and_resumes(tmp_path):
    actor_cfg = toy_config()["agent_cfg"]["actor_cfg"]
    agent_cfg = dict(_delete_=True, type="RewardWeighted", actor_cfg=actor_cfg, epochs=20)
    changes = {"agent_cfg": agent_cfg, "rollout_cfg.envs_per_proc": 8, "train_cfg.n_steps": 400}
    pyrl.run(toy_config(changes | {"train_cfg.total_steps": 800}), work_dir=tmp_path, seed=0)
    longer = toy_config(changes | SCORED | {"train_cfg.total_steps": 1600})
    assert pyrl.run(longer, work_dir=tmp_path, auto_resume=True).evaluation["success_rate"] >= 0.8
    assert [row["step"] for row in rows(tmp_path) if "own/loss" in row] == [400, 800, 1200, 1600]
    assert {int(entry["step"]) for entry in checkpoint(tmp_path)["agent"]["optimizer"]["state"].values()} == {
        80
    }


def test_ppo_with_obs_norm_goes_on_from_a_clone_without_it(tmp_path, demos):
    actor_cfg = toy_config()["agent_cfg"]["actor_cfg"]
    cloning = {
        "agent_cfg": dict(_delete_=True, type="BC", actor_cfg=actor_cfg),
        "train_cfg": dict(_delete_=True, total_steps=300, n_steps=0, n_updates=300),
        "rollout_cfg": None,
    }
    pyrl.run(toy_config(cloning | demos), work_dir=tmp_path / "bc", seed=0)
    cfg = toy_config(
        SCORED | {"agent_cfg.actor_cfg": dict(head_cfg=dict(init_log_std=0), optim_cfg=dict(lr=1e-5))}
    )
    result = pyrl.run(
        cfg, work_dir=tmp_path / "ppo", seed=0, resume_from=tmp_path / "bc/models/model_final.ckpt"
    )
    log = next(result.work_dir.glob("*.log")).read_text()
    assert result.evaluation["success_rate"] >= 0.8
    assert log.count("trained without agent_cfg.obs_norm") == log.count("init_log_std has no effect") == 1
