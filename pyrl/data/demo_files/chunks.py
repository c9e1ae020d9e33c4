"""Reads rows of a gzipped array with libdeflate, which inflates faster than the zlib inside HDF5."""

import itertools
import math
from contextlib import suppress
from typing import Any

import deflate
import h5py
import numpy as np

from pyrl.spaces import Array

# For less than this, asking HDF5 about the filters costs more than is saved.
_WORTHWHILE_BYTES = 2**15
_PLAIN, _SHUFFLED = [h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]


def read_rows(dataset: h5py.Dataset, start: int, stop: int) -> Array:
    """`dataset[start:stop]`, for rows that exist."""
    shape, dtype = (stop - start, *dataset.shape[1:]), dataset.dtype
    if math.prod(shape) * dtype.itemsize >= _WORTHWHILE_BYTES:
        properties = dataset.id.get_create_plist()
        filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
        if filters in (_PLAIN, _SHUFFLED) and dataset.id.get_type() == h5py.h5t.py_create(dtype):
            # A chunk that is absent, unfiltered or damaged is left to h5py, to read or to report.
            with suppress(deflate.DeflateError, OSError, RuntimeError, ValueError):
                return _inflate(dataset, start, np.empty(shape, dtype), filters == _SHUFFLED)
    return dataset[start:stop]


def _inflate(dataset: h5py.Dataset, start: int, rows: Array, shuffled: bool) -> Array:
    sizes, width, read_chunk = dataset.chunks, rows.itemsize, dataset.id.read_direct_chunk
    chunk_bytes = math.prod(sizes) * width
    axes = map(_overlaps, (start, *[0] * rows.ndim), rows.shape, sizes)
    for overlaps in itertools.product(*axes):
        corner, in_rows, in_chunk = zip(*overlaps, strict=True)
        skipped_filters, packed = read_chunk(corner)
        if skipped_filters:
            raise ValueError("The chunk was stored without its filters.")
        chunk: Any = deflate.zlib_decompress(packed, chunk_bytes)
        if len(chunk) != chunk_bytes:
            raise ValueError("The chunk is short.")
        if shuffled:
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
