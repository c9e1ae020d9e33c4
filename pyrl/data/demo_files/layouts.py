"""Tells the layouts apart, and finds each one's episodes and what it records about the task."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pyrl.data.demo_files.contents import FORMAT_NAME, FORMAT_VERSION, Layout
from pyrl.data.demo_files.hdf5 import Stored
from pyrl.data.demo_files.minari_sets import METADATA, task_of
from pyrl.data.demo_files.sidecar import ListedEpisode, parse_json, read_json, read_sidecar
from pyrl.errors import InputError
from pyrl.spaces import STATE, ArraySpec, EnvSpec

logger = logging.getLogger(__name__)

# An episode's arrays under our names.
Columns = dict[str, Stored]

_IN_EPISODE = re.compile(r"(traj_|data/demo_|episode_)([0-9]{1,18})/")
_TYPE_PREFIX = re.compile(r"(?:^|(?<=/))(?:dict_(?:str|int)_|list_int_)")
_SYNONYMS = {"observations": "obs", "terminations": "dones", "terminated": "dones"}
_SUCCESS_IN_INFOS = ("infos/success", "infos/is_success")
_OBSERVATIONS = ("obs", "next_obs", "final_obs")
_RECORDER_ONLY = {"env_states", "env_init_state", "success"}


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
        columns[column_name(within, renames)] = array._replace(path=within)
    if not groups and "actions" in outside:
        return {"/": outside}
    return {name: columns for (_, name), columns in sorted(groups.items())}


def column_name(path: str, renames: Mapping[str, str]) -> str:
    name = _TYPE_PREFIX.sub("", path)
    head, slash, rest = name.partition("/")
    head = renames.get(head, head)
    head = _SYNONYMS.get(head, head)
    if head in _OBSERVATIONS and not slash:
        return f"{head}/{STATE}"
    return "success" if name in _SUCCESS_IN_INFOS else head + slash + rest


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
    identity = _frame_of_clouds(file[first], groups[first])
    return Outline(Layout.MANISKILL2_LEARN, [_bare(name) for name in groups], {"identity": identity})


def _bare(group: str, seed: Any = None, options: dict[str, Any] | None = None) -> ListedEpisode:
    known = isinstance(seed, (int, np.integer)) and 0 <= seed < 2**32
    return ListedEpisode(group, int(seed) if known else None, options or {}, length=None, success=None)


def _is_recording(json_path: Path, columns: Columns) -> bool:
    heads = {name.partition("/")[0] for name in columns}
    if "episode_dones" in heads or any(_TYPE_PREFIX.match(array.path) for array in columns.values()):
        return False
    return json_path.exists() or "obs" not in heads or bool(heads & _RECORDER_ONLY)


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
        attributes = file[name].attrs
        options = parse_json(attributes.get("reset_options", "{}"), f"{path}: {name}'s reset_options")
        episodes.append(_bare(name, attributes.get("seed"), options))
    details = {"spec": spec, "identity": identity, "task": identity.get("env_name")}
    return Outline(Layout.PYRL, episodes, details)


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
    if unlisted := len(groups) - len(sidecar.episodes):
        logger.warning("%s: %d episodes are left out, as %s omits them.", path, unlisted, sidecar.path.name)
    identity = {
        "env_name": sidecar.env_name,
        "control_mode": sidecar.control_mode,
        **{key: sidecar.env_kwargs.get(key) for key in ("obs_mode", "reward_mode")},
    }
    # Only ManiSkill3's recorder writes these flags.
    layout = Layout.MANISKILL3 if "truncated" in next(iter(groups.values())) else Layout.MANISKILL2
    known = {key: value for key, value in identity.items() if value is not None}
    return Outline(
        layout, sidecar.episodes, {"task": sidecar.env_name, "identity": known, "sidecar": json_path}
    )


def _outline_robomimic(path: Path, file: h5py.File, groups: Mapping[str, Columns]) -> Outline:
    arguments = parse_json(file["data"].attrs.get("env_args", "{}"), f"{path}: the attribute 'env_args'")
    # Its task names are robosuite's and not Gymnasium ids, so they are shown but not compared.
    return Outline(Layout.ROBOMIMIC, [_bare(name) for name in groups], {"task": arguments.get("env_name")})


def _outline_minari(path: Path, file: h5py.File, groups: Mapping[str, Columns]) -> Outline:
    # Early versions keep the metadata in attributes.
    beside = path.with_name(METADATA)
    task = task_of(read_json(beside) if beside.exists() else file.attrs, path)
    episodes = [_bare(name, file[name].attrs.get("seed")) for name in groups]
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
