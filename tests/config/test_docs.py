"""Holds the manual's keys, defaults and flags against the code."""

import argparse
import ast
import re

import pytest

from pyrl.agents.common.obs_augmentation import ObsAugmentation
from pyrl.cli import run
from pyrl.config import load, overrides, placeholders
from pyrl.config.imports import CustomImports
from pyrl.config.load import SECTIONS
from pyrl.config.placeholders import NAMES
from pyrl.config.schema import config_parameters
from pyrl.data.buffer_config import BufferConfig, Recording, Sampling
from pyrl.engine.config import LogConfig, ScaleConfig, TrainConfig
from pyrl.engine.evaluator import EvalConfig
from pyrl.engine.hooks.curriculum import CurriculumConfig
from pyrl.registry import AGENTS, NETWORKS, WRAPPERS, entries
from pyrl.sim.point_sampling import PointSampling
from pyrl.sim.settings import EnvSettings, Variation
from pyrl.sim.vec.setup import RolloutConfig
from tests.runs import REPOSITORY

SUPPLIED = {"context", "env", "spec", "shared_encoder", "simulator_options"}
TABLES = {
    "train_cfg": TrainConfig,
    "rollout_cfg": RolloutConfig,
    "eval_cfg": EvalConfig,
    "scale_cfg": ScaleConfig,
    "log_cfg": LogConfig,
    "train_cfg.curriculum_cfg": CurriculumConfig,
    "custom_imports": CustomImports,
}
CONFIGURATION = (REPOSITORY / "docs/configuration.md").read_text()
MIGRATING = (REPOSITORY / "docs/migrating.md").read_text()


def quoted_words(text):
    spans = re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    return set(re.findall(r"[\w-]+", " ".join(spans)))


def undescribed_keys(factory, text):
    """Keys that only ManiSkill2-Learn's users would write may be on their page instead."""
    legacy = {*getattr(factory, "IGNORED_KEYS", ()), *getattr(factory, "REFUSED_KEYS", ())}
    keys = (config_parameters(factory)[0].keys() - SUPPLIED) | (legacy - quoted_words(MIGRATING))
    return keys - quoted_words(text)


def section(page, heading):
    """The text under a heading, up to the next of the same level or above."""
    text = (REPOSITORY / "docs" / f"{page}.md").read_text()
    found = re.search(rf"^(#+) {re.escape(heading)}\n", text, re.MULTILINE)
    return re.split(rf"^#{{1,{len(found[1])}}} ", text[found.end() :], flags=re.MULTILINE)[0]


def rows_of(name, page):
    """The table rows whose first cell names a type, with the rows that continue them."""
    text = (REPOSITORY / "docs" / f"{page}.md").read_text()
    return "".join(re.findall(rf"^\|[^|\n]*`{name}`.*\n(?:\| +\|.*\n)*", text, re.MULTILINE))


def own(registry):
    return {name: each for name, each in entries(registry).items() if each.__module__.startswith("pyrl.")}


def places():
    """Each class that takes keys, and the part of the manual in which a reader looks for them."""
    for name, settings in TABLES.items():
        yield settings, section("configuration", f"`{name}`")
    headings = {"PPO": ["PPO and DAPG"], "GAIL": ["SAC", "GAIL"]}
    chunked = {name: ["Keys of all three", name] for name in ("ChunkedBC", "DiffusionPolicy", "ACT")}
    chunked |= {"ResidualPPO": ["Residual RL"], "ResidualSAC": ["Residual RL"]}
    headings |= dict.fromkeys(chunked, []) | {"ResidualPPO": headings["PPO"], "ResidualSAC": ["SAC"]}
    q_learning = dict.fromkeys(("DDPG", "TD3"), "DDPG and TD3")
    q_learning |= {
        f"{online}{name}": name.replace("BC", "+BC") for name in ("TD3BC", "IQL") for online in ("", "Online")
    }
    headings |= dict.fromkeys(q_learning, [])
    for name, agent in own(AGENTS).items():
        text = "".join(section("algorithms", h) for h in ["Keys of every agent", *headings.get(name, [name])])
        if name in q_learning:
            shared = ["Keys of all four", *["DDPG and TD3"] * ("TD3" in name)]
            text += "".join(section("offline_rl", h) for h in [*shared, q_learning[name]])
        yield agent.Config, text + "".join(section("imitation", h) for h in chunked.get(name, []))
    yield ObsAugmentation, section("algorithms", "Batch augmentation")
    yield PointSampling, section("observations", "Choosing points")
    yield Variation, section("observations", "Varying the looks")
    for name, network in own(NETWORKS).items():
        yield network, rows_of(name, "networks")
    for name, wrapper in own(WRAPPERS).items():
        yield wrapper, rows_of(name, "observations")
    yield (
        EnvSettings,
        section("observations", "Environments and observations")
        + section("maniskill3", "Batched simulation"),
    )
    yield Recording, section("demonstrations", "Scripted experts")
    for settings in (BufferConfig, Sampling):
        yield settings, section("demonstrations", "Keys of `demo_replay_cfg`")


def test_every_key_is_described_where_its_section_or_type_is():
    missing = {factory.__qualname__: undescribed_keys(factory, text) for factory, text in places()}
    assert {name: keys for name, keys in missing.items() if keys} == {}


@pytest.mark.parametrize("section", TABLES)
def test_the_tables_hold_real_keys_with_their_real_defaults(section):
    table = re.search(rf"^#+ `{section}`\n(.*?)(?=^#|\Z)", CONFIGURATION, re.DOTALL | re.MULTILINE)[1]
    rows = re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", table, re.MULTILINE)
    parameters = config_parameters(TABLES[section])[0]
    assert rows and {key: ast.literal_eval(text) for key, text in rows} == {
        key: parameters[key].default for key, _ in rows
    }


def test_sections_placeholders_flags_and_limits_are_on_the_configuration_page():
    subparsers = argparse.ArgumentParser().add_subparsers()
    run.add_parser(subparsers)
    flags = set(re.findall(r"--[\w-]+", subparsers.choices["run"].format_help())) - {"--help"}
    assert (flags | NAMES | set(SECTIONS)) - quoted_words(CONFIGURATION) == set()
    limits = {**vars(load), **vars(overrides), **vars(placeholders)}
    for name in (name for name in limits if name.startswith("MAX_")):
        assert f"{limits[name]:,}" in CONFIGURATION.partition("## Limits")[2], name


def test_no_page_has_a_gap_where_a_figure_belongs():
    assert [page.name for page in (REPOSITORY / "docs").glob("*.md") if "FIGURE" in page.read_text()] == []
