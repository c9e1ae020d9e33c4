"""Finds out what a file holds and checks that it hangs together, without reading any observation."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import h5py
import numpy as np

from pyrl.config.schema import format_bytes
from pyrl.data.data_sets.data_set import no_such_split
from pyrl.data.formats.contents import DemoFile, EpisodeEntry, Layout, stamp
from pyrl.data.formats.hdf5 import Stored, list_arrays, open_hdf5
from pyrl.data.formats.layouts import Columns, group_columns, outline
from pyrl.data.formats.sidecar import ListedEpisode, sidecar_path
from pyrl.errors import InputError
from pyrl.spaces import Array, ArraySpec

MAX_ACTION_BYTES = 10**9
_ONE_NUMBER_A_STEP = (
    "rewards",
    "dones",
    "success",
    "episode_dones",
    "is_truncated",
    "truncated",
    "worker_indices",
)
_AGAIN = "Record or convert the file again."


def scan(path: Path, renames: Mapping[str, str] | None = None, sidecar: Path | None = None) -> DemoFile:
    """Describe a file, or raise an InputError. `renames` maps the file's top-level names to ours."""
    sidecar = sidecar or sidecar_path(path)
    return _scan(path, sidecar, tuple((renames or {}).items()), (stamp(path), stamp(sidecar)))


def select(file: DemoFile, split: str | None, episode_steps: int | None) -> DemoFile:
    """Only the episodes of a split, and those of a D4RL table cut at its task's step limit."""
    if split is not None:
        if split not in file.splits:
            raise no_such_split(file.path, split, file.splits)
        file = replace(file, episodes=tuple(e for e in file.episodes if e.group in file.splits[split]))
        if not file.episodes:
            raise InputError(f"{file.path}: mask/{split} names none of its episodes. Choose another split.")
    if episode_steps is None or file.layout is not Layout.D4RL:
        return file
    episodes = tuple(
        replace(
            episode,
            first_row=episode.first_row + start,
            length=min(episode_steps, episode.length - start),
            ends_itself=episode.ends_itself and start + episode_steps >= episode.length,
        )
        for episode in file.episodes
        for start in range(0, episode.length, episode_steps)
    )
    return replace(file, episodes=episodes, fields=file.fields | {"next_obs"})


# Checking, planning memory and streaming each ask about the same files.
@lru_cache(maxsize=2**16)
def _scan(
    path: Path, sidecar: Path, renames: tuple[tuple[str, str], ...], stamps: tuple[tuple[int, ...], ...]
) -> DemoFile:
    with open_hdf5(path) as file:
        groups = group_columns(list_arrays(file), dict(renames))
        if not groups:
            raise _no_episodes(path, list(file))
        found = outline(path, sidecar, file, groups)
        origin = str(file.attrs.get("origin", "")) or None
        listed = [episode for episode in found.episodes if _length(path, episode, groups[episode.group])]
        if not listed:
            raise _no_episodes(path, [])
        first = groups[listed[0].group]
        episodes: list[EpisodeEntry] = []
        for episode in listed:
            columns = groups[episode.group]
            _check_shapes(f"{path}: {episode.group}", columns, first)
            previous = episodes[-1].columns if episodes else {}
            episodes += _entries(path, file, episode, columns, found.layout, previous)
    successor = _successor(first)
    fields = {"actions", *(name for name in ("rewards", "dones") if all(name in e.columns for e in episodes))}
    obs = {key: _as_read(key, array, first, found.layout) for key, array in _under("obs", first).items()}
    action = first["actions"]
    if obs:
        # Where a D4RL table marks no time limits, the next row may belong to another episode.
        is_uncut = found.layout is Layout.D4RL and successor is None and "truncated" not in first
        fields |= {"obs"} if is_uncut else {"obs", "next_obs"}
    return DemoFile(
        path=path,
        layout=found.layout,
        episodes=tuple(episodes),
        obs=obs,
        action=ArraySpec(action.shape[1:], "float32" if action.dtype.kind == "f" else "int64"),
        fields=frozenset(fields),
        successor=successor,
        origin=origin,
        stamp=stamps[0],
        **found.details,
    )


def _no_episodes(path: Path, names: list[str]) -> InputError:
    if not [name for name in names if name != "meta" and not name.startswith("traj_")]:
        return InputError(f"{path} holds no episodes: its recording or conversion kept none. {_AGAIN}")
    return InputError(
        f"{path} is HDF5, but holds no demonstrations: it has {', '.join(names[:5]):.200} where episodes are "
        "named traj_0, data/demo_0 or episode_0. Name a file from ManiSkill, pyrl, robomimic or Minari."
    )


def _length(path: Path, episode: ListedEpisode, columns: Columns) -> int:
    if "actions" not in columns:
        several = bool(_under("actions", columns))
        cause = "has a dict of actions, and pyrl learns one action vector" if several else "has no actions"
        raise InputError(f"{path}: {episode.group} {cause}. {_AGAIN}")
    actions = columns["actions"]
    if math.prod(actions.shape) * actions.dtype.itemsize > MAX_ACTION_BYTES:
        raise InputError(
            f"{path}: {episode.group} has actions of an absurd shape, {actions.shape}. "
            f"The limit is {format_bytes(MAX_ACTION_BYTES)} in one array. Split the file."
        )
    if episode.length not in (None, actions.shape[0]):
        raise InputError(
            f"{path}: {episode.group} holds {actions.shape[0]} actions, but the .json gives it "
            f"{episode.length} elapsed_steps. Use the two files of one recording."
        )
    return actions.shape[0]


def _under(head: str, columns: Columns) -> Columns:
    return {name[len(head) + 1 :]: array for name, array in columns.items() if name.startswith(f"{head}/")}


def _successor(columns: Columns) -> str | None:
    obs = _under("obs", columns)
    if obs and all(array.shape[0] > columns["actions"].shape[0] for array in obs.values()):
        return "obs"
    kept = (head for head in ("final_obs", "next_obs") if obs and _under(head, columns).keys() >= obs.keys())
    return next(kept, None)


def _check_shapes(where: str, columns: Columns, first: Columns) -> None:
    """Every array that training reads must have a row for each step, shaped as in the first episode."""
    steps, successor = columns["actions"].shape[0], _successor(first)
    expected = {"actions": (steps, *first["actions"].shape[1:])}
    if "executed_actions" in columns:
        expected["executed_actions"] = expected["actions"]
    for key, array in _under("obs", first).items():
        expected[f"obs/{key}"] = (steps + (successor == "obs"), *array.shape[1:])
        if successor in ("next_obs", "final_obs"):
            expected[f"{successor}/{key}"] = (steps if successor == "next_obs" else 1, *array.shape[1:])
    for name in columns.keys() & _ONE_NUMBER_A_STEP:
        # Minari's infos begin with that of the reset.
        with_reset = columns[name].path.startswith("info") and columns[name].shape[0] == steps + 1
        expected[name] = (steps + with_reset, 1)[: len(columns[name].shape)]
    for name, shape in expected.items():
        if name not in columns:
            raise InputError(f"{where} lacks {name}, which the first episode has. {_AGAIN}")
        if columns[name].shape != shape:
            raise InputError(
                f"{where} has {name} of shape {columns[name].shape}, where its {steps} steps and the "
                f"file's first episode call for {shape}. {_AGAIN}"
            )


def _as_read(key: str, array: Stored, columns: Columns, layout: Layout) -> ArraySpec:
    if key == "rgb" and "obs/xyz" in columns:
        dtype = "uint8"
    elif array.dtype == np.float64 or (layout.is_raw and key.endswith("depth")):
        dtype = "float32"
    else:
        dtype = array.dtype.name
    return ArraySpec(array.shape[1:], dtype)


def _entries(
    path: Path,
    file: h5py.File,
    listed: ListedEpisode,
    columns: Columns,
    layout: Layout,
    previous: Mapping[str, str],
) -> Iterator[EpisodeEntry]:
    def whole_array(name: str) -> Array:
        array = columns[name]
        values = np.empty(array.shape, array.dtype)
        # Indexing the file takes five times as long, which counts in a set of short episodes.
        h5py.h5d.open(file.id, f"{listed.group}/{array.path}".encode()).read(
            h5py.h5s.ALL, h5py.h5s.ALL, values
        )
        return values

    def read(name: str) -> Array | None:
        return whole_array(name).ravel() if name in columns else None

    arrays = {
        name: whole_array(name) for name in ("actions", "executed_actions", "rewards") if name in columns
    }
    for name, values in arrays.items():
        if not (finite := np.isfinite(values)).all():
            raise InputError(
                f"{path}: {listed.group} has NaN or infinite {name}, first at step "
                f"{np.argwhere(~finite)[0, 0]}. Remove that episode, or record it again."
            )
    steps = columns["actions"].shape[0]
    paths = {name: array.path for name, array in columns.items()}
    if layout is Layout.MANISKILL2 and "success" in paths:
        paths.setdefault("dones", paths["success"])
    # Sharing one mapping keeps the index of a large set small.
    shared = previous if paths == previous else paths
    whole = EpisodeEntry(
        listed.group,
        steps,
        shared,
        0,
        listed.success,
        listed.seed,
        listed.reset_options,
        listed.arguments,
        listed.last_flags,
        instructions=listed.instructions,
    )
    success = read("success")
    if success is not None:
        success = success[-steps:]
    # ManiSkill2-Learn keeps success as `dones`, so an episode without one may have failed or just been cut.
    dones = read("dones") if success is None and layout is Layout.MANISKILL2_LEARN else None
    endings = read("dones") if layout in (Layout.D4RL, Layout.PYRL) and _successor(columns) is None else None
    ends = [steps]
    if listed.group == "/":
        flags = ("dones", "truncated") if layout is Layout.D4RL else ("episode_dones", "is_truncated")
        ends = _episode_ends(steps, read(flags[0]), read(flags[1]), read("worker_indices"))
    for start, stop in zip([0, *ends], ends, strict=False):
        checksum = zlib.crc32(arrays.get("executed_actions", arrays["actions"])[start:stop].tobytes())
        entry = replace(whole, first_row=start, length=stop - start, checksum=checksum)
        if endings is not None and endings[stop - 1]:
            entry = replace(entry, ends_itself=True)
        if success is not None:
            entry = replace(entry, success=bool(success[start:stop].any()))
        elif dones is not None and dones[start:stop].any():
            entry = replace(entry, success=True)
        yield entry


def _episode_ends(rows: int, finished: Array | None, cut: Array | None, workers: Array | None) -> list[int]:
    last = np.arange(rows) == rows - 1
    for flags in (finished, cut):
        if flags is not None:
            last |= flags.astype(bool)
    if workers is not None:
        last[:-1] |= workers[:-1] != workers[1:]
    return (np.flatnonzero(last) + 1).tolist()
