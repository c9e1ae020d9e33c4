"""TFRecord files and the `tf.train.Example` messages in them, read and written without TensorFlow.

A general protobuf parser would copy every image of an episode. This one only notes where each feature lies.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pyrl.data.data_sets.data_set import library, vet_block
from pyrl.spaces import Array

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
# The fields of a Feature, and protobuf's wire types.
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT = 10

Feature = Array | Sequence[bytes | memoryview]


def record_offsets(path: Path) -> list[int]:
    """Where each record begins. Like all that follows, it raises a ValueError at damage."""
    offsets, size = [0], path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while offsets[-1] < size:
            file.seek(offsets[-1])
            offsets.append(offsets[-1] + _HEADER.size + _length(file, path) + _CHECKSUM.size)
    if offsets[-1] > size:
        raise ValueError("its last record is cut short")
    return offsets[:-1]


def read_record(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        payload = file.read(_length(file, path))
        if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(payload, path)):
            raise ValueError(f"the record at byte {offset:,} has a bad checksum")
    return payload


def write_record(path: Path, payload: bytes) -> None:
    length = struct.pack("<Q", len(payload))
    with path.open("wb") as file:
        for part in (length, payload):
            file.writelines([part, _CHECKSUM.pack(_checksum(part, path))])


def index_example(payload: bytes) -> dict[str, memoryview]:
    """Each feature by its key, not yet decoded."""
    features = {}
    for message in _messages(memoryview(payload), 1):
        for entry in _messages(message, 1):
            parts = {number: value for number, wire, value in _fields(entry) if wire == _DELIMITED}
            features[str(parts.get(1, b""), "utf-8")] = parts.get(2, memoryview(b""))
    return features


def decode_feature(feature: memoryview) -> Feature:
    """float32, int64, or a list of byte strings."""
    for kind, _, values in _fields(feature):
        parts = [value for number, _, value in _fields(values) if number == 1]
        if kind == _BYTES:
            return parts
        # Packed or not, the numbers' bytes are the same once they are joined.
        if kind == _FLOATS:
            return np.frombuffer(b"".join(parts), "<f4")
        if kind == _INTEGERS:
            return _decode_varints(np.frombuffer(b"".join(parts), np.uint8))
    return []


def encode_example(features: Mapping[str, Feature]) -> bytes:
    entries = []
    for key, values in features.items():
        if not isinstance(values, np.ndarray):
            feature = _field(_BYTES, b"".join(_field(1, bytes(value)) for value in values))
        elif values.dtype.kind == "f":
            feature = _field(_FLOATS, _field(1, values.astype("<f4").tobytes()))
        else:
            feature = _field(_INTEGERS, _field(1, _encode_varints(values)))
        entries.append(_field(1, _field(1, key.encode()) + _field(2, feature)))
    return _field(1, b"".join(entries))


def _length(file: BinaryIO, path: Path) -> int:
    offset, header = file.tell(), file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise ValueError("its last record is cut short")
    length, checksum = _HEADER.unpack(header)
    if checksum != _checksum(header[:8], path):
        raise ValueError(f"the header at byte {offset:,} has a bad checksum")
    vet_block(path, "a record", length)
    return length


def _checksum(content: bytes, path: Path) -> int:
    crc = library("google_crc32c", "rlds", path).value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _messages(message: memoryview, wanted: int) -> Iterator[memoryview]:
    return (value for number, wire, value in _fields(message) if (number, wire) == (wanted, _DELIMITED))


def _fields(message: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """The number, the wire type and the bytes of each field."""
    position = 0
    while position < len(message):
        tag, start = _varint(message, position)
        wire = tag & 7
        if wire == _VARINT:
            position = _varint(message, start)[1]
        elif wire == _DELIMITED:
            size, start = _varint(message, start)
            position = start + size
        elif wire in (_FIXED32, _FIXED64):
            position = start + (4 if wire == _FIXED32 else 8)
        else:
            raise ValueError("a record is no tf.train.Example")
        if position > len(message):
            raise ValueError("a field runs past the end of its record")
        yield tag >> 3, wire, message[start:position]


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(message[position : position + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, position + place + 1
    raise ValueError("a number does not end")


def _decode_varints(content: Array) -> Array:
    ends = np.flatnonzero(content < 0x80)
    sizes = np.diff(ends, prepend=-1)
    if sizes.sum() != len(content) or sizes.max(initial=0) > _LONGEST_VARINT:
        raise ValueError("a number does not end")
    values = np.zeros(len(ends), np.uint64)
    for place in range(sizes.max(initial=0)):
        longer = sizes > place
        digits = content[ends[longer] - sizes[longer] + 1 + place] & 0x7F
        values[longer] |= digits.astype(np.uint64) << np.uint64(7 * place)
    return values.view(np.int64)


def _encode_varints(values: Array) -> bytes:
    rests = values.astype(np.int64).reshape(-1, 1).view(np.uint64) >> np.arange(0, 70, 7, dtype=np.uint64)
    is_written = rests > 0
    digits = rests.astype(np.uint8) & 0x7F
    digits[:, :-1][is_written[:, 1:]] |= 0x80
    is_written[:, 0] = True
    return digits[is_written].tobytes()


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | _DELIMITED]) + _encode_varints(np.array(len(content))) + content
