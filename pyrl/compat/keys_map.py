"""`--resume-from` with several files, and `--resume-keys-map`. Both work on ManiSkill2-Learn's key names."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from pyrl.compat.checkpoint import ReferenceCheckpoint
from pyrl.compat.weights import with_reference_names
from pyrl.errors import InputError

logger = logging.getLogger(__name__)

_DROP = "None"


def entries_of_algorithm(state: Mapping[str, Any]) -> dict[str, Any]:
    """The weights in the state of one of our algorithms."""
    entries = with_reference_names(state["policy"])
    for name, weights in state.get("networks", {}).items():
        entries |= {f"{name}.{key}": value for key, value in weights.items()}
    return entries


def entries_of_file(content: Any, path: Path) -> dict[str, Any]:
    """Any other torch file. It may hold only part of an agent."""
    state = content.get("state_dict", content) if isinstance(content, Mapping) else None
    if not isinstance(state, Mapping) or not any(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path} is a torch file, but holds no named weights. Check the path.")
    return with_reference_names(state)


def merge_files(
    paths: list[Path], files: list[dict[str, Any]], keys_map: Sequence[str], evaluating: bool
) -> ReferenceCheckpoint | None:
    """Later files replace the entries of earlier ones. None if an evaluation comes down to the last alone."""
    rules = _read_rules(keys_map)
    for pattern, new in rules:
        if not any(pattern.match(key) for entries in files for key in entries) and new != _DROP:
            raise InputError(
                f"--resume-keys-map {pattern.pattern!r} matches the start of no key in the checkpoint. "
                f"Its keys look like {next(iter(files[0]))!r}."
            )
    files = [_renamed(entries, rules) for entries in files]
    merged = {key: value for entries in files for key, value in entries.items()}
    if idle := _overridden(paths, files, evaluating):
        remedy = " To score each, run --evaluation once for each, with its own --test-name."
        logger.warning(
            "--resume-from lays its files over one another, so nothing is used of %s.%s",
            *(", ".join(map(str, idle)), remedy if evaluating else ""),
        )
    if evaluating and idle == paths[:-1] and not keys_map:
        return None
    if not any(isinstance(value, Tensor) and "." in key for key, value in merged.items()):
        raise InputError("--resume-keys-map drops every weight. Keep some, or remove --resume-from.")
    return ReferenceCheckpoint(merged, is_partial=any(new == _DROP for _, new in rules))


def _overridden(paths: list[Path], files: list[dict[str, Any]], evaluating: bool) -> list[Path]:
    """The files whose every weight a later file replaces. Only the policy's count in an evaluation."""
    used = ("actor.", "obs_rms.") if evaluating else ("",)
    source = {key: index for index, entries in enumerate(files) for key in entries if key.startswith(used)}
    return [path for index, path in enumerate(paths) if index not in source.values()]


def _read_rules(keys_map: Sequence[str]) -> list[tuple[re.Pattern[str], str]]:
    rules = []
    for rule in keys_map:
        try:
            text, new = rule.split("=", 1)
            rules.append((re.compile(text), new))
            # Checks the replacement's references to groups.
            rules[-1][0].sub(new, "")
        except (ValueError, IndexError, re.error) as error:
            raise InputError(
                f"--resume-keys-map {rule!r} is not PATTERN=NEW, with a regular expression ({error})."
            ) from error
    return rules


def _renamed(entries: Mapping[str, Any], rules: list[tuple[re.Pattern[str], str]]) -> dict[str, Any]:
    """The first pattern that matches the start of a key decides."""
    renamed: dict[str, Any] = {}
    for key, value in entries.items():
        pattern, new = next(((p, new) for p, new in rules if p.match(key)), (None, key))
        if pattern is None:
            # A key that is renamed onto this one is meant to replace it.
            renamed.setdefault(key, value)
        elif new != _DROP:
            renamed[pattern.sub(new, key, count=1)] = value
    return renamed
