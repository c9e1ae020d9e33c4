"""Holds the manual's keys, defaults and flags against the code."""

import argparse
import ast
import re

import pytest

from pyrl.cli import run
from pyrl.config import limits
from pyrl.config.arguments import config_parameters
from pyrl.config.imports import CustomImports
from pyrl.config.load import SECTIONS
from pyrl.config.placeholders import NAMES
from pyrl.data.memory import Recording, ReplayMemory, Sampling
from pyrl.engine.evaluation import Evaluation
from pyrl.engine.rollout import Rollout
from pyrl.engine.settings import CurriculumSettings, LogSettings, ScaleSettings, TrainSettings
from pyrl.registry import AGENTS, NETWORKS, WRAPPERS, entries
from pyrl.sim.settings import EnvSettings
from tests.runs import REPOSITORY

SUPPLIED = {"context", "env", "spec", "shared_encoder", "simulator_options"}
TABLES = {
    "train_cfg": TrainSettings,
    "rollout_cfg": Rollout,
    "eval_cfg": Evaluation,
    "scale_cfg": ScaleSettings,
    "log_cfg": LogSettings,
    "train_cfg.curriculum_cfg": CurriculumSettings,
    "custom_imports": CustomImports,
}
CONFIGURATION = (REPOSITORY / "docs/configuration.md").read_text()


def quoted_words(text):
    spans = re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    return set(re.findall(r"[\w-]+", " ".join(spans)))


def keys_of(factory):
    special = {**getattr(factory, "IGNORED_KEYS", {}), **getattr(factory, "REFUSED_KEYS", {})}
    return (config_parameters(factory)[0].keys() - SUPPLIED) | special.keys()


def test_every_key_of_every_section_is_in_the_manual():
    classes = [*entries(AGENTS).items(), *entries(NETWORKS).items(), *entries(WRAPPERS).items()]
    own = {name: factory for name, factory in classes if factory.__module__.startswith("pyrl.")}
    factories = [*own.values(), *TABLES.values(), EnvSettings, ReplayMemory, Recording, Sampling]
    documented = set().union(*(quoted_words(page.read_text()) for page in REPOSITORY.glob("docs/*.md")))
    assert set(own).union(*map(keys_of, factories)) - documented == set()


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
    for name in filter(str.isupper, vars(limits)):
        assert f"{getattr(limits, name):,}" in CONFIGURATION.partition("## Limits")[2], name
