"""A large model is copied only where a checkpoint may need it."""

import math
import signal

import pytest

import pyrl
from pyrl.agents.ppo import PPO
from pyrl.engine import checkpointer
from tests.runs import assert_same_agent, checkpoint, rows, toy_config

CFG = toy_config({"train_cfg": dict(total_steps=280, n_checkpoint=120)})
STEPS = list(range(40, 281, 40))


def train(work_dir, monkeypatch, is_large, stop_after=None):
    """Returns the steps at which the model was copied."""
    copied, update, state_dict = [], PPO.update, PPO.state_dict

    def update_or_stop(ppo, *arguments):
        metrics = update(ppo, *arguments)
        if 40 * ppo.updates == stop_after:
            signal.raise_signal(signal.SIGTERM)
        return metrics

    with monkeypatch.context() as patch:
        patch.setattr(PPO, "update", update_or_stop)
        patch.setattr(PPO, "state_dict", lambda ppo: copied.append(40 * ppo.updates) or state_dict(ppo))
        # However slow the machine, the time for another copy never comes.
        patch.setattr(checkpointer, "_SECONDS_PER_SECOND_OF_COPYING", math.inf)
        if is_large:
            patch.setattr(checkpointer, "_LARGE_PARAMETERS", 100)
        pyrl.run(CFG, work_dir=work_dir, seed=0, auto_resume=True)
    return copied


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A run that is copied after every iteration, and so shows the right state at each step."""
    folder = tmp_path_factory.mktemp("small")
    # Once an iteration, and once more for model_final.
    assert train(folder, pytest.MonkeyPatch, is_large=False) == [*STEPS, 280]
    return folder


def test_a_large_model_is_seldom_copied_but_each_checkpoint_is_current(small, tmp_path, monkeypatch):
    assert train(tmp_path, monkeypatch, is_large=True) == [40, 120, 240, 280, 280]
    for label, step in ((120, 120), (240, 240), ("final", 280)):
        progress = checkpoint(tmp_path, label)["progress"]
        assert (progress["step"], progress["rows"], progress["unreported"]) == (step, step // 40, None)
        assert_same_agent(small, tmp_path, label)


@pytest.mark.parametrize(("stop_after", "saved"), [(80, 40), (200, 120)])
def test_a_stopped_run_resumes_from_the_last_copy_and_ends_the_same(
    small, tmp_path, monkeypatch, stop_after, saved
):
    with pytest.raises(pyrl.Stopped):
        train(tmp_path, monkeypatch, is_large=True, stop_after=stop_after)
    assert [path.name for path in tmp_path.glob("models/*")] == [f"model_{saved}.ckpt"]
    stored = checkpoint(tmp_path, saved)
    assert stored["progress"]["step"] == 40 * stored["agent"]["updates"] == saved
    assert rows(tmp_path)[-1]["step"] == stop_after
    train(tmp_path, monkeypatch, is_large=True)
    assert [row["step"] for row in rows(tmp_path)] == STEPS
    assert_same_agent(small, tmp_path)
