"""Nothing is lost: what a run refuses, and what the flags that delete leave alone."""

import errno
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import pyrl
from pyrl.config.load import config_name
from pyrl.engine.hooks.loggers import TensorBoardLogger
from pyrl.engine.run_dir import RunDir
from pyrl.engine.trainer import Trainer
from pyrl.utils.files import atomic_path, write_bytes
from tests.runs import (
    EVALUATION,
    REPOSITORY,
    RUN_RL,
    assert_same_agent,
    checkpoint,
    rows,
    started,
    toy_config,
    write_config,
)
from tests.toys import write_reach_demos

CFG = toy_config({"train_cfg.total_steps": 40, "eval_cfg": EVALUATION})


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    return pyrl.run(CFG, work_dir=tmp_path_factory.mktemp("run"), seed=0).work_dir


@pytest.fixture
def finished(finished_once, tmp_path):
    return shutil.copytree(finished_once, tmp_path / "run")


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "already holds checkpoints"),
        ({"clean_up": True, "resume_from": "models/model_final.ckpt"}, "overwrite the checkpoints beside"),
        ({"evaluation": True, "test_name": "models"}, "--test-name"),
        ({"evaluation": True, "test_name": "../run"}, "--test-name"),
    ],
)
def test_a_start_that_would_lose_something_is_refused(finished, monkeypatch, flags, message):
    monkeypatch.chdir(finished)
    before = contents(finished)
    with pytest.raises(pyrl.InputError, match=message):
        pyrl.run(CFG, work_dir=finished, **flags)
    assert contents(finished) == before


@pytest.mark.parametrize("named", ["{run}/eval_40/trajectory.h5", "{run}/eval_*/*.h5", "{run}/../link.h5"])
def test_clean_up_deletes_no_demonstrations_that_the_run_reads(finished, named):
    path = RunDir(finished).claim(finished / "eval_40" / "trajectory.h5")
    (finished.parent / "link.h5").symlink_to(write_reach_demos(path))
    demos = dict(type="ReplayMemory", buffer_filenames=named.format(run=finished))
    before = contents(finished)
    with pytest.raises(pyrl.InputError, match="trajectory.h5, which the run itself reads"):
        pyrl.run(CFG, work_dir=finished, clean_up=True, cfg_options={"agent_cfg.demo_replay_cfg": demos})
    assert contents(finished) == before


def test_a_users_file_where_an_evaluation_will_write_is_refused_at_the_start(tmp_path):
    (path := tmp_path / "eval_40" / "statistics.csv").parent.mkdir()
    path.write_text("mine")
    with pytest.raises(pyrl.InputError, match="would overwrite .*eval_40/statistics.csv"):
        pyrl.run(CFG, work_dir=tmp_path)
    assert contents(tmp_path) == {path: b"mine"}


@pytest.mark.parametrize("flag", ["auto_resume", "clean_up"])
def test_the_saved_config_stays_as_it_is_when_it_is_an_input(finished, flag):
    saved, child = finished / "config.py", finished.parent / "longer.py"
    child.write_text("_base_ = 'run/config.py'\ntrain_cfg = dict(total_steps=80)\neval_cfg = None")
    saved.write_text(text := f"# Why I ran this\n{saved.read_text()}")
    assert pyrl.run(child, work_dir=finished, **{flag: True}).step == 80
    assert saved.read_text() == text and "total_steps=80" in next(finished.glob("*-config.py")).read_text()


def test_the_results_of_a_run_whose_checkpoints_are_gone_are_moved_aside(finished):
    shutil.rmtree(finished / "models")
    before = {name: (finished / name).read_bytes() for name in ("metrics.jsonl", "eval_40/summary.json")}
    pyrl.run(toy_config({"train_cfg.total_steps": 40}), work_dir=finished)
    assert {name: (finished / "attempt.1" / name).read_bytes() for name in before} == before
    assert len(rows(finished)) == 1 and not (finished / "eval_40").exists()


def test_a_copy_that_lacks_the_list_of_files_is_told_so(finished):
    (finished / ".pyrl-files").unlink()
    with pytest.raises(pyrl.InputError, match=r"without its list of files, \.pyrl-files"):
        pyrl.run(toy_config(), work_dir=finished, auto_resume=True)


def test_a_loop_over_seeds_resumes_each_seeds_own_run(finished_once, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = shutil.copytree(finished_once, tmp_path / "work_dirs" / "config" / "20200101_000000")
    # As the first release wrote it, with no seed.
    shutil.copy(REPOSITORY / "tests/fixtures/run_v1/run.json", first)
    cfg = toy_config({"train_cfg.total_steps": 40})
    second = pyrl.run(cfg, auto_resume=True, seed=1).work_dir
    assert second != first and checkpoint(second)["progress"]["seed"] == 1
    assert pyrl.run(cfg, auto_resume=True, seed=0).work_dir == first


def test_a_run_stopped_in_an_evaluation_still_gets_its_best_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pyrl.engine.evaluator.Evaluator.run", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(pyrl.Stopped):
        pyrl.run(CFG, work_dir=tmp_path)
    monkeypatch.undo()
    pyrl.run(CFG, work_dir=tmp_path, auto_resume=True)
    assert checkpoint(tmp_path, "best")["progress"]["step"] == 40


def test_a_rescued_checkpoint_has_none_of_the_unfinished_iteration(finished_once, tmp_path, monkeypatch):
    def stop_in_the_second(trainer, iteration, record=Trainer._record):
        record(trainer, iteration) if not rows(tmp_path) else signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Trainer, "_record", stop_in_the_second)
    with pytest.raises(pyrl.Stopped):
        pyrl.run(toy_config(), work_dir=tmp_path, seed=0)
    (tmp_path / "models" / "model_40.ckpt").rename(tmp_path / "models" / "model_final.ckpt")
    assert_same_agent(tmp_path, finished_once)


def test_a_full_disk_under_tensorboard_is_explained_at_once(tmp_path):
    log = started(TensorBoardLogger(None), tmp_path)
    (events,) = (tmp_path / "tf_logs").iterdir()
    events.unlink()
    events.symlink_to("/dev/full")
    with pytest.raises(pyrl.RunError, match="tfevents.*the disk is full"):
        log.after_iteration(1, {"loss": 0.5})


def test_a_resume_never_replaces_a_checkpoint_that_came_from_elsewhere(finished):
    manifest = finished / ".pyrl-files"
    manifest.write_text(manifest.read_text().replace("models/model_final.ckpt\n", ""))
    before = contents(finished)
    with pytest.raises(pyrl.InputError, match="would overwrite .*model_final.ckpt"):
        pyrl.run(toy_config(), work_dir=finished, auto_resume=True)
    assert contents(finished) == before


def test_a_resume_takes_the_best_checkpoint_if_it_is_the_latest_and_a_new_demo_weight(finished):
    (finished / "models" / "model_final.ckpt").unlink()
    changes = {"train_cfg.total_steps": 80, "agent_cfg": dict(dapg_lambda=2, dapg_damping=0.5)}
    pyrl.run(toy_config(changes), work_dir=finished, auto_resume=True)
    assert [row["step"] for row in rows(finished)] == [40, 80]
    assert checkpoint(finished)["agent"]["dapg_lambda"] == 2 * 0.5


def test_an_impossible_path_is_bad_input(tmp_path):
    with pytest.raises(pyrl.InputError, match="File name too long"):
        pyrl.run(CFG, work_dir=tmp_path / ("x" * 300))
    with pytest.raises(pyrl.InputError, match="does not exist"):
        pyrl.load_policy(tmp_path / ("x" * 300))


def test_shipped_configs_of_one_file_name_get_different_folders():
    names = ["ppo_dapg", "bc/pickcube_state", REPOSITORY / "configs" / "sac" / "pickcube_state.py"]
    assert list(map(config_name, names)) == ["ppo_dapg", "bc/pickcube_state", "sac/pickcube_state"]


def test_a_signal_cannot_interrupt_the_saving_after_a_failure(tmp_path, monkeypatch):
    def fail(*_):
        raise pyrl.RunError("another rank died")

    def write_when_signalled(path, content):
        signal.raise_signal(signal.SIGTERM)
        write_bytes(path, content)

    monkeypatch.setattr("pyrl.engine.hooks.loggers.JsonLogger.after_iteration", fail)
    monkeypatch.setattr("pyrl.engine.checkpointer.write_bytes", write_when_signalled)
    with pytest.raises(pyrl.RunError, match="another rank died"):
        pyrl.run(toy_config(), work_dir=tmp_path)
    assert checkpoint(tmp_path, 40)["progress"]["step"] == 40


def test_a_live_folder_is_refused(finished):
    with RunDir(finished).locked(), pytest.raises(pyrl.InputError, match="Another run is using"):
        pyrl.run(CFG, work_dir=finished, auto_resume=True)


def test_clean_up_deletes_only_what_pyrl_wrote(finished):
    theirs = [finished / name for name in ("notes.log", "models/keep.ckpt", "eval_40/plot.png")]
    for path in theirs:
        path.write_text("mine")
    pyrl.run(toy_config({"train_cfg.total_steps": 80}), work_dir=finished, clean_up=True)
    assert all(path.read_text() == "mine" for path in theirs)
    assert not (finished / "models" / "model_best.ckpt").exists()
    assert checkpoint(finished)["progress"]["step"] == 80


def test_a_users_own_config_py_is_not_overwritten(tmp_path):
    (tmp_path / "config.py").write_text("mine")
    with pytest.raises(pyrl.InputError, match="which pyrl did not write"):
        pyrl.run(CFG, work_dir=tmp_path, clean_up=True)
    assert (tmp_path / "config.py").read_text() == "mine"


def test_the_same_command_works_twice_and_evaluation_takes_the_newest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (pyrl.run(toy_config({"train_cfg.total_steps": 40})).work_dir for _ in range(2))
    assert first != second and first.parent == tmp_path / "work_dirs" / "config"
    assert pyrl.run(CFG, evaluation=True).work_dir == second
    assert (second / "test" / "summary.json").exists()


def test_a_full_disk_is_explained_and_the_old_file_stays(tmp_path):
    (path := tmp_path / "model.ckpt").write_text("old")
    with pytest.raises(pyrl.RunError, match="the disk is full") as caught, atomic_path(path) as partial:
        partial.symlink_to("/dev/full")
        partial.write_bytes(b"new")
    assert caught.value.__cause__.errno == errno.ENOSPC
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.slow
def test_a_run_on_a_full_disk_says_so_and_keeps_its_checkpoint(finished):
    before = (finished / "models" / "model_final.ckpt").read_bytes()
    limit = len(before) // 2
    done = subprocess.run(
        [*RUN_RL, write_config(finished.parent), "--work-dir", finished, "--auto-resume"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "the disk is full" in done.stderr and "Traceback" not in done.stderr
    assert (finished / "models" / "model_40.ckpt").read_bytes() == before
    assert list(finished.rglob(".pyrl-partial-*")) == []


def test_a_run_folder_of_format_1_opens_and_continues(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run_v1", tmp_path / "run")
    assert pyrl.load_policy(folder / "models" / "model_final.ckpt").act([[0, 0, 1, 1, 0]]).shape == (1, 2)
    assert pyrl.run(toy_config(), work_dir=folder, auto_resume=True).step == 120
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 3
