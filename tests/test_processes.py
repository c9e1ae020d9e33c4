"""Children, their own children, and output that cannot be written."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pyrl.launch.signals import StopGuard
from pyrl.utils import processes
from pyrl.utils.processes import STOP_SIGNALS, Child, handling

WRITER = """
import argparse, sys
from pyrl.cli.main import run_handler

def handler(_):
    print("a result")
    print("progress", file=sys.stderr)
    open(sys.argv[1], "w").close()

sys.exit(run_handler(argparse.Namespace(handler=handler)))
"""
SUSPENDED = """
import sys, time
from pyrl.launch.signals import StopGuard
from pyrl.utils.processes import Child
from tests.test_processes import start_helpers

with StopGuard():
    child = Child(start_helpers, (), {})
    print(child.channel.recv(), flush=True)
    time.sleep(600)
"""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_helpers(channel):
    with multiprocessing.get_context("fork").Pool(1), subprocess.Popen(["sleep", "600"]):
        channel.send("started")
        time.sleep(600)


def hang_up(channel):
    channel.close()
    time.sleep(600)


@pytest.mark.parametrize("guard", [StopGuard, lambda: handling(STOP_SIGNALS, lambda *_: None)])
def test_a_fork_can_be_terminated_as_a_pool_needs(guard):
    with guard():
        for _ in range(10):
            fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(10,))
            fork.start()
            fork.terminate()
            fork.join()
            assert fork.exitcode == -signal.SIGTERM


def test_what_a_child_started_dies_with_it_though_nobody_cleans_up():
    child = Child(start_helpers, (), {})
    try:
        child.channel.recv()
        helpers = psutil.Process(child.pid).children()
        child.signal(signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, helpers)))
        assert len(helpers) == 2
    finally:
        child.end()


def test_our_own_kill_is_not_blamed_on_memory(monkeypatch):
    monkeypatch.setattr(processes, "_SECONDS_TO_EXIT", 0.1)
    child = Child(hang_up, (), {})
    with pytest.raises(EOFError):
        child.channel.recv()
    assert child.cause_of_death() == "closed its connection, but did not exit"


def test_ctrl_z_suspends_every_process_and_fg_resumes_them(pytestconfig):
    command = [sys.executable, "-c", SUSPENDED]
    options = dict(stdout=subprocess.PIPE, cwd=pytestconfig.rootpath, preexec_fn=os.setpgrp)
    with subprocess.Popen(command, **options) as process:
        try:
            process.stdout.readline()
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            for number, status in 2 * [(signal.SIGTSTP, "stopped"), (signal.SIGCONT, "sleeping")]:
                process.send_signal(number)
                wait_until(lambda wanted=status: [member.status() for member in family] == 4 * [wanted])
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("redirection", "status", "said"),
    [
        (">&{pipe} 2>&1", 0, ""),
        (">&{pipe}", 0, "progress\n"),
        ("2>/dev/full", 0, ""),
        (">&- 2>&-", 0, ""),
        (">/dev/full", 1, "progress\nError: Standard output cannot be written: No space left on device.\n"),
    ],
)
def test_work_goes_on_when_output_fails_and_only_a_lost_result_is_an_error(
    tmp_path, redirection, status, said
):
    reader, pipe = os.pipe()
    os.close(reader)
    command = ["bash", "-c", f'"$@" {redirection.format(pipe=pipe)}', "-", sys.executable, "-c", WRITER]
    done = subprocess.run([*command, tmp_path / "done"], capture_output=True, text=True, pass_fds=[pipe])
    os.close(pipe)
    assert (done.returncode, done.stderr) == (status, said) and (tmp_path / "done").exists()


def test_only_a_process_without_torch_has_its_imports_kept_from_the_garbage_collector():
    script = """
import gc, sys
from pyrl.utils.processes import first_imports
sys.modules.update(dict.fromkeys(sys.argv[1:]))
before = gc.get_freeze_count()
with first_imports():
    during = gc.isenabled()
print(during, gc.isenabled(), gc.get_freeze_count() > before)
"""
    for loaded, expected in (([], "False True True"), (["torch"], "True True False")):
        assert subprocess.check_output([sys.executable, "-c", script, *loaded], text=True).strip() == expected
