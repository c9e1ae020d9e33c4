"""Opens HDF5 files that anyone may have made, and vets what they declare before any of it is read."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from pyrl.config.values import format_bytes
from pyrl.errors import InputError

MAX_ROWS = 10**8
MAX_ROW_BYTES = 256 * 2**20
MAX_CHUNK_BYTES = 2**30
# Deflate cannot pack more than 1,032 to one, so an array beyond this ratio was never written.
MAX_COMPRESSION = 2000
_HARMLESS_BYTES = 2**20


class Stored(NamedTuple):
    """An array of numbers in a file."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open read-only. Damage that shows inside the block is reported as an InputError too."""
    try:
        # Reads span whole chunks, so a chunk cache would only take memory.
        file = h5py.File(path, "r", rdcc_nbytes=0)
    except OSError as error:
        raise InputError(f"{path} {_why_unreadable(path, error)}") from error
    try:
        with file:
            yield file
    except (OSError, RuntimeError, KeyError, UnicodeError) as error:
        raise InputError(f"{path} is damaged: {error}. Download or record it again.") from error


def list_arrays(file: h5py.File) -> list[Stored]:
    """Every numeric array, in order of creation where the file keeps that. Pickles are left out."""
    links: list[tuple[bytes, int]] = []
    file.id.links.visit(
        lambda name, link: links.append((name, link.type)), info=True, idx_type=h5py.h5.INDEX_CRT_ORDER
    )
    arrays = []
    for raw_name, kind in links:
        name = raw_name.decode()
        if kind != h5py.h5l.TYPE_HARD:
            raise _link_error(file, name)
        item = h5py.h5o.open(file.id, raw_name)
        if isinstance(item, h5py.h5d.DatasetID) and _holds_numbers(item):
            array = Stored(name, item.shape, item.dtype)
            _vet(file, item, array)
            arrays.append(array)
    return arrays


def _holds_numbers(dataset: h5py.h5d.DatasetID) -> bool:
    try:
        return dataset.dtype.kind in "biuf" and bool(dataset.shape)
    except (TypeError, ValueError):
        return False


def _vet(file: h5py.File, dataset: h5py.h5d.DatasetID, array: Stored) -> None:
    properties = dataset.get_create_plist()
    layout = properties.get_layout()
    if layout == h5py.h5d.VIRTUAL or properties.get_external_count():
        raise _link_error(file, array.path)
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    declared, held = array.shape[0] * row_bytes, dataset.get_storage_size()
    chunk_bytes = (
        math.prod(properties.get_chunk()) * array.dtype.itemsize if layout == h5py.h5d.CHUNKED else 0
    )
    if (
        array.shape[0] > MAX_ROWS
        or row_bytes > MAX_ROW_BYTES
        or chunk_bytes > MAX_CHUNK_BYTES
        or declared > _HARMLESS_BYTES + held * MAX_COMPRESSION
    ):
        raise InputError(
            f"{file.filename}: {array.path} declares an absurd shape, {array.shape}, which is "
            f"{format_bytes(declared)} where the file holds {format_bytes(held)} of it. The limits are "
            f"{MAX_ROWS:,} rows, {format_bytes(MAX_ROW_BYTES)} a row and {format_bytes(MAX_CHUNK_BYTES)} "
            "a chunk. Download or record the file again."
        )


def _link_error(file: h5py.File, name: str) -> InputError:
    return InputError(
        f"{file.filename}: {name} is a link to data elsewhere, which pyrl does not follow. "
        "Name the files that hold the data, or copy the data in."
    )


def _why_unreadable(path: Path, error: OSError) -> str:
    if not path.exists():
        return "does not exist. Check the path."
    if path.is_dir():
        return "is a folder. Name an .h5 file."
    if path.stat().st_size == 0:
        return "is empty (0 bytes). Download or record it again."
    if "truncated file" in str(error):
        return "is truncated: its download or recording was cut short. Download or record it again."
    if "signature not found" in str(error):
        return "is not an HDF5 file. Name the .h5 file of the demonstrations."
    if "lock" in str(error):
        return "is still being written by another process. Wait for that to end."
    return f"cannot be opened: {error}. Check its permissions, or download it again."
