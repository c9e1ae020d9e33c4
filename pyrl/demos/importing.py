"""Imports a data set into a file of pyrl's own, on request or, for training, once into the cache."""

import json
import logging
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from pyrl.data.data_sets.data_set import AGAIN, Selection
from pyrl.data.data_sets.pyrl_writer import write_part
from pyrl.data.data_sets.readers import format_of, open_data_set
from pyrl.data.data_sets.selection import Selected
from pyrl.data.formats.agreement import check_learnable
from pyrl.data.formats.contents import FORMAT_VERSION, EpisodeEntry, summarize
from pyrl.data.formats.writing import create_hdf5, write_header
from pyrl.demos.cache import cache_path, digest
from pyrl.demos.from_minari import readable
from pyrl.demos.parts import Room, Tally, parts_folder
from pyrl.errors import InputError
from pyrl.utils.files import move_into_place
from pyrl.utils.pool import in_processes
from pyrl.utils.progress import progress_bar
from pyrl.version import __version__

logger = logging.getLogger(__name__)

# Less than this is read before further processes have started.
_WORTH_PROCESSES_BYTES = 10**7


def needs_import(path: Path, selection: Selection) -> bool:
    """HDF5 files are streamed as they are, unless entries are to be joined, or endings dropped."""
    new_names = list(selection.keys_map.values())
    ends_nowhere = selection.keys_map.get("dones") in ("success", "truncated")
    return format_of(path) is not None or len(set(new_names)) < len(new_names) or ends_nowhere


def open_source(path: Path, selection: Selection, quietly: bool = False) -> Selected:
    """Anything that pyrl reads."""
    selected = open_data_set(readable(path), selection)
    for note in () if quietly else selected.notes:
        logger.warning("%s %s", path, note)
    return selected


def recipe(selected: Selected) -> str:
    """Changes with the files and with what is read of them. A missing file is refused here."""
    return digest(repr((selected.checked_files[0], FORMAT_VERSION, __version__)))


def cached_import(selected: Selected) -> Path:
    path = selected.path.resolve()
    # An RLDS set's own folder is named by its version.
    return cache_path(
        path.parent.name if path.name.replace(".", "").isdigit() else path.stem, recipe(selected)
    )


def processes_for(selected: Selected, cores: int) -> int:
    has_images = any(len(entry.shape) > 2 for entry in selected.obs.values())
    return cores if selected.checked_files[1] * (10 if has_images else 1) > _WORTH_PROCESSES_BYTES else 1


def import_data_set(selected: Selected, output: Path, num_procs: int) -> Tally:
    check_learnable(selected.describe(), ())
    source, steps = selected.source, 0
    source.check(selected.count)
    largest: list[Any] = []
    with parts_folder(output, recipe(selected)) as folder:
        if done := len(list(folder.glob("[0-9]*.h5"))):
            logger.info("Carrying on with %s: %d episodes are done.", output, done)
        parts = in_processes(partial(write_part, selected, folder), range(selected.count), num_procs)
        room, staged, joined_parts = Room(output, folder, selected.count, done), folder / "joined.h5", []
        with (
            closing(parts),
            create_hdf5(staged, shown_as=output) as joined,
            progress_bar("Importing", selected.count) as bar,
        ):
            for path in parts:
                # While the workers go on, and without uncompressing anything.
                with h5py.File(path, "r") as part:
                    if "episode" in part:
                        joined.copy(part["episode"], f"traj_{len(largest)}")
                        largest.append(json.loads(part.attrs["largest_action"]))
                        steps += int(part.attrs["steps"])
                # Where there is room, the parts stay to the end, so that an interruption loses none.
                joined_parts.append(path)
                if not room.after(path.stat().st_size, copies=2):
                    while joined_parts:
                        joined_parts.pop().unlink()
                bar.advance()
            if not largest:
                raise InputError(f"{selected.path} holds no episode with a step. {AGAIN}")
            origin = f"imported from the {source.layout.value} data set {selected.path.resolve().name}"
            write_header(joined, selected.spec(largest), origin, source.fps)
        move_into_place(staged, output)
    return Tally(len(largest), selected.count - len(largest), steps)


def summarize_data_set(selected: Selected) -> dict[str, Any]:
    """What `pyrl demos inspect` shows. It decodes no image, and only warns of a missing video."""
    source, episodes = selected.source, []
    size = open_data_set(selected.path, replace(selected.selection, obs_keys=())).checked_files[1]
    try:
        size = selected.checked_files[1]
    except InputError as error:
        logger.warning("%s", error)
    with progress_bar("Reading", selected.count) as bar:
        for index in range(selected.count):
            episode = selected.open(index, ["success"])
            success = episode.success
            if "success" in selected.columns:
                success = any([piece["success"].any() for piece in episode.pieces])  # noqa: C419
            if episode.steps:
                episodes.append(
                    EpisodeEntry("", episode.steps, {}, 0, success, instructions=episode.instructions)
                )
            bar.advance()
    if not episodes:
        raise InputError(f"{selected.path} holds no episode with a step. {AGAIN}")
    used = {*source.observed, *(name for names in source.roles.values() for name in names), *selected.obs}
    return summarize(replace(selected.describe(), episodes=tuple(episodes))) | {
        "split": source.split,
        "other_entries": sorted(source.entries.keys() - used),
        "file_bytes": size,
    }
