"""Holds the tables of this folder against the description of ManiSkill2-Learn, so that none misses a name."""

import re

import pytest

from pyrl.cli import permute_cameras
from pyrl.cli.main import main
from pyrl.config.load import SECTIONS
from pyrl.config.placeholders import NAMES
from pyrl.registry import AGENTS, BUFFERS, EVALUATIONS, NETWORKS, ROLLOUTS, entries
from tests.migration import test_refused_and_idle_keys as others
from tests.migration import test_run_keys as run_keys
from tests.migration.test_agent_keys import GROUPS
from tests.migration.test_flags import FLAGS
from tests.runs import REPOSITORY

# Keys with a test of their own, here or in tests/config.
ELSEWHERE = {"type", "_base_", "sample_mode", "demo_replay_cfg", "actor_cfg", "critic_cfg"}
# Values, fields of a rollout or an observation, and names of tensors.
NOT_KEYS = {
    *("None", "TStepTransition", "cameras", "explore", "l1_loss", "mean", "nll", "sample", "smooth_l1_loss"),
    *("actions", "agent", "dones", "episode_dones", "infos", "is_truncated", "next_obs", "obs", "rewards"),
    *("seg", "state", "worker_indices", "backbone", "fc", "final", "final_mlp", "fstn", "fused_weight"),
    *("head", "lb", "log_std", "scale", "stem", "stn", "ub", "visual_nn", "xavier_init"),
}


@pytest.fixture(scope="module")
def sections(golden):
    parts = re.split(r"^## ([0-9]+)\. ", (golden / "SPEC.md").read_text(), flags=re.MULTILINE)
    return dict(zip(map(int, parts[1::2]), parts[2::2], strict=True))


def test_every_key_and_type_is_in_a_table(sections):
    rows = [*others.REFUSED, *others.MISFITS, *others.IDLE]
    paths = [*(key for group in GROUPS.values() for key in group.keys), *(row[1] for row in rows)]
    paths += [*run_keys.ENV_KEYS, *run_keys.MANISKILL_KEYS, *run_keys.BUFFER_KEYS, *run_keys.RUN_KEYS]
    paths += [key for row in rows if isinstance(row[2], dict) for key in row[2]]
    covered = {part for path in paths for part in path.split(".")} | run_keys.OFF_POLICY_KEYS | ELSEWHERE
    types = {name for each in (AGENTS, BUFFERS, EVALUATIONS, NETWORKS, ROLLOUTS) for name in entries(each)}
    quoted = re.findall(r"`([A-Za-z_][\w.]*)`", sections[2] + sections[3] + sections[6])
    named = {part for name in quoted for part in name.split(".")}
    assert len(named) > 200
    assert named - covered - types - NAMES - set(SECTIONS) == NOT_KEYS


def test_every_flag_of_run_rl_is_in_the_table(sections):
    named = set(re.findall(r"--[\w-]*\w", sections[1].partition("### `tools/`")[0]))
    assert named == {flags.split()[0] for flags in FLAGS}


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
