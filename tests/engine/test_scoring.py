"""`--evaluation` says what it scored, on episodes of its own, and costs no earlier result."""

import json
import shutil
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyrl
from pyrl.report.runs import read_runs
from pyrl.utils.seeds import evaluation_seeds
from tests.runs import EVALUATION, run_command, toy_config, write_config

TRAINED = {"train_cfg.total_steps": 40, "seed": 0, "eval_cfg": {**EVALUATION, "env_cfg": dict(horizon=9)}}


@pytest.fixture(scope="module")
def scored_once(tmp_path_factory):
    folder = pyrl.run(toy_config(TRAINED), work_dir=tmp_path_factory.mktemp("run")).work_dir
    return pyrl.run(toy_config(TRAINED), work_dir=folder, evaluation=True).work_dir


@pytest.fixture
def run(scored_once, tmp_path):
    return shutil.copytree(scored_once, tmp_path / "run")


def score(run, changes=(), **flags):
    return pyrl.run(toy_config(TRAINED | dict(changes)), work_dir=run, evaluation=True, **flags).evaluation


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_each_changed_key_is_named_and_recorded_and_the_honest_score_stays(run, capfd):
    honest = summary(run / "test")
    assert honest["changed_since_training"] == [] and honest["env_cfg"] == dict(
        env_name="Reach-v9", horizon=9
    )
    changes = {
        "env_cfg": dict(delay=1e-6, reward_scale=10),
        "agent_cfg.actor_cfg.nn_cfg.act_cfg": dict(type="Tanh"),
        "agent_cfg.actor_cfg.optim_cfg.lr": 1.0,
    }
    other, said = score(run, changes), capfd.readouterr().err
    keys = ["env_cfg.delay", "env_cfg.reward_scale", "agent_cfg.actor_cfg.nn_cfg.act_cfg.type"]
    assert sorted(other["changed_since_training"]) == sorted(keys) and said.count("was trained with") == 3
    assert "env_cfg.reward_scale='(not set)', but it is now 10" in said
    assert other["env_cfg"]["reward_scale"] == 10
    assert (summary(run / "test"), summary(run / "test.1")) == (other, honest)
    (problem,) = read_runs([run])[0].problems
    assert problem.startswith("test was scored with another") and "env_cfg.delay" in problem


def test_a_policy_that_keeps_other_action_bounds_than_the_envs_says_so(run, capfd):
    score(run, {"env_cfg.extra_wrappers": dict(type="RescaleAction", min_action=0.0, max_action=4.0)})
    assert (
        "between (-1.0, -1.0) and (1.0, 1.0), though the bounds are now (0.0, 0.0)" in capfd.readouterr().err
    )


def test_the_same_evaluation_again_sets_nothing_aside(scored_once):
    score(scored_once)
    assert [path.name for path in scored_once.glob("test*")] == ["test"]


def test_a_policy_loaded_with_another_network_warns(scored_once, caplog):
    cfg = toy_config({"agent_cfg.actor_cfg.nn_cfg.act_cfg": dict(type="Tanh")})
    pyrl.load_policy(scored_once / "models" / "model_final.ckpt", cfg)
    assert [record.args[1] for record in caplog.records] == ["agent_cfg.actor_cfg.nn_cfg.act_cfg.type"]


def test_only_the_flag_chooses_the_episodes_and_they_did_not_choose_the_best(run):
    seeds = summary(run / "test")["seeds"]
    assert not set(seeds) & set(summary(run / "eval_40")["seeds"])
    assert score(run, {"seed": 7})["seeds"] == seeds
    assert not set(seeds) & set(score(run, seed=7)["seeds"])


@given(st.integers(0, 2**31), st.integers(0, 2**31))
def test_no_training_seed_reaches_the_test_episodes(training, testing):
    validation, test = evaluation_seeds(training, 50), evaluation_seeds(testing, 50, test=True)
    assert min(validation) >= 2**31 and max(validation) < min(test) and max(test) < 2**32


def test_an_interrupted_evaluation_leaves_the_earlier_result(run, monkeypatch):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in (run / "test").rglob("*")}

    before = files()
    monkeypatch.setattr("pyrl.engine.evaluator.summarize", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(pyrl.Stopped):
        score(run, {"eval_cfg.save_traj": True}, seed=1)
    assert files() == before and not (run / "test.1").exists()


def test_of_several_whole_checkpoints_the_unused_ones_are_named(run, capfd):
    best, final = (run / "models" / f"model_{label}.ckpt" for label in ("best", "final"))
    result, said = score(run, resume_from=[best, final]), capfd.readouterr().err
    assert f"nothing is used of {best}." in said and "--test-name" in said
    assert result == summary(run / "test") and (result["checkpoint"], result["step"]) == (str(final), 40)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'\x02\x01\0\0\0\0\0\0{"actor.weight":{"dtype":"F32"}}', "a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b"\x89HDF\r\n\x1a\n", "buffer_filenames"),
    ],
)
def test_a_file_of_another_kind_is_not_called_damaged(tmp_path, content, cause):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(pyrl.InputError, match=cause) as caught:
        pyrl.load_policy(tmp_path / "model")
    assert "damaged" not in str(caught.value).removeprefix(str(tmp_path))


def test_an_old_torch_is_named_as_the_cause_and_as_a_risk(scored_once, tmp_path, monkeypatch, capfd):
    from torch.torch_version import TorchVersion

    from pyrl.cli.main import main
    from pyrl.engine.checkpoint import _warn_of_old_torch

    pytest.importorskip("onnxscript")
    monkeypatch.setattr("torch.__version__", TorchVersion("2.4.1"))
    _warn_of_old_torch.cache_clear()
    export = ["export", str(scored_once / "models" / "model_final.ckpt"), str(tmp_path / "policy.onnx")]
    assert main(export) == 2 and "needs torch 2.6" in capfd.readouterr().err
    assert main(["export", str(scored_once / "plan.json"), str(tmp_path / "policy.pt2")]) == 2
    assert "crafted checkpoint can run code" in capfd.readouterr().err


@pytest.mark.slow
def test_several_ranks_give_the_same_files_and_send_episodes_to_rank_0_alone(run, tmp_path):
    (tmp_path / "watch.py").write_text(
        "from pyrl.distributed import Group\n"
        "def gather(group, value, gather=Group.gather):\n"
        "    assert 'EpisodeResult' not in repr(value)\n"
        "    return gather(group, value)\n"
        "Group.gather = gather\n"
    )
    changes = {"eval_cfg": {**TRAINED["eval_cfg"], "num": 5, "save_traj": True, "save_video": True}}
    alone = score(run, changes, test_name="alone")
    config = write_config(tmp_path, TRAINED | changes | {"custom_imports.imports": ["tests.toys", "watch"]})
    flags = ("--evaluation", "--test-name", "two", "--gpu-ids", 0, 1, "--device", "cpu")
    done = run_command(config, "--work-dir", run, *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert summary(run / "two") == alone | {"written_as": "two"}
    for name in ("trajectory.h5", "videos/4.mp4"):
        assert (run / "two" / name).read_bytes() == (run / "alone" / name).read_bytes()
