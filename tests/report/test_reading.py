import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrl.config.text import MAX_SAVED_BYTES, config_source, read_saved_config
from pyrl.errors import InputError
from pyrl.report.charts import MAX_POINTS, Curve, band_over, curves_of
from pyrl.report.groups import group_by_config
from pyrl.report.page import PHASES, bottleneck, choose_videos, duration, time_shares
from pyrl.report.runs import MAX_RUNS, read_runs
from tests.report.folders import RUN_V1, write_evaluation, write_run

VIDEO = b"\0\0\0\x20ftyp".ljust(100, b"\0")
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("a{}'\"\\\né", max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["lr", "class", "a.b", -1]), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(value=VALUES)
def test_every_saved_config_is_read_back(tmp_path, value):
    (tmp_path / "config.py").write_text(config_source({"section": value}), encoding="utf-8")
    assert read_saved_config(tmp_path / "config.py") == {"section": value}


@pytest.mark.parametrize(
    "source",
    [
        "open('ran', 'w')",
        "a = dict(b=open('ran', 'w'))",
        "import os",
        "a = dict(**b)",
        "a = {**{}}",
        "a = {[]: 1}",
        "a = 9**9**9",
        "a = (",
        "a = '\0'",
        pytest.param("a = " + "[" * 5000, id="deep"),
        pytest.param("#" * (MAX_SAVED_BYTES + 1), id="large"),
    ],
)
def test_a_config_that_is_not_plain_values_is_left_out_and_never_run(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (write_run(tmp_path / "run") / "config.py").write_text(source)
    (run,) = read_runs([tmp_path / "run"])
    assert run.config is None and run.problems[0].startswith("config.py is left out")
    assert run.history.step == 300 and not Path("ran").exists()


def test_the_first_format_of_a_run_is_read():
    (run,) = read_runs([RUN_V1])
    assert (run.name, run.seed, run.problems, run.plan.total_steps) == ("run_v1", 0, [], 40)
    assert run.config["agent_cfg"]["actor_cfg"]["optim_cfg"] == {"type": "Adam", "lr": 0.003}
    assert [(e.step, e.num, e.success_rate) for e in run.evaluations] == [(40, 4, 0.0)]
    assert run.history.phase_seconds.keys() == PHASES.keys() - {"cloning", "other"}


def test_runs_that_differ_only_in_their_seed_form_a_group(tmp_path):
    paths = [
        write_run(tmp_path / "ppo_seed10", seed=10, limit=math.nan),
        write_run(tmp_path / "sac", lr=0.1),
        write_run(tmp_path / "ppo_seed11", limit=math.nan),
        write_run(tmp_path / "two_ranks", lr=0.1, ranks=2),
        write_run(tmp_path / "x", lr=2e4),
        write_run(tmp_path / "y", lr=20000),
    ]
    groups = group_by_config(read_runs([*paths, paths[0]]))
    assert [(group.label, len(group.runs)) for group in groups] == [
        ("ppo", 2),
        ("sac", 1),
        ("two_ranks", 1),
        ("x and 1 more", 2),
    ]


def test_names_are_as_short_as_tells_runs_apart(tmp_path):
    for name in ("a/seed0", "b/seed0", "b/seed1", "quickstart/20260101_120000"):
        write_run(tmp_path / name)
    runs = read_runs(sorted(tmp_path.iterdir()))
    assert [run.name for run in runs] == ["a/seed0", "b/seed0", "seed1", "quickstart/20260101_120000"]


def test_a_band_is_the_mean_and_range_where_all_runs_have_data():
    band = band_over([Curve(*np.array([[0, 10, 20], [0, 1, 1]])), Curve(*np.array([[5, 15], [0.1, 0.3]]))])
    np.testing.assert_allclose(band, [[5, 10, 15], [0.3, 0.6, 0.65], [0.1, 0.2, 0.3], [0.5, 1, 1]])
    assert band_over([Curve(*np.array([[1], [0]])), Curve(*np.array([[2], [0]]))]).x.size == 0


def test_a_long_curve_is_averaged_and_gaps_are_skipped(tmp_path):
    runs = read_runs([write_run(tmp_path / "run", [0, None, 1, math.nan] * MAX_POINTS)])
    (curve,) = curves_of(runs, "test/success_rate", "time")
    assert curve.y.tolist() == [0.5] * MAX_POINTS and curve.x[:2].tolist() == [20, 60]


def test_a_live_run_that_went_back_to_a_checkpoint(tmp_path):
    path = write_run(tmp_path / "run", [0.1, 0.2])
    for step in (200, 1000, 100):
        write_evaluation(path, f"eval_{step}", step, [True])
    (path / "eval_300/videos").mkdir(parents=True)
    with (path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 300, "ti')
    (run,) = read_runs([path])
    assert (run.history.step, run.problems, [e.step for e in run.evaluations]) == (200, [], [100, 200])


@pytest.mark.parametrize("name", ["plan.json", "metrics.jsonl", "eval_100/summary.json"])
@pytest.mark.parametrize("content", [b"\xff\n", b"[]\n", b'{"step": "x", "ranks": []}\n'])
def test_a_damaged_file_is_named_and_the_rest_is_read(tmp_path, name, content):
    write_evaluation(write_run(tmp_path / "run"), "eval_100", 100, [True])
    (tmp_path / "run" / name).write_bytes(content)
    (run,) = read_runs([tmp_path / "run"])
    assert len(run.problems) == 1 and name in run.problems[0] and run.config


def test_time_shares_add_up_and_cloning_is_no_bottleneck(tmp_path):
    path = write_run(tmp_path / "run")
    cloning = {"step": 0, "time": 30, "steps_per_second": 0.0, "time/update": 30}
    rows = [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]
    rows = [cloning, *({**row, "time": row["time"] + 30} for row in rows)]
    (path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (run,) = read_runs([path])
    shares = {name: share for name, share in time_shares(run).items() if share}
    assert shares == pytest.approx({"cloning": 0.5, "physics": 0.3, "update": 0.15, "other": 0.05})
    assert bottleneck(run).startswith("Bottleneck: the simulators, 67%")
    assert bottleneck(run).endswith("leaves out cloning.")


def test_videos_are_the_newest_of_each_outcome_and_runs_share_the_budget(tmp_path):
    for name in "ab":
        write_evaluation(write_run(tmp_path / name), "eval_100", 100, [False, True, False, False], VIDEO)
        write_evaluation(tmp_path / name, "eval_300", 300, [True, True, True], VIDEO)

    def chosen(budget):
        videos, left_out = choose_videos(read_runs([tmp_path]), budget)
        return [
            [(v.evaluation.step, v.video.episode, v.video.succeeded) for v in own] for own in videos
        ], left_out

    assert chosen(800) == ([[(300, 0, True), (300, 1, True), (100, 0, False), (100, 2, False)]] * 2, 0)
    assert chosen(499) == ([[(300, 0, True), (100, 0, False)]] * 2, 4)
    assert chosen(0) == ([[], []], 8)


def test_a_file_that_is_no_video_is_not_embedded(tmp_path):
    write_evaluation(write_run(tmp_path / "run"), "eval_100", 100, [True], b"some private text")
    assert choose_videos(read_runs([tmp_path]), 1000) == ([[]], 0)


def test_what_is_no_run_is_refused(tmp_path):
    for path, said in [
        (tmp_path / "x", "No such file"),
        (RUN_V1 / "run.json", "Not a dir"),
        (tmp_path, "no pyrl"),
    ]:
        with pytest.raises(InputError, match=said):
            read_runs([path])
    for index in range(MAX_RUNS + 1):
        (tmp_path / str(index)).mkdir()
        (tmp_path / str(index) / "run.json").write_text('{"version": 1}')
    with pytest.raises(InputError, match=f"at most {MAX_RUNS}"):
        read_runs([tmp_path])
    (tmp_path / "0/run.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="newer pyrl"):
        read_runs([tmp_path / "0"])


def test_durations():
    shown = list(map(duration, [0.04, 12.4, 59.7, 754, 3599.8, 90061]))
    assert shown == ["0.0 s", "12 s", "1 min 0 s", "12 min 34 s", "1 h 0 min", "25 h 1 min"]
