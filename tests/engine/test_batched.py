"""The batched path, on a torch env with thousands of instances, and against the process pool."""

import gc
import sys
from contextlib import closing

import pytest
import torch

import pyrl
from pyrl.config.load import custom_imports
from pyrl.engine.collector import Collector
from pyrl.engine.config import check_for_training
from pyrl.engine.metrics import episode_metrics
from pyrl.engine.plan import RankPlan, check_sizes_fit, make_plan
from pyrl.errors import InputError, RunError
from pyrl.sim.make import make_env
from pyrl.sim.vec.setup import RolloutConfig, WorkerSetup, open_vec_env
from tests.agents.helpers import make_agent
from tests.batched_toys import HORIZON, NAME, BatchedSlide
from tests.exploring import assert_counted, counters, counting, no_state, stateless
from tests.runs import EVALUATION, assert_ranks_ended_equal, assert_same_agent, parsed, rows, toy_config

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
INFO_KEYS = {"success": "max", "distance": "mean", "absent": "sum"}
BATCHED = {
    "custom_imports.imports": ["tests.batched_toys"],
    "env_cfg": dict(env_name=NAME, sim_backend="gpu"),
    "rollout_cfg": dict(type="Rollout", num_envs=2048),
    "train_cfg": dict(n_steps=8192, total_steps=16384),
    "agent_cfg.batch_size": 2048,
}


def setup_for(**env):
    return WorkerSetup(
        dict(env_name=NAME, **env), custom_imports(toy_config(BATCHED)), RolloutConfig(envs_per_proc=6)
    )


def batched(num_envs, device=CPU, initial_state=no_state, **env):
    vec_env = open_vec_env(setup_for(sim_backend="gpu", **env), num_envs, device, INFO_KEYS)
    collector = Collector(vec_env, device, initial_state)
    collector.reset(seed=0)
    return collector


def homing(obs):
    """Slowly enough that some episodes arrive and others run out of time."""
    state = obs["state"]
    return -0.8 * state[:, :2], {"x": state[:, 0]}


towards_the_origin = stateless(homing)


def advantages_of(rollout):
    critic_outputs = (rollout.obs["state"] * torch.tensor([3.0, -2.0, 0.5])).sum(1).sin()
    ppo = make_agent("PPO", gamma=0.9, lmbda=0.8, ignore_dones=False, adv_norm=False, rew_norm=False)
    (advantages, _, _), _ = ppo.compute_returns(rollout, critic_outputs)
    return advantages


@pytest.mark.parametrize("device", DEVICES)
def test_thousands_of_instances_give_real_transitions_with_true_final_observations(device):
    collector = batched(4096, torch.device(device), counters)
    # Whole steps, a ragged last one, and less than one.
    for size in (12 * 4096, 3 * 4096 + 1000, 77, 2 * 4096):
        rollout, episodes = collector.collect(size, counting(homing))
        data = rollout.transitions()
        before, after = data.obs["state"], data.next_obs["state"]
        assert len(rollout) == size and str(before.device) == str(rollout.rewards.device) == device
        torch.testing.assert_close(after[:, :2], before[:, :2] + 0.25 * data.actions)
        assert torch.equal(after[:, 2], before[:, 2] + 1) and torch.equal(rollout.extras["x"], before[:, 0])
        torch.testing.assert_close(data.rewards, -after[:, :2].abs().sum(1))
        assert torch.equal(data.dones, data.rewards > -0.2)
        assert_counted(rollout, before[:, 2])
        ended = data.dones | (after[:, 2] == HORIZON)
        is_last = torch.arange(size, device=device) >= size - 4096
        assert torch.equal(rollout.episode_ends, ended | is_last)
        if size % 4096 == 0:
            assert sorted(episodes.lengths) == sorted(after[ended, 2].tolist())
            assert set(episodes.info["success"]) == {0, 1}


@pytest.mark.parametrize("rules", [{}, dict(ignore_dones=True, horizon=5, reward_scale=0.5, use_cost=True)])
def test_the_pool_and_the_batch_give_the_same_advantages_on_the_same_transitions(rules):
    batch = batched(6, listed=True, **rules)
    with closing(open_vec_env(setup_for(listed=True, **rules), 1, CPU, INFO_KEYS)) as processes:
        processes.reset(seed=0)
        pool = Collector(processes, CPU, no_state)
        for size in (6 * 11, 6 * 20 + 4):
            (ours, our_episodes), (theirs, their_episodes) = (
                collector.collect(size, towards_the_origin) for collector in (batch, pool)
            )
            torch.testing.assert_close(vars(ours.transitions()), vars(theirs.transitions()))
            assert torch.equal(ours.episode_ends, theirs.episode_ends) and ours.episode_ends.sum() > 6
            assert ours.dones.any() != bool(rules)
            torch.testing.assert_close(advantages_of(ours), advantages_of(theirs))
            assert len(our_episodes) >= len(their_episodes) > 6
            one, other = our_episodes.columns(), their_episodes.columns()
            assert list(one) == list(other) == ["rewards", "max_single_R", "lens", "success", "distance"]
            for key, values in other.items():
                assert one[key][: len(values)] == pytest.approx(values, abs=1e-5)
            if size % 6 == 0:
                assert episode_metrics(our_episodes) == pytest.approx(
                    episode_metrics(their_episodes), abs=1e-5
                )


def test_collecting_and_logging_make_as_many_python_calls_for_4096_instances_as_for_512():
    def calls(num_envs):
        collector, events = batched(num_envs), []
        gc.disable()
        sys.setprofile(lambda *_: events.append(None))
        try:
            row = episode_metrics(collector.collect(HORIZON * num_envs, towards_the_origin)[1])
        finally:
            sys.setprofile(None)
            gc.enable()
        assert (row["env/lens_min"], row["env/lens_max"]) == (1, HORIZON)
        return len(events)

    calls(512)
    assert calls(4096) == calls(512)


def test_episodes_depend_on_the_seed_alone_and_leave_the_policys_random_numbers():
    def collect(seed, global_seed):
        collector = batched(64)
        collector.reset(seed)
        before = torch.manual_seed(global_seed).get_state()
        rollout, _ = collector.collect(64 * 20, towards_the_origin)
        assert torch.equal(torch.get_rng_state(), before)
        return rollout.obs["state"][: len(rollout)]

    first = collect(1, global_seed=1)
    assert torch.equal(first, collect(1, global_seed=2)) and not torch.equal(first, collect(2, global_seed=1))
    starts = first[first[:, 2] == 0]
    assert len(starts.unique(dim=0)) == len(starts) > 2 * 64


def test_a_batch_gets_clipped_actions_and_may_say_is_success_as_the_single_env_does(monkeypatch):
    step, sent = BatchedSlide.step, []

    def spy(self, actions):
        sent.append(actions)
        *outcome, info = step(self, actions)
        return *outcome, {"is_success": info["success"]}

    monkeypatch.setattr(BatchedSlide, "step", spy)
    wild = torch.tensor([[3.0, -0.5], [0.25, -7.0]])
    rollout, episodes = batched(2, horizon=1).collect(2, stateless(lambda _: (wild, {})))
    assert sent[0].tolist() == [[1, -0.5], [0.25, -1]] and torch.equal(rollout.actions, wild)
    assert len(episodes.columns()["success"]) == 2


def test_nan_in_a_final_observation_stops_the_run():
    with pytest.raises(RunError, match="NaN or infinity.*--auto-resume"):
        batched(8, fault="nan", ignore_dones=True).collect(8 * HORIZON, towards_the_origin)


def test_envs_that_cannot_be_batched_are_refused():
    with pytest.raises(InputError, match="CartPole-v1 has no batched simulation"):
        make_env(dict(env_name="CartPole-v1", sim_backend="gpu"))
    with pytest.raises(InputError, match="must observe torch tensors"):
        batched(8, fault="numpy")


@pytest.mark.parametrize(("sizes", "each"), [("per_gpu", [2048] * 3), ("total", [683, 683, 682])])
def test_instances_scale_with_the_gpus(sizes, each):
    config = parsed(toy_config({**BATCHED, "scale_cfg": dict(sizes=sizes)}))
    plan = make_plan(config, [RankPlan(cores=4)] * 3)
    assert [rank.num_envs for rank in plan.ranks] == each
    assert (plan.totals.num_envs, plan.totals.num_procs) == (sum(each), 0)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"rollout_cfg.num_envs": 10_000}, "rollout_cfg.num_envs .* exceeds train_cfg.n_steps"),
        ({"env_cfg.fix_seed": 0}, "env_cfg.fix_seed works on one env at a time"),
        ({"env_cfg.extra_wrappers": dict(type="ClipAction")}, "env_cfg.extra_wrappers works on one env"),
        ({"train_cfg.curriculum_cfg": {}}, "train_cfg.curriculum_cfg works on one env"),
    ],
)
def test_what_a_batch_cannot_do_is_refused_before_the_run(change, said):
    with pytest.raises(InputError, match=said):
        config = parsed(toy_config({**BATCHED, **change}))
        check_for_training(config)
        check_sizes_fit(config, make_plan(config, [RankPlan()]))


def test_ppo_learns_from_a_batch_and_is_scored_on_the_single_env(tmp_path):
    changes = {"train_cfg.total_steps": 15 * 8192 + 100, "eval_cfg": {**EVALUATION, "num": 20}}
    result = pyrl.run(toy_config({**BATCHED, **changes}), work_dir=tmp_path, seed=0, device="cpu")
    # In the first row, only the episodes that succeeded early have ended.
    _, early, *_, last = (row["env/success_mean"] for row in rows(tmp_path) if "env/success_mean" in row)
    assert result.step == 15 * 8192 + 100 and result.plan["ranks"][0]["num_envs"] == 2048
    assert result.evaluation["success_rate"] >= 0.9 and early < 0.5 < last


@pytest.mark.slow
def test_a_batch_that_differs_from_the_single_env_is_refused(tmp_path):
    with pytest.raises(InputError, match="the single one, which evaluation uses"):
        pyrl.run(toy_config({**BATCHED, "env_cfg.fault": "shape"}), work_dir=tmp_path, device="cpu")


@pytest.mark.slow
def test_a_resumed_batched_run_ends_as_one_left_alone(tmp_path):
    config = toy_config({**BATCHED, "rollout_cfg.reset_each_iteration": True})
    pyrl.run(config, work_dir=tmp_path / "whole", seed=0, device="cpu")
    for steps in (8192, 16384):
        options = {"train_cfg.total_steps": steps}
        pyrl.run(
            config, work_dir=tmp_path / "parts", seed=0, device="cpu", auto_resume=True, cfg_options=options
        )
    assert_same_agent(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.slow
def test_each_rank_owns_a_batch(tmp_path):
    config = toy_config({**BATCHED, "custom_imports.imports": ["tests.batched_toys", "tests.spy"]})
    result = pyrl.run(config, work_dir=tmp_path, seed=0, device="cpu", gpu_ids=[0, 1])
    assert result.step == 2 * 16384 and result.plan["totals"]["num_envs"] == 4096
    assert_ranks_ended_equal(tmp_path, 2)
