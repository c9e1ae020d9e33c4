"""A user's algorithm or policy in real runs. One that is wrong is named, with the cause."""

import pytest
import torch
from torch import nn

import pyrl
from pyrl.registry import AGENTS, BUFFERS
from tests.runs import EVALUATION, checkpoint, rows, toy_config


class Counting(pyrl.Policy):
    """Acts with a tenth of the steps that its episode has had, which the env reports too."""

    def __init__(self, spec):
        super().__init__(spec)
        self.scale = nn.Parameter(torch.ones(()))

    def initial_state(self, num_envs):
        return {"steps": torch.zeros(num_envs, 1)}

    def step(self, obs, state, deterministic):
        return state["steps"].expand(-1, 2) / 10, {"steps": state["steps"] + 1}


class Base(pyrl.Algorithm):
    class Config(pyrl.Algorithm.Config):
        spare: int = 0

    runner = "on_policy"
    policy_class = Counting

    @classmethod
    def build_policy(cls, cfg, spec):
        return cls.policy_class(spec)

    def __init__(self, cfg, context):
        super().__init__(cfg, context)
        self.optimizer = self.add_optimizer("policy", self.policy, dict(type="SGD", lr=0.1))

    def update(self, rollout, demos, progress):
        error = (rollout.actions[:, 0] - rollout.obs["state"][: len(rollout), 4]).abs().max()
        return self.optimize(self.optimizer, self.loss, rollout.actions) | {"count_error": error}

    def loss(self, actions):
        return self.policy.scale.square(), {}


def run(algorithm, folder, changes=(), **flags):
    AGENTS.register_module(module=algorithm, force=True)
    agent_cfg = dict(_delete_=True, type=algorithm.__name__, batch_size=20)
    return pyrl.run(toy_config({"agent_cfg": agent_cfg, **dict(changes)}), work_dir=folder / "run", **flags)


def test_a_policys_state_follows_each_envs_episodes_while_it_collects(tmp_path):
    run(
        Base,
        tmp_path,
        {"eval_cfg": EVALUATION, "rollout_cfg.num_procs": 2, "rollout_cfg.reset_each_iteration": False},
    )
    assert [row["count_error"] for row in rows(tmp_path / "run")] == pytest.approx([0, 0, 0], abs=1e-6)
    assert rows(tmp_path / "run")[-1]["train/total_episodes"] >= 8
    policy = pyrl.load_policy(tmp_path / "run/models/model_final.ckpt")
    assert policy.scale.item() == pytest.approx(0.8**3)


class NoUpdate(pyrl.Algorithm):
    runner = "on_policy"


class NoRunner(pyrl.Algorithm):
    def update(self, data, demos, progress):
        return {}


class NoPolicy(NoRunner):
    runner = "on_policy"


class NoSuperCall(Base):
    def __init__(self, cfg, context):
        pass


class BrokenConstructor(Base):
    def __init__(self, cfg, context):
        super().__init__(cfg, context)
        self.gamma = cfg.gamma


class UpdateWithoutArguments(Base):
    def update(self, batch):
        return {}


class Stepless(pyrl.Policy):
    pass


class Narrow(Counting):
    def step(self, obs, state, deterministic):
        return state["steps"], state


class Misfit(Counting):
    def step(self, obs, state, deterministic):
        return obs["state"] @ torch.ones(3, 2), state


class ExploresBarely(Base):
    def explore(self, obs, state):
        return super().explore(obs, state)[0]


class ExploresWidely(Base):
    def explore(self, obs, state):
        return torch.zeros(len(obs["state"]), 3), state, {}


class ExploresWithAMean(Base):
    def explore(self, obs, state):
        return *self.policy.step(obs, state, False), {"value": obs["state"].mean()}


class ListOfCritics(Base):
    def __init__(self, cfg, context):
        super().__init__(cfg, context)
        self.critics = [nn.Linear(1, 1)]
        self.add_optimizer("critic", self.critics[0], dict(type="SGD", lr=0.1))


class ListOfTargets(Base):
    def __init__(self, cfg, context):
        super().__init__(cfg, context)
        self.targets = [self.make_target(self.policy)]


class BareParameters(Base):
    def __init__(self, cfg, context):
        super().__init__(cfg, context)
        self.add_optimizer("alpha", [nn.Parameter(torch.ones(1))], dict(type="SGD", lr=0.1))


class OnlySaves(Base):
    def extra_state(self):
        return {"updates": 12345}


class TakesOurKey(OnlySaves):
    def load_extra_state(self, state):
        pass


class NeedsDemos(Base):
    needs_demos = True


@BUFFERS.register_module()
class OwnReplay(pyrl.ReplayBuffer):
    pass


def with_policy(policy):
    return type("WithPolicy", (Base,), {"policy_class": policy})


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        (NoUpdate, {}, r"NoUpdate, which must define `update\(data, demos, progress\)`"),
        (NoRunner, {}, "NoRunner, which must set `runner` to one of 'on_policy'"),
        (NoPolicy, {}, "NoPolicy has no policy. Define `build_policy`"),
        (NoSuperCall, {}, r"NoSuperCall.__init__ must call super\(\).__init__"),
        (BrokenConstructor, {}, r"BrokenConstructor.__init__ raised AttributeError: .*'gamma' \(.*py, line"),
        (
            UpdateWithoutArguments,
            {},
            r"UpdateWithoutArguments.update must take the arguments \(self, data, demos",
        ),
        (
            Base,
            {"agent_cfg.batchsize": 3},
            "agent_cfg.batchsize is not a known key of Base. Did you mean 'batch_size'",
        ),
        (
            Base,
            {"replay_cfg": dict(type="OwnReplay")},
            "replay_cfg.type is 'OwnReplay', but only the replay_cfg of an off-policy algorithm",
        ),
        (
            ExploresBarely,
            {},
            r"ExploresBarely.explore returns a Tensor, but must return \(actions, state",
        ),
        (ExploresWidely, {}, r"ExploresWidely.explore returns \{'actions': \(5, 3\)"),
        (ExploresWithAMean, {}, r"ExploresWithAMean.explore must return extras\['value'\] as a tensor"),
        (ListOfCritics, {}, "ListOfCritics has a network that the optimizer 'critic' changes.*nn.ModuleList"),
        (ListOfTargets, {}, "ListOfTargets has a network that polyak_update changes"),
        (BareParameters, {}, "BareParameters gives add_optimizer a list. Give it an nn.Module"),
        (OnlySaves, {}, "OnlySaves has extra_state but no load_extra_state"),
        (TakesOurKey, {}, "TakesOurKey.extra_state has the key 'updates'"),
        (NeedsDemos, {}, "demo_replay_cfg is missing"),
        (with_policy(Stepless), {}, "Stepless has no `step"),
        (
            with_policy(Narrow),
            {},
            r"Narrow.step returns \{'actions': \(5, 1\).* must return \{'actions': \(5, 2\)",
        ),
        (with_policy(Misfit), {}, "Misfit.step raised RuntimeError: mat1 and mat2 shapes"),
    ],
)
def test_a_wrong_class_is_refused_before_anything_is_written(algorithm, changes, message, tmp_path):
    with pytest.raises(pyrl.InputError, match=message):
        run(algorithm, tmp_path, changes)
    assert not (tmp_path / "run").exists()


class WrongShape(Base):
    def loss(self, actions):
        return (actions + torch.ones(2 + self.updates)).mean() * self.policy.scale, {}


class VectorLoss(Base):
    def loss(self, actions):
        return self.policy.scale * (actions if self.updates else 1), {}


class NoMetrics(Base):
    def update(self, rollout, demos, progress):
        return None if self.updates else {}


class TextMetric(Base):
    def update(self, rollout, demos, progress):
        return {"mood": "good" if self.updates else 1}


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (
            WrongShape,
            r"WrongShape.loss raised RuntimeError: The size of tensor a \(2\).*test_user_classes.py",
        ),
        (VectorLoss, r"VectorLoss.loss must return \(loss, metrics\): a scalar"),
        (NoMetrics, "NoMetrics.update returns None. Return a dict"),
        (TextMetric, "TextMetric.update gives 'good' as the metric 'mood'"),
    ],
)
def test_a_failure_in_mid_run_names_the_class_and_leaves_a_checkpoint(algorithm, message, tmp_path):
    with pytest.raises(pyrl.PyrlError, match=message):
        run(algorithm, tmp_path)
    assert checkpoint(tmp_path / "run", 40)["agent"]["updates"] == 1


@BUFFERS.register_module()
class SamplesADict(pyrl.ReplayBuffer):
    def sample(self, count):
        return vars(super().sample(count))


@BUFFERS.register_module()
class OnlySavesItsCount(pyrl.ReplayBuffer):
    def state_dict(self):
        return {**super().state_dict(), "count": 1}


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        ("SamplesADict", "SamplesADict.sample must return a pyrl.Batch"),
        ("OnlySavesItsCount", "OnlySavesItsCount has state_dict but no load_state_dict"),
    ],
)
def test_a_wrong_replay_buffer_is_named(buffer, message, tmp_path):
    options = {"replay_cfg.type": buffer, "train_cfg.warm_steps": 10, "rollout_cfg.num_procs": 1}
    with pytest.raises(pyrl.InputError, match=message):
        pyrl.run("sac/pendulum", work_dir=tmp_path / "run", cfg_options=options)


def test_several_ranks_need_a_class_that_they_can_import(tmp_path):
    with pytest.raises(pyrl.InputError, match="several ranks must import WithPolicy.*custom_imports"):
        run(with_policy(Counting), tmp_path, gpu_ids=[0, 1], device="cpu")
