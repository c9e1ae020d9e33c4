"""How many steps a run takes, and in what collections."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrl.engine.plan import RankPlan, make_plan
from tests.migration.helpers import config_of
from tests.runs import parsed, toy_config


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_more_gpus_enlarge_an_offline_minibatch_but_add_no_steps(ranks):
    cfg = config_of("BC", batch_size=256) | dict(
        train_cfg=dict(total_steps=6000, n_eval=500, n_checkpoint=20)
    )
    totals = make_plan(parsed(cfg), [RankPlan()] * ranks).totals
    assert (totals.total_steps, totals.n_eval, totals.n_checkpoint) == (6000, 500, 20)
    assert totals.batch_size == 256 * ranks


def collections(total_steps, n_steps, ranks=1):
    changes = {"train_cfg.n_steps": n_steps, "scale_cfg.sizes": "total", "rollout_cfg.num_procs": "auto"}
    plan, sizes = make_plan(parsed(toy_config(changes)), [RankPlan()] * ranks), []
    while sum(sizes) < total_steps:
        sizes.append(sum(plan.next_collection(total_steps - sum(sizes))))
    return sizes


def test_a_handful_of_steps_is_shared_with_the_collection_before():
    assert collections(10243, 1024) == [1024] * 9 + [514, 513]


@given(st.integers(300, 3000), st.integers(8, 300), st.integers(1, 8))
def test_no_collection_is_under_a_quarter_of_n_steps(total_steps, n_steps, ranks):
    sizes = collections(total_steps, n_steps, ranks)
    assert sum(sizes) == total_steps and n_steps / 4 <= min(sizes) and max(sizes) < n_steps + ranks
