import subprocess
import sys

import pytest

from tests.conftest import REPOSITORY


@pytest.mark.slow
@pytest.mark.maniskill2
def test_a_dry_gpu_check_runs_every_step_and_ends_with_one_table():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--dry"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    table = done.stdout[done.stdout.index("| Check |") :]
    for row in ("`gpu` tests | passed", "plain PyTorch / ours", "compiled PyTorch", "quick start", "Embree"):
        assert row in table
    assert all(line.startswith("|") for line in table.splitlines())
