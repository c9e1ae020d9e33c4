"""`pyrl sweep`, on real runs of the toy env."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from rich.console import Console

from pyrl.cli.main import main
from pyrl.engine.run_dir import RunDir
from pyrl.launch.devices import Gpu
from pyrl.study import board, packing
from pyrl.study.grid import make_trials, parse_grid
from pyrl.study.packing import Resources, pack
from pyrl.study.slurm import array_script
from pyrl.study.sweep import REPORT_FILES, Sweep, SweepOptions
from pyrl.utils.progress import Status, TimeLeft
from tests.runs import (
    EVALUATION,
    REPOSITORY,
    assert_same_agent,
    descendants,
    survivors,
    wait_until,
    write_config,
)

# One setting resumes exactly, and the other has to start again.
KEY = "rollout_cfg.reset_each_iteration"
NAMES = [f"reset_each_iteration={value}_seed1" for value in (True, False)]
SWEEP = ["sweep", "toy.py", "--grid", f"{KEY}=True,False", "--seeds", "1", "--work-dir", "study"]
SWEEP += ["--jobs", "2", "--cores-per-run", "1", "--device", "cpu"]
CHANGES = {
    "custom_imports.imports": ["tests.toys", "tests.study.stalling"],
    "custom_hooks": [dict(type="Stall")],
    "train_cfg.n_checkpoint": 40,
    "eval_cfg": EVALUATION,
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path, CHANGES)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("unbroken"))
        write_config(folder, CHANGES)
        assert main(SWEEP) == 0
    return folder / "study"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_sweep_ends_with_ordinary_runs_and_their_report(unbroken):
    assert all((unbroken / name).stat().st_size for name in REPORT_FILES)
    rates = {name: json.loads((unbroken / name / "eval_120/summary.json").read_text()) for name in NAMES}
    table = {row["reset_each_iteration"]: row for row in csv.DictReader((unbroken / "table.csv").open())}
    for value, row in table.items():
        own = [summary["success_rate"] for name, summary in rates.items() if value in name]
        assert (row["runs"], float(row["mean"])) == ("1", *own)
    assert len(table) == 2 and len({summary["mean_reward"] for summary in rates.values()}) == 2
    assert json.loads((unbroken / NAMES[0] / "plan.json").read_text())["ranks"][0]["cores"] == 1


@pytest.mark.slow
def test_a_killed_sweep_ends_as_an_unbroken_one_does(unbroken, capsys):
    study = Path("study").absolute()
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "STALL_AT": "80"}
    process = subprocess.Popen(
        [sys.executable, "-m", "pyrl", *SWEEP], env=environment, stderr=subprocess.DEVNULL
    )
    try:
        wait_until(lambda: process.poll() is not None or len(list(study.glob("*/stalled"))) == 2)
        assert main(SWEEP) == 2 and "Another sweep is using" in capsys.readouterr().err
        family = descendants(process)
    finally:
        process.kill()
        process.wait()
    assert survivors(family) == []
    assert main(SWEEP) == 0
    assert (study / "table.csv").read_text() == (unbroken / "table.csv").read_text()
    for name in NAMES:
        assert_same_agent(study / name, unbroken / name)
    assert "Continuing from" in (study / f"logs/{NAMES[0]}.txt").read_text()
    assert (study / NAMES[1] / "attempt.1/models/model_40.ckpt").is_file()
    done = contents(study / NAMES[0])
    assert main(SWEEP) == 0 and contents(study / NAMES[0]) == done


@pytest.mark.slow
def test_runs_share_demonstrations_and_one_that_is_killed_stops_no_other(capsys, monkeypatch):
    monkeypatch.setenv("PYRL_DEMO_DIR", "demos")
    assert main(["new", "puck"]) == 0
    small = ["train_cfg.total_steps=256", "train_cfg.n_steps=256", "agent_cfg.clone_cfg.steps=300"]
    small += ["eval_cfg.num=5", "eval_cfg.save_video=False", "train_cfg.n_eval=None"]
    small += [f"custom_imports.paths=[{REPOSITORY}]", "custom_hooks=[dict(type=Stall)]"]
    small += ["custom_imports.imports=[puck_task,puck_expert,tests.study.stalling]"]
    command = [
        "sweep",
        "puck/puck_config.py",
        "--grid",
        "custom_hooks.0.dies=True,False",
        "--work-dir",
        "study",
    ]
    assert main([*command, "--jobs", "1", "--device", "cpu", "--cfg-options", *small]) == 1
    output, errors = capsys.readouterr()
    assert "1 of 2 runs failed" in errors and "dies=True_seed0: Its process was killed by SIGKILL" in errors
    summary = json.loads(Path("study/dies=False_seed0/eval_256/summary.json").read_text())
    assert summary["success_rate"] >= 0.8 and "Left out, as unfinished" in output
    assert len(list(Path("demos").glob("*.h5"))) == 1
    assert all("Using the cached" in log.read_text() for log in Path("study/logs").glob("dies=*"))


@pytest.mark.slow
def test_every_setting_is_checked_before_any_starts(capsys):
    grid = ["--grid", "agent_cfg.gamma=0.9,7"]
    assert main(["sweep", "toy.py", *grid, "--work-dir", "study", "--jobs", "1"]) == 2
    (error,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("Checking")]
    assert error.startswith("Error: With gamma=7: agent_cfg.gamma is 7")
    assert not Path("study").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (["--cfg-options", "agent_cfg.gamma=0.5"], "was run with agent_cfg.gamma='(not set)', not 0.5"),
        (["--seeds", "2", "--cfg-options", "agent_cfg.gamma=0.5"], "holds a sweep of another config"),
        (["--grid", "agent_cfg.gamma=0.5"], f"holds a sweep over {KEY}"),
        (["--work-dir", f"study/{NAMES[0]}"], "is a run's own folder"),
    ],
)
def test_another_study_in_the_folder_is_left_alone(unbroken, capsys, change, said):
    before = contents(shutil.copytree(unbroken, Path("study")))
    assert main([*SWEEP, *change]) == 2
    assert said in capsys.readouterr().err and contents(Path("study")) == before


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--grid", "agent_cfg.gamma"], "KEY=V1,V2"),
        (["--grid", "agent_cfg.gamma=0.9,"], "KEY=V1,V2"),
        (["--grid", "agent_cfg.gamma=[0.9"], "close every bracket"),
        (["--grid", "agnt_cfg.gamma=0.9"], "Did you mean 'agent_cfg'?"),
        (["--grid", "agent_cfg.gamma=0.9,0.90"], "same config twice"),
        (["--grid", "agent_cfg.gamma=0.9", "agent_cfg.gamma=0.8"], "twice"),
        (["--grid", "seed=1,2"], "--seeds"),
        (["--grid", *(f"agent_cfg.key{index}=0,1" for index in range(40))], "at most 1,000"),
        (["--seeds", "1", "1"], "repeats a seed"),
        (["--jobs", "0"], "--jobs is 0"),
        (["--json"], "--dry-run"),
        (["--slurm", "toy.py"], "ends in .sh"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(capsys, arguments, said):
    assert main(["sweep", "toy.py", "--work-dir", "study", *arguments]) == 2
    assert said in capsys.readouterr().err and os.listdir() == ["toy.py"]  # noqa: PTH208


def test_values_are_split_at_outer_commas_and_make_safe_names():
    grid = parse_grid(["agent_cfg.a.lr=1e-4,3e-5", "agent_cfg.b.lr=[64,64],../$(x),../$[x]"])
    trials = make_trials("toy.py", [], grid, [0])
    assert [t.setting.cfg["agent_cfg"]["b"]["lr"] for t in trials[:3]] == [[64, 64], "../$(x)", "../$[x]"]
    assert trials[0].name.startswith("a.lr=0.0001,b.lr=-64,64-") and len({t.name for t in trials}) == 6
    assert not any(set(trial.name) & set("/$([ ") for trial in trials)
    assert [trial.name for trial in make_trials("toy.py", [], {}, [3, 4])] == ["seed3", "seed4"]


@pytest.mark.parametrize(
    ("runs", "gpus", "asked", "jobs", "cores", "first_three"),
    [
        (6, 0, {}, 6, 2, [None] * 3),
        (40, 0, {}, 16, 1, [None] * 3),
        (40, 0, dict(cores_per_run=4), 4, 4, [None] * 3),
        (6, 4, {}, 4, 4, [[0], [1], [2]]),
        (6, 4, dict(gpus_per_run=2), 2, 8, [[0, 1], [2, 3], [0, 1]]),
        (6, 4, dict(gpu_ids=[1, 3], jobs=4), 4, 4, [[1], [3], [1]]),
        (6, 4, dict(device="cpu"), 6, 2, [None] * 3),
    ],
)
def test_runs_are_packed_onto_sixteen_cores_and_the_gpus(
    monkeypatch, runs, gpus, asked, jobs, cores, first_three
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(packing, "installed_gpus", lambda: [Gpu(f"GPU-{index}") for index in range(gpus)])
    monkeypatch.setattr(packing, "cpu_shares", lambda _: [list(range(16))])
    packed = pack(runs, Resources(**asked), cores=16)
    assert (packed.jobs, packed.cores_per_run, [packed.gpus(i) for i in range(3)]) == (
        jobs,
        cores,
        first_three,
    )
    assert len({cpu for slot in range(jobs) for cpu in packed.cpus(slot)}) == jobs * cores


def test_a_slurm_task_is_its_runs_command_whatever_the_values_hold(monkeypatch):
    program = Path("print arguments").absolute()
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(program))
    value = "$(touch ran); `touch ran` don't"
    options = SweepOptions("toy.py", Path("my study"), [f"env_cfg.warning=plain,{value}"], [5, 6])
    script = array_script(Sweep(options, ExitStack()), Resources(device="cuda", gpus_per_run=2))
    assert "--array=0-3\n" in script and "--gpus-per-node=2\n" in script
    environment = {**os.environ, "SLURM_ARRAY_TASK_ID": "3"}
    words = subprocess.check_output(["bash", "-c", script], env=environment, text=True).splitlines()
    assert (
        words[:5] == ["-m", "pyrl", "run", "toy.py", "--auto-resume"]
        and words[-1] == f"env_cfg.warning={value}"
    )
    assert words[words.index("--seed") + 1] == "6" and not Path("ran").exists()


def test_the_live_table_fits_the_window_and_adds_up_the_time_left(monkeypatch):
    console = Console(file=io.StringIO(), width=80, height=10)
    monkeypatch.setattr(board, "console", lambda: console)
    monkeypatch.setattr(board.time, "monotonic", lambda: 100.0)
    entries = [board.Entry(RunDir(Path(f"[bold]{'lr=0.1,' * 12}_seed{n}"))) for n in range(30)]
    for entry, left in zip(entries[-2:], (10, 30), strict=True):
        entry.state, entry.started = "running", 100.0 - (60 - left)
        entry.status = Status("Training", 1, 4, TimeLeft(left))
    console.print((table := board.Board(entries, jobs=2)).drawn())
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= 10 and max(map(len, lines)) <= 80
    assert lines[-2].startswith("[bold]") and lines[-2].split()[-3:] == ["training", "25%", "0:00:30"]
    assert "_seed29" in lines[-2] and table.time_left() == TimeLeft(30 + 14 * 60, is_rough=True)
