"""`pyrl report` and tools/plot_curves.py."""

import html
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pyrl.cli.main import main
from tests.report.folders import MARKUP, RUN_V1, write_evaluation, write_run

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plot_curves(monkeypatch, pytestconfig):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return runpy.run_path(str(pytestconfig.rootpath / "tools" / "plot_curves.py"))["main"]


def report(*arguments):
    """The text of each section of the page."""
    assert main(["report", *map(str, arguments)]) == 0
    sections = re.findall(r'<section id="(\w+)">(.*?)</section>', Path("report.html").read_text(), re.S)
    return {name: " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split()) for name, body in sections}


def test_a_real_run_is_reported_without_torch_and_left_as_it_was(pytestconfig):
    run = shutil.copytree(RUN_V1, Path("run"))
    before = {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}
    code = "import sys; sys.modules['torch'] = None; from pyrl.cli.main import main; sys.exit(main())"
    environment = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath)}
    subprocess.run([sys.executable, "-c", code, "report", "run"], check=True, env=environment)
    page = Path("report.html").read_text()
    assert page.count("<img") == 4 and "0.00 to 0.49" in page and "-15.43 ± 6.44" in page
    assert {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))} == before


def test_the_tables_give_the_runs_numbers():
    for name, lr in (("slow", 1e-4), ("fast", "3e-4")):
        write_run(Path(name), [0.2, 0.4], optim_cfg=dict(lr=lr, type="Adam"))
    write_evaluation(Path("slow"), "eval_100", 100, [True] * 4, seed=7)
    write_evaluation(Path("slow"), "eval_200", 200, [True, False, False, False], seed=7)
    write_evaluation(Path("slow"), "test", 100, [True, False])
    page = report("slow", "fast")
    assert "slow slow 7 200 of 300, unfinished 20 s 1 on CPU 2" in page["runs"]
    headline, everything = page["evaluations"].split("All evaluations")
    assert "eval_200 200 4 0.25 0.05 to 0.70" in headline and "test 100 2 0.50" in headline
    assert "eval_100" not in headline and "eval_100 100 4 1.00" in everything
    assert "Physics Update Other slow 60% 30% 10%" in page["time"]
    assert "Key slow fast optim_cfg.lr 0.0001 '3e-4' The whole config" in page["configs"]


def test_runs_without_success_show_what_they_have():
    write_run(Path("bc"), metric="bc/abs_err", agent_cfg=dict(type="BC"))
    write_run(Path("pendulum"), [-900, -200], metric="env/rewards_mean")
    write_evaluation(Path("pendulum"), "test", 200, [None], b"\0\0\0\x20ftyp")
    page = report("bc", "pendulum")
    assert page["curves"].endswith("Training reward pendulum Action error of BC bc")
    assert "pendulum test 200 1 – – – 1.50 ± 0.00" in page["evaluations"]
    assert "Episode at training step 200" in page["videos"]


def test_runs_that_have_logged_nothing():
    write_run(Path("starting"), [])
    Path("scored").mkdir()
    shutil.copy(RUN_V1 / "run.json", "scored")
    write_evaluation(Path("scored"), "test", 5, [True], b"\0\0\0\x20ftyp")
    page = report(".", "--max-video-size", "0")
    assert "No success or reward" in page["curves"] and "No time" in page["time"]
    assert "scored test 5 1 1.00" in page["evaluations"] and "1 video(s) did not fit" in page["videos"]


def test_a_name_that_is_not_utf8():
    write_run(Path(os.fsdecode(b"caf\xe9\x1b")), [])
    assert "caf\ufffd\ufffd" in report(".")["runs"]


def test_only_a_report_is_replaced_unasked(capsys):
    write_run(Path("run"), [])
    Path("report.html").write_text("notes")
    assert main(["report", "run"]) == 2
    assert "--force" in capsys.readouterr().err and Path("report.html").read_text() == "notes"
    assert report("run", "--force") == report("run")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent"], "absent cannot be read"),
        (["run", "-o", "run/config.py", "--force"], "ends in .html"),
        (["run", "-o", "run/config.py/page.html"], "no writable folder"),
        (["run", "-o", "x" * 300 + ".html"], "too long"),
        (["run", "--max-video-size", "lots"], "--max-video-size"),
    ],
)
def test_bad_input_gets_one_message(capsys, arguments, said):
    write_run(Path("run"))
    assert main(["report", *arguments]) == 2
    assert said in capsys.readouterr().err and list(Path().iterdir()) == [Path("run")]


def test_plot_curves_writes_an_opaque_svg_whose_labels_are_text(plot_curves):
    for name, successes in (("seed=0", [0, 1]), ("seed=1", [0, 0.5]), ("other", [0.2])):
        write_run(Path(name), successes)
    arguments = [
        "out.svg",
        "_lr=3e-4=seed=0",
        "_lr=3e-4=seed=1",
        f"{MARKUP}=other",
        "--title",
        "A $ & <b>\x01$",
    ]
    assert plot_curves(arguments) == 0
    first = Path("out.svg").read_bytes()
    root = ElementTree.fromstring(first)
    texts = {text.text for text in root.iter(f"{SVG}text")}
    assert {"_lr=3e-4 (mean and range of 2 runs)", MARKUP, "A $ & <b>\ufffd$"} <= texts
    assert {"Steps", "Wall time (seconds)", "Evaluation success"} <= texts
    assert next(root.iter(f"{SVG}path")).get("style") == "fill: #ffffff"
    assert plot_curves(arguments) == 0 and Path("out.svg").read_bytes() == first


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["out.svg", "run"], "LABEL=RUN"),
        (["out.png", "A=run"], "ends in .svg"),
        (["out.svg", "A=absent"], "absent cannot be read"),
        (["out.svg", "A=run", "--metric", "test/sucess_rate"], "Did you mean 'test/success_rate'?"),
    ],
)
def test_plot_curves_refuses_bad_input(plot_curves, capsys, arguments, said):
    write_run(Path("run"))
    assert plot_curves(arguments) == 2
    assert said in capsys.readouterr().err and list(Path().iterdir()) == [Path("run")]
