"""Hooks in real runs: what they are told, what they can change, and what a wrong one is told."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pyrl
from pyrl.registry import HOOKS
from tests.runs import EVALUATION, checkpoint, rows, toy_config

# Only other ranks need this, and it makes each simulator process load torch.
IMPORTS = {"custom_imports.imports": ["tests.toys", __name__]}
TWO_RANKS = dict(gpu_ids=[0, 1], device="cpu")
TOTALS = {"scale_cfg": dict(sizes="total", schedule="total"), "rollout_cfg.num_procs": 2}


@HOOKS.register_module(force=True)
class Recorder(pyrl.Hook):
    def __init__(self, stop_at: int | None = None, fail_at: int | None = None):
        self.stop_at, self.fail_at, self.calls, self.seen = stop_at, fail_at, [], 0

    def before_run(self, run):
        self.run = run
        self.calls.append(("before_run", run.step))

    def after_episodes(self, step, episodes, metrics):
        metrics["mine/episodes"] = len(episodes)

    def after_iteration(self, step, metrics):
        if step == self.fail_at:
            raise KeyError("no such metric")
        self.seen += 1
        self.calls.append(("after_iteration", step, "test/success_rate" in metrics))
        metrics |= {"mine/seen": self.seen, "mine/tensor": torch.tensor(0.5), "mine/numpy": np.float32(2)}
        return step != self.stop_at

    def after_evaluation(self, step, summary, folder):
        assert json.loads((folder / "summary.json").read_text()) == summary
        self.calls.append(("after_evaluation", step, folder.name))

    def after_checkpoint(self, step, path):
        assert torch.load(path, weights_only=True)["progress"]["step"] == step
        self.calls.append(("after_checkpoint", step, path.name))

    def after_run(self, result):
        self.calls.append(("after_run", result.step))

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]

    def close(self):
        self.calls.append(("close",))


@HOOKS.register_module(force=True)
class RankStamp(pyrl.Hook):
    def before_run(self, run):
        Path(run.work_dir, f"{type(self).__name__}-{run.rank}").write_text(type(run.algorithm).__name__)


@HOOKS.register_module(force=True)
class EveryRankStamp(RankStamp):
    every_rank = True


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_hook_object_follows_the_run_and_can_end_it(ranks, tmp_path):
    hook, flags = Recorder(stop_at=80), dict(work_dir=tmp_path, seed=3, **(TWO_RANKS if ranks == 2 else {}))
    stamps = [dict(type="RankStamp"), dict(type="EveryRankStamp")]
    changes = {
        **(IMPORTS if ranks == 2 else {}),
        **TOTALS,
        "eval_cfg": EVALUATION,
        "train_cfg.n_checkpoint": 40,
        "custom_hooks": stamps,
    }
    result = pyrl.run(toy_config(changes), hooks=[hook], **flags)
    assert hook.calls == [
        ("before_run", 0),
        ("after_iteration", 40, False),
        ("after_checkpoint", 40, "model_40.ckpt"),
        ("after_iteration", 80, False),
        ("after_checkpoint", 80, "model_best.ckpt"),
        ("after_evaluation", 80, "eval_80"),
        ("after_checkpoint", 80, "model_80.ckpt"),
        ("after_checkpoint", 80, "model_final.ckpt"),
        ("after_run", 80),
        ("close",),
    ]
    assert (hook.run.work_dir, hook.run.seed, hook.run.total_steps) == (tmp_path, 3, 120)
    assert (result.step, result.evaluation["num"]) == (80, 4)
    first, last = rows(tmp_path)
    assert (last["mine/seen"], last["mine/tensor"], last["mine/numpy"]) == (2, 0.5, 2.0)
    assert first["mine/episodes"] == first["train/num_episodes"] > 0
    assert last["test/success_rate"] == result.evaluation["success_rate"]
    stamped = {path.name: path.read_text() for path in tmp_path.glob("*Stamp-*")}
    assert stamped == dict.fromkeys(["RankStamp-0", *(f"EveryRankStamp-{r}" for r in range(ranks))], "PPO")


def test_a_run_that_a_hook_ended_is_finished_until_its_total_is_raised(tmp_path):
    changes = {"custom_hooks": [dict(type="Recorder", stop_at=40)]}
    assert pyrl.run(toy_config(changes), work_dir=tmp_path).step == 40
    assert pyrl.run(toy_config(changes), work_dir=tmp_path, auto_resume=True).step == 40
    longer = toy_config({**changes, "train_cfg.total_steps": 160})
    assert pyrl.run(longer, work_dir=tmp_path, auto_resume=True).step == 160
    assert [row["mine/seen"] for row in rows(tmp_path)] == [1, 2, 3, 4]


@pytest.mark.parametrize("where", ["config", pytest.param("object on two ranks", marks=pytest.mark.slow)])
def test_an_exception_in_a_hook_is_named_and_leaves_a_checkpoint(where, tmp_path):
    def run(fail_at, **flags):
        if where == "config":
            cfg = toy_config({"custom_hooks": [dict(type="Recorder", fail_at=fail_at)]})
            return pyrl.run(cfg, work_dir=tmp_path, **flags)
        ranks = TWO_RANKS if fail_at else {}
        return pyrl.run(
            toy_config(TOTALS), work_dir=tmp_path, hooks=[Recorder(fail_at=fail_at)], **ranks, **flags
        )

    named = r"^Recorder.after_iteration raised KeyError: 'no such metric' \(.*test_hooks.py, line \d+\)"
    with pytest.raises(pyrl.RunError, match=named):
        run(fail_at=80)
    assert checkpoint(tmp_path, 80)["hooks"]["Recorder"] == {"seen": 1}
    assert run(fail_at=None, auto_resume=True).step == 120
    assert [(row["step"], row["mine/seen"]) for row in rows(tmp_path)] == [(40, 1), (80, 2), (120, 3)]


class Anneals(pyrl.Hook):
    """Also saves the policy's own state_dict, as a hook that averages weights would."""

    def before_run(self, run):
        self.policy, self.path = run.algorithm.policy, run.work_dir / "weights.pth"

    def after_iteration(self, step, metrics):
        self.policy.actor.head.log_std.data.fill_(-step / 40)
        torch.save(self.policy.state_dict(), self.path)


def test_a_checkpoint_holds_what_a_hook_changed_and_the_weights_that_it_saved_are_scored(tmp_path):
    cfg = toy_config({"train_cfg.n_checkpoint": 80, "agent_cfg.obs_norm": True, "eval_cfg": EVALUATION})
    trained = pyrl.run(cfg, work_dir=tmp_path, hooks=[Anneals()], seed=0)
    assert checkpoint(tmp_path, 80)["agent"]["policy"]["actor.head.log_std"].unique().tolist() == [-2]
    own, saved = (
        pyrl.run(cfg, work_dir=tmp_path, evaluation=True, resume_from=[path], test_name=path.stem, seed=0)
        for path in (trained.work_dir / "models/model_final.ckpt", tmp_path / "weights.pth")
    )
    assert saved.evaluation["mean_reward"] == own.evaluation["mean_reward"]


class Misspelt(pyrl.Hook):
    def after_train_iter(self, step, metrics):
        pass


class TooFewArguments(pyrl.Hook):
    def after_evaluation(self, step):
        pass


class NoHook:
    pass


class OnlySaves(pyrl.Hook):
    def state_dict(self):
        return {"count": 1}


for each in (Misspelt, TooFewArguments, NoHook):
    HOOKS.register_module(module=each, force=True)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (
            dict(type="Misspelt"),
            "Misspelt.after_train_iter would never be called. The events are before_run, after_episodes",
        ),
        (dict(type="TooFewArguments"), r"TooFewArguments.after_evaluation must take .*step, summary, folder"),
        (dict(type="NoHook"), "custom_hooks.0.type names NoHook, which must derive from pyrl.Hook"),
        (
            dict(type="Recorder", stop=1),
            "custom_hooks.0.stop is not a known key of Recorder. Did you mean 'stop_at'",
        ),
        (dict(type="Recorder", stop_at="x"), "custom_hooks.0.stop_at is 'x', but must be a whole number"),
        (dict(type="Recoder"), "'Recoder', which is not a registered hook. Did you mean 'Recorder'"),
        (Misspelt(), "Misspelt.after_train_iter would never be called"),
        (OnlySaves(), "OnlySaves has state_dict but no load_state_dict"),
        (Recorder, "run.hooks holds the class Recorder. Give an object"),
    ],
)
def test_a_wrong_hook_is_refused_before_anything_is_written(hook, message, tmp_path):
    in_config = isinstance(hook, dict)
    cfg = toy_config({"custom_hooks": [hook] * in_config})
    with pytest.raises(pyrl.InputError, match=message):
        pyrl.run(cfg, work_dir=tmp_path / "run", hooks=[hook] * (not in_config))
    assert not (tmp_path / "run").exists()


class LogsText(pyrl.Hook):
    def after_iteration(self, step, metrics):
        metrics["mood"] = "good"


class KeepsAnArray(pyrl.Hook):
    kept = 0.0

    def after_iteration(self, step, metrics):
        self.kept = np.zeros(2)

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (LogsText(), r"LogsText.after_iteration set metrics\['mood'\] to 'good', but only a single number"),
        (KeepsAnArray(), "KeepsAnArray.state_dict holds a numpy.ndarray, but a checkpoint takes only"),
    ],
)
def test_what_could_not_be_stored_is_refused_and_the_checkpoint_stays_readable(hook, message, tmp_path):
    with pytest.raises(pyrl.PyrlError, match=message):
        pyrl.run(toy_config(), work_dir=tmp_path, hooks=[hook])
    assert checkpoint(tmp_path, 40)["progress"]["step"] == 40
