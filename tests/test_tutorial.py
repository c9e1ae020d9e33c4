"""Follows docs/tutorial.md as a reader does: saves its files, and runs its commands."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.runs import REPOSITORY, rows

PROGRAMS = {"python": [sys.executable], "pyrl": [sys.executable, "-m", "pyrl"]}


def follow(page, folder):
    """The output of the last command."""
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    environment.pop("PYRL_DEMO_DIR", None)
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            (folder / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code)
            continue
        assert language == "sh"
        for program, *arguments in map(shlex.split, code.splitlines()):
            command = [*PROGRAMS[program], *arguments]
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.slow
def test_the_tutorial_ends_with_a_policy_that_does_the_task(tmp_path):
    assert follow((REPOSITORY / "docs/tutorial.md").read_text(), tmp_path) == "success: True\n"
    for evaluation in ("from_expert/test_4000", "from_file/test_4000"):
        summary = json.loads((tmp_path / evaluation / "summary.json").read_text())
        assert summary["num"] == 50 and summary["success_rate"] >= 0.9
    assert all(rows(tmp_path / run)[-1]["dapg/demo_lambda"] > 0 for run in ("from_expert", "from_file"))
    without, cloned = csv.DictReader((tmp_path / "study/table.csv").open())
    assert float(without["mean"]) + 0.5 < float(cloned["mean"]) and cloned["runs"] == "2"
    assert len(list(tmp_path.glob("demos/Puck-v0-40-*.h5"))) == 1
    assert (tmp_path / "from_expert/test_4000/videos/0.mp4").read_bytes()[4:8] == b"ftyp"
