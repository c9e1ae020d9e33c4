"""Reads Diffusion Policy's replay buffers: a zarr group, version 2, in a folder or a zip file.

The zarr package would read a missing chunk as zeros, and run whichever codec a header names, pickle included.
So chunks are found here, and numcodecs decodes them.
"""

import itertools
import math
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from pyrl.data.data_sets.data_set import (
    AGAIN,
    Columns,
    DataSet,
    Metadata,
    OpenEpisode,
    Selection,
    Word,
    blaming,
    first_of,
    library,
    no_such_split,
    require_file,
    vet_block,
    vetted,
)
from pyrl.data.data_sets.pictures import decode_image
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.sidecar import parse_json
from pyrl.errors import InputError
from pyrl.spaces import Array, ArraySpec, is_image

_ENDS = "meta/episode_ends"
_NUMBERS = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")
_NUMCODECS = {"blosc": "Blosc", "zstd": "Zstd", "lz4": "LZ4"}
_DEFLATE, _JPEG_2000 = ("zlib", "gzip"), "imagecodecs_jpeg2k"


class _Codec(Metadata):
    id: Word


class _Header(Metadata):
    zarr_format: Annotated[int, Field(ge=2, le=2)]
    shape: list[int]
    chunks: list[Annotated[int, Field(ge=1)]]
    dtype: Any
    compressor: _Codec | None = None
    filters: list[_Codec] = []
    fill_value: Any = 0
    order: Literal["C", "F"] = "C"
    dimension_separator: Literal[".", "/"] = "."


class _Store:
    """The files of a folder, or the members of a zip file, by their names within the group."""

    def __init__(self, path: Path) -> None:
        self.path, self._root = path, ""
        self._archive: zipfile.ZipFile | None = None
        self._members: set[str] | None = None
        if not path.is_dir():
            require_file(path)
            with blaming(path), zipfile.ZipFile(path) as archive:
                names = archive.namelist()
            # Zipping the folder itself puts its name in front.
            marks = [name for name in names if name.rpartition("/")[2] in (".zgroup", "zarr.json")]
            self._root = "".join(min(marks, key=len, default="").rpartition("/")[:2])
            self._members = {name.removeprefix(self._root) for name in names}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_archive": None}

    def __contains__(self, name: str) -> bool:
        return os.path.lexists(self.path / name) if self._members is None else name in self._members

    def arrays(self) -> list[str]:
        names = self._members or (str(p.relative_to(self.path)) for p in self.path.glob("data/**/.zarray"))
        return sorted(match[1] for name in names if (match := re.fullmatch(r"data/(.+)/\.zarray", name)))

    def read(self, name: str) -> bytes:
        if self._members is None:
            vet_block(self.path / name, "a size", require_file(self.path / name)[0])
            with blaming(self.path / name):
                return (self.path / name).read_bytes()
        with blaming(self.path / name):
            self._archive = self._archive or zipfile.ZipFile(self.path)
            vet_block(self.path / name, "a size", self._archive.getinfo(self._root + name).file_size)
            return self._archive.read(self._root + name)


class _Array:
    def __init__(self, store: _Store, name: str) -> None:
        self._store, self._name = store, name
        self.where = where = store.path / name / ".zarray"
        self.header = header = _Header.parse(parse_json(store.read(f"{name}/.zarray"), str(where)), where)
        self.holds_numbers = bool(header.shape and _NUMBERS.fullmatch(str(header.dtype)))
        # Writers may leave out a chunk that is all `fill_value`, as those of a sparse reward often are.
        self.may_be_sparse = False
        # The chunks of the latest rows, in which the next episode most likely begins.
        self._latest: tuple[int, Array] | None = None
        if self.holds_numbers:
            self.entry = vetted(where, name, header.shape[1:], header.dtype, header.shape[0])
            if len(header.chunks) != len(header.shape):
                raise InputError(f"{where}: chunks and shape differ in their number of axes. {AGAIN}")
            vet_block(where, "chunks", header.chunks[0] * self.entry.nbytes)
            vet_block(where, "chunks", math.prod(header.chunks) * np.dtype(header.dtype).itemsize)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def chunk_names(self, rows: int) -> Iterator[str]:
        """Refuses at once what could not be read later."""
        header = self.header
        known = (*_NUMCODECS, *_DEFLATE, _JPEG_2000)
        unknown = [
            *header.filters,
            *([] if not header.compressor or header.compressor.id in known else [header.compressor]),
        ]
        if unknown:
            raise InputError(
                f"{self.where} names the codec {unknown[0].id:.60}, and pyrl runs only {', '.join(known)}. "
                "Leave that entry out, or store it with one of those."
            )
        for band in range(-(-rows // header.chunks[0])):
            for name, _ in self._band(band):
                if name in self._store:
                    yield name
                elif not self.may_be_sparse:
                    raise self._missing(name)

    def rows(self, start: int, stop: int) -> Array:
        size, parts = self.header.chunks[0], []
        for band in range(start // size, -(-stop // size)):
            if self._latest is None or self._latest[0] != band:
                values = np.empty((size, *self.entry.shape), self.entry.dtype)
                for name, place in self._band(band):
                    values[place] = self._chunk(name)[tuple(map(slice, values[place].shape))]
                self._latest = band, values
            parts.append(self._latest[1][max(0, start - band * size) : stop - band * size])
        return np.concatenate(parts)

    def _band(self, band: int) -> Iterator[tuple[str, tuple[slice, ...]]]:
        """The chunks that lie side by side in the same rows, each with its place."""
        shape, chunks = self.header.shape[1:], self.header.chunks[1:]
        counts = [-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True)]
        for corner in itertools.product(*map(range, counts)):
            name = self.header.dimension_separator.join(map(str, (band, *corner)))
            place = (slice(n * size, (n + 1) * size) for n, size in zip(corner, chunks, strict=True))
            yield f"{self._name}/{name}", (slice(None), *place)

    def _chunk(self, name: str) -> Array:
        header = self.header
        if name not in self._store and not self.may_be_sparse:
            raise self._missing(name)
        with blaming(self._store.path / name):
            if name not in self._store:
                return np.full(header.chunks, header.fill_value, header.dtype)
            content: Any = self._store.read(name)
            codec = header.compressor and header.compressor.id
            size = math.prod(header.chunks) * np.dtype(header.dtype).itemsize
            if codec == _JPEG_2000:
                entry = ArraySpec(tuple(header.chunks[-3:]), self.entry.dtype)
                return decode_image(content, entry, ["JPEG2000"]).reshape(header.chunks)
            if codec in _DEFLATE:
                inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
                content = inflater.decompress(content, size + 1)
                if not inflater.eof:
                    raise ValueError("it does not end where its shape does")
            elif codec in _NUMCODECS:
                _check_sizes(codec, content, size)
                decoder = getattr(library("numcodecs", "zarr", self._store.path), _NUMCODECS[codec])()
                content = decoder.decode(content, np.zeros(size, np.uint8))
            return np.frombuffer(content, header.dtype).reshape(header.chunks, order=header.order)

    def _missing(self, name: str) -> InputError:
        return InputError(
            f"{self._store.path / name} is missing. Copy the set again. If its writer left out chunks of "
            "zeros, write it with write_empty_chunks=True."
        )


class ZarrSet(DataSet):
    layout = Layout.ZARR

    def __init__(self, path: Path, selection: Selection) -> None:
        super().__init__(path)
        self._store = store = _Store(path)
        if "zarr.json" in store and ".zgroup" not in store:
            raise InputError(
                f"{path / 'zarr.json'} is of zarr's version 3. Write the set with zarr_format=2."
            )
        if f"{_ENDS}/.zarray" not in store:
            raise InputError(
                f"{path / _ENDS}/.zarray is missing, so this is not a whole replay buffer. If it was copied, "
                "copy it again with the files whose names begin with a dot."
            )
        if selection.split is not None:
            raise no_such_split(path, selection.split, ())
        arrays = {name: _Array(store, f"data/{name}") for name in store.arrays()}
        self._arrays = {name: array for name, array in arrays.items() if array.holds_numbers}
        self.notes += [
            f"has objects or text in data/{name}, which pyrl does not load."
            for name in arrays.keys() - self._arrays.keys()
        ]
        self._ends = _Array(store, _ENDS)
        self._starts = self._read_starts()
        self.count = len(self._starts) - 1
        self.entries = {name: self._as_read(array) for name, array in self._arrays.items()}
        self.roles = first_of(
            self.entries,
            actions=("action", "actions"),
            rewards=("reward", "rewards"),
            dones=("terminated", "terminals", "done", "dones"),
            truncated=() if {"terminated", "terminals"} & set(self.entries) else ("truncated", "timeouts"),
            success=("success", "is_success"),
        )
        taken = {"truncated", "timeouts", *(name for names in self.roles.values() for name in names)}
        self.observed = [name for name in self.entries if name not in taken]
        for name in (taken & self._arrays.keys()) - set(self.roles.get("actions", ())):
            self._arrays[name].may_be_sparse = True

    def files(self, names: Collection[str], count: int) -> Iterable[Path]:
        stored = [f"{_ENDS}/.zarray", *self._ends.chunk_names(self.count)]
        for name in names:
            array = self._arrays[name]
            if array.header.shape[0] < self._starts[-1]:
                raise InputError(
                    f"{array.where} has {array.header.shape[0]:,} rows, but {_ENDS} counts "
                    f"{self._starts[-1]:,} steps. {AGAIN}"
                )
            stored += [f"data/{name}/.zarray", *array.chunk_names(self._starts[count])]
        return [self.path / name for name in stored] if self.path.is_dir() else [self.path]

    def open(self, index: int, names: Collection[str]) -> OpenEpisode:
        first, end = self._starts[index : index + 2]
        pieces = (
            self._piece(names, first + low, first + high) for low, high in self.spans(end - first, names)
        )
        return OpenEpisode(end - first, pieces)

    def _piece(self, names: Collection[str], start: int, stop: int) -> Columns:
        piece = {name: self._arrays[name].rows(start, stop) for name in names}
        for name, values in piece.items():
            if values.dtype != self.entries[name].dtype:
                if not _are_bytes(values):
                    raise InputError(
                        f"{self._arrays[name].where.parent} begins with colours from 0 to 255, but has other "
                        f"values after step {start:,}. {AGAIN}"
                    )
                piece[name] = values.astype(np.uint8)
        return piece

    def _as_read(self, array: _Array) -> ArraySpec:
        """Push-T keeps its pictures as floats from 0 to 255."""
        entry = array.entry
        if entry.dtype.startswith("float") and entry.shape[2:] == (3,) and is_image("", entry):
            try:
                first = array.rows(0, 1)
            except InputError:
                # It is refused only if it is used.
                return entry
            return ArraySpec(entry.shape, "uint8") if _are_bytes(first) and first.max() > 1 else entry
        return entry

    def _read_starts(self) -> list[int]:
        ends = self._ends
        if not ends.holds_numbers or ends.entry.shape or ends.entry.dtype.startswith("float"):
            raise InputError(f"{ends.where} must describe one whole number for each episode. {AGAIN}")
        count = ends.header.shape[0]
        starts = [0, *(ends.rows(0, count).tolist() if list(ends.chunk_names(count)) else ())]
        if any(low > high for low, high in itertools.pairwise(starts)):
            raise InputError(f"{ends.where.parent} must rise from one episode to the next. {AGAIN}")
        return starts


def _are_bytes(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 255 and (values == np.rint(values)).all())


def _check_sizes(codec: str, content: bytes, size: int) -> None:
    """These decoders trust the sizes in a chunk's own header, and leave a short result unremarked."""

    def number(offset: int) -> int:
        return int.from_bytes(content[offset : offset + 4], "little")

    is_wrong = {"blosc": (number(4), number(12)) != (size, len(content)), "lz4": number(0) != size}
    if len(content) < 5 or is_wrong.get(codec):
        raise ValueError("it does not have the size that its array declares")
