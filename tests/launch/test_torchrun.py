"""Two hosts, which are network namespaces made here and joined by a virtual cable."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests import runs
from tests.conftest import skip_or_fail

pytestmark = pytest.mark.slow


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"pyrl-test-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                skip_or_fail("netns")
            stack.callback(ip, "netns", "delete", name)
        ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "cable", "netns", names[1])
        for index, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{index + 1}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        yield names


@pytest.fixture
def start_job(hosts, tmp_path):
    processes = []

    def start(changes):
        config = runs.write_config(tmp_path, changes)
        for index, host in enumerate(hosts):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={index}"]
            torchrun += ["--master-addr=192.0.2.1", "--master-port=29500"]
            run = [runs.RUN_RL[1], config, "--work-dir", "run", "--device", "cpu", "--auto-resume"]
            with (tmp_path / f"host{index}.txt").open("w") as output:
                processes.append(
                    subprocess.Popen(
                        ["ip", "netns", "exec", host, *torchrun, *run],
                        cwd=tmp_path,
                        env={**os.environ, "GLOO_SOCKET_IFNAME": "cable"},
                        stdout=output,
                        stderr=output,
                    )
                )
        return processes[-2:]

    yield start
    for process in processes:
        kill_host(process)


def kill_host(process):
    if process.poll() is None:
        for member in (*runs.descendants(process), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def test_a_job_outlives_the_death_of_a_host(hosts, start_job, tmp_path):
    first, second = start_job({"train_cfg.total_steps": 1e9, "env_cfg.delay": 0.01})
    runs.wait_until(lambda: len(runs.rows(tmp_path / "run")) >= 2 or first.poll() is not None, timeout=400)
    assert first.poll() is None, (tmp_path / "host0.txt").read_text()
    family = runs.descendants(first)
    # The cable goes first, so that no closing socket tells the other host.
    ip("-n", hosts[1], "link", "set", "cable", "down")
    kill_host(second)
    assert first.wait(60) != 0 and runs.survivors(family) == []
    assert "Lost contact with rank 1" in (tmp_path / "host0.txt").read_text()
    assert list((tmp_path / "run" / "models").glob("*.ckpt"))

    ip("-n", hosts[1], "link", "set", "cable", "up")
    each = 40 * (len(runs.rows(tmp_path / "run")) + 2)
    job = start_job({"train_cfg.total_steps": each, "eval_cfg": runs.EVALUATION, **runs.SPYING})
    assert [host.wait(400) for host in job] == [0, 0], (tmp_path / "host0.txt").read_text()
    assert [row["step"] for row in runs.rows(tmp_path / "run")] == list(range(80, 2 * each + 1, 80))
    runs.assert_ranks_ended_equal(tmp_path / "run", 2)
