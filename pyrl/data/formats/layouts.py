"""Tells the layouts apart, and finds each one's episodes and what it records about the task."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pyrl.data.formats.contents import FORMAT_NAME, FORMAT_VERSION, Layout
from pyrl.data.formats.hdf5 import Stored
from pyrl.data.formats.minari import METADATA, task_of
from pyrl.data.formats.sidecar import ListedEpisode, parse_json, read_json, read_sidecar
from pyrl.errors import InputError
from pyrl.spaces import STATE, TASK_ARGUMENTS, ArraySpec, EnvSpec

# An episode's arrays under our names.
Columns = dict[str, Stored]

_IN_EPISODE = re.compile(r"(traj_|data/demo_|episode_)([0-9]{1,18})/")
_TYPE_PREFIX = re.compile(r"(?:^|(?<=/))(?:dict_(?:str|int)_|list_int_)")
_SYNONYMS = {
    "observations": "obs",
    "next_observations": "next_obs",
    **dict.fromkeys(("terminals", "terminations", "terminated"), "dones"),
    **dict.fromkeys(("timeouts", "truncations"), "truncated"),
}
_SUCCESS_MARK = re.compile(r"(infos?/)?(is_success|success(es)?|goal_achieved)")
_OBSERVATIONS = ("obs", "next_obs", "final_obs")
_RECORDER_ONLY = {"env_states", "env_init_state"}
_MAX_MASK_BYTES = 10**8


@dataclass(frozen=True)
class Outline:
    layout: Layout
    episodes: list[ListedEpisode]
    # The remaining arguments of DemoFile.
    details: dict[str, Any] = field(default_factory=dict)


def group_columns(arrays: list[Stored], renames: Mapping[str, str]) -> dict[str, Columns]:
    """Each episode's arrays, in the order of the episodes' numbers. A flat file is the one group "/"."""
    groups: dict[tuple[int, str], Columns] = defaultdict(dict)
    outside: Columns = {}
    for array in arrays:
        match = _IN_EPISODE.match(array.path)
        within = array.path[match.end() :] if match else array.path
        columns = groups[int(match[2]), match[0][:-1]] if match else outside
        name = column_name(within, renames)
        if name in columns:
            is_renamed, was_renamed = (column_name(each, {}) != name for each in (within, columns[name].path))
            entry = name.partition("/")[2]
            if is_renamed != was_renamed and name.startswith("obs/") and entry in renames.values():
                raise name_is_taken(entry)
            # Of two arrays that mean the same, a renamed one counts, and then the one under our own name.
            if not is_renamed and (was_renamed or columns[name].path == name):
                continue
        columns[name] = array._replace(path=within)
    if not groups and "actions" in outside:
        return {"/": outside}
    return {name: columns for (_, name), columns in sorted(groups.items())}


def name_is_taken(name: str) -> InputError:
    return InputError(
        f"The key map gives an entry the name {name!r}, which another already has. Choose another name or, "
        f"to join the two, add {name}={name} to the map."
    )


def column_name(path: str, renames: Mapping[str, str]) -> str:
    name = _TYPE_PREFIX.sub("", path)
    head, slash, rest = name.partition("/")
    head = renames.get(head, head)
    head = _SYNONYMS.get(head, head)
    if head in _OBSERVATIONS and not slash:
        return f"{head}/{STATE}"
    if head in _OBSERVATIONS:
        rest = renames.get(rest, rest)
    return "success" if _SUCCESS_MARK.fullmatch(head + slash + rest) else head + slash + rest


def outline(path: Path, json_path: Path, file: h5py.File, groups: Mapping[str, Columns]) -> Outline:
    first = next(iter(groups))
    if str(file.attrs.get("format")) == FORMAT_NAME:
        return _outline_ours(path, file, groups)
    if first.startswith("data/"):
        return _outline_robomimic(path, file, groups)
    if first.startswith("episode_"):
        return _outline_minari(path, file, groups)
    if _is_recording(json_path, groups[first]) and first != "/":
        return _outline_recording(path, json_path, groups)
    if first == "/" and _is_d4rl(groups[first]):
        return Outline(Layout.D4RL, [_bare(file, first)])
    identity = _frame_of_clouds(file[first], groups[first])
    return Outline(Layout.MANISKILL2_LEARN, [_bare(file, name) for name in groups], {"identity": identity})


def _bare(file: h5py.File, group: str) -> ListedEpisode:
    """An episode that no .json lists. Isaac Lab, for one, marks success in an attribute."""
    seed, success = (_attribute(file, group, name) for name in ("seed", "success"))
    seed = int(seed) if isinstance(seed, (int, np.integer)) and 0 <= seed < 2**32 else None
    success = bool(success) if isinstance(success, (np.bool_, np.number)) else None
    return ListedEpisode(group, seed, {}, length=None, success=success)


def _attribute(file: h5py.File, group: str, name: str) -> Any:
    is_there = h5py.h5a.exists(file.id, name.encode(), obj_name=group.encode())
    return (
        h5py.AttributeManager(h5py.Group(h5py.h5g.open(file.id, group.encode())))[name] if is_there else None
    )


def _is_d4rl(columns: Columns) -> bool:
    """Its terminals and timeouts are `dones` and `episode_dones` in ManiSkill2-Learn's flat tables."""
    has_terminals = "dones" in columns and not columns["dones"].path.endswith("dones")
    return "episode_dones" not in columns and (has_terminals or "truncated" in columns)


def _is_recording(json_path: Path, columns: Columns) -> bool:
    heads = {name.partition("/")[0] for name in columns}
    if "episode_dones" in heads or any(_TYPE_PREFIX.match(array.path) for array in columns.values()):
        return False
    # The recorder also stores where the last step led. Without that, `success` is a user's own mark.
    rows = {array.shape[0] for name, array in columns.items() if name.startswith(("obs/", "actions"))}
    has_its_mark = len(rows) > 1 and "success" in columns and columns["success"].path == "success"
    return json_path.exists() or "obs" not in heads or has_its_mark or bool(heads & _RECORDER_ONLY)


def _outline_ours(path: Path, file: h5py.File, groups: Mapping[str, Columns]) -> Outline:
    version = file.attrs.get("version")
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version}, and this pyrl reads version {FORMAT_VERSION}. "
            "Upgrade pyrl, or convert the raw demonstrations again."
        )
    stored = parse_json(file.attrs.get("spec"), f"{path}: the attribute 'spec'")
    try:
        spec = EnvSpec.from_dict(stored)
        identity = dict(spec.identity)
        for entry in spec.obs.values():
            ArraySpec(tuple(map(int, entry.shape)), np.dtype(entry.dtype).name)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: the attribute 'spec' is damaged ({error!r}). Convert it again.") from None
    episodes = []
    for name in groups:
        options = parse_json(
            _attribute(file, name, "reset_options") or "{}", f"{path}: {name}'s reset_options"
        )
        # After a merge, an episode's own record overrides the file's.
        own = _attribute(file, name, "identity")
        arguments = (parse_json(own, f"{path}: {name}'s identity") if own else identity).get(TASK_ARGUMENTS)
        if not isinstance(arguments, (dict, type(None))):
            raise InputError(f"{path}: the {TASK_ARGUMENTS} of {name} are damaged. Convert it again.")
        episodes.append(replace(_bare(file, name), reset_options=options, arguments=arguments))
        episodes[-1].instructions.update(_instructions(path, file, name))
    fps = file.attrs.get("fps")
    details = {"spec": spec, "identity": identity, "task": identity.get("env_name")}
    details["fps"] = float(fps) if isinstance(fps, np.floating) and 0 < fps < np.inf else None
    return Outline(Layout.PYRL, episodes, details)


def _instructions(path: Path, file: h5py.File, group: str) -> dict[int, str]:
    if (first := _attribute(file, group, "instruction")) is None:
        return {}
    where = f"{path}: {group}'s later_instructions"
    later = parse_json(_attribute(file, group, "later_instructions") or "{}", where)
    texts = {0: str(first)} if str(first) else {}
    return texts | {int(step): str(text) for step, text in later.items() if re.fullmatch("[0-9]{1,9}", step)}


def _outline_recording(path: Path, json_path: Path, groups: Mapping[str, Columns]) -> Outline:
    if not json_path.exists():
        raise InputError(
            f"{path} is a raw recording, but {json_path} is missing. That file "
            "names the task, controller and seeds. Copy it from where the .h5 came from."
        )
    sidecar = read_sidecar(json_path)
    absent = [episode.group for episode in sidecar.episodes if episode.group not in groups]
    if absent:
        raise InputError(
            f"{sidecar.path} lists {len(absent)} episodes that {path.name} does not hold, the first being "
            f"{absent[0]}. Use the two files of one recording."
        )
    if not sidecar.episodes:
        raise InputError(f"{sidecar.path} lists no episodes. Restore the .json recorded with {path.name}.")
    identity = {
        "env_name": sidecar.env_name,
        "control_mode": sidecar.control_mode,
        **{key: sidecar.env_kwargs.get(key) for key in ("obs_mode", "reward_mode")},
        TASK_ARGUMENTS: sidecar.episodes[0].arguments,
    }
    # Only ManiSkill3's recorder writes these flags.
    layout = Layout.MANISKILL3 if "truncated" in next(iter(groups.values())) else Layout.MANISKILL2
    known = {key: value for key, value in identity.items() if value is not None}
    details = {"task": sidecar.env_name, "identity": known, "sidecar": json_path}
    return Outline(layout, sidecar.episodes, details | {"unlisted": len(groups) - len(sidecar.episodes)})


def _outline_robomimic(path: Path, file: h5py.File, groups: Mapping[str, Columns]) -> Outline:
    arguments = parse_json(file["data"].attrs.get("env_args", "{}"), f"{path}: the attribute 'env_args'")
    episodes = [_bare(file, name) for name in groups]
    for episode in episodes:
        # It is optional, and tools put anything there.
        with suppress(InputError):
            text = parse_json(_attribute(file, episode.group, "ep_meta") or "{}", "").get("lang")
            episode.instructions.update({0: text} if text and isinstance(text, str) else {})
    masks = file["mask"].items() if isinstance(file.get("mask"), h5py.Group) else ()
    splits = {
        name: {f"data/{demo}" for demo in mask.asstr(errors="replace")[()]}
        for name, mask in masks
        if _lists_names(mask)
    }
    # Its task names are robosuite's and not Gymnasium ids, so they are shown but not compared.
    return Outline(Layout.ROBOMIMIC, episodes, {"task": arguments.get("env_name"), "splits": splits})


def _lists_names(mask: Any) -> bool:
    if not isinstance(mask, h5py.Dataset) or mask.is_virtual or mask.external:
        return False
    return (
        mask.ndim == 1 and h5py.check_string_dtype(mask.dtype) is not None and mask.nbytes <= _MAX_MASK_BYTES
    )


def _outline_minari(path: Path, file: h5py.File, groups: Mapping[str, Columns]) -> Outline:
    # Early versions keep the metadata in attributes.
    beside = path.with_name(METADATA)
    task = task_of(read_json(beside) if beside.exists() else file.attrs, path)
    episodes = [_bare(file, name) for name in groups]
    return Outline(Layout.MINARI, episodes, {"task": task, "identity": {"env_name": task} if task else {}})


def _frame_of_clouds(group: h5py.Group, columns: Columns) -> dict[str, str]:
    """ManiSkill2-Learn records no frame, but the identity among its frames' matrices gives it away."""
    matrices = columns.get("obs/to_frames")
    if matrices is None or matrices.shape[2:] != (4, 4) or not matrices.shape[0]:
        return {}
    for frame, matrix in zip(("base", "ee"), group[matrices.path][0], strict=False):
        if np.allclose(matrix, np.eye(4), atol=1e-4):
            return {"obs_frame": frame}
    return {}
