"""Reads rows of a gzipped array with libdeflate, which inflates faster than the zlib inside HDF5."""

import itertools
import math
from contextlib import suppress
from typing import Any

import deflate
import h5py
import numpy as np

from pyrl.spaces import Array

_PLAIN, _SHUFFLED = [h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]


class RowReader:
    """Uses h5py's low level: merely making an `h5py.Dataset` takes longer than reading a short episode."""

    def __init__(self, dataset: h5py.h5d.DatasetID) -> None:
        self._dataset = dataset
        self._shape, self._dtype = dataset.shape, dataset.dtype
        # Only an array in one piece has an offset.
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
