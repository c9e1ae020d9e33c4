"""The .json that ManiSkill's recorders write beside an .h5."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyrl.config.schema import format_bytes
from pyrl.data.formats.hdf5 import LFS_POINTER, LFS_REMEDY
from pyrl.errors import InputError
from pyrl.spaces import task_arguments

MAX_JSON_BYTES = 256 * 10**6
_REMEDY = "Restore the .json that was recorded with the .h5."
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}


@dataclass(frozen=True)
class ListedEpisode:
    group: str
    seed: int | None
    reset_options: dict[str, Any]
    length: int | None
    success: bool | None
    last_flags: dict[str, bool] = field(default_factory=dict)
    arguments: dict[str, Any] | None = None
    instructions: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sidecar:
    path: Path
    env_name: str
    env_kwargs: dict[str, Any]
    # A dict when there are several robots.
    control_mode: str | dict[str, str] | None
    episodes: list[ListedEpisode]
    document: dict[str, Any]


def sidecar_path(h5_path: Path) -> Path:
    return h5_path.parent / f"{h5_path.stem}.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is larger than {format_bytes(MAX_JSON_BYTES)}. Split the set.")
        if (content := path.read_bytes()).startswith(LFS_POINTER):
            raise InputError(f"{path} {LFS_REMEDY}")
        return parse_json(content, str(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. {_REMEDY}") from error


def parse_json(text: Any, where: str) -> dict[str, Any]:
    """Given bytes, the parser finds the encoding itself: UTF-8, -16 or -32, with or without a BOM."""
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not UTF-8 text: {error}. Save it as UTF-8.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}. Fix it, or restore the original.") from None
    if not isinstance(document, dict):
        raise InputError(f"{where} must hold a JSON object. Restore the original.")
    return document


def read_sidecar(path: Path) -> Sidecar:
    document = read_json(path)
    env_info = _get(document, "env_info", dict, f"{path}: ", required=True)
    env_name = _get(env_info, "env_id", str, f"{path}: env_info.", required=True)
    env_kwargs = _get(env_info, "env_kwargs", dict, f"{path}: env_info.") or {}
    listed = _get(document, "episodes", list, f"{path}: ", required=True)
    arguments = None if env_info.get("env_kwargs") is None else task_arguments(env_kwargs)
    episodes = [
        replace(_listed_episode(entry, f"{path}: episodes[{index}]"), arguments=arguments)
        for index, entry in enumerate(listed)
    ]
    if len({episode.group for episode in episodes}) < len(episodes):
        raise InputError(f"{path} lists an episode_id twice. {_REMEDY}")
    return Sidecar(path, env_name, env_kwargs, _control_mode(path, env_kwargs, listed), episodes, document)


def _listed_episode(entry: Any, where: str) -> ListedEpisode:
    if not isinstance(entry, dict):
        raise InputError(f"{where} must be an object. {_REMEDY}")
    where += "."
    number = _get(entry, "episode_id", int, where, required=True)
    reset = dict(_get(entry, "reset_kwargs", dict, where) or {})
    seed = _seed(entry, "episode_seed", where)
    if seed is None:
        seed = _seed(reset, "seed", f"{where}reset_kwargs.")
    # Early sets give the options beside the seed; later ones nest them.
    nested = _get(reset, "options", dict, f"{where}reset_kwargs.") or {}
    options = {k: v for k, v in {**reset, **nested}.items() if k not in ("seed", "options", "env_idx")}
    info = _get(entry, "info", dict, where) or {}
    success = _get(info, "success", bool, f"{where}info.")
    if success is None:
        success = _get(entry, "success", bool, where)
    if success is None and _get(entry, "fail", bool, where):
        success = False
    flags = {key: flag for key, flag in info.items() if isinstance(flag, bool) and "success" not in key}
    return ListedEpisode(
        f"traj_{number}", seed, options, _get(entry, "elapsed_steps", int, where), success, flags
    )


def _seed(entry: Mapping[str, Any], key: str, where: str) -> int | None:
    value = entry.get(key)
    # ManiSkill3 writes a list, with one seed for each parallel env.
    if isinstance(value, list) and value:
        value = value[0]
    seed = _get({key: value}, key, int, where)
    if seed is not None and not 0 <= seed < 2**32:
        raise InputError(f"{where}{key} is {seed}, but must lie between 0 and 2**32 - 1. {_REMEDY}")
    return seed


def _control_mode(path: Path, env_kwargs: Mapping[str, Any], listed: list[dict[str, Any]]) -> Any:
    modes = [entry.get("control_mode") or env_kwargs.get("control_mode") for entry in listed]
    for index, mode in enumerate(modes):
        if not isinstance(mode, (str, dict, type(None))):
            raise InputError(
                f"{path}: episodes[{index}].control_mode must be text, not {mode!r:.80}. {_REMEDY}"
            )
        if mode != modes[0]:
            raise InputError(
                f"{path} mixes the controllers {modes[0]!r} and {mode!r} (episodes[{index}]). "
                "Keep one controller in a file."
            )
    return modes[0] if modes else None


def _get(entry: Mapping[str, Any], key: str, kind: type, where: str, required: bool = False) -> Any:
    value = entry.get(key)
    if value is None and required:
        raise InputError(f"{where}{key} is missing, so this is not a ManiSkill recording's .json. {_REMEDY}")
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if kind is bool and value in (0, 1):
        return bool(value)
    if value is not None and type(value) is not kind:
        raise InputError(f"{where}{key} is {value!r:.80}, but must be {_KINDS[kind]}. {_REMEDY}")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"the key {key!r} has two values")
    return result
