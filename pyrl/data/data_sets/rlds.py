"""Reads RLDS data sets, as TensorFlow Datasets stores them, without TensorFlow."""

import bisect
import itertools
import math
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from pyrl.data.data_sets.data_set import (
    AGAIN,
    Columns,
    DataSet,
    Metadata,
    Name,
    OpenEpisode,
    Selection,
    Word,
    blaming,
    changes,
    first_of,
    inside,
    number_type,
    read_document,
    require_file,
    vetted,
)
from pyrl.data.data_sets.pictures import decode_image, image_size
from pyrl.data.data_sets.tfrecord import Feature, decode_feature, index_example, read_record, record_offsets
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.hdf5 import MAX_ROWS
from pyrl.errors import InputError
from pyrl.spaces import Array

INFO, FEATURES = "dataset_info.json", "features.json"
TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_LANGUAGE = ("language_instruction", "natural_language_instruction", "instruction")
_SUCCESS = ("success", "is_success")


class _Proto(Metadata):
    """Protobuf's JSON may spell a key either way."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class _Split(_Proto):
    name: Name
    shard_lengths: list[Annotated[int, Field(ge=0, le=MAX_ROWS)]] = []
    filepath_template: Name = TEMPLATE


class _Info(_Proto):
    name: Name
    file_format: Word = "tfrecord"
    splits: list[_Split]


class _Shape(_Proto):
    dimensions: list[int] = []


class _Tensor(_Proto):
    shape: _Shape = Field(default_factory=_Shape)
    dtype: Word = "uint8"
    encoding: Word = "none"


class _Dict(_Proto):
    features: dict[str, "_Node"] = {}


class _Sequence(_Proto):
    feature: "_Node"


class _Node(_Proto):
    features_dict: _Dict | None = None
    sequence: _Sequence | None = None
    tensor: _Tensor | None = None
    image: _Tensor | None = None
    text: dict | None = None
    class_label: dict | None = None


class _Leaf(NamedTuple):
    key: str
    # "image", or a tensor's: "none", "bytes" or "zlib".
    encoding: str


class RldsSet(DataSet):
    layout = Layout.RLDS

    def __init__(self, path: Path, selection: Selection) -> None:
        super().__init__(path)
        info = _Info.parse(read_document(path / INFO), path / INFO)
        if info.file_format != "tfrecord":
            raise InputError(
                f"{path / INFO} has the fileFormat {info.file_format:.40}, and pyrl reads tfrecord. "
                "Convert the set with `tfds convert_format`."
            )
        splits = {split.name: split for split in info.splits}
        shards = {name: self._shard_paths(info, split) for name, split in splits.items()}
        present = [name for name in splits if any(shard.exists() for shard in shards[name])]
        defaults = ["train"] if "train" in present or len(present) != 1 else present
        split = splits[self.choose_split(selection.split, splits, *defaults)]
        self._shards = shards[split.name]
        self._starts = [0, *itertools.accumulate(split.shard_lengths)]
        self._offsets: dict[int, list[int]] = {}
        self.count = self._starts[-1]
        if not self.count:
            raise InputError(f"{path / INFO} lists no episodes in the split {split.name}. {AGAIN}")
        shard, first = self._record(0)
        self._keeps_last = selection.keep_last_step
        with blaming(shard):
            self._describe(first)
            self.has_final_obs = self._ends_without_action(first, self._rows(first))
            if self.has_final_obs and self._has_values_on_last_step(first):
                self.notes.append(
                    "has an action or a reward on the step marked is_last, which RLDS defines as invalid, so "
                    "they are left out. If they are real, add --keep-last-step or keep_last_step=True."
                )

    def files(self, names: Collection[str], count: int) -> Iterable[Path]:
        return [
            self.path / INFO,
            self.path / FEATURES,
            *self._shards[: bisect.bisect_left(self._starts, count)],
        ]

    def open(self, index: int, names: Collection[str]) -> OpenEpisode:
        shard, record = self._record(index)
        where = f"{shard}: episode {index}"
        with blaming(where):
            rows = self._rows(record)
            stored = {name: self._stored(record, name, rows) for name in names}
            steps = max(0, rows - (self.has_final_obs or self._ends_without_action(record, rows)))
            final = {name: self._decode(name, stored[name][steps:]) for name in names if steps < rows}
            if steps < rows and "is_terminal" in stored:
                # RLDS marks the observation that is terminal, and pyrl the step that led to it.
                stored["is_terminal"] = stored["is_terminal"][1:]
            texts = decode_feature(record[self._language]) if self._language in record else []
            instructions = changes(str(text, "utf-8", "replace") for text in texts[:steps])
            judged = decode_feature(record[self._verdict]) if self._verdict in record else []
            success = bool(judged.any()) if isinstance(judged, np.ndarray) and len(judged) else None
            if steps < rows and "success" in self.roles and self.roles["success"][0] in stored:
                marks = stored[self.roles["success"][0]]
                success = True if isinstance(marks, np.ndarray) and marks.any() else success

        def pieces() -> Iterator[Columns]:
            for start, stop in self.spans(steps, names):
                with blaming(where):
                    piece = {name: self._decode(name, stored[name][start:stop]) for name in names}
                yield piece

        return OpenEpisode(steps, pieces(), final if self.has_final_obs else {}, instructions, success)

    def _record(self, index: int) -> tuple[Path, dict[str, memoryview]]:
        number = bisect.bisect_right(self._starts, index) - 1
        shard, listed = self._shards[number], self._starts[number + 1] - self._starts[number]
        require_file(shard)
        with blaming(shard):
            if number not in self._offsets:
                self._offsets[number] = record_offsets(shard)
            if len(offsets := self._offsets[number]) != listed:
                raise ValueError(f"it holds {len(offsets):,} episodes, where {INFO} lists {listed:,}")
            return shard, index_example(read_record(shard, offsets[index - self._starts[number]]))

    def _rows(self, record: dict[str, memoryview]) -> int:
        name = "is_first" if "is_first" in self.entries else min(self.entries, key=self._size)
        values = self._feature(record, name)
        return len(values) // (self._size(name) if self._leaves[name].encoding == "none" else 1)

    def _size(self, name: str) -> int:
        return math.prod(self.entries[name].shape)

    def _feature(self, record: dict[str, memoryview], name: str) -> Feature:
        if (key := self._leaves[name].key) not in record:
            raise ValueError(f"a record lacks {key}, which {FEATURES} lists")
        return decode_feature(record[key])

    def _stored(self, record: dict[str, memoryview], name: str, rows: int) -> Feature:
        """An item for each step, with images and raw bytes not yet decoded."""
        values, is_plain = self._feature(record, name), self._leaves[name].encoding == "none"
        wanted = rows * (self._size(name) if is_plain else 1)
        if len(values) != wanted or (wanted and isinstance(values, np.ndarray) != is_plain):
            raise ValueError(f"{name} is not {rows} steps of shape {self.entries[name].shape}")
        return np.asarray(values).reshape(rows, *self.entries[name].shape) if is_plain else values

    def _decode(self, name: str, items: Feature) -> Array:
        entry, encoding = self.entries[name], self._leaves[name].encoding
        if isinstance(items, np.ndarray):
            return items if items.dtype.kind == "f" else items.astype(entry.dtype)
        if encoding == "image":
            return np.stack([decode_image(item, entry) for item in items])
        if encoding == "zlib":
            items = [zlib.decompressobj().decompress(item, entry.nbytes + 1) for item in items]
        return np.stack([np.frombuffer(item, entry.dtype).reshape(entry.shape) for item in items])

    def _ends_without_action(self, record: dict[str, memoryview], rows: int) -> bool:
        if self._keeps_last or not rows or "is_last" not in self.entries:
            return False
        return bool(self._decode("is_last", self._stored(record, "is_last", rows)[-1:]).any())

    def _has_values_on_last_step(self, record: dict[str, memoryview]) -> bool:
        names, rows = [*self.roles["actions"], *self.roles.get("rewards", ())], self._rows(record)
        return any(self._decode(name, self._stored(record, name, rows)[-1:]).any() for name in names)

    def _describe(self, first: dict[str, memoryview]) -> None:
        where = self.path / FEATURES
        root = _Node.parse(read_document(where), where)
        top = root.features_dict.features if root.features_dict else {}
        if "steps" not in top or top["steps"].sequence is None:
            raise InputError(f"{where} describes no sequence named steps, so this is not an RLDS data set.")
        self.entries, self.observed = {}, []
        self._leaves: dict[str, _Leaf] = {}
        steps = dict(_leaves(top["steps"].sequence.feature, "steps"))
        for key, node in sorted(steps.items()):
            tensor = (
                node.image or node.tensor or (None if node.class_label is None else _Tensor(dtype="int64"))
            )
            if tensor is None or not (dtype := number_type(tensor.dtype, key, where)):
                continue
            shape, encoding = tensor.shape.dimensions, "image" if node.image else tensor.encoding
            if node.image and len(shape) == 3 and -1 in shape[:2] and key in first:
                shape = [*image_size(decode_feature(first[key])[0]), shape[2]]
            # Entries whose size varies from step to step cannot be batched.
            if -1 in shape or 0 in shape or (node.image and len(shape) != 3):
                continue
            if encoding not in ("image", "none", "bytes", "zlib"):
                raise InputError(f"{where}: {key} has the unknown encoding {encoding:.40}. Upgrade pyrl.")
            name = "state" if key == "steps/observation" else key.removeprefix("steps/")
            if (short := name.removeprefix("observation/")) == name or f"steps/{short}" not in steps:
                name = short
            self.entries[name], self._leaves[name] = (
                vetted(where, key, shape, dtype),
                _Leaf(key, encoding),
            )
            self.observed += [name] if f"{key}/".startswith("steps/observation/") else []
        if not self.entries:
            raise InputError(f"{where} describes no numbers in a step. {AGAIN}")
        self.roles = first_of(
            self.entries.keys() - self.observed,
            executed_actions=("executed_action",),
            rewards=("reward",),
            dones=("terminated", "is_terminal"),
            success=(*_SUCCESS, "info/success"),
        )
        self.roles["actions"] = [
            n for n, leaf in self._leaves.items() if f"{leaf.key}/".startswith("steps/action/")
        ]
        everything = steps | dict(_leaves(root, ""))
        texts = [key for key, node in everything.items() if _is_text(node)]
        self._language = next((k for name in _LANGUAGE for k in texts if k.rpartition("/")[2] == name), "")
        verdicts = (key for key in everything.keys() - steps.keys() - set(texts))
        self._verdict = min((key for key in verdicts if key.rpartition("/")[2] in _SUCCESS), default="")

    def _shard_paths(self, info: _Info, split: _Split) -> list[Path]:
        total, paths = len(split.shard_lengths), []
        for number in range(total):
            values = {
                "DATASET": info.name,
                "SPLIT": split.name,
                "FILEFORMAT": "tfrecord",
                "SHARD_X_OF_Y": f"{number:05d}-of-{total:05d}",
                "SHARD_INDEX": f"{number:05d}",
                "NUM_SHARDS": f"{total:05d}",
            }
            name = split.filepath_template or TEMPLATE
            for field, value in values.items():
                name = name.replace(f"{{{field}}}", value[:255])[:4096]
            paths.append(inside(self.path, name, self.path / INFO))
        return paths


def _leaves(node: _Node, key: str) -> Iterator[tuple[str, _Node]]:
    if node.features_dict is None:
        yield key, node
        return
    for name, child in node.features_dict.features.items():
        yield from _leaves(child, f"{key}/{name}" if key else name)


def _is_text(node: _Node) -> bool:
    return node.text is not None or (node.tensor is not None and node.tensor.dtype in ("string", "str"))
