import random

import pytest

from tests.chaos import run_chaos


@pytest.mark.slow
def test_runs_finish_whole_whichever_process_is_killed(tmp_path):
    victims = ["worker", "checkpoint", "worker", "rank", "worker", "launcher", "worker"]
    assert run_chaos(tmp_path, victims, iterations=24, rng=random.Random(0)) >= 1
