"""`pyrl configs`, `pyrl new`, completion, and how a run ends."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pyrl.cli.main import build_parser, main
from pyrl.config.load import shipped_names
from pyrl.config.manual import all_keys, look_up
from pyrl.config.schema import config_parameters
from pyrl.registry import AGENTS
from pyrl.sim.settings import EnvSettings
from tests.config.test_docs import SUPPLIED, TABLES, own
from tests.runs import EVALUATION, REPOSITORY, write_config


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


def test_each_shipped_config_gets_a_line_that_fits(capsys):
    assert main(["configs"]) == 0
    *lines, _, _ = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == shipped_names() and "quickstart" in shipped_names()
    assert all(len(line) <= 80 and len(line.split()) > 3 for line in lines)


def test_a_key_is_explained_with_its_default_and_a_configs_value(capsys):
    assert main(["configs", "ppo_dapg", "train_cfg.n_steps"]) == 0
    first, meaning, *_, last = capsys.readouterr().out.splitlines()
    assert (first, last) == ("train_cfg.n_steps  (default: 1)", "ppo_dapg sets train_cfg.n_steps = 8000.0")
    assert "Steps in a collection" in meaning
    assert {key.default for key in look_up("lmbda")} == {"0.95"}
    assert look_up("agent_cfg.actor_cfg.head_cfg.init_log_std")[0].default == "-0.5"
    for wrong, meant in (("train_cfg.n_stps", "train_cfg.n_steps"), ("quickstrt", "quickstart")):
        assert main(["configs", wrong]) == 2 and f"Did you mean '{meant}'?" in capsys.readouterr().err


def test_every_key_can_be_looked_up():
    sections = [
        *TABLES.items(),
        ("env_cfg", EnvSettings),
        *(("agent_cfg", a.Config) for a in own(AGENTS).values()),
    ]
    names = {
        f"{name}.{key}" for name, kind in sections for key in config_parameters(kind)[0].keys() - SUPPLIED
    }
    assert names - {key.name for key in all_keys()} == set()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("pyrl sw", "sweep"),
        ("pyrl run sac/pe", "sac/pendulum"),
        ("pyrl sweep x --grid agent_cfg.gam", "agent_cfg.gamma="),
    ],
)
def test_the_shell_completes_commands_configs_and_keys(line, offered):
    Path("pyrl").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m pyrl "$@"\n')
    Path("pyrl").chmod(0o755)
    script = f"""
        eval "$(pyrl completion bash)"
        COMP_LINE='{line}' COMP_POINT={len(line)} COMP_TYPE=9
        $(complete -p pyrl | sed 's/.*-F //') 2>/dev/null
        echo "${{COMPREPLY[@]}}"
    """
    environment = {**os.environ, "PATH": f"{Path.cwd()}:{os.environ['PATH']}", "PYTHONPATH": str(REPOSITORY)}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == [offered]


@pytest.mark.parametrize(
    ("name", "said"), [("mine", "may hold your work"), ("2 fast", "Begin with a letter")]
)
def test_new_replaces_nothing(capsys, name, said):
    Path("mine").mkdir()
    Path("mine/mine_config.py").write_text("mine")
    assert main(["new", name]) == 2 and said in capsys.readouterr().err
    assert [path.read_text() for path in Path().glob("*/*")] == ["mine"]


def test_a_run_ends_with_its_score_its_files_and_commands_that_parse(capsys):
    write_config(".", {"train_cfg.total_steps": 40, "eval_cfg": EVALUATION})
    assert main(["run", "toy.py", "--work-dir", "my run", "--device", "cpu"]) == 0
    score, _, *lines = capsys.readouterr().err.split("\n\n")[-1].splitlines()
    files, commands = lines[: lines.index("Next:")], lines[lines.index("Next:") + 1 :]
    assert score.startswith("Finished at step 40: success") and score.endswith("in 4 episodes.")
    assert len(files) == 4 and all(Path("my run", line.split()[0]).exists() for line in files)
    parsed = [build_parser().parse_args(shlex.split(command)[1:]) for command in commands]
    assert parsed[0].runs == [Path("my run")] and parsed[-1].checkpoint.is_file()
