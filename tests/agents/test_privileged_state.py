"""What may read the simulator's state: a critic and a teacher, and never the policy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import pyrl
from pyrl.spaces import CRITIC_STATE, ArraySpec
from tests.agents import test_chunked
from tests.agents.helpers import CLOUD_SPEC, STATE_SPEC, agent_cfg, build_agent, iterate, mlp, random_obs
from tests.runs import EVALUATION, toy_config
from tests.toys import write_reach_demos

EXTRA = {CRITIC_STATE: ArraySpec((4,), "float32")}


@pytest.mark.parametrize("plain", [STATE_SPEC, CLOUD_SPEC], ids=["state", "cloud"])
@pytest.mark.parametrize("kind", ["PPO", "SAC"])
def test_the_value_depends_on_the_critics_state_and_the_action_does_not(kind, plain):
    spec, actions = replace(plain, obs=plain.obs | EXTRA), [torch.zeros(5, 2)] * (kind == "SAC")
    cfg = agent_cfg(kind, spec, shared_backbone=False, obs_norm=True)
    columns = [CRITIC_STATE, *["action"] * len(actions)]
    cfg["critic_cfg"]["nn_cfg"] = mlp(f"critic_state_shape + {2 * len(actions)}", 16, 1, columns=columns)
    agent = build_agent(cfg, spec)
    iterate(agent, 0, None)
    obs = random_obs(spec, 5, torch.Generator())
    other = obs | {CRITIC_STATE: obs[CRITIC_STATE] + 1}
    assert torch.equal(agent.policy(obs), agent.policy(other)) and CRITIC_STATE not in agent.policy.inputs
    assert (agent.critic(obs, *actions) != agent.critic(other, *actions)).all()
    deployed = agent.policy.act({key: obs[key].numpy() for key in plain.obs})
    assert (deployed == agent.policy(obs).detach().numpy()).all()


def test_a_chunked_policy_cannot_be_made_to_read_it():
    assert list(test_chunked.make("ChunkedBC", test_chunked.STATE | EXTRA).policy.inputs) == ["state"]
    with pytest.raises(pyrl.InputError, match=f"names '{CRITIC_STATE}', which is not observed"):
        test_chunked.make("ChunkedBC", test_chunked.STATE | EXTRA, obs_keys=[CRITIC_STATE])


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    demos = dict(type="ReplayMemory", buffer_filenames=write_reach_demos(folder / "demos.h5", 200))
    agent = dict(type="ChunkedBC", action_steps=2, hidden_sizes=[64], optim_cfg=dict(type="Adam", lr=0.02))
    config = dict(agent_cfg=agent | {"demo_replay_cfg": demos}, train_cfg=dict(total_steps=300, n_log=300))
    pyrl.run(config | {"log_cfg": dict(tensorboard=False)}, work_dir=folder / "run", seed=0)
    return str(folder / "run/models/model_final.ckpt")


def student(teacher, changes=()):
    actor_cfg = toy_config()["agent_cfg"]["actor_cfg"] | {"optim_cfg": dict(type="Adam", lr=0.01)}
    keys = {
        "env_cfg.extra_wrappers": dict(type="HideTheState"),
        "agent_cfg": dict(_delete_=True, type="DAgger", teacher=teacher, actor_cfg=actor_cfg, batch_size=64),
        "train_cfg": dict(
            total_steps=400, warm_steps=0, n_steps=20, n_updates=15, n_log=200, save_replay=True
        ),
        "replay_cfg": dict(type="ReplayMemory", capacity=1000),
    }
    return toy_config(keys | dict(changes))


def test_a_student_that_sees_only_the_offset_learns_from_a_teacher_that_reads_the_state(teacher, tmp_path):
    result = pyrl.run(student(teacher, {"eval_cfg": EVALUATION | dict(num=20)}), work_dir=tmp_path, seed=0)
    assert result.evaluation["success_rate"] >= 0.9
    assert pyrl.load_policy(tmp_path / "models/model_final.ckpt").act({"offset": np.ones((1, 2))}).min() > 0.5


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"env_cfg.env_name": "MirroredReach-v9"}, "teacher was trained with env_name='Reach-v9'"),
        ({"agent_cfg.teacher": "absent.ckpt"}, "agent_cfg.teacher: .*absent.ckpt"),
    ],
)
def test_a_wrong_teacher_is_refused_before_the_run(teacher, changes, message):
    with pytest.raises(pyrl.InputError, match=message):
        pyrl.run(student(teacher, changes), dry_run=True)
