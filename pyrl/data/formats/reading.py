"""Reads the steps of an episode in pyrl's names, types and units, whatever the layout."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np
from numpy.typing import DTypeLike

from pyrl.data.formats.contents import DemoFile, EpisodeEntry, Layout, is_cached, stamp
from pyrl.data.formats.hdf5 import open_hdf5
from pyrl.data.formats.writing import Episode
from pyrl.errors import InputError
from pyrl.spaces import Array, ArraySpec

_DEPTH_UNITS_PER_METRE = {Layout.MANISKILL2: 1024, Layout.MANISKILL3: 1000}
# How many times its usual length a read may be, to take in a whole chunk.
_LONGEST_READ = 2
# Colours may overshoot 1 a little. Beyond this they are on another scale, and would all read as white.
_BRIGHTEST_COLOUR = 2
_STATE_PARTS = ("env_states/actors/", "env_states/articulations/")
_PLAIN, _SHUFFLED = [h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]


@contextmanager
def open_scanned(file: DemoFile) -> Iterator[h5py.File]:
    """Open the very file that was scanned. What is read in the block counts only if the block ends well."""
    with unchanged({file.path: file.stamp}):
        try:
            with open_hdf5(file.path) as handle:
                yield handle
        except InputError as error:
            if not is_cached(file.path):
                raise
            raise InputError(
                f"{error} This file is from pyrl's cache: delete it to have it made again."
            ) from error


@contextmanager
def unchanged(stamps: Mapping[Path, tuple[int, ...]]) -> Iterator[None]:
    """Raise unless each file has its `stamp` both before the block and after it."""
    require_unchanged(stamps)
    try:
        yield
    except Exception:
        # Reading a changed file by the old index fails in any number of misleading ways.
        require_unchanged(stamps)
        raise
    require_unchanged(stamps)


def require_unchanged(stamps: Mapping[Path, tuple[int, ...]]) -> None:
    for path, checked in stamps.items():
        if (now := stamp(path)) != checked:
            raise InputError(
                f"{path} {'changed' if now else 'was deleted or moved'} after pyrl had checked it, while it "
                "was still being read. Leave demonstration files as they are while they are in use. To go on "
                "with what the file holds now, run the command again; training continues with --auto-resume."
            ) from None


class EpisodeReader:
    """One episode of a file that `scan` has vetted and `open_scanned` has opened."""

    def __init__(self, handle: h5py.File, file: DemoFile, episode: EpisodeEntry) -> None:
        self._handle = handle
        self.file = file
        self.episode = episode

    def rows(self, name: str, dtype: DTypeLike, start: int = 0, stop: int | None = None) -> Array:
        """Steps `start` to `stop` of a column such as "actions" or "obs/xyz"."""
        offset = self.episode.first_row
        stop = self.episode.length if stop is None else stop
        return self._convert(name, self._dataset(name)[offset + start : offset + stop], np.dtype(dtype))

    def fill(self, target: Array, name: str, start: int, stop: int, read_size: int) -> None:
        """Put the same steps at the top of `target`, reading about `read_size` at a time."""
        stored = RowReader(self._open(name))
        start, stop = start + self.episode.first_row, stop + self.episode.first_row
        # Reads end where chunks end, or else those chunks would be inflated twice.
        chunk_rows = min(stored.chunk_rows, _LONGEST_READ * read_size)
        stride = max(1, read_size // chunk_rows) * chunk_rows
        ends = range(start - start % chunk_rows + stride, stop, stride)
        for low, high in pairwise([start, *ends, stop]):
            values = self._convert(name, stored.read(low, high), target.dtype)
            target[low - start : high - start] = values.reshape(high - low, *target.shape[1:])

    def obs_after(self, key: str, dtype: DTypeLike, step: int) -> Array:
        """The observation that `step` led to, in a file that has no column "next_obs"."""
        if step + 1 == self.episode.length and self.file.successor == "final_obs":
            return self.rows(f"final_obs/{key}", dtype, 0, 1)[0]
        if step + 1 == self.episode.length and self.episode.ends_itself:
            # Nothing is bootstrapped from what follows an ending, so any observation will do.
            return self.rows(f"obs/{key}", dtype, step, step + 1)[0]
        return self.rows(f"obs/{key}", dtype, step + 1, step + 2)[0]

    def has_reset_row(self, name: str) -> bool:
        return self._open(name).shape[0] > self.episode.length

    def whole(self, obs: Mapping[str, ArraySpec]) -> Episode:
        """Without the simulator's states. `obs` lacks its last row if the file does."""
        entry, steps = self.episode, self.episode.length

        def column(name: str, dtype: str) -> Array | None:
            return self.rows(name, dtype) if name in entry.columns else None

        def flags(name: str, dtype: str) -> Array | None:
            return None if (values := column(name, dtype)) is None else values.reshape(steps)

        rows = {key: [self.rows(f"obs/{key}", spec.dtype)] for key, spec in obs.items()}
        for key, parts in rows.items():
            if self.file.successor == "next_obs":
                parts.append(self.rows(f"next_obs/{key}", parts[0].dtype, steps - 1, steps))
            elif self.file.successor is not None:
                parts.append(self.obs_after(key, parts[0].dtype, steps - 1)[None])
        success = flags("success", "bool")
        if entry.success is not None and (success is None or success.any() != entry.success):
            success = (np.arange(steps) == steps - 1) & entry.success
        return Episode(
            obs={key: np.concatenate(parts) for key, parts in rows.items()},
            actions=self.rows("actions", self.file.action.dtype),
            rewards=flags("rewards", "float32"),
            dones=flags("dones", "bool"),
            success=success,
            executed_actions=column("executed_actions", self.file.action.dtype),
            seed=entry.seed,
            instructions=entry.instructions,
        )

    def states(self) -> Array | None:
        """Flat simulator states from the first on: all T + 1 of them, or only the first, or None."""
        columns, steps = self.episode.columns, self.episode.length
        if "env_init_state" in columns:
            return self._convert("env_init_state", self._dataset("env_init_state")[()][None], np.dtype("f4"))
        names = ["env_states"] if "env_states" in columns else [f"env_states/{x}" for x in self.state_parts()]
        parts = [self.rows(name, self._dataset(name).dtype, 0, steps + 1) for name in names]
        if "next_env_states" in columns and parts:
            last = self.rows("next_env_states", parts[0].dtype, steps - 1, steps)
            parts = [np.concatenate([parts[0][:steps], last])]
        if any(part.ndim != 2 or len(part) not in (1, steps + 1) for part in parts):
            raise self._damaged(f"env_states of shape {parts[0].shape} for {steps} steps")
        return np.hstack(parts) if parts else None

    def state_parts(self) -> dict[str, int]:
        """The names and widths of the parts that `states` joins, where ManiSkill3 has kept them apart."""
        names = [name for part in _STATE_PARTS for name in self.episode.columns if name.startswith(part)]
        return {name.removeprefix("env_states/"): self._dataset(name).shape[-1] for name in names}

    def _dataset(self, name: str) -> h5py.Dataset:
        return h5py.Dataset(self._open(name), readonly=True)

    def _open(self, name: str) -> h5py.h5d.DatasetID:
        path = f"{self.episode.group}/{self.episode.columns[name]}"
        # Indexing the handle would do the same, but takes as long as reading a short episode.
        return h5py.h5d.open(self._handle.id, path.encode())

    def _convert(self, name: str, values: Array, dtype: np.dtype) -> Array:
        if values.dtype.kind == "f":
            if not np.isfinite(values).all():
                raise self._damaged(f"NaN or infinite values in {name}")
            if name.endswith("rgb") and dtype == np.uint8:
                if (brightest := values.max(initial=0)) > _BRIGHTEST_COLOUR:
                    raise InputError(
                        f"{self.file.path}: {self.episode.group} has floats up to {brightest:g} in {name}. "
                        "Store colours as bytes, or as floats from 0 to 1."
                    )
                values = np.rint(np.clip(values, 0, 1, out=values) * 255, out=values)
        elif name.endswith("depth") and self.file.layout.is_raw:
            values = values / np.float32(_DEPTH_UNITS_PER_METRE[self.file.layout])
        return values.astype(dtype, copy=False)

    def _damaged(self, what: str) -> InputError:
        return InputError(
            f"{self.file.path}: {self.episode.group} has {what}. Remove that episode, or record it again."
        )


def read_episodes(file: DemoFile, obs: Mapping[str, ArraySpec] | None = None) -> Iterator[Episode]:
    """Whole episodes, one at a time, with these entries of the observation; by default, all."""
    with open_scanned(file) as handle:
        for entry in file.episodes:
            yield EpisodeReader(handle, file, entry).whole(file.obs if obs is None else obs)


class RowReader:
    """Reads rows of an array. It inflates gzipped chunks with libdeflate, which is faster than HDF5's zlib.

    It uses h5py's low level: merely making an `h5py.Dataset` takes longer than reading a short episode.
    """

    def __init__(self, dataset: h5py.h5d.DatasetID) -> None:
        self._dataset = dataset
        self._shape, self._dtype = dataset.shape, dataset.dtype
        # Only a contiguous array has an offset.
        properties = dataset.get_create_plist() if dataset.get_offset() is None else None
        self._chunk_shape, self._filters = (), []
        if properties is not None and properties.get_layout() == h5py.h5d.CHUNKED:
            self._chunk_shape = properties.get_chunk()
            self._filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]

    @property
    def chunk_rows(self) -> int:
        return self._chunk_shape[0] if self._chunk_shape else 1

    def read(self, start: int, stop: int) -> Array:
        """Rows that exist, from `start` up to `stop`."""
        dataset, rows = self._dataset, np.empty((stop - start, *self._shape[1:]), self._dtype)
        if self._filters in (_PLAIN, _SHUFFLED) and dataset.get_type() == h5py.h5t.py_create(self._dtype):
            # A chunk that is absent, unfiltered or damaged is left to HDF5, to read or to report.
            with suppress(deflate.DeflateError, OSError, RuntimeError, ValueError):
                return self._inflate(start, rows)
        if rows.shape == self._shape:
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, rows)
            return rows
        return h5py.Dataset(dataset, readonly=True)[start:stop]

    def _inflate(self, start: int, rows: Array) -> Array:
        sizes, width = self._chunk_shape, rows.itemsize
        chunk_bytes = math.prod(sizes) * width
        axes = map(_overlaps, (start, *[0] * rows.ndim), rows.shape, sizes)
        for overlaps in itertools.product(*axes):
            corner, in_rows, in_chunk = zip(*overlaps, strict=True)
            skipped_filters, packed = self._dataset.read_direct_chunk(corner)
            if skipped_filters:
                raise ValueError("The chunk was stored without its filters.")
            chunk: Any = deflate.zlib_decompress(packed, chunk_bytes)
            if len(chunk) != chunk_bytes:
                raise ValueError("The chunk is short.")
            if self._filters == _SHUFFLED:
                # The filter stores every number's first byte, then every second byte, and so on.
                chunk = np.stack(tuple(np.frombuffer(chunk, np.uint8).reshape(width, -1)), axis=1)
            rows[in_rows] = np.ndarray(sizes, rows.dtype, chunk)[in_chunk]
        return rows


def _overlaps(first: int, count: int, size: int) -> list[tuple[int, slice, slice]]:
    """Along one axis, for each chunk: its start, and the overlap's place in the result and in the chunk."""
    found = []
    for corner in range(first - first % size, first + count, size):
        low, high = max(corner, first), min(corner + size, first + count)
        found.append((corner, slice(low - first, high - first), slice(low - corner, high - corner)))
    return found
