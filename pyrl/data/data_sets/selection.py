"""Gives the chosen episodes and entries of any data set the names and types of pyrl's own files."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pyrl.data.data_sets.data_set import AGAIN, Columns, DataSet, OpenEpisode, Selection, require_file
from pyrl.data.formats.agreement import with_bounds
from pyrl.data.formats.contents import DemoFile, Layout
from pyrl.data.formats.layouts import name_is_taken
from pyrl.errors import InputError, suggest
from pyrl.spaces import STATE, Array, ArraySpec, EnvSpec

_PER_STEP = {"rewards": "float32", "dones": "bool", "truncated": "bool", "success": "bool"}
_ROLES = ("actions", "executed_actions", *_PER_STEP)
_SYNONYMS = {"obs": STATE, "action": "actions", "reward": "rewards"}
# "/" nests, as in HDF5, where "." is the group itself.
_UNUSABLE_NAME = re.compile(r"(^|/)\.?(/|$)|[\0\ud800-\udfff]")
_LEAVE_OUT = (
    "Download it. To do without, name the entries to read with --obs-keys, or take fewer episodes with "
    "--num; in a config, those are obs_keys and num_samples."
)


class Selected:
    """Its pieces hold "actions", "obs/KEY" for each of `obs`, and the set's other `columns`."""

    def __init__(self, source: DataSet, selection: Selection, applied: Collection[str] = ()) -> None:
        """`applied` are those of the key map's old names that the source has renamed itself."""
        self.source, self.selection, self.path = source, selection, source.path
        self._keys_map = {old: new for old, new in selection.keys_map.items() if old not in applied}
        self.notes = list(source.notes)
        # Those of the notes that tell of a camera with no files.
        self.absences: list[str] = []
        self.count = source.count if selection.num < 0 else min(selection.num, source.count)
        if not self.count:
            raise InputError(f"{self.path} holds no episodes. {AGAIN}")
        if selection.episode_steps and source.layout is not Layout.D4RL:
            self.notes.append("is no D4RL table, so episode_steps has no effect.")
        renamed = self._renamed()
        self._sources = self._roles(renamed)
        self._sources |= {f"obs/{key}": names for key, names in self._observed(renamed).items()}
        self.columns = {name: self._spec(name, parts) for name, parts in self._sources.items()}
        self.obs = {name[4:]: entry for name, entry in self.columns.items() if name.startswith("obs/")}
        self.action = self.columns["actions"]
        self.columns.pop("truncated", None)
        if "rewards" in self.columns:
            # Where no ending is marked, every episode was cut off.
            self.columns["dones"] = ArraySpec((), "bool")

    @cached_property
    def checked_files(self) -> tuple[str, int]:
        """A hash of the files' stamps and of what is read, and their size. A missing file is refused."""
        digest, total = hashlib.blake2b(digest_size=8), 0
        for path in self.source.files(self._names(self._sources), self.count):
            size, date = require_file(path, _LEAVE_OUT if path.suffix == ".mp4" else AGAIN)
            digest.update(f"{path.name} {size} {date}".encode(errors="replace"))
            total += size
        # Naming every entry is the same as naming none.
        read = replace(self.selection, obs_keys=tuple(self.obs))
        digest.update(repr((self.path.resolve(), read)).encode())
        return digest.hexdigest(), total

    def describe(self) -> DemoFile:
        """As its import will be, but with no episodes."""
        source = self.source
        fields = {
            "actions",
            *({"obs", "next_obs"} if self.obs else ()),
            *self.columns.keys() & {"rewards", "dones"},
        }
        return DemoFile(
            self.path,
            source.layout,
            (),
            self.obs,
            self.action,
            frozenset(fields),
            "final_obs" if source.has_final_obs else None,
            task=source.identity.get("env_name"),
            identity=dict(source.identity),
            fps=source.fps,
            splits=dict.fromkeys(source.splits, ()),
        )

    def spec(self, largest_actions: Sequence[Any] = ()) -> EnvSpec:
        """Unless the set records its action bounds, they hold each episode's largest absolute values."""
        known, keys_map = self.source.spec, self.selection.keys_map
        if known is not None and known.action == self.action and "actions" not in keys_map.values():
            return replace(known, obs=self.obs, state_names={} if keys_map else known.state_names)
        largest = np.max([np.zeros(self.action.shape), *largest_actions], axis=0)
        deltas = self.source.delta_actions.get(self._sources["actions"][0], ())
        spec = EnvSpec(self.obs, identity=dict(self.source.identity), delta_actions=deltas)
        return with_bounds(spec, largest, self.path)

    def open(self, index: int, only: Collection[str] | None = None) -> OpenEpisode:
        """`only` names the columns to read, if not all."""
        wanted = [name for name in self._sources if only is None or name in only]
        episode = self.source.open(index, self._names(wanted))
        observed = [name for name in wanted if name.startswith("obs/")] if episode.final else []
        final = {name: self._column(name, episode.final, index) for name in observed}
        return replace(episode, pieces=self._pieces(episode, wanted, index, only is None), final=final)

    def _pieces(self, episode: OpenEpisode, wanted: list[str], index: int, whole: bool) -> Iterator[Columns]:
        left, has_succeeded = episode.steps, False
        for stored in episode.pieces:
            piece = {name: self._column(name, stored, index) for name in wanted}
            cut = piece.pop("truncated", False)
            if whole and "dones" in self.columns:
                piece["dones"] = piece.get("dones", np.zeros(len(piece["actions"]), bool)) & ~np.asarray(cut)
            if episode.success and "success" in piece:
                # The set's verdict on the whole episode may be on none of its steps.
                left -= len(piece["success"])
                has_succeeded |= bool(piece["success"].any())
                if not (left or has_succeeded):
                    piece["success"] = np.append(piece["success"][:-1], True)
            yield piece

    def _column(self, name: str, stored: Columns, index: int) -> Array:
        parts = [stored[part] for part in self._sources[name]]
        entry = self.columns.get(name, ArraySpec((), "bool"))
        values = np.hstack([part.reshape(len(part), -1) for part in parts]) if parts[1:] else parts[0]
        with np.errstate(over="ignore"):
            values = values.reshape(len(values), *entry.shape).astype(entry.dtype, copy=False)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(
                f"{self.path}: episode {index} has NaN or infinite values in "
                f"{' or '.join(self._sources[name])}. Remove that episode, or leave the entry out."
            )
        return values

    def _names(self, columns: Collection[str]) -> list[str]:
        return list(dict.fromkeys(part for name in columns for part in self._sources[name]))

    def _renamed(self) -> dict[str, list[str]]:
        """Each new name, with the entries that it is given to."""
        renamed = defaultdict(list)
        for old, new in self._keys_map.items():
            if old in self.source.entries:
                renamed[_SYNONYMS.get(new, new)].append(old)
            else:
                self.notes.append(f"has no entry {old!r} to rename. {suggest(old, self.source.entries)}")
        return renamed

    def _roles(self, renamed: Mapping[str, list[str]]) -> dict[str, list[str]]:
        moved = self._keys_map
        own = {
            role: [name for name in names if name not in moved] for role, names in self.source.roles.items()
        }
        # A mark of success may also say where an episode ends.
        own["success"] = [
            name for name in self.source.roles.get("success", ()) if moved.get(name, "dones") in _PER_STEP
        ]
        if "actions" in renamed:
            own.pop("executed_actions", None)
        elif own.get("actions", [])[1:]:
            self.notes.append(f"has an action in parts, which are joined: {', '.join(own['actions'])}.")
        roles = {role: names for role in _ROLES if (names := renamed.get(role) or own.get(role))}
        if "actions" not in roles:
            raise InputError(
                f"{self.path} has no actions among its entries: {', '.join(self.source.entries):.300}. Name "
                'the one that holds them, as in --keys-map NAME=actions or keys_map=dict(NAME="actions").'
            )
        return roles

    def _observed(self, renamed: Mapping[str, list[str]]) -> dict[str, list[str]]:
        source, wanted = self.source, self.selection.obs_keys
        offered = {name: [name] for name in source.entries if name not in self._keys_map}
        usual = [name for name in source.observed if name in offered]
        for new, names in renamed.items():
            if new not in _ROLES:
                if new in usual:
                    raise name_is_taken(new)
                offered[new] = names
                usual.append(new)
        for key in wanted or ():
            if key not in offered:
                raise InputError(
                    f"{self.path} has no entry {key!r}, but {', '.join(offered):.400}. Choose from those, or "
                    "rename one with --keys-map or keys_map."
                )
        if wanted is None:
            absent = [key for key in usual if any(map(source.is_absent, offered[key]))]
            self.absences = [f"lists {key}, but has no file of it, so it is left out." for key in absent]
            self.notes += self.absences
            wanted = tuple(key for key in usual if key not in absent)
        for key in wanted:
            if _UNUSABLE_NAME.search(key) or any(other.startswith(f"{key}/") for other in wanted):
                raise InputError(f"{self.path}: {key!r} cannot name an entry. Rename it with a key map.")
        return {key: offered[key] for key in sorted(wanted)}

    def _spec(self, name: str, parts: list[str]) -> ArraySpec:
        entries = [self.source.entries[part] for part in parts]
        first, size = entries[0], sum(math.prod(entry.shape) for entry in entries)
        if name in _PER_STEP:
            if size != 1:
                raise InputError(
                    f"{self.path}: {' and '.join(parts)} has {size} numbers a step, where {name} need one. "
                    "Choose another entry with a key map."
                )
            return ArraySpec((), _PER_STEP[name])
        if parts[1:] and any(len(entry.shape) > 2 for entry in entries):
            raise InputError(
                f"{self.path}: {' and '.join(parts)} get one name, but only vectors can be joined. "
                "Give each image a name of its own."
            )
        if name.endswith("actions") and name in _ROLES:
            is_choice = size == 1 and np.dtype(first.dtype).kind in "iu"
            return ArraySpec((), "int64") if is_choice else ArraySpec((size,), "float32")
        if parts[1:]:
            return ArraySpec((size,), "float32")
        return ArraySpec(first.shape, "float32" if first.dtype == "float64" else first.dtype)
