"""Writes a LeRobot data set, version 3.0."""

import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np

from pyrl.data.data_sets.data_set import Columns, OpenEpisode, library
from pyrl.data.data_sets.exporter import Exporter, Report
from pyrl.data.data_sets.selection import Selected
from pyrl.errors import RunError
from pyrl.spaces import Array, ArraySpec
from pyrl.utils.files import atomic_path, write_text

_NAMES = {
    "actions": "action",
    "executed_actions": "executed_action",
    "rewards": "next.reward",
    "dones": "next.done",
    "success": "next.success",
}
_INDICES = ("frame_index", "episode_index", "index", "task_index")
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_A_CHUNK, _FILE_MB = 1000, 100
# The statistics of a picture are taken from every so many rows and columns.
_PIXEL_STRIDE = 4
# Without this, pandas does not make the text the index, and LeRobot takes a task for its number.
_PANDAS = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


class LeRobotExporter(Exporter):
    keeps_final_obs = False

    def __init__(self, selected: Selected, name: str, fps: float) -> None:
        library("pyarrow.parquet", "lerobot", Path(name))
        super().__init__(selected, name, fps)
        others = {name: entry for name, entry in selected.columns.items() if name in _NAMES}
        others |= {"success": ArraySpec((), "bool")} if self.has_success else {}
        entries = self.obs | {_NAMES[name]: entry for name, entry in others.items()}
        self._features = {
            name: ArraySpec(entry.shape or (1,), "float32" if entry.dtype == "float16" else entry.dtype)
            for name, entry in entries.items()
        }

    def entry_name(self, key: str, is_camera: bool) -> str:
        key = key.replace("/", ".")
        return key if key.startswith("observation.") else f"observation.{'images.' * is_camera}{key}"

    def write(self, index: int, episode: OpenEpisode) -> Report:
        import pyarrow as pa
        import pyarrow.parquet as pq

        sums: dict[str, list[Any]] = {}
        with ExitStack() as stack:
            videos = {
                name: stack.enter_context(_video(self._video_part(index, name), self.obs[name], self.fps))
                for name in self.cameras
            }
            partial, writer = stack.enter_context(atomic_path(self.parts / f"{index}.parquet")), None
            for stored in episode.pieces:
                piece: Columns = {}
                for name, values in stored.items():
                    entry = self._features[name := _NAMES.get(name, name)]
                    piece[name] = values.reshape(len(values), *entry.shape).astype(entry.dtype, copy=False)
                    _add(sums, name, _pixels(values) if name in videos else piece[name])
                for name, add in videos.items():
                    add(piece.pop(name))
                table = pa.table({name: _column(values) for name, values in piece.items()})
                writer = writer or stack.enter_context(pq.ParquetWriter(partial, table.schema))
                writer.write_table(table)
        sums = {name: [np.asarray(part).tolist() for part in parts] for name, parts in sums.items()}
        return {"sums": sums, "instructions": sorted(episode.instructions.items())}

    def finish(self, reports: Sequence[Report]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        sums: dict[str, list[Any]] = {}
        tasks: dict[str, int] = {}
        episodes: list[dict[str, Any]] = []
        for number, members in enumerate(self._files(reports)):
            with ExitStack() as stack:
                path, writer = self.folder / _DATA_PATH.format(**_place(number)), None
                partial = stack.enter_context(atomic_path(path))
                for report in members:
                    first = episodes[-1]["dataset_to_index"] if episodes else 0
                    columns = self._bookkeeping(report, len(episodes), first, tasks)
                    table = pq.read_table(self.parts / f"{report['index']}.parquet", use_threads=False)
                    for name, values in columns.items():
                        table = table.append_column(name, pa.array(values))
                        _add(sums, name, values[:, None])
                    for name, own in report["sums"].items():
                        _merge(sums, name, [np.asarray(part) for part in own])
                    writer = writer or stack.enter_context(pq.ParquetWriter(partial, table.schema))
                    writer.write_table(table)
                    texts = list(tasks)
                    own_tasks = [texts[task] for task in dict.fromkeys(columns["task_index"].tolist())]
                    episodes.append(self._listed(report, len(episodes), first, number) | {"tasks": own_tasks})
        meta, steps = self.folder / "meta", episodes[-1]["dataset_to_index"]
        texts = pa.table({"task_index": list(tasks.values()), "task": list(tasks)})
        for name, table in {
            "episodes/chunk-000/file-000.parquet": pa.Table.from_pylist(episodes),
            "tasks.parquet": texts.replace_schema_metadata({"pandas": json.dumps(_PANDAS)}),
        }.items():
            with atomic_path(meta / name) as partial:
                pq.write_table(table, partial)
        write_text(meta / "stats.json", json.dumps({name: _statistics(s, steps) for name, s in sums.items()}))
        write_text(meta / "info.json", json.dumps(self._info(len(episodes), steps, len(tasks)), indent=4))

    def part_files(self, index: int) -> list[Path]:
        return [self.parts / f"{index}.parquet", *(self._video_part(index, name) for name in self.cameras)]

    def _files(self, reports: Sequence[Report]) -> list[list[Report]]:
        """The episodes that share each parquet file."""
        files: list[list[Report]] = [[]]
        size = 0
        for report in reports:
            if size >= _FILE_MB * 2**20:
                files, size = [*files, []], 0
            files[-1].append(report)
            size += (self.parts / f"{report['index']}.parquet").stat().st_size
        return files

    def _bookkeeping(self, report: Report, number: int, first: int, tasks: dict[str, int]) -> Columns:
        frames = np.arange(report["steps"], dtype=np.int64)
        task_index = np.empty_like(frames)
        for step, text in ({0: ""} | dict(report["instructions"])).items():
            task_index[step:] = tasks.setdefault(text, len(tasks))
        indices = (frames, np.full_like(frames, number), first + frames, task_index)
        return {
            "timestamp": (frames / self.fps).astype(np.float32),
            **dict(zip(_INDICES, indices, strict=True)),
        }

    def _listed(self, report: Report, number: int, first: int, file: int) -> dict[str, Any]:
        """The episode's row in meta/episodes. Its videos are moved to where that says."""
        steps = report["steps"]
        row = {"episode_index": number, "length": steps}
        row |= {"dataset_from_index": first, "dataset_to_index": first + steps}
        places = {"data": _place(file), "meta/episodes": _place(0)}
        for name in sorted(self.cameras):
            path = self.folder / _VIDEO_PATH.format(video_key=name, **_place(number))
            self.adopt(self._video_part(report["index"], name), path)
            places[f"videos/{name}"] = _place(number) | {
                "from_timestamp": 0.0,
                "to_timestamp": steps / self.fps,
            }
        return row | {
            f"{head}/{key}": value for head, place in places.items() for key, value in place.items()
        }

    def _info(self, episodes: int, steps: int, tasks: int) -> dict[str, Any]:
        fps = int(self.fps) if self.fps == int(self.fps) else self.fps
        entries = self._features | {"timestamp": ArraySpec((1,), "float32")}
        entries |= dict.fromkeys(_INDICES, ArraySpec((1,), "int64"))
        features: dict[str, dict[str, Any]] = {
            name: {"dtype": entry.dtype, "shape": entry.shape, "names": None}
            for name, entry in entries.items()
        }
        for name in self.cameras:
            height, width, channels = self.obs[name].shape
            video = {"height": height, "width": width, "channels": channels, "fps": fps, "codec": "h264"}
            video |= {"pix_fmt": _pixel_format(height, width), "is_depth_map": False}
            info = {f"video.{key}": value for key, value in video.items()} | {"has_audio": False}
            features[name] |= {"dtype": "video", "names": ["height", "width", "channels"], "info": info}
        return {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": episodes,
            "total_frames": steps,
            "total_tasks": tasks,
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": _FILE_MB,
            "video_files_size_in_mb": 2 * _FILE_MB,
            "fps": fps,
            "splits": {"train": f"0:{episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self.cameras else None,
            "features": features,
        }

    def _video_part(self, index: int, name: str) -> Path:
        return self.parts / f"{index}-{sorted(self.cameras).index(name)}.mp4"


def _place(number: int) -> dict[str, Any]:
    return {"chunk_index": number // _FILES_A_CHUNK, "file_index": number % _FILES_A_CHUNK}


def _column(values: Array) -> Any:
    """LeRobot stores a shape of (1,) as a number, a vector as a list of fixed size, and the rest nested."""
    import pyarrow as pa

    column = pa.array(values.reshape(-1))
    if values.ndim == 2:
        return column if values.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(column, values.shape[1])
    for size in reversed(values.shape[1:]):
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size, dtype=np.int32), column)
    return column


def _pixels(frames: Array) -> Array:
    """LeRobot's statistics of a picture are those of each channel, from 0 to 1, in the shape (3, 1, 1)."""
    return frames[:, ::_PIXEL_STRIDE, ::_PIXEL_STRIDE].reshape(-1, 3, 1, 1) / 255


def _add(sums: dict[str, list[Any]], name: str, values: Array) -> None:
    # The columns of a cloud or a depth image would make the statistics as large as a step.
    values = values.astype(np.float64, copy=False)
    if values.ndim > 2 and values.shape[1:] != (3, 1, 1):
        values = values.reshape(-1, *[1] * (values.ndim - 1))
    rows = np.ascontiguousarray(np.moveaxis(values, 0, -1))
    _merge(sums, name, [len(values), rows.min(-1), rows.max(-1), rows.mean(-1), rows.var(-1)])


def _merge(sums: dict[str, list[Any]], name: str, new: list[Any]) -> None:
    """Each is a count, a minimum, a maximum, a mean and a variance."""
    old = sums.get(name, [0, *new[1:]])
    share, shift = new[0] / (old[0] + new[0]), new[3] - old[3]
    variance = (1 - share) * old[4] + share * new[4] + share * (1 - share) * shift**2
    extremes = np.minimum(old[1], new[1]), np.maximum(old[2], new[2])
    sums[name] = [old[0] + new[0], *extremes, old[3] + share * shift, variance]


def _statistics(sums: list[Any], steps: int) -> dict[str, Any]:
    _, low, high, mean, variance = sums
    values = {"min": low, "max": high, "mean": mean, "std": np.sqrt(variance)}
    return {name: each.tolist() for name, each in values.items()} | {"count": [steps]}


def _pixel_format(height: int, width: int) -> str:
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


@contextmanager
def _video(path: Path, entry: ArraySpec, fps: float) -> Iterator[Callable[[Array], None]]:
    """Gives a function that appends frames."""
    height, width, _ = entry.shape
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
    # A small picture has detail in every pixel, and takes little room however well it is kept.
    quality = 8 if height * width <= 128 * 128 else 18
    # As in LeRobot's own videos, every second frame is a key frame: its loader seeks for each sample.
    codec = f"-c:v libx264 -preset veryfast -crf {quality} -g 2 -pix_fmt {_pixel_format(height, width)}"
    options = f"-loglevel error -y {source} -filter_threads 1 {codec} -threads 1".split()
    with atomic_path(path) as partial:
        command = [imageio_ffmpeg.get_ffmpeg_exe(), *options, f"file:{partial}"]
        encoder = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE)

        def add(frames: Array) -> None:
            assert encoder.stdin is not None
            # If the encoder has died, leaving the block reports why.
            with suppress(BrokenPipeError):
                encoder.stdin.write(np.ascontiguousarray(frames).data)

        try:
            yield add
        finally:
            said = encoder.communicate()[1].decode(errors="replace").strip()
        if encoder.returncode:
            raise RunError(f"Could not write {path}. ffmpeg says: {said}")
