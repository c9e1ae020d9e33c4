"""The episodes that a run learns from, and how pieces of them are read into arrays."""

import hashlib
import math
import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from pyrl.data.demo_files.contents import DemoFile, EpisodeEntry
from pyrl.data.demo_files.reading import EpisodeReader, open_scanned
from pyrl.data.demo_order import Piece
from pyrl.errors import InputError
from pyrl.spaces import Array, ArraySpec, EnvSpec, Obs
from pyrl.utils.pulse import pulse

_INDEX_BYTES = 8


@dataclass(frozen=True)
class Block:
    """N transitions. `obs` has N rows, followed by those next observations that are not among them."""

    obs: Obs
    # "actions", and where they are wanted "rewards", "dones" and "next_rows" (into `obs`).
    columns: dict[str, Array]


class DemoSet:
    def __init__(
        self, files: Sequence[DemoFile], spec: EnvSpec, fields: Sequence[str], per_file: int = -1
    ) -> None:
        """`per_file` keeps only the first episodes of each file, or the first rows of a flat one."""
        self._obs = spec.obs
        self._files = {file.path: file for file in files}
        self._with_next = "next_obs" in fields
        kinds = {"rewards": ArraySpec((), "float32"), "dones": ArraySpec((), "bool")}
        self._columns = {"actions": spec.action, **{name: kinds[name] for name in kinds if name in fields}}
        self._episodes: list[tuple[DemoFile, EpisodeEntry]] = []
        self.lengths: list[int] = []
        for file in files:
            for episode, length in _first_steps(file, per_file):
                # A file that lacks an episode's last observation cannot give its last transition.
                length = min(length, episode.length - (self._with_next and file.successor is None))
                if length:
                    self._episodes.append((file, episode))
                    self.lengths.append(length)
        if not self.lengths:
            raise InputError(f"{files[0].path} has no transition with a next observation. Convert it again.")
        self.rows = sum(self.lengths)

    @property
    def row_bytes(self) -> int:
        """What a transition takes in memory on average, with its place in the serving order."""
        whole = [Piece(index, 0, length) for index, length in enumerate(self.lengths)]
        obs_rows = 1 + sum(map(self._extra_rows, whole)) / self.rows
        obs_bytes = sum(entry.nbytes for entry in self._obs.values())
        indices = _INDEX_BYTES * (1 + self._with_next)
        return math.ceil(obs_bytes * obs_rows) + sum(c.nbytes for c in self._columns.values()) + indices

    @property
    def fingerprint(self) -> str:
        """The same for the same episodes, wherever their files have been moved."""
        parts = [(file.path.name, e.group, e.first_row, e.seed) for file, e in self._episodes]
        return hashlib.blake2b(repr((parts, self.lengths)).encode(), digest_size=8).hexdigest()

    def read(self, pieces: Sequence[Piece], rows_a_read: int, cancelled: threading.Event) -> Block:
        """Read the pieces end to end. Once `cancelled` is set, the block comes back unfinished."""
        rows = sum(piece.stop - piece.start for piece in pieces)
        obs_rows = rows + sum(map(self._extra_rows, pieces))
        block = Block(
            {key: _mapped((obs_rows, *entry.shape), entry.dtype) for key, entry in self._obs.items()},
            {name: np.empty((rows, *entry.shape), entry.dtype) for name, entry in self._columns.items()},
        )
        if self._with_next:
            block.columns["next_rows"] = np.arange(1, rows + 1)
        places, row, extra_row = [], 0, rows
        for piece in pieces:
            places.append((self._episodes[piece.episode][0].path, piece, row, extra_row))
            row += piece.stop - piece.start
            extra_row += self._extra_rows(piece)
        for path, in_file in groupby(sorted(places), key=lambda place: place[0]):
            with open_scanned(self._files[path]) as handle:
                for _, piece, row, extra_row in in_file:
                    if cancelled.is_set():
                        return block
                    pulse.beat()
                    reader = EpisodeReader(handle, *self._episodes[piece.episode])
                    self._read_steps(reader, piece, block, row, rows_a_read)
                    if self._with_next:
                        self._read_successors(reader, piece, block, row, extra_row, rows_a_read)
        return block

    def _extra_rows(self, piece: Piece) -> int:
        if not self._with_next:
            return 0
        return piece.stop - piece.start if self._episodes[piece.episode][0].successor == "next_obs" else 1

    def _read_steps(self, reader: EpisodeReader, piece: Piece, block: Block, row: int, most: int) -> None:
        for key, target in block.obs.items():
            reader.fill(target[row:], f"obs/{key}", piece.start, piece.stop, most)
        noisy = "executed_actions" in self._episodes[piece.episode][1].columns
        for name in self._columns:
            # A learner of dynamics needs the action that really led to the next observation.
            stored = "executed_actions" if name == "actions" and noisy and self._with_next else name
            reader.fill(block.columns[name][row:], stored, piece.start, piece.stop, most)

    def _read_successors(
        self, reader: EpisodeReader, piece: Piece, block: Block, row: int, extra_row: int, most: int
    ) -> None:
        end, extra = row + piece.stop - piece.start, self._extra_rows(piece)
        block.columns["next_rows"][end - extra : end] = np.arange(extra_row, extra_row + extra)
        for key, target in block.obs.items():
            if self._episodes[piece.episode][0].successor == "next_obs":
                reader.fill(target[extra_row:], f"next_obs/{key}", piece.start, piece.stop, most)
            else:
                target[extra_row] = reader.obs_after(key, target.dtype, piece.stop - 1)


def _mapped(shape: tuple[int, ...], dtype: str) -> Array:
    """Memory that is given back with the array. The heap would keep a freed block, past the budget."""
    size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    # Huge pages spare most page faults. Not every kernel, nor every build of Python, has them.
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


def _first_steps(file: DemoFile, count: int) -> Iterator[tuple[EpisodeEntry, int]]:
    for number, episode in enumerate(file.episodes):
        flat = episode.group == "/"
        if 0 <= count <= (episode.first_row if flat else number):
            return
        yield (
            episode,
            min(episode.length, count - episode.first_row) if flat and count > 0 else episode.length,
        )
