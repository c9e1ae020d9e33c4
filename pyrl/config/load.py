"""From a path, a shipped name or a dict, plus overrides, to a config of plain dicts."""

import difflib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pyrl.config.imports import CustomImports
from pyrl.config.inheritance import MergedFiles, find_config, merge_files, shipped_folder
from pyrl.config.limits import to_plain
from pyrl.config.overrides import apply_override, parse_overrides, without_delete_marks
from pyrl.config.schema import construct
from pyrl.errors import InputError, Problems, suggest

logger = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]

SECTIONS = (
    *("agent_cfg", "env_cfg", "train_cfg", "rollout_cfg", "replay_cfg", "eval_cfg", "scale_cfg", "log_cfg"),
    *("expert_replay_cfg", "recent_traj_replay_cfg"),
    *("custom_imports", "resume_from", "seed", "log_level", "work_dir"),
)


def load_config(config: ConfigSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Merge and override. Only top-level names are checked here, and nothing is imported yet."""
    return load_config_and_files(config, overrides)[0]


def load_config_and_files(config: ConfigSource, overrides: Overrides) -> tuple[dict[str, Any], list[Path]]:
    """Also returns the files that were read, bases included."""
    changes = list(overrides.items()) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    if isinstance(config, (str, os.PathLike)):
        path = find_config(os.fspath(config), Path.cwd())
        merged = merge_files(path)
        names, where, files = _without_helpers(merged), str(path), merged.paths
    else:
        names, where, files = dict(config.items()), "The config", []
    cfg = without_delete_marks(to_plain(names, where))
    for key, value in changes:
        apply_override(cfg, key, value)
    cfg = to_plain(cfg, where)
    problems = Problems()
    for name in cfg:
        if name not in SECTIONS:
            problems.add(f"{name!r:.200} is not a section of a config. {suggest(name, SECTIONS)}")
    problems.raise_if_any()
    if cfg.get("custom_imports") is not None:
        folders = [*(file.parent for file in files), Path.cwd()]
        cfg["custom_imports"] = asdict(custom_imports(cfg).found_in(folders))
    return cfg, files


def custom_imports(cfg: Mapping[str, Any]) -> CustomImports:
    return construct(CustomImports, cfg.get("custom_imports") or {}, "custom_imports")


def required_section(cfg: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(cfg.get(name), dict):
        found = f"is {cfg[name]!r:.200}" if name in cfg else "is missing"
        raise InputError(f"{name} {found}, but must be a dict. Add it, or inherit it through _base_.")
    return cfg[name]


def config_name(config: ConfigSource) -> str:
    """Shipped configs keep their folder, as in bc/pickcube_state, since several share a file name."""
    if not isinstance(config, (str, os.PathLike)):
        return "config"
    path, shipped = find_config(os.fspath(config), Path.cwd()), shipped_folder().resolve()
    return (
        str(path.relative_to(shipped).with_suffix("")) if path.is_relative_to(shipped) else Path(config).stem
    )


def _without_helpers(merged: MergedFiles) -> dict[str, Any]:
    """Drop the variables that a file uses to build its sections; keep what looks like a misspelt one."""
    kept = {}
    for name, value in merged.names.items():
        if name.startswith("_") or callable(value):
            continue
        if name in SECTIONS or difflib.get_close_matches(name, SECTIONS, cutoff=0.85):
            kept[name] = value
        elif name in merged.helpers:
            continue
        elif name in merged.data_names or isinstance(value, dict):
            kept[name] = value
        else:
            logger.warning("The config sets %s, which has no effect: it is in no section.", name)
    return kept
