"""`pyrl eval`, and the report of its results."""

import csv
import json
import shutil
from pathlib import Path

import imageio_ffmpeg
import pytest

import pyrl
from pyrl.cli.main import main
from pyrl.report.statistics import paired_rate_difference
from pyrl.study.scoring import default_name
from tests.runs import EVALUATION, toy_config


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    changes = {"train_cfg.total_steps": 80, "train_cfg.n_checkpoint": 40, "env_cfg.horizon": 6}
    pyrl.run(toy_config(changes), work_dir=folder, seed=0, device="cpu")
    return folder


@pytest.fixture(autouse=True)
def in_tmp_path(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The workers' number changes no result, and each costs a start.
    monkeypatch.setattr("pyrl.launch.session.usable_cores", lambda: 1)
    shutil.copytree(trained, "run")


def episodes(folder):
    return list(csv.DictReader(Path(folder, "statistics.csv").read_text().splitlines()))


def test_all_checkpoints_are_scored_beside_each_other_and_compared(capsys):
    Path("run/test").mkdir()
    Path("run/test/summary.json").write_text("mine")
    with Path("run/config.py").open("a") as config:
        config.write(f"eval_cfg = {EVALUATION | {'num': 60}}\n")
    assert main(["eval", "run", "--checkpoints", "all", "--compare", "--json"]) == 0
    said = json.loads(capsys.readouterr().out)
    assert [(Path(r["folder"]).name, Path(r["checkpoint"]).stem, r["num"]) for r in said["results"]] == [
        ("test_40", "model_40", 60),
        ("test_80", "model_final", 60),
    ]
    first, second = episodes("run/test_40"), episodes("run/test_80")
    assert [row["seed"] for row in first] == [row["seed"] for row in second] and first != second
    gain = paired_rate_difference(*([row["finish"] == "1" for row in rows] for rows in (first, second)))
    assert [said["comparisons"][0][key] for key in ("difference", "interval")] == [gain.mean, list(gain[1:])]
    assert Path("run/test/summary.json").read_text() == "mine"

    assert main(["report", "run", "--test", "--at", "50", "--metric", "test/mean_reward", "-o", "t.csv"]) == 0
    (row,) = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert (row["last_step"], float(row["mean"])) == ("40", said["results"][0]["mean_reward"])


def test_a_changed_env_gets_its_own_folder_and_both_outcomes_are_filmed(capsys):
    changes = ["env_cfg.horizon=3", "eval_cfg.num_videos=0", "eval_cfg.videos_per_outcome=1"]
    assert main(["eval", "run", "--num", "200", "--name", "short", "--cfg-options", *changes]) == 0
    output, errors = capsys.readouterr()
    assert "trained with env_cfg.horizon=6, but it is now 3" in errors and "--test short" in output
    rows = episodes("run/test_80_short")
    assert max(int(row["length"]) for row in rows) == 3
    firsts = {next(row["episode"] for row in rows if row["finish"] == outcome) for outcome in "01"}
    assert {path.stem for path in Path("run/test_80_short/videos").iterdir()} == firsts
    for episode in firsts:
        about, *frames = imageio_ffmpeg.read_frames(f"run/test_80_short/videos/{episode}.mp4")
        red, green, _ = frames[-1][-9:-6]
        assert len(frames) == int(rows[int(episode)]["length"]) + 1 and about["size"][1] > 256
        assert (green > red + 50) == (rows[int(episode)]["finish"] == "1")


def test_default_names_tell_results_apart():
    names = [
        default_name(*given) for given in [([], None, 0), ([], 20, 1), (["env_cfg.vary.light=0.5"], None, 0)]
    ]
    assert names == ["", "episodes=20,seed=1", "light=0.5"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["empty"], "holds no checkpoint"),
        (["absent"], "absent cannot be read"),
        (["run/plan.json"], "not a checkpoint"),
        (["run", "--checkpoints", "7"], "Choose from: all, final, 80, 40, last"),
        (["run", "--name", "../up"], "--name"),
        (["run", "--compare"], "needs two policies"),
        (["run", "longer", "--compare"], "env_cfg.horizon is 6 for one and 9 for the other"),
        (["run", "damaged"], "is damaged"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(capsys, arguments, said):
    shutil.copytree("run", "empty", ignore=shutil.ignore_patterns("*.ckpt"))
    config = shutil.copytree("run", Path("longer")) / "config.py"
    config.write_text(config.read_text().replace("horizon=6", "horizon=9"))
    (shutil.copytree("run", Path("damaged")) / "models/model_final.ckpt").write_bytes(b"junk")
    before = sorted(Path().rglob("*"))
    assert main(["eval", *arguments]) == 2
    assert said in capsys.readouterr().err and sorted(Path().rglob("*")) == before
