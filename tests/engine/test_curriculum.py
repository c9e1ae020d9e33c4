from contextlib import closing

import numpy as np
import pytest

import pyrl
from pyrl.engine.curriculum import ReverseCurriculum
from pyrl.engine.settings import CurriculumSettings
from pyrl.sim.episodes import Episode
from tests.runs import checkpoint, rows


def new_curriculum():
    states = np.arange(11, dtype=np.float32)[:, None]
    return closing(ReverseCurriculum(CurriculumSettings(step_size=5, min_episodes=2), [(7, states)]))


def outcomes(row, *successes):
    return [Episode(1, 0.0, 0.0, {"success": success}, (0, row)) for success in successes]


def test_the_frontier_moves_back_with_success_and_then_hands_over():
    with new_curriculum() as curriculum, new_curriculum() as resumed:
        frontiers = curriculum.starts.frontiers
        assert curriculum.follow(outcomes(9, 0, 1), 0.0)["curriculum/success"] == 0.5
        assert frontiers.tolist() == [9]
        curriculum.follow(outcomes(9, 1, 1), 0.0)
        assert frontiers.tolist() == [4]
        starts = [curriculum.starts.choose(seed) for seed in range(50)]
        assert min(start.row for start in starts) == 4
        assert all(start.seed == 7 and start.state[0] == start.row for start in starts)

        resumed.load_state_dict(curriculum.state_dict())
        resumed.follow(outcomes(4, 1, 1), 0.0)
        assert resumed.follow(outcomes(0, 1, 1), 0.0)["curriculum/solved_share"] == 1
        assert resumed.starts.choose(0) is None


def test_an_unsolved_curriculum_hands_over_in_time():
    with new_curriculum() as curriculum:
        curriculum.follow([], progress=0.5)
        assert curriculum.starts.choose(0) is None


@pytest.mark.slow
@pytest.mark.maniskill2
def test_demonstration_starts_are_logged_apart_and_never_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = {
        "train_cfg": dict(total_steps=120, n_steps=60, curriculum_cfg=dict(hand_over_by=1.0)),
        "agent_cfg": dict(batch_size=30, num_epoch=1, demo_replay_cfg=dict(record=dict(num=1))),
        "agent_cfg.actor_cfg.head_cfg.init_log_std": -5,
        "rollout_cfg": dict(num_procs=1, envs_per_proc=1),
        "eval_cfg": dict(num=1, save_video=False, env_cfg=dict(horizon=12)),
    }
    result = pyrl.run("ppo_dapg_state", cfg_options=changes, seed=0)
    first, _ = rows(result.work_dir)
    # An untrained policy succeeds only because it starts with the cube at the goal.
    assert first["curriculum/success"] > 0 and "env/success_mean" not in first
    assert result.evaluation["success_rate"] == 0
    assert len(checkpoint(result.work_dir)["progress"]["curriculum"]["frontiers"]) == 1
