"""Reads NumPy's files. Unlike `np.load`, it vets each header before it allocates, and knows no pickle."""

import io
import math
import zipfile
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from pyrl.data.data_sets.data_set import Columns, blaming, require_file, vet_block
from pyrl.errors import InputError
from pyrl.spaces import Array

_LONGEST_HEADER = 10_000

# The shape, whether it is in Fortran's order, and the type.
Header = tuple[tuple[int, ...], bool, np.dtype[Any]]


def read_npy(path: Path) -> Array:
    require_file(path)
    with blaming(path), path.open("rb") as stream:
        return _array(stream, path, "its array")


def read_npz(path: Path, names: Collection[str] | None = None) -> Columns:
    """Only the arrays of these names are inflated."""
    require_file(path)
    arrays = {}
    with blaming(path), zipfile.ZipFile(path) as archive:
        for name in _names(archive) if names is None else names:
            with archive.open(f"{name}.npy") as stream:
                arrays[name] = _array(stream, path, name)
    return arrays


def npz_headers(path: Path) -> dict[str, Header]:
    require_file(path)
    headers = {}
    with blaming(path), zipfile.ZipFile(path) as archive:
        for name in _names(archive):
            with archive.open(f"{name}.npy") as stream:
                headers[name] = _header(stream)
    return headers


def _names(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _array(stream: IO[bytes], path: Path, name: str) -> Array:
    shape, is_fortran, dtype = _header(stream)
    if dtype.kind not in "biuf":
        raise InputError(
            f"{path}: {name} holds {'a pickle' if dtype.hasobject else 'no numbers'}, which pyrl does not "
            "load. Save it as a plain array of numbers."
        )
    vet_block(path, name, size := math.prod(shape) * dtype.itemsize)
    # One byte more takes a zip member to its end, where its checksum is tested.
    content = stream.read(size + 1)
    if len(content) != size:
        raise ValueError(f"{name} does not have the size that its header declares")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")


def _header(stream: IO[bytes]) -> Header:
    is_short = np.lib.format.read_magic(stream) == (1, 0)
    prefix = stream.read(2 if is_short else 4)
    if (size := int.from_bytes(prefix, "little")) > _LONGEST_HEADER:
        raise ValueError("an array's header is absurdly long")
    return _parsed(prefix + stream.read(size), is_short)


# Every step of a set has the same headers, and parsing one takes longer than reading a vector.
@lru_cache(maxsize=256)
def _parsed(header: bytes, is_short: bool) -> Header:
    parse = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = parse(io.BytesIO(header))
    if min(shape, default=0) < 0:
        raise ValueError("an array's header declares a negative size")
    return shape, is_fortran, dtype
