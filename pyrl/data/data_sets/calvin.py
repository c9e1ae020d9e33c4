"""Reads CALVIN data sets, which keep each step in an .npz file of its own."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from pyrl.data.data_sets.data_set import (
    AGAIN,
    Columns,
    DataSet,
    Metadata,
    OpenEpisode,
    Selection,
    first_of,
    read_document,
    vetted,
)
from pyrl.data.data_sets.npz import npz_headers, read_npy, read_npz
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.hdf5 import MAX_ROWS
from pyrl.errors import InputError

INDEX = "ep_start_end_ids.npy"
# CALVIN's own annotations are a pickle. Whoever trusts it may write it out as this file.
ANNOTATIONS = "lang_annotations/auto_lang_ann.json"
_ANNOTATED = "_language"


class _Annotations(Metadata):
    ann: list[str]
    indx: list[tuple[int, int]]


class CalvinSet(DataSet):
    layout = Layout.CALVIN
    fps = 30.0
    delta_actions = {"rel_actions": tuple(range(6))}

    def __init__(self, path: Path, selection: Selection) -> None:
        super().__init__(path)
        indices = [path / INDEX] if (path / INDEX).exists() else sorted(path.glob(f"*/{INDEX}"))
        folders = {index.absolute().parent.name: index.parent for index in indices}
        annotated = {
            name + _ANNOTATED: each for name, each in folders.items() if (each / ANNOTATIONS).exists()
        }
        wanted = "training" if selection.split == "train" and "train" not in folders else selection.split
        split = self.choose_split(wanted, folders | annotated, "training", *([] if indices[1:] else folders))
        self._folder = folder = (folders | annotated)[split]
        self._index = folder / (ANNOTATIONS if split in annotated else INDEX)
        if split in annotated:
            listed = _Annotations.parse(read_document(self._index), self._index)
            self._ranges, self._texts = listed.indx, listed.ann
        else:
            self._ranges = self._play()
            self._texts = [""] * len(self._ranges)
            if (folder / ANNOTATIONS).with_suffix(".npy").exists() and split + _ANNOTATED not in annotated:
                self.notes.append(
                    "keeps its language in a pickle, which pyrl does not load. docs/datasets.md shows how to "
                    f"write it to {ANNOTATIONS}."
                )
        self.count = len(self._ranges)
        is_sound = all(0 <= first <= last < first + MAX_ROWS for first, last in self._ranges)
        if not is_sound or not self.count or len(self._texts) != self.count:
            raise InputError(
                f"{self._index} must give the first and the last step of each episode, in that order, and "
                f"at most {MAX_ROWS:,} apart. {AGAIN}"
            )
        # The published sets pad their numbers to seven digits, and some made with CALVIN's tools to six.
        start = self._ranges[0][0]
        self._digits = next(
            (n for n in range(7, 0, -1) if (folder / f"episode_{start:0{n}d}.npz").exists()), 7
        )
        self.entries = {
            name: vetted(self._file(start), name, shape, dtype)
            for name, (shape, _, dtype) in npz_headers(self._file(start)).items()
            if dtype.kind in "biuf" and 0 not in shape
        }
        self.roles = first_of(self.entries, actions=("actions", "rel_actions"))
        self.observed = [name for name in self.entries if not name.startswith(("actions", "rel_actions"))]

    def files(self, names: Collection[str], count: int) -> Iterable[Path]:
        yield self._index
        for first, last in self._ranges[:count]:
            yield from map(self._file, range(first, last + 1))

    def open(self, index: int, names: Collection[str]) -> OpenEpisode:
        (first, last), text = self._ranges[index], self._texts[index]
        steps = last - first + 1
        return OpenEpisode(steps, self._pieces(first, steps, names), instructions={0: text} if text else {})

    def _pieces(self, first: int, steps: int, names: Collection[str]) -> Iterator[Columns]:
        for start, stop in self.spans(steps, names):
            piece = {
                n: np.empty((stop - start, *self.entries[n].shape), self.entries[n].dtype) for n in names
            }
            for row in range(stop - start):
                path = self._file(first + start + row)
                for name, values in read_npz(path, names).items():
                    if values.shape != self.entries[name].shape:
                        raise InputError(
                            f"{path} has {name} of shape {values.shape}, where the first step has "
                            f"{self.entries[name].shape}. {AGAIN}"
                        )
                    piece[name][row] = values
            yield piece

    def _play(self) -> list[tuple[int, int]]:
        """Both ends are inclusive."""
        ends = read_npy(self._index)
        if ends.ndim != 2 or ends.shape[1] != 2 or not np.isfinite(ends).all() or (ends % 1).any():
            raise InputError(f"{self._index} must hold two whole numbers for each episode. {AGAIN}")
        return [(int(first), int(last)) for first, last in ends.tolist()]

    def _file(self, step: int) -> Path:
        return self._folder / f"episode_{step:0{self._digits}d}.npz"
