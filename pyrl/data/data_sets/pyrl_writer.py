"""Writes an episode of any data set in pyrl's own layout, a piece at a time."""

import json
from pathlib import Path

import deflate
import h5py
import numpy as np

from pyrl.data.data_sets.selection import Selected
from pyrl.data.formats.writing import array_options, create_hdf5, store, write_start
from pyrl.spaces import STATE, Array, ArraySpec


def write_part(selected: Selected, folder: Path, index: int) -> Path:
    """A file with the group "episode", unless that has no steps. One that is there already is kept."""
    if (path := folder / f"{index}.h5").exists():
        return path
    episode = selected.open(index)
    with create_hdf5(path) as file:
        if not episode.steps:
            return path
        group, steps = file.create_group("episode"), episode.steps
        is_vector = selected.obs.keys() == {STATE}
        writers = {}
        for name, entry in selected.columns.items():
            is_column = name in ("rewards", "dones", "success")
            stored = "obs" if is_vector and name.startswith("obs/") else name
            writers[name] = RowWriter(
                group, stored, steps, ArraySpec((1,), entry.dtype) if is_column else entry
            )
        largest = np.zeros(selected.action.shape)
        for piece in episode.pieces:
            largest = np.maximum(largest, np.abs(piece["actions"]).max(0))
            for name, writer in writers.items():
                writer.add(piece[name])
        for name, values in episode.final.items():
            store(group, "final_obs" if is_vector else f"final_{name}", values)
        store(group, "episode_dones", (np.arange(steps) == steps - 1)[:, None])
        if episode.states is not None:
            store(group, "env_states", episode.states)
        if episode.success is not None and "success" not in writers:
            group.attrs["success"] = episode.success
        write_start(group, episode.seed, episode.reset_options, episode.instructions)
        file.attrs.update(steps=steps, largest_action=json.dumps(largest.tolist()))
    return path


class RowWriter:
    """Fills a new array from the top. It packs chunks with libdeflate, which is faster than HDF5's zlib."""

    def __init__(self, group: h5py.Group, name: str, rows: int, entry: ArraySpec) -> None:
        shape = (rows, *entry.shape)
        options = array_options(shape, np.dtype(entry.dtype))
        self._dataset = group.create_dataset(name, shape, entry.dtype, **options)
        self._chunk = np.zeros(options.get("chunks", shape), entry.dtype)
        self._is_packed, self._rows, self._written = bool(options), rows, 0

    def add(self, values: Array) -> None:
        chunk = self._chunk
        values = values.reshape(len(values), *chunk.shape[1:])
        while len(values):
            filled = self._written % len(chunk)
            count = min(len(values), len(chunk) - filled)
            chunk[filled : filled + count], values = values[:count], values[count:]
            self._written += count
            if filled + count == len(chunk) or self._written == self._rows:
                chunk[filled + count :] = 0
                self._flush(self._written - filled - count)

    def _flush(self, start: int) -> None:
        chunk = self._chunk
        if not self._is_packed:
            self._dataset.id.write(h5py.h5s.ALL, h5py.h5s.ALL, chunk)
            return
        # As HDF5's shuffle filter does: every number's first byte, then every second byte, and so on.
        shuffled = np.ascontiguousarray(chunk.reshape(-1).view(np.uint8).reshape(-1, chunk.itemsize).T)
        self._dataset.id.write_direct_chunk(
            (start, *[0] * (chunk.ndim - 1)), deflate.zlib_compress(shuffled, 1)
        )
