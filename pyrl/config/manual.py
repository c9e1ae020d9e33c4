"""A config key's meaning and default, read from the manual's tables, which tests hold to the code."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from pyrl.config.load import shipped_folder
from pyrl.errors import InputError, suggest

_DEMOS = "agent_cfg.demo_replay_cfg"
# The section that a table's keys belong to, by page and heading. "" is the page's other tables.
_SECTIONS = {
    "configuration": {},
    "reliability": {"Simulators": "rollout_cfg"},
    "algorithms": {
        "": "agent_cfg",
        "Schedules": "agent_cfg.lr_schedule",
        "Batch augmentation": "agent_cfg.obs_aug",
        "Cloning first": "agent_cfg.clone_cfg",
    },
    "imitation": {"": "agent_cfg"},
    "offline_rl": {"": "agent_cfg"},
    "networks": {"": "agent_cfg.*"},
    "observations": {
        "": "env_cfg",
        "Choosing points": "env_cfg.point_sampling",
        "Varying the looks": "env_cfg.vary",
    },
    "maniskill3": {"Keys": "env_cfg"},
    "demonstrations": {"": _DEMOS, "Scripted experts": f"{_DEMOS}.record"},
    "retracing": {"": f"{_DEMOS}.augment"},
}


class Key(NamedTuple):
    # Dotted. A "*" stands for the path to a network's own section.
    name: str
    default: str
    meaning: str
    # The page and the heading that it is under.
    source: str


def look_up(name: str) -> list[Key]:
    """By a full name, or the end of one. A section gives all its keys."""
    keys, plain = (
        all_keys(),
        re.sub(r"\.[0-9]+\b", "", name.removeprefix("eval_cfg.") if ".env_cfg." in name else name),
    )
    found = [key for key in keys if f".{key.name}".endswith(f".{plain}")]
    found += [key for key in keys if f".{key.name.rpartition('.')[0]}".endswith(f".{plain}")]
    if not found and plain.startswith("agent_cfg.") and plain.count(".") > 1:
        found = [key for key in keys if key.name == f"agent_cfg.*.{plain.rpartition('.')[2]}"]
    if not found and "optim_cfg" in plain.split(".")[:-1]:
        meaning = "An argument of the torch.optim class that optim_cfg.type names."
        found = [Key(name, "torch's", meaning, "docs/algorithms.md, Optimizers")]
    if not found:
        names = {key.name if "." in plain else key.name.rpartition(".")[2] for key in keys}
        nearest = suggest(name, names)
        hint = (
            nearest if nearest.startswith("Did") else "A section's name, such as train_cfg, lists its keys."
        )
        raise InputError(f"{name!r:.200} is neither a config nor a key that the manual describes. {hint}")
    return found


@cache
def all_keys() -> list[Key]:
    keys: list[Key] = []
    for page, sections in _SECTIONS.items():
        for heading, row in _rows((shipped_folder("docs") / f"{page}.md").read_text(encoding="utf-8")):
            named = re.fullmatch(r"`([\w.]+)`", heading)
            section = named[1] if named else sections.get(heading, sections.get(""))
            if section is not None:
                keys += _keys_in(row, section, f"docs/{page}.md, {_plain(heading)}")
    return keys


def _keys_in(row: dict[str, str], section: str, source: str) -> Iterator[Key]:
    cells = list(row.values())
    if "Default" in row:
        section = "env_cfg.extra_wrappers" if "Wrapper" in row else section
        names = re.findall(r"`([\w.]+)`", row.get("Key", cells[0]))
        defaults = _plain(row["Default"]).split(", ")
        for index, name in enumerate(names):
            default = defaults[index] if len(defaults) == len(names) else _plain(row["Default"])
            yield Key(f"{section}.{name}", default, _plain(cells[-1]), source)
    elif list(row)[:2] == ["Type", "Keys"]:
        for name, default in re.findall(r"`(\w+)(?:=([^`]+))?`", row["Keys"]):
            meaning = f"A key of {_plain(row['Type'])}. {_plain(cells[-1])}"
            yield Key(f"{section}.{name}", default or "none", meaning, source)


def _rows(page: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row of each table, by the names of its columns, with the heading above it."""
    heading, columns = "", list[str]()
    for line in re.sub(r"(?ms)^```.*?^```", "", page).splitlines():
        cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        if not line.startswith("|"):
            heading, columns = line.lstrip("# ") if line.startswith("#") else heading, []
        elif not columns:
            columns = cells
        elif not line.startswith("|-"):
            yield heading, dict(zip(columns, cells, strict=False))


def _plain(markdown: str) -> str:
    return re.sub(r"\[([^\[\]]+)\]\([^)]+\)", r"\1", markdown).replace("`", "").replace("\\|", "|")
