"""Ranks that are alive but stuck are noticed, and those that are slow are left alone."""

import contextlib
import socket
import subprocess
import time

import psutil
import pytest

import pyrl
from pyrl.agents.common.gradients import GradientStep
from pyrl.agents.ppo import PPO
from pyrl.engine.config import TrainConfig
from pyrl.errors import RunError
from pyrl.launch import watchdog
from pyrl.launch.watchdog import RankMonitor, check_ranks, pulse_file
from pyrl.utils.pulse import pulse
from tests import runs
from tests.data.demo_samples import open_stream, write_ours

HANGING = {
    "custom_imports.imports": ["tests.toys", "tests.hang_in_update"],
    "train_cfg": dict(total_steps=1e9, stall_timeout=4),
}


@pytest.fixture
def ranks(monkeypatch):
    """Monitors of idle processes. A check counts as a second however soon it comes."""
    monkeypatch.setattr(RankMonitor, "stack", lambda _: "")
    with contextlib.ExitStack() as stack:
        monitors = {}
        for rank in range(2):
            process = stack.enter_context(subprocess.Popen(["sleep", "600"]))
            stack.callback(process.kill)
            runs.wait_until(lambda p=process: psutil.Process(p.pid).status() == psutil.STATUS_SLEEPING)
            monitors[rank] = RankMonitor(process.pid, stack.enter_context(pulse_file()))
            monitors[rank].pulse.set_timeout(50)
        assert check_ranks(monitors) is None
        yield monitors


def first_alarm(monitors, checks, between=lambda: None):
    for count in range(1, checks + 1):
        if error := check_ranks(monitors):
            return count, str(error)
        between()
    return None


def test_a_rank_may_wait_for_a_busy_one_for_any_time(ranks):
    assert first_alarm(ranks, 200, ranks[1].pulse.beat) is None


def test_one_long_call_that_holds_the_gil_raises_no_alarm(ranks):
    # These processes have no thread that could answer for them.
    for monitor in ranks.values():
        monitor.pulse.set_timeout(TrainConfig().stall_timeout)
    assert first_alarm(ranks, 240) is None


def test_the_rank_that_the_others_wait_for_is_named(ranks):
    ranks[0].pulse.beat(is_collective=True)
    checks, message = first_alarm(ranks, 200)
    assert 50 <= checks <= 53 and message.startswith("Rank 1 is stuck") and "stall_timeout" in message


def test_a_deadlock_of_all_ranks_is_noticed(ranks):
    assert first_alarm(ranks, 200)[1].startswith("Ranks 0, 1 are stuck")


def test_a_rank_that_computes_gets_double_time(ranks, monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (time.monotonic() * 1e6, 0, 0, 0))
    assert first_alarm(ranks, 200)[0] == 100


def test_slow_work_can_ask_for_more_time_and_none_waits_for_ever(ranks):
    with ranks[0].pulse.allowing(150):
        assert first_alarm(ranks, 140) is None
    assert first_alarm(ranks, 60)
    ranks[1].pulse.set_timeout(None)
    assert first_alarm(ranks, 200) is None


def test_a_frozen_rank_is_noticed_sooner(ranks):
    ranks[1]._process.suspend()
    runs.wait_until(lambda: ranks[1]._process.status() == psutil.STATUS_STOPPED)
    checks, message = first_alarm(ranks, 200)
    assert checks == 25 and "Lost contact with rank 1" in message


def test_a_lone_rank_that_hangs_stops_with_its_stack_and_saves(tmp_path, monkeypatch):
    apply = GradientStep.apply

    def hang_in_the_second_iteration(step):
        if runs.rows(tmp_path):
            time.sleep(600)
        return apply(step)

    monkeypatch.setattr(GradientStep, "apply", hang_in_the_second_iteration)
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", 0.2)
    with pytest.raises(RunError, match=r"(?s)Rank 0 is stuck.*in hang_in_the_second_iteration"):
        pyrl.run(runs.toy_config({"train_cfg.stall_timeout": 2}), work_dir=tmp_path)
    assert runs.checkpoint(tmp_path, 40)["progress"]["step"] == 40


def test_an_agent_from_outside_shows_progress_without_knowing_of_the_watchdog(tmp_path, monkeypatch):
    beats = []
    monkeypatch.setattr(PPO, "update", lambda *_: beats.append(pulse.beats) or {})
    pyrl.run(runs.toy_config({"train_cfg": dict(total_steps=40, n_updates=3)}), work_dir=tmp_path)
    assert beats[0] < beats[1] < beats[2]


def test_reading_and_sampling_demonstrations_are_progress(tmp_path):
    start = pulse.beats
    with open_stream([write_ours(tmp_path / "a.h5", [2] * 9)]) as stream:
        stream.sample(1)
        loaded = pulse.beats
        stream.sample(1)
    assert start + 9 <= loaded < pulse.beats


@pytest.mark.slow
def test_a_rank_that_hangs_with_the_gil_is_named_and_the_run_saved(tmp_path):
    flags = ("--work-dir", "run", "--num-gpus", 2, "--device", "cpu")
    process = runs.start(runs.write_config(tmp_path, HANGING), *flags, cwd=tmp_path)
    try:
        runs.wait_until(lambda: runs.rows(tmp_path / "run") or process.poll() is not None)
        family = runs.descendants(process)
        assert process.wait(120) == 1 and runs.survivors(family) == []
    finally:
        process.kill()
    said = (tmp_path / "output.txt").read_text()
    assert "Error: Rank 1 is stuck" in said and "hang_in_update.py" in said
    assert runs.checkpoint(tmp_path / "run", 80)["progress"]["step"] == 80


@pytest.mark.slow
def test_ranks_that_srun_starts_find_their_number_and_notice_a_stuck_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    config = runs.write_config(tmp_path, HANGING)
    with contextlib.ExitStack() as stack:
        tasks = []
        for rank in "01":
            (tmp_path / rank).mkdir()
            env = dict(shared, RANK=rank, LOCAL_RANK=rank)
            flags = ("--work-dir", tmp_path / "run", "--device", "cpu")
            tasks.append(runs.start(config, *flags, cwd=tmp_path / rank, env=env))
            stack.callback(tasks[-1].kill)
        assert tasks[0].wait(120) == 1
    assert "Error: Rank 1 is stuck" in (tmp_path / "0" / "output.txt").read_text()
    assert runs.checkpoint(tmp_path / "run", 80)["progress"]["step"] == 80
