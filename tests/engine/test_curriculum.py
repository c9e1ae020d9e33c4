import os
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch

import pyrl
from pyrl.engine.checkpoint import read_checkpoint
from pyrl.engine.config import check_for_training
from pyrl.engine.hooks.base import HookList
from pyrl.engine.hooks.curriculum import CurriculumConfig, ReverseCurriculum
from pyrl.engine.hooks.diagnosis import Diagnosis
from pyrl.engine.plan import RankPlan, make_plan
from pyrl.sim.make import make_env
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.sim.vec.stepper import Stepper
from pyrl.utils.processes import memory_file
from tests.runs import REPOSITORY, assert_ranks_ended_equal, checkpoint, parsed, rows, toy_config


def new_curriculum():
    states = np.arange(11, dtype=np.float32)[:, None]
    return closing(
        ReverseCurriculum(CurriculumConfig(step_size=5, min_episodes=2), [(7, states, {"model_id": "mug"})])
    )


def outcomes(step, *successes):
    return EpisodeStats([[1, 0.0, 0.0, 0, step, success] for success in successes], ["success"])


def test_the_frontier_moves_back_with_success_and_then_hands_over():
    with new_curriculum() as curriculum, new_curriculum() as resumed:
        frontiers = curriculum.starts.frontiers
        assert curriculum.follow(outcomes(9, 0, 1), 0.0)["curriculum/success"] == 0.5
        assert frontiers.tolist() == [9]
        curriculum.follow(outcomes(9, 1, 1), 0.0)
        assert frontiers.tolist() == [4]
        starts = [curriculum.starts.choose(seed) for seed in range(50)]
        assert min(start.step for start in starts) == 4
        assert all(start.seed == 7 and start.state[0] == start.step for start in starts)

        resumed.load_state_dict(curriculum.state_dict())
        resumed.follow(outcomes(4, 1, 1), 0.0)
        assert resumed.follow(outcomes(0, 1, 1), 0.0)["curriculum/solved_share"] == 1
        assert resumed.starts.choose(0) is None


def test_a_checkpoint_with_the_curriculum_in_its_progress_gives_it_its_frontiers(tmp_path):
    content = checkpoint(REPOSITORY / "tests/fixtures/run_v1")
    assert "hooks" not in content
    content["progress"]["curriculum"] = {"lengths": [10], "frontiers": [4], "outcomes": [[True]]}
    content["progress"]["phase_seconds"] = {"update": 2.5}
    torch.save(content, tmp_path / "model.ckpt")
    states = read_checkpoint(tmp_path / "model.ckpt").hooks
    diagnosis = Diagnosis(make_plan(parsed(toy_config()), [RankPlan()]), renders_on_gpu=False)
    with new_curriculum() as curriculum:
        HookList([curriculum, diagnosis]).load_state_dict(states)
        assert curriculum.starts.frontiers.tolist() == [4]
        # With the stored outcome, one more is enough.
        curriculum.follow(outcomes(4, 1), 0.0)
        assert curriculum.starts.frontiers.tolist() == [0]
    assert diagnosis.state_dict() == {"seconds": {"update": 2.5}}


def test_an_unsolved_curriculum_hands_over_in_time_and_is_not_logged_as_solved():
    with new_curriculum() as curriculum:
        assert curriculum.follow(EpisodeStats(), progress=0.5) == {"curriculum/episodes": 0}
        assert curriculum.starts.choose(0) is None


def rfcl(**keys):
    demos = [(seed, np.zeros((101, 1), np.float32), {}) for seed in range(3)]
    return closing(ReverseCurriculum(CurriculumConfig(weighted=True, hand_over_at=0.6, **keys), demos))


def test_weighted_demonstrations_are_drawn_by_how_much_is_left_until_the_hand_over():
    with rfcl() as curriculum:
        curriculum.starts.frontiers[:] = [75, 25, -1]
        drawn = [curriculum.starts.choose(seed).demo for seed in range(1000)]
        assert np.bincount(drawn, minlength=3).tolist() == pytest.approx([750, 250, 0], abs=40)
        curriculum.starts.frontiers[1] = -1
        assert curriculum.follow(EpisodeStats(), 0.0)["curriculum/solved_share"] == 2 / 3
        assert curriculum.starts.choose(0) is None


def test_the_forward_curriculum_prefers_the_seeds_that_are_solved_sometimes():
    results = {0: [1, 1, 1, 1, 0], 1: [1, 0, 0, 0, 0, 0], 2: [0, 1, 0]}
    episodes = [[1, 0.0, 0.0, -1, number, each] for number, own in results.items() for each in own]
    with rfcl(forward_seeds=3) as curriculum, rfcl(forward_seeds=3) as resumed:
        curriculum.follow(EpisodeStats(episodes, ["success"]), 0.9)
        # The seeds rank third, second and first by score, and the other way round by their wait.
        by_rank = np.array([4.0, 3, 2]) ** -10 / (np.array([4.0, 3, 2]) ** -10).sum()
        resumed.load_state_dict(curriculum.state_dict())
        assert resumed.starts.seed_chances == pytest.approx(0.9 * by_rank + 0.1 * by_rank[::-1])
        starts = [resumed.starts.choose(seed) for seed in range(200)]
        assert {(start.seed, start.state) for start in starts if start.step == 2} == {
            (resumed.starts.forward_seeds[2], None)
        }
        assert 160 < sum(start.step == 2 for start in starts) < 195


@pytest.mark.slow
@pytest.mark.maniskill2
def test_rfcl_hands_its_buffer_over_and_resumes_with_both(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = {
        "train_cfg": dict(total_steps=160, warm_steps=20, n_steps=20, n_updates=1, n_log=40, n_eval=None),
        "train_cfg.curriculum_cfg": dict(forward_seeds=2, hand_over_by=0.5),
        "agent_cfg": dict(batch_size=8, demo_replay_cfg=dict(record=dict(num=1, expert="scripted"))),
        "env_cfg.horizon": 10,
        "rollout_cfg": dict(num_procs=1, envs_per_proc=1),
        "eval_cfg": None,
        "log_cfg.tensorboard": False,
    }
    for total in (160, 200):
        pyrl.run(
            "rfcl/state",
            cfg_options=changes | {"train_cfg.total_steps": total},
            work_dir="run",
            auto_resume=True,
        )
        saved = torch.load(tmp_path / "run/models/replay_0_of_1.pt")
        assert (saved["handed_over_at"], saved["frozen"]["added"], saved["added"]) == (80, 80, total - 80)
    # Each buffer's first collection is its warm-up.
    assert [row["train/total_updates"] for row in rows("run")] == [1, 3, 4, 6, 8]
    assert (np.array(checkpoint("run")["hooks"]["ReverseCurriculum"]["seeds"]["outcomes"]) >= 0).any()


def test_a_start_is_reset_with_its_demonstrations_seed_and_options():
    env = mock.Mock(spec_set=["spec", "settings", "reset", "set_state", "camera_seconds"], camera_seconds=0.0)
    with closing(make_env(dict(env_name="Pendulum-v1"))) as real:
        env.spec, env.settings, env.set_state.return_value = real.spec, real.settings, real.reset(0)
    descriptor = memory_file("slots")
    with new_curriculum() as curriculum:
        Stepper([env], range(1), 1, descriptor, {}, curriculum.starts).reset([0], seed=0)
    os.close(descriptor)
    env.reset.assert_called_once_with(7, exact=True, options={"model_id": "mug"})


def test_wrappers_are_refused_before_the_run():
    config = parsed("few_demos/peg_state", ["train_cfg.curriculum_cfg=dict(step_size=4)"])
    with pytest.raises(pyrl.InputError, match="curriculum_cfg .* env_cfg.extra_wrappers"):
        check_for_training(config)


@pytest.mark.maniskill2
@pytest.mark.parametrize("control_mode", ["pd_ee_target_delta_pose", "pd_joint_target_delta_pos"])
def test_a_controller_with_a_target_holds_the_arm_where_a_start_puts_it(control_mode):
    with closing(make_env(dict(env_name="PickCube-v0", control_mode=control_mode))) as env:
        still = np.zeros(env.spec.action.shape, np.float32)
        env.reset(0)
        for action in [still + np.eye(len(still), dtype=np.float32)[0]] * 2 + [still] * 10:
            env.step(action)
        state, hand = env.get_state(), env.native.tcp.pose.p
        env.reset(0)
        env.set_state(state)
        for _ in range(5):
            env.step(still)
        np.testing.assert_allclose(env.native.tcp.pose.p, hand, atol=0.005)


@pytest.mark.slow
@pytest.mark.maniskill2
@pytest.mark.parametrize("config", ["ppo_dapg_state", "sac/pickcube_state"])
def test_two_ranks_share_their_frontiers_and_resume_with_them(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Every judgement moves a frontier one step, and a hand-over comes only with the run's last step.
    curriculum = dict(step_size=1, min_episodes=1, success_rate=0, time_factor=0.1, hand_over_by=1.0)
    changes = {
        "custom_imports": dict(imports=["tests.spy"], paths=[str(REPOSITORY)]),
        "train_cfg": dict(total_steps=240, n_steps=60, n_log=60, warm_steps=0, n_updates=1),
        "train_cfg.n_eval": None,
        "train_cfg.n_checkpoint": 120,
        "train_cfg.curriculum_cfg": curriculum,
        "agent_cfg": dict(batch_size=30, demo_replay_cfg=dict(record=dict(num=1))),
        "rollout_cfg": dict(num_procs=2, envs_per_proc=1),
        "eval_cfg": None,
        "log_cfg.tensorboard": False,
    }
    flags = dict(cfg_options=changes, work_dir="run", gpu_ids=[0, 1], device="cpu", seed=0, auto_resume=True)
    pyrl.run(config, **flags)
    whole = [row.get("curriculum/frontier") for row in rows("run")]
    assert whole[0] > whole[1] > whole[2] > 0 and whole[3] is None
    for label in ("final", 240):
        (tmp_path / f"run/models/model_{label}.ckpt").unlink()
    pyrl.run(config, **flags)
    assert [row.get("curriculum/frontier") for row in rows("run")] == whole
    assert_ranks_ended_equal("run", 2)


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
    assert len(checkpoint(result.work_dir)["hooks"]["ReverseCurriculum"]["frontiers"]) == 1
