"""Whole runs of one rank on the toy env."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pyrl
from pyrl.config.load import load_config
from pyrl.engine.metrics import PHASES
from pyrl.engine.scores import wilson_interval
from tests.runs import EVALUATION, assert_same_agent, checkpoint, rows, toy_config
from tests.toys import write_reach_demos

LEARNING = {
    "train_cfg": dict(total_steps=4100, n_steps=400, n_eval=2000, n_checkpoint=1200, keep_checkpoints=2),
    "agent_cfg": dict(batch_size=50, num_epoch=4, gamma=0.9),
    "rollout_cfg.envs_per_proc": 8,
    "eval_cfg": {**EVALUATION, "num": 20, "save_video": True, "num_videos": 2, "save_traj": True},
    "log_cfg.tensorboard": True,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return pyrl.run(toy_config(LEARNING), work_dir=tmp_path_factory.mktemp("run"), seed=0)


def evaluate(trained, name, **changes):
    cfg = toy_config({**LEARNING, "eval_cfg": {**EVALUATION, "num": 20, **changes}})
    return pyrl.run(cfg, work_dir=trained.work_dir, evaluation=True, test_name=name, seed=3).evaluation


def test_ppo_learns_and_ends_exactly_at_its_total(trained):
    logged = rows(trained.work_dir)
    assert [row["step"] for row in logged] == [*range(400, 4001, 400), 4100]
    assert logged[0]["env/success_mean"] < 0.4 and trained.evaluation["success_rate"] >= 0.8


def test_the_folder_holds_what_the_manual_says(trained):
    folder = trained.work_dir
    assert load_config(folder / "config.py") == load_config(toy_config(LEARNING))
    assert json.loads((folder / "plan.json").read_text())["totals"]["total_steps"] == 4100
    models = {path.stem for path in (folder / "models").iterdir()}
    assert models == {"model_2400", "model_3600", "model_final", "model_best"}
    assert {path.name for path in folder.glob("eval_*")} == {"eval_2000", "eval_4000", "eval_4100"}
    assert "After 4,100 steps" in next(folder.glob("*-train.log")).read_text()
    charts = EventAccumulator(str(folder / "tf_logs")).Reload()
    assert [event.step for event in charts.Scalars("test/success_rate")] == [2000, 4000, 4100]


def test_an_evaluation_writes_scores_videos_and_trajectories(trained):
    from pyrl.data.formats.scanning import scan

    folder = trained.work_dir / "eval_4100"
    summary = json.loads((folder / "summary.json").read_text())
    table = np.genfromtxt(folder / "statistics.csv", delimiter=",", names=True)
    assert summary["num"] == len(set(summary["seeds"])) == 20 and min(summary["seeds"]) >= 2**31
    assert summary["success_rate"] == table["finish"].mean()
    assert [episode.length for episode in scan(folder / "trajectory.h5").episodes] == table["length"].tolist()
    videos = sorted((folder / "videos").iterdir())
    assert [video.name for video in videos] == ["0.mp4", "1.mp4"] and b"avc1" in videos[0].read_bytes()


def test_phase_times_add_up_to_the_wall_time(trained):
    logged = rows(trained.work_dir)
    # By the file system's clock: from just before the first iteration to the last row.
    first, last = ((trained.work_dir / name).stat().st_mtime for name in ("plan.json", "metrics.jsonl"))
    since_an_evaluation = last - (trained.work_dir / "eval_2000" / "summary.json").stat().st_mtime
    assert since_an_evaluation < logged[-1]["time"] < last - first
    phases = sum(row[f"time/{phase}"] for row in logged for phase in PHASES)
    assert 0.8 * logged[-1]["time"] < phases <= logged[-1]["time"]


@pytest.mark.parametrize("mode", ["eval", "sample"])
def test_scores_do_not_depend_on_workers_or_on_their_crashes(trained, tmp_path, mode):
    crash = dict(fault="segfault", fault_at=9, fault_file=str(tmp_path / "struck"))
    alone = evaluate(trained, "alone", sample_mode=mode)
    three = evaluate(trained, "three", sample_mode=mode, num_procs=3, env_cfg=crash)
    differing = {key for key in alone if alone[key] != three[key]}
    assert differing == {"env_cfg", "changed_since_training", "written_as"}
    assert (tmp_path / "struck").exists() and alone["seeds"] != trained.evaluation["seeds"]


def test_success_once_and_at_the_end_differ(tmp_path):
    from pyrl.engine.scores import Score, summarize

    summary = summarize([Score(0, 5, 1.0, True, False), Score(1, 3, 2.0, True, True)])
    assert (summary["success_rate"], summary["success_at_end_rate"]) == (1.0, 0.5)
    assert wilson_interval(90, 100) == pytest.approx([0.8256, 0.9448], abs=1e-4)


def test_a_loaded_policy_acts_as_the_trained_one(trained):
    policy = pyrl.load_policy(trained.work_dir / "models" / "model_final.ckpt")
    # The last evaluation was played by the trained policy itself, before it was saved.
    with h5py.File(trained.work_dir / "eval_4100" / "trajectory.h5") as file:
        obs, actions = (
            np.concatenate([episode[key] for episode in file.values()]) for key in ("obs", "actions")
        )
    assert np.ptp(actions, axis=0).min() > 0.5
    np.testing.assert_allclose(policy.act(obs), actions, rtol=0, atol=1e-5)


def test_resume_from_starts_a_new_count(trained, tmp_path):
    source = trained.work_dir / "models" / "model_final.ckpt"
    pyrl.run(
        toy_config({"train_cfg.total_steps": 200, "train_cfg.n_steps": 200}),
        work_dir=tmp_path,
        resume_from=source,
    )
    (row,) = rows(tmp_path)
    assert row["step"] == 200 and row["env/success_mean"] > 0.6


def test_weights_that_do_not_fit_are_refused_by_name(trained):
    cfg = toy_config({"eval_cfg": EVALUATION, "agent_cfg.actor_cfg.nn_cfg.mlp_spec.1": 31})
    with pytest.raises(pyrl.InputError, match=r"(?s)model_final.ckpt.*31"):
        pyrl.run(cfg, work_dir=trained.work_dir, evaluation=True)


def test_evaluation_needs_a_checkpoint_but_no_demonstrations(trained, tmp_path):
    absent = dict(type="ReplayMemory", buffer_filenames="absent.h5")
    cfg = toy_config({"eval_cfg": EVALUATION, "agent_cfg.demo_replay_cfg": absent})
    assert pyrl.run(cfg, work_dir=trained.work_dir, evaluation=True).evaluation["step"] == 4100
    with pytest.raises(pyrl.InputError, match="found no checkpoint"):
        pyrl.run(cfg, work_dir=tmp_path / "none", evaluation=True)
    assert not (tmp_path / "none").exists()


def test_a_damaged_checkpoint_falls_back_and_the_run_ends_the_same(tmp_path, capfd):
    demos = dict(type="ReplayMemory", buffer_filenames=write_reach_demos(tmp_path / "d.h5"), capacity=12)
    changes = {
        "agent_cfg": dict(demo_replay_cfg=demos, clone_cfg=dict(steps=5)),
        "train_cfg.n_checkpoint": 40,
    }
    pyrl.run(toy_config(changes), work_dir=tmp_path / "whole", seed=1)
    models = shutil.copytree(tmp_path / "whole", tmp_path / "hurt") / "models"
    (models / "model_final.ckpt").unlink()
    content = (models / "model_120.ckpt").read_bytes()
    (models / "model_120.ckpt").write_bytes(content[: len(content) // 2])
    flipped = bytearray((models / "model_80.ckpt").read_bytes())
    weight = checkpoint(tmp_path / "hurt", 80)["agent"]["policy"]["actor.head.log_std"]
    flipped[flipped.index(weight.numpy().tobytes())] ^= 1
    (models / "model_80.ckpt").write_bytes(flipped)

    pyrl.run(toy_config(changes), work_dir=tmp_path / "hurt", auto_resume=True)
    assert capfd.readouterr().err.count("FALLING BACK") == 2
    assert [row["step"] for row in rows(tmp_path / "hurt")] == [0, 40, 80, 120]
    assert_same_agent(tmp_path / "whole", tmp_path / "hurt")


def test_scoring_with_other_wrappers_than_in_training_warns(trained, capfd):
    changes = {"eval_cfg": EVALUATION, "env_cfg.extra_wrappers": dict(type="RecordEpisodeStatistics")}
    pyrl.run(toy_config(LEARNING | changes), work_dir=trained.work_dir, evaluation=True, test_name="wrapped")
    assert "was trained with env_cfg.extra_wrappers=[], but it is now" in capfd.readouterr().err


def test_raising_total_steps_extends_a_run_and_the_change_is_reported(tmp_path, capfd):
    pyrl.run(toy_config(), work_dir=tmp_path / "whole", seed=1)
    pyrl.run(toy_config({"train_cfg.total_steps": 80}), work_dir=tmp_path / "parts", seed=1)
    for _ in range(2):
        assert pyrl.run(toy_config(), work_dir=tmp_path / "parts", auto_resume=True).step == 120
    assert "train_cfg.total_steps was 80, and is now 120" in capfd.readouterr().err
    assert [row["step"] for row in rows(tmp_path / "parts")] == [40, 80, 120]
    assert checkpoint(tmp_path / "parts", 80)["progress"]["step"] == 80
    assert_same_agent(tmp_path / "whole", tmp_path / "parts")


def test_a_file_that_would_run_code_is_not_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"state_dict": {"actor.x": Trap()}}, tmp_path / "trap.ckpt")
    with pytest.raises(pyrl.InputError, match="objects other than tensors"):
        pyrl.load_policy(tmp_path / "trap.ckpt")
    assert not (tmp_path / "ran").exists()
