"""The collector on real processes: what is stored, and what a failing simulator does to it."""

import logging
import os
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil
import pytest
import torch

from pyrl.config.load import custom_imports
from pyrl.engine.collector import Collector
from pyrl.errors import InputError, RunError
from pyrl.sim.vec.jobs import run_jobs
from pyrl.sim.vec.setup import RolloutConfig, WorkerSetup
from pyrl.sim.vec.subproc import SubprocVecEnv
from tests import toys
from tests.exploring import assert_counted, counters, counting
from tests.runs import toy_config


def setup_for(limits=(), **env):
    return WorkerSetup(
        dict(env_name="Reach-v9", **env), custom_imports(toy_config()), RolloutConfig(**dict(limits))
    )


def simulator_processes():
    # Other tests leave multiprocessing's tracker behind.
    return [child for child in psutil.Process().children() if "resource_tracker" not in str(child.cmdline())]


@contextmanager
def collector_for(setup, num_procs, envs_per_proc):
    setup = replace(setup, rollout=setup.rollout.model_copy(update={"envs_per_proc": envs_per_proc}))
    with closing(SubprocVecEnv(setup, num_procs, {"success": "max"})) as vec_env:
        collector = Collector(vec_env, torch.device("cpu"), counters)
        collector.reset(seed=0)
        yield collector
    assert simulator_processes() == []


@counting
def half_way_to_the_goal(obs):
    state = obs["state"]
    return (state[:, 2:4] - state[:, :2]).clamp(-1, 1), {"x": state[:, 0]}


def assert_every_transition_is_real(rollout):
    data = rollout.transitions()
    before, after = data.obs["state"], data.next_obs["state"]
    torch.testing.assert_close(after[:, :2], before[:, :2] + 0.25 * data.actions)
    torch.testing.assert_close(after[:, 2:], before[:, 2:] + torch.tensor([0, 0, 0.1]))
    torch.testing.assert_close(data.rewards, -(after[:, :2] - after[:, 2:4]).norm(dim=1))
    assert torch.equal(data.dones, data.rewards > -0.15)
    assert torch.equal(rollout.extras["x"], before[:, 0])
    assert_counted(rollout, (10 * before[:, 4]).round())
    assert torch.equal(rollout.episode_ends, rollout.next_rows >= len(rollout))
    assert len(rollout.obs["state"]) == len(rollout) + rollout.episode_ends.sum()


def test_exact_counts_true_final_observations_and_distinct_seeds():
    with collector_for(setup_for(horizon=7), 2, 3) as collector:
        rollout, episodes = collector.collect(200, half_way_to_the_goal)
        assert len(rollout) == 200
        assert_every_transition_is_real(rollout)
        assert set(episodes.info["success"]) == {0, 1}
        assert episodes.lengths.max() == 7
        first_steps = rollout.obs["state"][:200][rollout.obs["state"][:200, 4] == 0]
        assert len(first_steps.unique(dim=0)) == len(first_steps) > 20
        expected = rollout.obs["state"].clone()

        for size in (1, 4, 7):
            assert_every_transition_is_real(collector.collect(size, half_way_to_the_goal)[0])
        collector.reset(seed=0)
        assert torch.equal(collector.collect(200, half_way_to_the_goal)[0].obs["state"], expected)

        collector.reset(seed=1)
        assert_every_transition_is_real(collector.collect(6, half_way_to_the_goal)[0])

        def forgetful(obs, state):
            return obs["state"][:, :2], {"steps": state["steps"][:1]}, {}

        with pytest.raises(InputError, match=r"forgetful returned a state with the shapes {'steps': \(1,\)}"):
            collector.collect(6, forgetful)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "the gripper fell off"),
        ("segfault", "SIGSEGV"),
        ("kill", "SIGKILL"),
        ("freeze", "in strike"),
        ("leak", "outgrew rollout_cfg.max_memory"),
        ("nan_obs", "observation 'state' holds NaN"),
        ("nan_reward", "reward is nan"),
    ],
)
def test_a_failed_simulator_is_replaced_and_nothing_is_made_up(tmp_path, caplog, fault, cause):
    limits = {"timeout": 3} if fault == "freeze" else {"max_memory": 300 * 10**6}
    setup = setup_for(limits, fault=fault, fault_at=4, fault_file=str(tmp_path / "struck"))
    with caplog.at_level(logging.WARNING), collector_for(setup, 1, 4) as collector:
        rollout, _ = collector.collect(61, half_way_to_the_goal)
        assert len(rollout) == 61
        assert_every_transition_is_real(rollout)
    assert cause in caplog.text and "Simulator 0" in caplog.text and "in the episode of seed 1" in caplog.text


def test_repeated_failure_stops_with_the_first_traceback():
    with (
        pytest.raises(RunError, match=r"(?s)failed 2 times.*in strike.*the gripper fell off"),
        collector_for(setup_for({"max_restarts": 1}, fault="raise"), 1, 1) as collector,
    ):
        collector.collect(50, half_way_to_the_goal)
    assert simulator_processes() == []


def test_idle_simulators_block_instead_of_spinning():
    with collector_for(setup_for(), 1, 1):
        (worker,) = simulator_processes()
        statuses = [worker.cpu_percent(0.1) >= 0 and worker.status() for _ in range(3)]
        assert statuses[-1] == psutil.STATUS_SLEEPING


def test_jobs_come_back_in_order_despite_a_crash(tmp_path):
    setup = setup_for(fault="kill", fault_at=3, fault_file=str(tmp_path / "struck"))
    assert list(run_jobs(setup, toys.step_once, range(12), 2)) == list(range(12))
    assert (tmp_path / "struck").exists()


def test_workers_see_only_their_gpu_and_no_display_or_torch(monkeypatch):
    monkeypatch.setenv("DISPLAY", ":0")
    seen = list(run_jobs(setup_for().on_gpus(("GPU-c", "GPU-d")), toys.surroundings, range(2), 2))
    assert sorted(seen) == [("GPU-c", None, "1", False), ("GPU-d", None, "1", False)]
    assert os.environ["DISPLAY"] == ":0"
