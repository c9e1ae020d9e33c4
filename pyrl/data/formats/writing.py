"""Writes episodes in our own layout, and in that of ManiSkill's recorders."""

import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pyrl.data.formats.contents import FORMAT_NAME, FORMAT_VERSION
from pyrl.spaces import STATE, Array, EnvSpec, Obs
from pyrl.utils.files import atomic_path, explain_full_disk
from pyrl.version import __version__

# Below this, the index of a compressed array takes more room than compression saves.
_COMPRESS_FROM_BYTES = 16_384
_CHUNK_BYTES = 2**19
_SYNC_BYTES = 2**24


@dataclass(frozen=True)
class Episode:
    """T steps. `obs` and `states` have one more row, for where the last step led. Soft bodies keep one."""

    obs: Obs
    actions: Array
    # None in a data set that lacks them. One that lacks the last observation has T rows of `obs`.
    rewards: Array | None
    dones: Array | None
    success: Array | None = None
    states: Array | None = None
    # What the simulator was given, where noise made that differ from the label in `actions`.
    executed_actions: Array | None = None
    seed: int | None = None
    reset_options: Mapping[str, Any] = field(default_factory=dict)
    # The names and widths of the parts of a ManiSkill3 state.
    state_parts: Mapping[str, int] = field(default_factory=dict)
    # Each text under the step from which it holds.
    instructions: Mapping[int, str] = field(default_factory=dict)


class _ErrorKeepingFile(io.FileIO):
    """Hides write errors from HDF5, which can crash the process after one, and keeps the first."""

    error: OSError | None = None
    # Bytes that may still be written before the next sync.
    _allowance = _SYNC_BYTES

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        with self._keeping_errors():
            while rest and not self.error:
                rest = rest[super().write(rest) :]
            self._allowance -= size
            # Or else a large file would be synced all at its end, when no worker has anything left to do.
            if self._allowance < 0:
                self._allowance = _SYNC_BYTES
                os.fdatasync(self.fileno())
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._keeping_errors():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextmanager
def create_hdf5(path: Path, shown_as: Path | None = None) -> Iterator[h5py.File]:
    """A new file, which gets its name when the block succeeds. A full disk is reported as such."""
    with (
        atomic_path(path) as partial,
        explain_full_disk(shown_as or path),
        _ErrorKeepingFile(partial, "w+") as stream,
    ):
        try:
            with h5py.File(stream, "w") as file:
                yield file
        finally:
            if stream.error:
                raise stream.error


def write_demos(path: Path, spec: EnvSpec, episodes: Iterable[Episode], origin: str = "") -> None:
    """Write a training-ready file, holding one episode at a time. `origin` says what made the episodes."""
    with create_hdf5(path) as file:
        write_header(file, spec, origin)
        for number, episode in enumerate(episodes):
            write_episode(file.create_group(f"traj_{number}"), episode)


def write_header(file: h5py.File, spec: EnvSpec | None, origin: str, fps: float | None = None) -> None:
    """Without a `spec`, the file is in another tool's layout and only says what made it."""
    file.attrs.update(origin=origin, pyrl_version=__version__)
    if fps is not None:
        file.attrs["fps"] = float(fps)
    if spec is not None:
        file.attrs.update(format=FORMAT_NAME, version=FORMAT_VERSION, spec=json.dumps(spec.to_dict()))


def write_episode(group: h5py.Group, episode: Episode) -> None:
    steps = len(episode.actions)
    for key, values in episode.obs.items():
        # ManiSkill2-Learn keeps a plain vector as the array "obs" itself.
        suffix = "" if episode.obs.keys() == {STATE} else f"/{key}"
        store(group, f"obs{suffix}", values[:steps])
        if len(values) > steps:
            store(group, f"final_obs{suffix}", values[steps:])
    columns = {
        "actions": episode.actions,
        "executed_actions": episode.executed_actions,
        "rewards": None if episode.rewards is None else episode.rewards.astype(np.float32)[:, None],
        "dones": None if episode.dones is None else episode.dones.astype(bool)[:, None],
        "episode_dones": (np.arange(steps) == steps - 1)[:, None],
        "success": None if episode.success is None else episode.success.astype(bool)[:, None],
        "env_states": episode.states,
    }
    for name, column in columns.items():
        if column is not None:
            store(group, name, column)
    write_start(group, episode.seed, episode.reset_options, episode.instructions)


def write_start(
    group: h5py.Group, seed: int | None, reset_options: Mapping[str, Any], instructions: Mapping[int, str]
) -> None:
    if seed is not None:
        group.attrs["seed"] = seed
    if reset_options:
        group.attrs["reset_options"] = json.dumps(dict(reset_options))
    if instructions:
        # HDF5 takes neither a NUL nor half of a surrogate pair.
        group.attrs["instruction"] = (
            instructions.get(0, "").replace("\0", "").encode(errors="replace").decode()
        )
    if later := {step: text for step, text in instructions.items() if step}:
        group.attrs["later_instructions"] = json.dumps(later)


def write_raw_episode(group: h5py.Group, episode: Episode) -> None:
    """The layout of the simulator's own recorder with `obs_mode="none"`."""
    assert episode.states is not None and episode.success is not None and episode.dones is not None
    group.create_group("obs")
    group["actions"] = episode.actions
    group["success"] = episode.success.astype(bool)
    if len(episode.states) == 1:
        group["env_init_state"] = episode.states[0].astype(np.float32)
        return
    if not episode.state_parts:
        group["env_states"] = episode.states.astype(np.float32)
        return
    group["terminated"] = episode.dones.astype(bool)
    group["truncated"] = np.zeros(len(episode.dones), bool)
    states, start = group.create_group("env_states", track_order=True), 0
    for name, width in episode.state_parts.items():
        kind = name.partition("/")[0]
        if kind not in states:
            # The order of the parts is that of the flat state.
            states.create_group(kind, track_order=True)
        states[name] = episode.states[:, start : start + width].astype(np.float32)
        start += width


def store(group: h5py.Group, name: str, values: Array) -> None:
    group.create_dataset(name, data=values, **array_options(values.shape, values.dtype))


def array_options(shape: tuple[int, ...], dtype: np.dtype[Any]) -> dict[str, Any]:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if shape[0] * row_bytes < _COMPRESS_FROM_BYTES:
        return {}
    # Chunks hold whole steps, so that reading part of an episode inflates little else.
    rows = min(shape[0], max(1, _CHUNK_BYTES // row_bytes))
    return {"chunks": (rows, *shape[1:]), "compression": 1, "shuffle": dtype.itemsize > 1}
