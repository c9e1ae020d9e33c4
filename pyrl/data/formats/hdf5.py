"""Opens HDF5 files that anyone may have made, and vets what they declare before any of it is read."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from pyrl.config.schema import format_bytes
from pyrl.data.formats.contents import Layout
from pyrl.errors import InputError

MAX_ROWS = 10**8
MAX_ROW_BYTES = 256 * 2**20
MAX_CHUNK_BYTES = 2**30
# Deflate cannot pack more than 1,032 to one, so an array beyond this ratio was never written.
MAX_COMPRESSION = 2000
_HARMLESS_BYTES = 2**20
# HDF5 counts its cache of headers as stored, and in memory they take some twenty times as much.
_HEADER_CACHE_BYTES = 2**20
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
LFS_POINTER = b"version https://git-lfs"
LFS_REMEDY = "is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its repository."
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")
# What marks the folder of a data set that is not HDF5.
DATA_SET_MARKS = {
    Layout.LEROBOT: ("meta/info.json", "meta/episodes.jsonl", "meta/tasks.parquet"),
    Layout.RLDS: ("dataset_info.json",),
    Layout.CALVIN: tuple(f"{split}ep_start_end_ids.npy" for split in ("", "training/", "validation/")),
    Layout.ZARR: (".zgroup", "zarr.json", "meta/episode_ends"),
}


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
            cache = file.id.get_mdc_config()
            cache.set_initial_size = True
            cache.initial_size = cache.min_size = cache.max_size = _HEADER_CACHE_BYTES
            file.id.set_mdc_config(cache)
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
        if isinstance(item, h5py.h5d.DatasetID) and (array := _as_stored(name, item)):
            _vet(file, item, array)
            arrays.append(array)
    return arrays


def other_format(path: Path) -> str | None:
    """If `path` is a data set that is not HDF5, or a part of one, the rest of a refusal."""
    for folder in (path, *path.absolute().parents[:4]):
        for layout, marks in DATA_SET_MARKS.items():
            if any(os.path.lexists(folder / mark) for mark in marks):
                if folder is path:
                    return f"holds {layout.value} data. Import it first: `pyrl demos convert {path} OUT.h5`."
                return f"is part of {layout.value} data. Name the set's folder, {folder}."
    return None


def _as_stored(name: str, dataset: h5py.h5d.DatasetID) -> Stored | None:
    try:
        array = Stored(name, dataset.shape, dataset.dtype)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "biuf" and array.shape else None


def _vet(file: h5py.File, dataset: h5py.h5d.DatasetID, array: Stored) -> None:
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    declared, held, chunk_bytes = array.shape[0] * row_bytes, dataset.get_storage_size(), 0
    properties = dataset.get_create_plist()
    layout = properties.get_layout()
    if layout == h5py.h5d.VIRTUAL or properties.get_external_count():
        raise _link_error(file, array.path)
    if layout == h5py.h5d.CHUNKED:
        chunk_bytes = math.prod(properties.get_chunk()) * array.dtype.itemsize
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
    try:
        with path.open("rb") as stream:
            head = stream.read(512)
    except FileNotFoundError:
        return "does not exist. Check the path."
    except IsADirectoryError:
        return other_format(path) or "is a folder. Name an .h5 file."
    except OSError as cause:
        return f"cannot be opened: {cause.strerror}. Check the path and its permissions."
    if not head:
        return "is empty (0 bytes). Download or record it again."
    if "lock" in str(error).replace("block", ""):
        return "is still being written by another process. Wait for that to end."
    # HDF5 sets a flag in its header while a file is open for writing.
    if head.startswith(_SIGNATURE) and len(head) > 20 and head[20 if head[8] < 2 else 11] & 1:
        return (
            "is truncated, since it was never closed: the program that wrote it was killed, or ended without "
            "closing its recorder. Record it again, and end with env.close()."
        )
    if "truncated file" in str(error):
        return "is truncated: its download or recording was cut short. Download or record it again."
    if "signature not found" not in str(error):
        return f"is damaged: {error}. Download or record it again."
    if head.startswith(LFS_POINTER):
        return LFS_REMEDY
    if known := other_format(path):
        return known
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is not an HDF5 file, but a web page that a download saved in its place. Download it again."
    if (head.startswith(_ARCHIVES) and path.suffix != ".npz") or head[257:262] == b"ustar":
        return "is not an HDF5 file, but an archive. Unpack it, and name the .h5 file inside."
    return "is not an HDF5 file. Name an .h5 file, or the folder of a LeRobot, RLDS, CALVIN or zarr data set."
