"""Holds the commands against the description of ManiSkill2-Learn, so that none misses a flag."""

import re

import pytest

from pyrl.cli import permute_cameras
from pyrl.cli.main import main
from tests.runs import REPOSITORY


@pytest.fixture(scope="module")
def sections(golden):
    parts = re.split(r"^## ([0-9]+)\. ", (golden / "SPEC.md").read_text(), flags=re.MULTILINE)
    return dict(zip(map(int, parts[1::2]), parts[2::2], strict=True))


def test_run_knows_every_flag_of_run_rl(sections, capsys):
    named = set(re.findall(r"--[\w-]*\w", sections[1].partition("### `tools/`")[0]))
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    assert len(named) > 15 and named <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_every_tool_exists_and_knows_its_flags(sections, capsys):
    tools = re.findall(r"^\| `(\w+)\.py` \|(.*)", sections[1], flags=re.MULTILINE)
    assert len(tools) == 5
    for name, description in tools:
        assert (REPOSITORY / f"tools/{name}.py").is_file()
        with pytest.raises(SystemExit):
            permute_cameras.main(["--help"]) if "permute" in name else main(["demos", name, "--help"])
        assert set(re.findall(r"--[\w-]+", description)) <= set(
            re.findall(r"--[\w-]+", capsys.readouterr().out)
        )
