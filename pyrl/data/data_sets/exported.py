"""What an export keeps in its folder pyrl/, so that importing it gives back the episodes as they were.

Neither format has a place for the env, for seeds or for simulator states, and LeRobot has none for the last
observation. Their own loaders never look into this folder.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from pyrl.data.data_sets.data_set import (
    Columns,
    DataSet,
    Metadata,
    OpenEpisode,
    apart_from,
    blaming,
    read_document,
    vetted,
)
from pyrl.data.data_sets.npz import read_npz
from pyrl.errors import InputError
from pyrl.spaces import Array, ArraySpec, EnvSpec, channel_axis, is_image

ABOUT = "pyrl/about.json"
VERSION = 1
STATES = "env_states"


class Start(Metadata):
    steps: int
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    reset_options: dict[str, Any] = {}
    # The names in the episode's `arrays_path`.
    arrays: list[str] = []


class About(Metadata):
    version: Annotated[int, Field(ge=VERSION, le=VERSION)]
    spec: dict[str, Any]
    fps: Annotated[float, Field(gt=0)] | None = None
    has_final_obs: bool
    # For each entry of the observation, the export's entries that it was cut into.
    parts: dict[str, list[str]]
    episodes: list[Start]


def arrays_path(folder: Path, index: int) -> Path:
    return folder / "pyrl" / f"episode_{index:06d}.npz"


def count_cameras(key: str, entry: ArraySpec) -> int:
    """How many colour pictures an entry holds. ManiSkill's `rgb` has all cameras along its first axis."""
    if entry.dtype != "uint8" or len(entry.shape) != 3 or not is_image(key, entry):
        return 0
    channels = entry.shape[channel_axis(entry.shape) or 0]
    return 0 if channels % 3 else channels // 3


def split_cameras(values: Array) -> list[Array]:
    """Each is (T, H, W, 3)."""
    pictures = np.moveaxis(values, channel_axis(values.shape[1:]) or 0, -1)
    return np.split(pictures, pictures.shape[-1] // 3, -1)


class Restored(DataSet):
    """An export of pyrl's, under the names and shapes of its source."""

    def __init__(self, stored: DataSet, about: About) -> None:
        super().__init__(stored.path)
        self._stored, self._about = stored, about
        self.layout, self.count = stored.layout, stored.count
        self.split, self.splits, self.notes = stored.split, stored.splits, stored.notes
        self.has_final_obs, self.fps = about.has_final_obs, about.fps
        where = self.path / ABOUT
        with blaming(where):
            self.spec = EnvSpec.from_dict(about.spec)
            self.identity = dict(self.spec.identity)
            self._obs = {key: vetted(where, key, e.shape, e.dtype) for key, e in self.spec.obs.items()}
            bounds = np.array([self.spec.action_low, self.spec.action_high])
            if any(
                np.dtype(t).kind not in "biuf"
                for t in (bounds.dtype.name, *(e.dtype for e in self._obs.values()))
            ):
                raise ValueError("its spec describes something other than numbers")
            if self._obs.keys() != about.parts.keys():
                raise ValueError("its spec and its parts name other entries")
        self.observed = list(self._obs)
        self.roles = {role: [apart_from(self._obs, n) for n in names] for role, names in stored.roles.items()}
        others = {apart_from(self._obs, n): n for names in stored.roles.values() for n in names}
        self.entries = {own: stored.entries[name] for own, name in others.items()} | self._obs
        self._parts = {own: [name] for own, name in others.items()} | about.parts

    def files(self, names: Collection[str], count: int) -> Iterable[Path]:
        yield from self._stored.files(self._stored_names(names), count)
        yield self.path / ABOUT
        yield from (arrays_path(self.path, i) for i in range(count) if self._about.episodes[i].arrays)

    def check(self, count: int) -> None:
        self._stored.check(count)

    def is_absent(self, name: str) -> bool:
        return any(map(self._stored.is_absent, self._stored_names([name])))

    def open(self, index: int, names: Collection[str]) -> OpenEpisode:
        episode, start = self._stored.open(index, self._stored_names(names)), self._about.episodes[index]
        if episode.steps != start.steps:
            raise InputError(
                f"{self.path / ABOUT} does not describe episode {index}, as it is read. Leave out "
                f"keep_last_step or, if the set was changed after its export, delete {self.path / 'pyrl'}."
            )
        observed = [name for name in names if name in self._obs]
        wanted = [name for name in (STATES, *(f"obs/{key}" for key in observed)) if name in start.arrays]
        arrays = read_npz(arrays_path(self.path, index), wanted) if wanted else {}
        final: Columns = {}
        if self.has_final_obs:
            with blaming(arrays_path(self.path, index)):
                final = self._joined(episode.final, observed) if episode.final else {}
                final = final or {k: arrays[f"obs/{k}"].reshape(1, *self._obs[k].shape) for k in observed}
        return replace(
            episode,
            pieces=(self._joined(piece, names) for piece in episode.pieces),
            final=final,
            seed=start.seed,
            reset_options=start.reset_options,
            states=arrays.get(STATES),
        )

    def _stored_names(self, names: Collection[str]) -> list[str]:
        return [part for name in names for part in self._parts[name]]

    def _joined(self, stored: Mapping[str, Array], names: Collection[str]) -> Columns:
        piece = {name: stored[self._parts[name][0]] for name in names if name not in self._obs}
        for key in self._obs.keys() & set(names):
            entry, parts = self._obs[key], [stored[part] for part in self._about.parts[key]]
            with blaming(self.path / ABOUT):
                values = parts[0]
                if count_cameras(key, entry):
                    values = np.moveaxis(np.concatenate(parts, -1), -1, channel_axis(entry.shape) or 0)
                piece[key] = values.reshape(len(values), *entry.shape)
        return piece


def restored(stored: DataSet) -> DataSet:
    """`stored` itself, unless it is an export of pyrl's that still has its episodes and entries."""
    if not (path := stored.path / ABOUT).exists():
        return stored
    about = About.parse(read_document(path), path)
    parts = {part for names in about.parts.values() for part in names}
    if len(about.episodes) == stored.count and parts == set(stored.observed):
        return Restored(stored, about)
    stored.notes.append(f"has other episodes or entries than {ABOUT} describes, so that file is not used.")
    return stored
