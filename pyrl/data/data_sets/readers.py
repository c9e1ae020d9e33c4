"""Tells which format a data set is in, and opens it with that format's reader."""

import os
import zipfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from pyrl.data.data_sets.data_set import Selection
from pyrl.data.data_sets.exported import restored
from pyrl.data.data_sets.hdf5_set import Hdf5Set
from pyrl.data.data_sets.selection import Selected
from pyrl.data.formats.contents import Layout
from pyrl.data.formats.hdf5 import DATA_SET_MARKS
from pyrl.data.formats.scanning import scan, select

# Imported when they are needed, since each process that converts pays for what it loads.
_READERS = {
    Layout.LEROBOT: ("lerobot", "LeRobotSet"),
    Layout.RLDS: ("rlds", "RldsSet"),
    Layout.CALVIN: ("calvin", "CalvinSet"),
    Layout.ZARR: ("zarr_buffer", "ZarrSet"),
}


def format_of(path: Path) -> Layout | None:
    """None for all but the data sets that are imported before they are trained on."""
    if path.suffix == ".zip" and not os.path.isdir(path):  # noqa: PTH112
        with (
            suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile),
            zipfile.ZipFile(path) as zipped,
        ):
            names = {name.rpartition("/")[2] for name in zipped.namelist()}
            return Layout.ZARR if names & {".zgroup", "zarr.json"} else None
        # Its reader says what is wrong with it.
        return Layout.ZARR if path.name.endswith(".zarr.zip") else None
    for layout, marks in DATA_SET_MARKS.items() if os.path.isdir(path) else ():  # noqa: PTH112
        if any(os.path.lexists(path / mark) for mark in marks):
            return layout
    return None


def open_data_set(path: Path, selection: Selection) -> Selected:
    if (layout := format_of(path)) is None:
        # `scan` renames, but does not join entries that are given one name.
        new_names = list(selection.keys_map.values())
        renames = {old: new for old, new in selection.keys_map.items() if new_names.count(new) == 1}
        source = Hdf5Set(select(scan(path, renames), selection.split, selection.episode_steps))
        return Selected(source, selection, applied=renames)
    module, name = _READERS[layout]
    reader = getattr(import_module(f"pyrl.data.data_sets.{module}"), name)
    return Selected(restored(reader(path, selection)), selection)
