"""Any HDF5 file that `scan` knows, such as D4RL's and robomimic's, as a data set to import or export."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pyrl.data.data_sets.data_set import Columns, DataSet, OpenEpisode, apart_from
from pyrl.data.formats.contents import DemoFile, EpisodeEntry, Layout
from pyrl.data.formats.reading import EpisodeReader, open_scanned
from pyrl.spaces import ArraySpec

_COLUMNS = {"rewards": "float32", "dones": "bool", "success": "bool"}


class Hdf5Set(DataSet):
    def __init__(self, file: DemoFile) -> None:
        super().__init__(file.path)
        self.file, self.layout, self.count = file, file.layout, len(file.episodes)
        self.spec, self.fps, self.splits = file.spec, file.fps, list(file.splits)
        self.identity = file.identity
        if file.obs and "next_obs" not in file.fields:
            self.notes.append(
                "marks no time limits, so its episodes may run together. --episode-steps cuts them."
            )
        self.has_final_obs = file.successor is not None
        others = {name: ArraySpec((), dtype) for name, dtype in _COLUMNS.items()}
        others |= {"actions": file.action, "executed_actions": file.action}
        others = {n: entry for n, entry in others.items() if all(n in e.columns for e in file.episodes)}
        self.roles = {name: [apart_from(file.obs, name)] for name in others}
        self.entries = file.obs | {self.roles[name][0]: entry for name, entry in others.items()}
        self.observed = list(file.obs)

    def files(self, names: Collection[str], count: int) -> Iterable[Path]:
        return filter(None, [self.path, self.file.sidecar])

    def open(self, index: int, names: Collection[str]) -> OpenEpisode:
        file, entry = self.file, self.file.episodes[index]
        final, last = {}, entry.length - 1
        with open_scanned(file) as handle:
            reader = EpisodeReader(handle, file, entry)
            for key in file.obs.keys() & set(names) if file.successor else ():
                dtype = file.obs[key].dtype
                if file.successor == "next_obs":
                    final[key] = reader.rows(f"next_obs/{key}", dtype, last, last + 1)
                else:
                    final[key] = reader.obs_after(key, dtype, last)[None]
            # Another tool's states mean nothing without its own record of the task.
            states = reader.states() if file.layout is Layout.PYRL else None
        about = (entry.instructions, entry.success, entry.seed, entry.reset_options)
        return OpenEpisode(entry.length, self._pieces(entry, names), final, *about, states)

    def _pieces(self, entry: EpisodeEntry, names: Collection[str]) -> Iterator[Columns]:
        with open_scanned(self.file) as handle:
            reader = EpisodeReader(handle, self.file, entry)
            for start, stop in self.spans(entry.length, names):
                piece = {}
                for name in names:
                    column = f"obs/{name}" if name in self.file.obs else name.removeprefix("/")
                    # Minari's infos begin with that of the reset.
                    skip = column == "success" and entry.group != "/" and reader.has_reset_row(column)
                    piece[name] = reader.rows(column, self.entries[name].dtype, start + skip, stop + skip)
                yield piece
