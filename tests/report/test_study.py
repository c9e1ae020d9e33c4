"""The report as a study: its statistics, and its tables and figures in each format."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from pyrl.cli.main import main
from pyrl.report.statistics import bootstrap_interval, paired_mean_difference, paired_rate_difference
from tests.report.folders import write_evaluation, write_run

AWKWARD = "=1+1|*a*_ <b>\\x{}$&%#~^[y]"


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for lr, ends in ((0.1, (0.2, 0.4, 0.9)), (0.01, (0.7, 0.8, 0.9))):
        for seed, end in enumerate(ends):
            run = write_run(
                Path(f"study/20260101_0000{lr * 100:02.0f}_{seed}"), [0, end / 2, end], lr=lr, size=1
            )
            (run / "run.json").write_text(json.dumps({"version": 1, "seed": seed}))


def table(*arguments):
    assert main(["report", *arguments, "-o", "table.csv", "--force"]) == 0
    return list(csv.DictReader(Path("table.csv").read_text().splitlines()))


def test_the_bootstrap_is_scipys_and_ignores_the_order_of_runs():
    values = np.random.default_rng(1).normal(size=(12, 3))
    theirs = stats.bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    np.testing.assert_allclose(bootstrap_interval(values), theirs, atol=0.04)
    np.testing.assert_array_equal(bootstrap_interval(values), bootstrap_interval(values[::-1]))


def test_paired_intervals_against_known_answers():
    # Agresti's survey of 1,600 voters, asked twice: 150 turned against, and 86 turned for.
    first, second = [True] * 944 + [False] * 656, [True] * 794 + [False] * 150 + [True] * 86 + [False] * 570
    assert paired_rate_difference(first, second) == pytest.approx((-0.04, -0.0587, -0.0212), abs=1e-4)
    assert paired_rate_difference([True] * 20, [True] * 20).high > 0.05
    a, b = [1.0, 5, 3, 8], [2.0, 5.5, 5, 8]
    assert paired_mean_difference(a, b)[1:] == pytest.approx(
        tuple(stats.ttest_rel(b, a).confidence_interval())
    )


def test_runs_are_grouped_and_named_by_what_differs():
    slow, fast = table("study")
    assert (slow["group"], slow["lr"], slow["runs"], fast["group"]) == ("lr=0.01", "0.01", "3", "lr=0.1")
    assert [float(fast[key]) for key in ("mean", "std", "low", "high")] == pytest.approx(
        [0.5, 0.13**0.5, 0.2, 0.9]
    )
    assert [(row["group"], row["runs"]) for row in table("study", "--group-by", "size")] == [("size=1", "6")]
    assert [float(row["mean"]) for row in table("study", "--x", "time", "--at", "25")] == pytest.approx(
        [0.4, 0.25]
    )
    assert [float(row["mean"]) for row in table("study", "--metric", "time/physics")] == [6, 6]


def test_an_unfinished_run_is_left_out_and_a_repeated_seed_is_named(capsys):
    write_run(Path("study/failed"), [0.0], lr=0.1, size=1)
    write_run(Path("study/again"), [0.5] * 3, seed=0, lr=0.1, size=1)
    assert (table("study")[1]["runs"], table("study")[1]["mean"]) == ("4", "0.5")
    output = capsys.readouterr().out
    assert "without a score: failed." in output and "share a seed" in output
    assert main(["report", "study", "-o", "curves.svg"]) == 0
    assert "of 4 runs" in Path("curves.svg").read_text()


def test_a_decimal_name_is_no_earlier_result_and_unlike_tests_are_named(capsys):
    first, second = sorted(Path("study").iterdir())[:2]
    for run, step, outcomes in ((first, 300, [True]), (second, 200, [True, True])):
        for name in (f"test_{step}_light=0", f"test_{step}_light=0.5"):
            summary = write_evaluation(run, name, step, outcomes) / "summary.json"
            summary.write_text(json.dumps(json.loads(summary.read_text()) | {"written_as": name}))
    assert table(f"γ={first}", f"γ={second}", "--test", "light=0.5", "-o", "table.tex")[0]["runs"] == "2"
    said = Path("table.tex").read_text()
    assert f"before their last step: study/{second.name}" in said and "differ in their episodes" in said
    assert r"$\gamma$" in said


def test_test_results_take_the_place_of_trainings():
    # What all runs have logged in training must not stand in for a test that one of them lacks.
    for metrics in Path("study").glob("*/metrics.jsonl"):
        metrics.write_text(metrics.read_text().replace('"time":', '"env/success_mean": 0.5, "time":'))
    for run in sorted(Path("study").iterdir())[1:]:
        write_evaluation(run, "test_300", 300, [True, False, False, False])
        write_evaluation(run, "test_300.1", 300, [False])
        write_evaluation(run, "test_300_dark", 300, [True])
    assert [{row["mean"] for row in table("study", "--test", *name)} for name in ([], ["dark"])] == [
        {"0.25"},
        {"1.0"},
    ]


def test_names_stay_text_in_every_format():
    outputs = [part for suffix in ("md", "csv", "tex", "svg", "pdf") for part in ("-o", f"out.{suffix}")]
    write_run(Path("other"), lr="@x\n\\input{a}", size=1)
    assert main(["report", f"{AWKWARD}=study/20260101_000010_0", "other", "--band", "std", *outputs]) == 0
    assert [
        (row["group"], row["lr"][:3]) for row in csv.DictReader(Path("out.csv").read_text().splitlines())
    ] == [
        (f"'{AWKWARD}", "0.1"),
        ("other", "'@x"),
    ]
    markdown, latex = Path("out.md").read_text().splitlines(), Path("out.tex").read_text()
    assert markdown[2].startswith(r"| =1+1\|\*a\*\_ \<b\>\\x{}\$\&%\#\~^\[y\] | 0.1 | 1 | 300 | 0.20 |")
    assert r"=1+1\textbar{}{*}a{*}\_ \textless{}b\textgreater{}\textbackslash{}x\{\}\$\&\%\#" in latex
    assert r"\input" not in latex and len(markdown) > 3
    assert AWKWARD in {text.text for text in ElementTree.parse("out.svg").iter()}
    figure = Path("out.pdf").read_bytes()
    assert figure.startswith(b"%PDF") and b"/Type3" not in figure and b"CreationDate" not in figure


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["study", "--metric", "test/sucess_rate"], "Did you mean 'test/success_rate'?"),
        (["study", "rewarded", "--metric", "test/success_rate"], "rewarded cannot be compared"),
        (["A=study", "A=rewarded"], "cannot be averaged as A"),
        (["A=study", "B=study"], "labelled both"),
        (["study", "--group-by", "rl"], "--group-by names rl"),
        (["study", "--at", "1e9"], "no run has come that far"),
        (["study", "--test"], "pyrl eval"),
        (["study", "-o", "notes.md"], "--force"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(capsys, arguments, said):
    write_run(Path("rewarded"), metric="test/mean_reward", env_cfg=dict(env_name="Pendulum-v1"))
    Path("notes.md").write_text("mine")
    assert main(["report", *arguments, "-o", "out.tex"]) == 2
    assert said in capsys.readouterr().err
    assert not Path("out.tex").exists() and Path("notes.md").read_text() == "mine"
