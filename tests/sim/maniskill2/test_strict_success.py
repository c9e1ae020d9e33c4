import numpy as np
import pytest

from pyrl.engine.evaluator import _score
from pyrl.engine.metrics import evaluation_metrics
from pyrl.engine.scores import describe, summarize
from pyrl.sim.make import make_env
from pyrl.sim.vec.eval_worker import EvalWorker

pytestmark = pytest.mark.maniskill2


def one_step_episode(task, place=lambda native: None):
    env = make_env(dict(env_name=task, obs_mode="state", control_mode="pd_ee_delta_pose", horizon=1))
    player = EvalWorker([env])
    player.begin(0, None, False)
    place(env.native)
    return _score(player.step(np.zeros(7, np.float32)))


def head_at(depth):
    def place(native):
        # Held still, since a peg behind the box would fall.
        native.peg.lock_motion()
        native.peg.set_pose(native.goal_pose * type(native.goal_pose)([depth, 0, 0]))

    return place


def test_a_peg_behind_the_box_succeeds_by_the_tasks_rule_but_not_strictly():
    scores = [one_step_episode("PegInsertionSide-v0", head_at(depth)) for depth in (-0.03, 0.07, 0.08, 0.4)]
    assert [score.success_once for score in scores] == [False, True, True, True]
    assert [score.strict_success for score in scores] == [False, True, False, False]
    summary = summarize(scores)
    assert (summary["success_rate"], summary["strict_success_rate"]) == (0.75, 0.25)
    assert evaluation_metrics(summary)["test/strict_success_rate"] == 0.25
    assert "strict success 0.25" in describe(summary)


def test_other_tasks_report_no_strict_rate():
    assert "strict_success_rate" not in summarize([one_step_episode("PickCube-v0")])
