"""`teacher_cfg`: one command trains a teacher and then its student."""

import pytest

import pyrl
from pyrl.config.load import load_config
from pyrl.registry import HOOKS
from pyrl.report.study import ReportOptions, Study
from tests.agents.test_privileged_state import student
from tests.runs import EVALUATION, assert_same_agent, rows, toy_config
from tests.toys import write_reach_demos


@HOOKS.register_module(force=True)
class CutsPowerOnce(pyrl.Hook):
    is_armed = False

    def after_checkpoint(self, step, path):
        if CutsPowerOnce.is_armed:
            CutsPowerOnce.is_armed = False
            raise OSError("the power is cut")


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    demos = write_reach_demos(tmp_path_factory.mktemp("demos") / "demos.h5", 200)
    teacher = dict(
        agent_cfg=dict(
            type="ChunkedBC",
            action_steps=2,
            hidden_sizes=[64],
            optim_cfg=dict(type="Adam", lr=0.02),
            demo_replay_cfg=dict(type="ReplayMemory", buffer_filenames=demos),
        ),
        train_cfg=dict(total_steps=300, n_log=100, n_checkpoint=100),
        eval_cfg=EVALUATION,
        log_cfg=dict(tensorboard=False),
        custom_hooks=[dict(type="CutsPowerOnce")],
    )
    return student(None, {"teacher_cfg": teacher, "eval_cfg": EVALUATION | dict(num=20)})


@pytest.fixture(scope="module")
def finished(staged, tmp_path_factory):
    return pyrl.run(staged, work_dir=tmp_path_factory.mktemp("staged"), seed=3)


def test_one_command_trains_and_scores_both_and_the_report_shows_both(finished):
    assert finished.evaluation["success_rate"] >= 0.9
    assert (finished.work_dir / "teacher/eval_300/summary.json").is_file()
    assert [rows(finished.work_dir / part)[-1]["step"] for part in ("teacher", "")] == [300, 400]
    assert len(Study([("student", finished.work_dir)], ReportOptions()).runs) == 2


def test_a_run_that_stops_in_the_teachers_stage_resumes_exactly(staged, finished, tmp_path, capfd):
    CutsPowerOnce.is_armed = True
    with pytest.raises(pyrl.RunError, match="the power is cut"):
        pyrl.run(staged, work_dir=tmp_path, seed=3)
    assert not (tmp_path / "teacher/models/model_final.ckpt").exists()
    pyrl.run(staged, work_dir=tmp_path, auto_resume=True, seed=5)
    assert "keeps its seed, 3" in capfd.readouterr().err
    assert_same_agent(tmp_path / "teacher", finished.work_dir / "teacher")
    assert_same_agent(tmp_path, finished.work_dir)
    pyrl.run(toy_config(), work_dir=tmp_path, clean_up=True)
    assert len(Study([(None, tmp_path)], ReportOptions()).runs) == 1


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"teacher_cfg.env_cfg.env_name": "MirroredReach-v9"}, "env_name"),
        ({"teacher_cfg.agent_cfg.action_step": 2}, "In teacher_cfg: .*action_step"),
        ({"teacher_cfg.agent_cfg.obs_steps": 2}, "teacher reads a history"),
        ({"teacher_cfg": None}, "agent_cfg.teacher is missing"),
    ],
)
def test_a_fault_of_either_stage_is_refused_before_the_first(staged, changes, message, tmp_path):
    with pytest.raises(pyrl.InputError, match=message):
        pyrl.run(load_config(staged, changes), work_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_algorithm_that_needs_no_teacher_refuses_one(staged):
    with pytest.raises(pyrl.InputError, match="PPO learns from none"):
        pyrl.run(toy_config({"teacher_cfg": staged["teacher_cfg"]}), dry_run=True)


def test_a_teachers_base_gives_everything_but_the_task():
    changes = ["teacher_cfg._base_=rfcl/state", "teacher_cfg.agent_cfg.gamma=0.5"]
    teacher = load_config("distill/pointcloud", changes)["teacher_cfg"]
    assert teacher["agent_cfg"] == load_config("rfcl/state")["agent_cfg"] | {"gamma": 0.5}
    assert teacher["env_cfg"]["obs_mode"] == "state" and "env_name" not in teacher["env_cfg"]
