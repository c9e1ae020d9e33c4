"""Reads LeRobot data sets, versions 2.0, 2.1 and 3.0: parquet tables of steps, and MP4 videos."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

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
    library,
    number_type,
    read_document,
    read_lines,
    require_file,
    vet_block,
    vetted,
)
from pyrl.data.data_sets.pictures import decode_image, open_video
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.hdf5 import MAX_ROWS
from pyrl.errors import InputError
from pyrl.spaces import Array, ArraySpec, channel_axis

INFO = "meta/info.json"
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_VERSIONS = ("v2.0", "v2.1", "v3.0")
# Not str.format, which would follow attributes and pad to any width that a template asks for.
_FIELD = re.compile(r"\{(\w+)(?::0?([0-9]?)d)?\}")
_MAX_SECONDS = 10**7

Index = Annotated[int, Field(ge=0, le=MAX_ROWS)]
Seconds = Annotated[float, Field(ge=0, le=_MAX_SECONDS)]


class _Feature(Metadata):
    dtype: Word
    shape: list[int] = []


class _Info(Metadata):
    fps: Annotated[float, Field(ge=0.001, le=10**5)]
    features: dict[str, _Feature]
    data_path: Name
    video_path: Name = ""
    chunks_size: Annotated[int, Field(ge=1)] = 1000
    splits: dict[str, Any] = {}
    total_episodes: int = 0


class _Listed(Metadata):
    episode_index: Index
    length: Index
    tasks: list[str] | str = []


class _Task(Metadata):
    task_index: int
    task: str = ""


class _Place(Metadata):
    """Of an episode's steps, or of one of its videos, in version 3."""

    chunk_index: Index
    file_index: Index
    from_timestamp: Seconds = 0
    to_timestamp: Seconds = _MAX_SECONDS


class _Episode(NamedTuple):
    number: int
    length: int
    task: str
    # Under "data", and under each camera's name. Version 2 has none.
    places: dict[str, _Place]


class LeRobotSet(DataSet):
    layout = Layout.LEROBOT

    def __init__(self, path: Path, selection: Selection) -> None:
        super().__init__(path)
        document = read_document(path / INFO)
        version = str(document.get("codebase_version")).strip().lower()
        if version not in _VERSIONS:
            raise InputError(
                f"{path / INFO} has codebase_version {version:.40}, and pyrl reads LeRobot "
                f"{', '.join(_VERSIONS)}. Convert the set with LeRobot's scripts, or upgrade pyrl."
            )
        self._info = info = _Info.parse(document, path / INFO)
        self.fps = info.fps
        self._describe()
        self._metadata = [path / INFO]
        self._episodes, self._tasks = self._list_v3() if version == "v3.0" else self._list_v2()
        self._episodes.sort(key=lambda episode: episode.number)
        if len({episode.number for episode in self._episodes}) < len(self._episodes):
            raise InputError(f"{self._metadata[-1]} lists an episode_index twice. {AGAIN}")
        self.splits = list(info.splits)
        # LeRobot's own loader takes every episode, and published splits are often out of date.
        if selection.split is not None:
            self._keep(str(info.splits[self.choose_split(selection.split, info.splits)]))
        self.count = len(self._episodes)
        # In version 3 the next episode is most likely in the same file, and in the same row group.
        self._numbers: tuple[Path, Array] | None = None
        self._table: tuple[object, Any] | None = None

    def files(self, names: Collection[str], count: int) -> Iterable[Path]:
        keys = ["data", *(name for name in names if name in self._videos)]
        needed = (self._file(episode, key) for episode in self._episodes[:count] for key in keys)
        return dict.fromkeys([*self._metadata, *needed])

    def check(self, count: int) -> None:
        for episode in self._episodes[:count]:
            with blaming(path := self._file(episode, "data")):
                self._rows(path, episode, [])

    def is_absent(self, name: str) -> bool:
        return name in self._videos and not any(self._file(each, name).exists() for each in self._episodes)

    def open(self, index: int, names: Collection[str]) -> OpenEpisode:
        episode = self._episodes[index]
        path = self._file(episode, "data")
        with blaming(path):
            table = self._rows(path, episode, [name for name in names if name not in self._videos])
            instructions = {0: episode.task} if episode.task else {}
            if "task_index" in table.column_names:
                tasks = _numbers(table["task_index"], ArraySpec((), "int64")).tolist()
                instructions = changes(self._tasks.get(task, episode.task) for task in tasks)
        return OpenEpisode(episode.length, self._pieces(path, episode, table, names), {}, instructions)

    def _pieces(self, path: Path, episode: _Episode, table: Any, names: Collection[str]) -> Iterator[Columns]:
        with ExitStack() as stack:
            videos = {}
            for name in self._videos.intersection(names) if episode.length else ():
                with blaming(path):
                    frames = self._frame_numbers(episode, name, table)
                shape, file = self.entries[name].shape, self._file(episode, name)
                video = open_video(file, shape, self._info.fps, frames[0], frames[-1])
                videos[name] = stack.enter_context(video), frames
            for start, stop in self.spans(episode.length, names):
                piece = {name: video.take(frames[start:stop]) for name, (video, frames) in videos.items()}
                for name in set(names) - videos.keys():
                    with blaming(f"{path}: {name}"):
                        piece[name] = self._values(name, table[name][start:stop], path)
                yield piece

    def _values(self, name: str, column: Any, path: Path) -> Array:
        entry = self.entries[name]
        if self._info.features[name].dtype != "image":
            return _numbers(column, entry)
        images = []
        for stored in column.to_pylist():
            if (content := stored["bytes"]) is None:
                file = inside(self.path, stored["path"], path)
                vet_block(file, "an image", require_file(file)[0])
                content = file.read_bytes()
            images.append(decode_image(content, entry))
        return np.stack(images)

    def _frame_numbers(self, episode: _Episode, name: str, table: Any) -> list[int]:
        fps, times = self._info.fps, np.arange(episode.length) / self._info.fps
        if "timestamp" in table.column_names:
            times = _numbers(table["timestamp"], ArraySpec((), "float64"))
        if not (times[0] >= 0 and times[-1] <= _MAX_SECONDS and (np.diff(times) >= 0).all()):
            raise ValueError(f"the timestamps of episode {episode.number} do not rise from 0")
        if place := episode.places.get(name):
            # Never a frame of the next episode in the file.
            times = np.minimum(place.from_timestamp + times, max(0, place.to_timestamp - 1 / fps))
        return np.rint(times * fps).astype(np.int64).tolist()

    def _rows(self, path: Path, episode: _Episode, names: list[str]) -> Any:
        """The episode's rows. Only these columns are read, and only the row groups that hold them."""
        with self._parquet(path) as file:
            stored = file.schema_arrow.names
            if missing := [name for name in names if name not in stored]:
                raise InputError(f"{path} lacks the column {missing[0]}, which {INFO} lists. Leave it out.")
            names = list(dict.fromkeys([*names, *(n for n in ("timestamp", "task_index") if n in stored)]))
            first, count = 0, file.metadata.num_rows
            if episode.places:
                if self._numbers is None or self._numbers[0] != path:
                    column = _read(file, path, ["episode_index"])["episode_index"]
                    self._numbers = path, _numbers(column, ArraySpec((), "int64"))
                rows = np.flatnonzero(self._numbers[1] == episode.number)
                first, count = int(rows[0]) if len(rows) else 0, len(rows)
                if count and rows[-1] != first + count - 1:
                    raise ValueError(f"the rows of episode {episode.number} do not lie together")
            if count != episode.length:
                raise InputError(
                    f"{path} holds {count:,} steps of episode {episode.number}, where "
                    f"{self._metadata[-1]} lists {episode.length:,}. {AGAIN}"
                )
            starts = np.cumsum(
                [0, *(file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))]
            )
            groups = np.flatnonzero((starts[1:] > first) & (starts[:-1] < first + count)).tolist()
            if self._table is None or self._table[0] != (path, groups, names):
                self._table = (path, groups, names), _read(file, path, names, groups)
            return self._table[1].slice(first - starts[groups[0]] if groups else 0, count)

    def _parquet(self, path: Path) -> Any:
        require_file(path)
        parquet = library("pyarrow.parquet", "lerobot", self.path)
        file = parquet.ParquetFile(path, page_checksum_verification=True)
        vetted(path, "the table", (), "uint8", file.metadata.num_rows)
        return file

    def _describe(self) -> None:
        self.entries, self._videos = {}, set()
        for name, feature in self._info.features.items():
            shape, dtype = feature.shape, feature.dtype
            if dtype in ("video", "image") and len(shape) == 3:
                # Early sets list the channels first, but store images like all others.
                is_first = channel_axis(tuple(shape)) == -3 and shape[0] <= 4
                height, width, channels = (*shape[1:], shape[0]) if is_first else shape
                shape = [height, width, 3 if dtype == "video" else channels]
                self._videos |= {name} if dtype == "video" else set()
                self.entries[name] = vetted(self.path / INFO, name, shape, "uint8")
            elif number := number_type(dtype, name, self.path / INFO):
                self.entries[name] = vetted(self.path / INFO, name, shape, number)
            elif dtype in ("video", "image"):
                self.notes.append(
                    f"gives {name} the shape {shape}, which has not three axes, so it is left out."
                )
        self.roles = first_of(
            self.entries,
            actions=("action", "actions"),
            executed_actions=("executed_action",),
            rewards=("next.reward", "reward"),
            dones=("next.terminated", "next.done", "done"),
            truncated=() if "next.terminated" in self.entries else ("next.truncated",),
            success=("next.success", "success"),
        )
        self.roles.setdefault("actions", sorted(n for n in self.entries if n.startswith("action.")))
        taken = {*BOOKKEEPING, *(name for names in self.roles.values() for name in names)}
        self.observed = [name for name in self.entries if name.startswith("observation.")]
        self.observed = self.observed or [name for name in self.entries if name not in taken]

    def _list_v2(self) -> tuple[list[_Episode], dict[int, str]]:
        tasks, listed = self.path / "meta/tasks.jsonl", self.path / "meta/episodes.jsonl"
        self._metadata += [tasks, listed]
        episodes = [_episode(each, {}) for each in read_lines(listed, _Listed)]
        return episodes, {each.task_index: each.task for each in read_lines(tasks, _Task)}

    def _list_v3(self) -> tuple[list[_Episode], dict[int, str]]:
        path = self.path / "meta/tasks.parquet"
        with blaming(path), self._parquet(path) as file:
            # The text is the index of a pandas frame, which may have had no name.
            text = "task" if "task" in file.schema_arrow.names else "__index_level_0__"
            rows = _read(file, path, ["task_index", text]).to_pylist()
            tasks = [_Task.parse({**row, "task": row[text]}, path) for row in rows]
        tables = sorted(self.path.glob("meta/episodes/*/[!.]*.parquet"))
        tables = tables or [self.path / "meta/episodes/chunk-000/file-000.parquet"]
        self._metadata += [path, *tables]
        prefixes = {"data": "data/", **{name: f"videos/{name}/" for name in self._videos}}
        episodes = []
        for path in tables:
            with blaming(path), self._parquet(path) as file:
                stored = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                rows = _read(file, path, stored).to_pylist()
            for row in rows:
                places = {
                    key: _Place.parse({n: row.get(prefix + n) for n in _Place.model_fields}, f"{path}: {key}")
                    for key, prefix in prefixes.items()
                    if key == "data" or f"{prefix}file_index" in row
                }
                episodes.append(_episode(_Listed.parse(row, path), places))
        # Nothing lists these tables, so only the total can show that one was not downloaded.
        if len(episodes) < self._info.total_episodes:
            names = (f"meta/episodes/chunk-000/file-{n:03d}.parquet" for n in range(len(tables) + 1))
            absent = next(self.path / name for name in names if self.path / name not in tables)
            raise InputError(
                f"{absent} is missing, or a table like it: they list {len(episodes):,} episodes, and {INFO} "
                f"has total_episodes {self._info.total_episodes:,}. Download it, or correct the total."
            )
        return episodes, {each.task_index: each.task for each in tasks}

    def _keep(self, span: str) -> None:
        if not (match := re.fullmatch(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*", span)):
            raise InputError(f"{self.path / INFO}: splits.{self.split} is {span!r:.60}. Write it as 0:100.")
        low, high = int(match[1] or 0), int(match[2] or MAX_ROWS)
        self._episodes = [episode for episode in self._episodes if low <= episode.number < high]

    def _file(self, episode: _Episode, key: str) -> Path:
        name = "data_path" if key == "data" else "video_path"
        place = episode.places.get(key)
        values = {
            "video_key": key,
            "episode_index": episode.number,
            "episode_chunk": episode.number // self._info.chunks_size,
            # A camera that the table of episodes omits is looked for where LeRobot begins.
            "chunk_index": place.chunk_index if place else 0,
            "file_index": place.file_index if place else 0,
        }
        template = getattr(self._info, name)
        if not template or "{" in _FIELD.sub(lambda match: "" if match[1] in values else "{", template):
            raise InputError(
                f"{self.path / INFO}: {name} is {template!r:.200}, but must be a path with fields such as "
                "{episode_index:06d}. Restore the original file."
            )
        filled = _FIELD.sub(lambda match: str(values[match[1]]).zfill(int(match[2] or 0)), template)
        return inside(self.path, filled, self.path / INFO)


def _episode(listed: _Listed, places: dict[str, _Place]) -> _Episode:
    task = listed.tasks if isinstance(listed.tasks, str) else next(iter(listed.tasks), "")
    return _Episode(listed.episode_index, listed.length, task, places)


def _read(file: Any, path: Path, names: list[str], groups: Sequence[int] | None = None) -> Any:
    groups = range(file.num_row_groups) if groups is None else groups
    size = 0
    for group in map(file.metadata.row_group, groups):
        for chunk in map(group.column, range(group.num_columns)):
            if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in names):
                # A run of equal numbers takes no room in the file, but does in memory.
                size += max(chunk.total_uncompressed_size, 4 * chunk.num_values)
    vet_block(path, "columns", size)
    return file.read_row_groups(groups, names, use_threads=False)


def _numbers(column: Any, entry: ArraySpec) -> Array:
    """Lists within lists, of a fixed size or not, as one array."""
    values, rows = column.combine_chunks(), len(column)
    values = getattr(values, "storage", values)
    while not values.null_count and hasattr(values, "value_lengths"):
        if len(set(values.value_lengths().to_numpy().tolist())) > 1:
            raise ValueError("its rows differ in length")
        values = values.flatten()
    if values.null_count or len(values) != rows * math.prod(entry.shape):
        raise ValueError(f"its rows are not all of shape {entry.shape}, as {INFO} says")
    numbers = values.to_numpy(zero_copy_only=False)
    if numbers.dtype.kind not in "biuf":
        raise ValueError("it holds no numbers")
    return numbers.reshape(rows, *entry.shape)
