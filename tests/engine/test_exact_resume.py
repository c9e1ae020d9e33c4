"""With train_cfg.exact_resume, a run whose episodes span its iterations ends the same wherever it stops."""

from functools import partial

import pytest

import pyrl
from pyrl.engine.config import check_for_training
from pyrl.utils.files import write_bytes
from tests.agents.test_privileged_state import student
from tests.engine.test_chunked_runs import SAC, residual
from tests.runs import EVALUATION, assert_same_agent, parsed, rows, toy_config
from tests.toys import write_reach_demos

EXACT = {"train_cfg.total_steps": 112, "train_cfg.n_checkpoint": 42, "train_cfg.exact_resume": True}
CHANGES = {
    "PPO": {"train_cfg.n_steps": 14, "agent_cfg.batch_size": 7, "rollout_cfg.reset_each_iteration": False},
    # The buffer has wrapped around by the second checkpoint.
    "SAC": SAC | {"train_cfg.n_log": 14, "replay_cfg.capacity": 50},
}


@pytest.fixture
def demos(tmp_path):
    return dict(type="ReplayMemory", buffer_filenames=write_reach_demos(tmp_path / "demos.h5"))


class Stop(pyrl.Hook):
    """Ends the run between two checkpoints, during an evaluation, and just after a checkpoint, once each."""

    left = set()

    def after_iteration(self, step, metrics):
        self._stop("iteration", step)

    def after_evaluation(self, step, summary, folder):
        self._stop("evaluation", step)

    def after_checkpoint(self, step, path):
        self._stop("checkpoint", step)

    def _stop(self, *place):
        if place in self.left:
            self.left.remove(place)
            raise OSError("stopped")


def untimed(run):
    return [
        {key: value for key, value in row.items() if key.startswith(("env/", "train/"))} for row in rows(run)
    ]


@pytest.mark.parametrize("name", CHANGES)
def test_a_run_that_stops_anywhere_ends_as_one_left_alone(name, demos, tmp_path, capfd):
    changes = {"agent_cfg.clone_cfg.steps": 2, "train_cfg.n_eval": 70, "eval_cfg": EVALUATION | dict(num=1)}
    config = residual(demos, CHANGES[name] | EXACT | changes)
    pyrl.run(config, work_dir=tmp_path / "whole", seed=0)
    Stop.left = {("iteration", 56), ("evaluation", 70), ("checkpoint", 84)}
    for _ in range(3):
        with pytest.raises(pyrl.RunError, match="stopped"):
            pyrl.run(config, work_dir=tmp_path / "parts", seed=0, auto_resume=True, hooks=[Stop()])
    pyrl.run(config, work_dir=tmp_path / "parts", auto_resume=True)
    said = capfd.readouterr().err
    assert "continues from step 42, the last checkpoint" in said and "replay buffer is that of" not in said
    assert_same_agent(tmp_path / "whole", tmp_path / "parts")
    assert untimed(tmp_path / "whole") == untimed(tmp_path / "parts")


@pytest.mark.parametrize("is_written", [False, True])
def test_a_student_that_dies_while_it_saves_continues_with_the_right_buffer(
    is_written, tmp_path, monkeypatch
):
    teacher = pyrl.run(toy_config({"train_cfg.total_steps": 40}), work_dir=tmp_path / "teacher").work_dir
    train_cfg = dict(
        total_steps=120,
        n_steps=20,
        n_checkpoint=40,
        n_log=20,
        warm_steps=20,
        exact_resume=True,
        save_replay=True,
    )
    config = student(str(teacher / "models/model_final.ckpt"), {"train_cfg": train_cfg})
    pyrl.run(config, work_dir=tmp_path / "whole", seed=0)

    def dying(path, content):
        if is_written or path.name != "model_80.ckpt":
            write_bytes(path, content)
        if path.name == "model_80.ckpt":
            monkeypatch.undo()
            raise OSError("stopped")

    Stop.left = {("iteration", 20)}
    with pytest.raises(pyrl.RunError, match="stopped"):
        pyrl.run(config, work_dir=tmp_path / "parts", seed=0, hooks=[Stop()])
    monkeypatch.setattr("pyrl.engine.checkpointer.write_bytes", dying)
    with pytest.raises((pyrl.RunError, OSError), match="stopped"):
        pyrl.run(config, work_dir=tmp_path / "parts", auto_resume=True)
    pyrl.run(config, work_dir=tmp_path / "parts", auto_resume=True)
    assert_same_agent(tmp_path / "whole", tmp_path / "parts")
    assert [path.name for path in (tmp_path / "parts/models").glob("replay*")] == ["replay_0_of_1.pt"]


@pytest.mark.slow
def test_two_ranks_resume_exactly_with_a_buffer_each(demos, tmp_path):
    changes = {"agent_cfg.clone_cfg.steps": 2, "scale_cfg": dict(schedule="total")}
    config = residual(demos, CHANGES["SAC"] | EXACT | changes)
    run = partial(pyrl.run, config, gpu_ids=[0, 1], device="cpu", seed=0, auto_resume=True)
    run(work_dir=tmp_path / "whole")
    Stop.left = {("iteration", 72)}
    with pytest.raises(pyrl.RunError, match="stopped"):
        run(work_dir=tmp_path / "parts", hooks=[Stop()])
    run(work_dir=tmp_path / "parts")
    assert_same_agent(tmp_path / "whole", tmp_path / "parts")


def test_evaluations_that_would_cut_every_episode_off_are_named(demos, capfd):
    changes = {"train_cfg.n_eval": 4, "eval_cfg": EVALUATION}
    pyrl.run(residual(demos, EXACT | changes), dry_run=True)
    said = capfd.readouterr().err
    assert "train_cfg.n_eval cuts the episodes off after 2 of" in said and "n_checkpoint cuts" not in said


def test_gail_refuses_it():
    config = parsed("gail/liftcube_state", EXACT | {"train_cfg.save_replay": True})
    with pytest.raises(pyrl.InputError, match="exact_resume is not supported by GAIL"):
        check_for_training(config)


@pytest.mark.parametrize(("key", "value"), [("n_checkpoint", None), ("save_replay", False)])
def test_it_is_refused_without_what_it_continues_from(key, value, demos):
    changes = EXACT | {f"train_cfg.{key}": value}
    with pytest.raises(pyrl.InputError, match=f"exact_resume .*train_cfg.{key}"):
        pyrl.run(residual(demos, SAC | changes), dry_run=True)


@pytest.mark.slow
@pytest.mark.maniskill2
def test_the_cloud_recipe_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = {
        "agent_cfg.demo_replay_cfg": dict(record=dict(num=1, expert="scripted"), augment=None),
        "agent_cfg.clone_cfg.steps": 2,
        "train_cfg": dict(total_steps=128, warm_steps=32, n_updates=2, n_log=32, n_checkpoint=64),
        "rollout_cfg": dict(num_procs=1, envs_per_proc=1),
        "eval_cfg": None,
        "log_cfg.tensorboard": False,
    }
    run = partial(pyrl.run, "from_demos/pointcloud", cfg_options=changes, seed=0, auto_resume=True)
    run(work_dir="whole")
    Stop.left = {("iteration", 96)}
    with pytest.raises(pyrl.RunError, match="stopped"):
        run(work_dir="parts", hooks=[Stop()])
    run(work_dir="parts")
    assert_same_agent("whole", "parts")
