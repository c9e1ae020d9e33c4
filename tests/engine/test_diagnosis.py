"""Runs that are made slow on purpose say where, and their phases account for their time."""

import os
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

import pyrl
from pyrl.agents.common.gradients import GradientStep
from pyrl.engine import timing
from pyrl.engine.hooks.diagnosis import diagnose
from pyrl.engine.metrics import PHASES
from pyrl.engine.plan import RankPlan
from pyrl.engine.timing import LoadMeter
from tests.runs import RUN_RL, rows, toy_config, write_config
from tests.toys import write_reach_demos


def slow_down(monkeypatch, owner, name, seconds):
    original = getattr(owner, name)

    def slowly(*arguments, **options):
        time.sleep(seconds)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, slowly)


@pytest.mark.parametrize(
    ("slow", "verdict", "setting"),
    [
        ("simulator", "the simulators", "rollout_cfg.num_procs"),
        ("files", "reading demonstrations", "max_memory"),
        ("learner", "the learner", "--gpu-ids"),
    ],
)
def test_the_slow_part_is_named(tmp_path, monkeypatch, capfd, slow, verdict, setting):
    import h5py

    demos = dict(type="ReplayMemory", buffer_filenames=write_reach_demos(tmp_path / "d.h5", 40), capacity=20)
    changes = {"agent_cfg.demo_replay_cfg": demos, "env_cfg.delay": 0.04 if slow == "simulator" else 0}
    if slow == "files":
        slow_down(monkeypatch, h5py.Dataset, "__getitem__", 0.05)
    if slow == "learner":
        slow_down(monkeypatch, GradientStep, "apply", 0.35)
    started = time.perf_counter()
    folder = pyrl.run(toy_config(changes), work_dir=tmp_path / "run", seed=0).work_dir
    wall_time = time.perf_counter() - started

    early, last = (line for line in capfd.readouterr().err.splitlines() if "Bottleneck" in line)
    assert verdict in early and verdict in last and setting in last
    logged = rows(folder)
    phases = sum(row[f"time/{phase}"] for row in logged for phase in PHASES)
    assert phases == pytest.approx(logged[-1]["time"], rel=0.05)
    assert all(row["load/memory_mb"] > 100 for row in logged)
    assert 120 * changes["env_cfg.delay"] < logged[-1]["time"] < wall_time


def test_the_load_is_the_share_of_the_ranks_cores_that_worked():
    with closing(LoadMeter(cores=2, gpu=None)) as meter:
        wall, cpu = time.perf_counter(), time.process_time()
        meter.read()
        while time.process_time() < cpu + 0.5:
            pass
        percent = meter.read()["load/cpu_percent"]
        assert percent == pytest.approx(100 * 0.5 / (time.perf_counter() - wall) / 2, rel=0.3)
        time.sleep(0.3)
        assert meter.read()["load/cpu_percent"] < percent / 2


def test_the_load_meter_tells_own_work_from_that_of_other_programs(monkeypatch):
    now = SimpleNamespace(clock=0.0, own=0.0, idle=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now.clock))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {2, 3})
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: 4 * [SimpleNamespace(idle=now.idle, iowait=0)])
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (now.own, 0, 0, 0))
    monkeypatch.setattr(psutil.Process, "children", lambda _: [])
    meter = LoadMeter(cores=2, gpu=None)
    now.clock, now.own, now.idle = 10, 5, 1.5
    load = meter.read()
    assert (load["load/cpu_percent"], load["load/cpu_others_percent"]) == pytest.approx((25, 60))


def test_a_learner_on_crowded_cores_is_told_to_try_one_thread(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    rank = RankPlan("cpu", 0, 0, 256, cores=8)
    assert "OMP_NUM_THREADS=1" in diagnose({"update": 9.0}, rank, others_percent=70)
    assert "Other programs" not in diagnose({"update": 9.0}, rank, others_percent=5)


@pytest.mark.parametrize(("policy", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "active"}, "30000000000")])
def test_torch_loads_with_threads_that_spin_briefly_unless_the_user_chose(tmp_path, policy, spins):
    config = write_config(tmp_path, {"env_cfg": None})
    environment = {k: v for k, v in os.environ.items() if k not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    environment |= {"OMP_DISPLAY_ENV": "verbose", **policy}
    done = subprocess.run([*RUN_RL, config, "--dry-run"], env=environment, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr


@pytest.mark.parametrize(
    ("phase", "num_procs", "advice"),
    [
        ("physics", 2, "Only 2 of a rank's 8 cores simulate"),
        ("physics", 8, "More GPUs will not help"),
        ("camera", 8, "--sim-gpu-ids"),
        ("update", 8, "add GPUs"),
        ("all_reduce", 8, "agent_cfg.batch_size"),
    ],
)
def test_advice_on_a_gpu(phase, num_procs, advice):
    rank = RankPlan("cuda:0", num_procs, 8000, 256, 0, 8, "GPU-a", ("GPU-a",))
    assert advice in diagnose({**dict.fromkeys(PHASES, 1.0), phase: 50.0}, rank)
