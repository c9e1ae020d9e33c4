"""What a resumed off-policy run does, and says, when its saved replay buffer is not the one it needs."""

import os
import shutil

import pytest

import pyrl
from tests.launch.test_ranks import algorithm
from tests.runs import rows, toy_config
from tests.toys import write_reach_demos


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sac")
    changes = {"rollout_cfg.num_procs": 1, "train_cfg.total_steps": 28}
    cfg = toy_config(algorithm("SAC", write_reach_demos(folder / "demos.h5")) | changes)
    return cfg, pyrl.run(cfg, work_dir=folder / "run", seed=0).work_dir


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "run")


@pytest.fixture
def extend(trained, run, capfd):
    def to(steps, **train):
        changes = {"train_cfg": dict(total_steps=steps, **train)}
        pyrl.run(trained[0], work_dir=run, auto_resume=True, cfg_options=changes)
        return capfd.readouterr().err

    return to


def test_a_damaged_buffer_is_refilled(run, extend):
    os.truncate(run / "models" / "replay_0_of_1.pt", 1000)
    assert "replay_0_of_1.pt is damaged. The buffer refills for 14 steps" in extend(56)
    assert [row["train/total_updates"] for row in rows(run)][-1] == 2 + 2


def test_an_older_buffer_is_used_and_named(run, extend):
    assert "train_cfg.save_replay is False" in extend(56, save_replay=False)
    assert "buffer is that of step 28, not of step 56" in extend(63)


def test_an_older_buffer_that_is_too_small_is_filled_up_first(run, extend):
    extend(56, save_replay=False)
    updates = rows(run)[-1]["train/total_updates"]
    # The 28 saved steps need two more collections of 7, and each of the other two is followed by an update.
    extend(84, warm_steps=42)
    assert rows(run)[-1]["train/total_updates"] == updates + 2


def test_an_extension_that_would_only_refill_is_refused_with_the_true_cause(run, extend):
    (run / "models" / "replay_0_of_1.pt").rename(run / "models" / "replay_0_of_2.pt")
    with pytest.raises(pyrl.InputError, match=r"saved by 2 rank\(s\), not by 1.*nothing would be learned"):
        extend(42)
    assert (run / "models" / "model_final.ckpt").exists()


def test_a_damaged_line_of_metrics_does_not_stop_a_resume(run, extend):
    (run / "metrics.jsonl").write_bytes(b"\xff\0\n")
    extend(35)
    damaged, *_, last = (run / "metrics.jsonl").read_bytes().splitlines()
    assert damaged == b"\xff\0" and b'"step": 35' in last
