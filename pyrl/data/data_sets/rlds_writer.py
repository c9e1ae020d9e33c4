"""Writes an RLDS data set that TensorFlow Datasets opens, without TensorFlow."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyrl.config.schema import format_bytes
from pyrl.data.data_sets.data_set import MAX_BLOCK_BYTES, Columns, OpenEpisode, library
from pyrl.data.data_sets.exporter import Exporter, Report
from pyrl.data.data_sets.pictures import encode_png
from pyrl.data.data_sets.rlds import FEATURES, INFO, TEMPLATE
from pyrl.data.data_sets.selection import Selected
from pyrl.data.data_sets.tfrecord import Feature, encode_example, write_record
from pyrl.errors import InputError
from pyrl.spaces import ArraySpec
from pyrl.utils.files import atomic_path, write_text

# `is_terminal` can only mark an episode's end, and a simulator may report a termination and go on.
_NAMES = {
    "actions": "action",
    "executed_actions": "executed_action",
    "rewards": "reward",
    "dones": "terminated",
    "success": "success",
}
_FLAG = ArraySpec((), "bool")
_SHARD_BYTES = 256 * 2**20
_CLASSES = "tensorflow_datasets.core.features"


class RldsExporter(Exporter):
    keeps_final_obs = True

    def __init__(self, selected: Selected, name: str, fps: float) -> None:
        library("google_crc32c", "rlds", Path(name))
        # TensorFlow Datasets takes no other name.
        name = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
        super().__init__(selected, name if name[:1].isalpha() else f"dataset_{name}".rstrip("_"), fps)
        self._entries = {f"observation/{name}": entry for name, entry in self.obs.items()}
        self._entries |= {_NAMES[name]: entry for name, entry in selected.columns.items() if name in _NAMES}
        self._entries |= dict.fromkeys(["is_first", "is_last", *["success"] * self.has_success], _FLAG)
        if "terminated" in self._entries:
            self._entries |= {"is_terminal": _FLAG, "discount": ArraySpec((), "float32")}

    def entry_name(self, key: str, is_camera: bool) -> str:
        # The reader would know an entry that has the name of one of the step's own by another.
        is_taken = key in (*_NAMES, *_NAMES.values(), "is_first", "is_last", "is_terminal", "discount")
        return f"observed_{key}" if is_taken or key == "language_instruction" else key

    def write(self, index: int, episode: OpenEpisode) -> Report:
        stored: dict[str, list[Any]] = defaultdict(list)
        size, last = 0, {}

        def add(piece: Columns) -> None:
            nonlocal size
            for name, values in piece.items():
                key = f"observation/{name}" if name in self.obs else _NAMES.get(name, name)
                if name in self.cameras or _is_raw(self._entries[key]):
                    items = [encode_png(row) if name in self.cameras else row.tobytes() for row in values]
                    size += sum(map(len, items))
                else:
                    items, size = [values.ravel()], size + values.nbytes
                stored[key] += items
            if size > 0.99 * MAX_BLOCK_BYTES:
                raise InputError(
                    f"Episode {index} of {self.selected.path} exceeds {format_bytes(MAX_BLOCK_BYTES)}, "
                    "the limit of an RLDS record. Leave entries out with --obs-keys, or export to LeRobot."
                )

        for last in episode.pieces:
            add(last)
        # T steps are T + 1 in RLDS. Where the source has no last observation, the one before is repeated.
        add(
            {
                n: episode.final.get(n, v[-1:]) if n in self.obs else np.zeros_like(v[-1:])
                for n, v in last.items()
            }
        )
        numbers = np.arange(episode.steps + 1)
        add({"is_first": numbers == 0, "is_last": numbers == episode.steps})
        if "dones" in last:
            is_terminal = (numbers == episode.steps) & last["dones"][-1]
            add(
                {
                    "is_terminal": is_terminal,
                    "discount": (~(is_terminal | np.roll(is_terminal, -1))).astype("f4"),
                }
            )
        features: dict[str, Feature] = {
            f"steps/{key}": items if isinstance(items[0], bytes) else np.concatenate(items)
            for key, items in stored.items()
        }
        texts = [b""] * len(numbers)
        for step, text in sorted(episode.instructions.items()):
            texts[step:] = [text.encode(errors="replace")] * (len(numbers) - step)
        features |= {"steps/language_instruction": texts, "episode_metadata/episode_id": np.array([index])}
        with atomic_path(self._record(index)) as partial:
            write_record(partial, encode_example(features))
        return {}

    def finish(self, reports: Sequence[Report]) -> None:
        shards: list[list[Path]] = [[]]
        size = total = 0
        for record in (self._record(report["index"]) for report in reports):
            if size >= _SHARD_BYTES:
                shards, size = [*shards, []], 0
            shards[-1].append(record)
            size, total = size + record.stat().st_size, total + record.stat().st_size
        for number, records in enumerate(shards):
            path = self.folder / f"{self.name}-train.tfrecord-{number:05d}-of-{len(shards):05d}"
            with atomic_path(path) as partial, partial.open("wb") as shard:
                for record in records:
                    with record.open("rb") as source:
                        shutil.copyfileobj(source, shard, 2**20)
        lengths = [str(len(records)) for records in shards]
        split = {
            "name": "train",
            "numBytes": str(total),
            "shardLengths": lengths,
            "filepathTemplate": TEMPLATE,
        }
        info = {"name": self.name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": [split]}
        write_text(self.folder / INFO, json.dumps(info, indent=2))
        write_text(self.folder / FEATURES, json.dumps(self._features(), indent=2))

    def part_files(self, index: int) -> list[Path]:
        return [self._record(index)]

    def _features(self) -> dict[str, Any]:
        cameras = {f"observation/{name}" for name in self.cameras}
        step = {key: _leaf(entry, key in cameras) for key, entry in self._entries.items()}
        step["language_instruction"] = _node("text_feature.Text", text={})
        steps = _node("dataset_feature.Dataset", sequence={"feature": _nested(step), "length": "-1"})
        return _nested({"steps": steps, "episode_metadata/episode_id": _leaf(ArraySpec((), "int64"), False)})

    def _record(self, index: int) -> Path:
        return self.parts / f"{index}.tfrecord"


def _is_raw(entry: ArraySpec) -> bool:
    """A list of numbers would take twice the room for these."""
    return bool(entry.shape) and entry.dtype in ("uint8", "uint16", "int16", "float16")


def _node(name: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"{_CLASSES}.{name}", **content}


def _leaf(entry: ArraySpec, is_camera: bool) -> dict[str, Any]:
    stored = {
        "shape": {"dimensions": list(map(str, entry.shape))} if entry.shape else {},
        "dtype": entry.dtype,
    }
    if is_camera:
        return _node("image_feature.Image", image=stored | {"encodingFormat": "png"})
    return _node("tensor_feature.Tensor", tensor=stored | {"encoding": "bytes" if _is_raw(entry) else "none"})


def _nested(leaves: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Keys with "/" become dicts within dicts."""
    below: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, leaf in leaves.items():
        head, _, rest = key.partition("/")
        below[head][rest] = leaf
    features = {head: inner[""] if "" in inner else _nested(inner) for head, inner in below.items()}
    return _node("features_dict.FeaturesDict", featuresDict={"features": features})
