"""Joins files of one layout into one, or reorders a file, without uncompressing anything."""

import json
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from pyrl.config.schema import format_bytes
from pyrl.data.formats.agreement import (
    MUST_AGREE,
    SHOULD_AGREE,
    differences,
    known_identity,
    warn_of,
    widest_bounds,
)
from pyrl.data.formats.contents import DemoFile, Layout
from pyrl.data.formats.reading import open_scanned
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.sidecar import read_sidecar, sidecar_path
from pyrl.data.formats.writing import create_hdf5, write_header
from pyrl.demos.parts import Tally
from pyrl.errors import InputError, Problems, RunError
from pyrl.spaces import TASK_ARGUMENTS
from pyrl.utils.files import H5, atomic_path, guarded_output

MERGED = "merged from"
_APART = "Training takes several files as they are: list them in buffer_filenames."


def merge(
    output: Path,
    sources: Sequence[Path],
    *,
    force: bool = False,
    shuffle: bool = False,
    seed: int | None = None,
) -> Tally:
    """Episodes are renumbered from traj_0: in the order given, or shuffled."""
    files = _scan_alike(sources)
    first = files[0]
    inputs = [*sources, *(file.sidecar for file in files)]
    companion = sidecar_path(output) if first.layout.is_raw else None
    origin = f"{MERGED} {', '.join(path.name for path in sources)}."
    episodes = [(file, episode) for file in files for episode in file.episodes]
    if shuffle:
        episodes = [episodes[i] for i in np.random.default_rng(seed).permutation(len(episodes))]
    settings = ["merge", shuffle, seed]
    with (
        guarded_output(output, H5, inputs=inputs, settings=settings, force=force, companion=companion),
        ExitStack() as writing,
    ):
        _check_room(output, sources)
        # Entered first, so that it replaces the old one only once the episodes are whole.
        if companion:
            order = [(file.path, episode.group) for file, episode in episodes]
            text = json.dumps(_joined_sidecar(files, order), indent=2)
            writing.enter_context(atomic_path(companion)).write_text(text, encoding="utf-8")
        joined = writing.enter_context(create_hdf5(output))
        write_header(joined, first.spec and widest_bounds(first.spec, files), origin, first.fps)
        by_path = {file.path: file for file in files}
        for path, numbered in groupby(enumerate(episodes), key=lambda item: item[1][0].path):
            with open_scanned(by_path[path]) as source:
                for number, (_, episode) in numbered:
                    joined.copy(source[episode.group], f"traj_{number}")
                    if episode.arguments != first.identity.get(TASK_ARGUMENTS):
                        own = {TASK_ARGUMENTS: episode.arguments}
                        joined[f"traj_{number}"].attrs["identity"] = json.dumps(own)
                if "meta" in source and "meta" not in joined:
                    joined.copy(source["meta"], "meta")
    return Tally(len(episodes), 0, sum(file.steps for file in files))


def _scan_alike(sources: Sequence[Path]) -> list[DemoFile]:
    problems = Problems()
    files = []
    for path in sources:
        with problems.gather():
            files.append(scan(path))
            _check_alike(files[-1], files[0])
    problems.raise_if_any()
    kept = known_identity(files[0])
    warn_of(
        files,
        lambda file: (
            (key, f"has another {key} than {files[0].path}, whose record the output keeps.")
            for key in differences(known_identity(file), kept, SHOULD_AGREE)
        ),
    )
    return files


def _check_alike(file: DemoFile, first: DemoFile) -> None:
    if file.layout in (Layout.ROBOMIMIC, Layout.MINARI) or file.episodes[0].group == "/":
        raise InputError(f"{file.path} has no traj_<i> groups, which merging needs. {_APART}")
    ours, theirs = _traits(file), _traits(first)
    for key in differences(ours, theirs, ours):
        raise InputError(
            f"{file.path} cannot be merged with {first.path}: its {key} is {ours[key]!r:.300}, and the "
            f"other's is {theirs[key]!r:.300}. Convert them with one config first."
        )


def _traits(file: DemoFile) -> dict[str, Any]:
    return {
        "layout": file.layout.value,
        **{key: file.identity.get(key) for key in (*MUST_AGREE, "reward_mode")},
        "env_kwargs": read_sidecar(file.sidecar).env_kwargs if file.sidecar else None,
        "action shape": file.action.shape,
        "observation": {key: entry.shape for key, entry in file.obs.items()},
        "way of keeping next observations": file.successor or "none",
    }


def _check_room(output: Path, sources: Sequence[Path]) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    needed, free = sum(path.stat().st_size for path in sources), shutil.disk_usage(output.parent).free
    if needed > free:
        raise RunError(
            f"{output} will take about {format_bytes(needed)}, but its disk has only "
            f"{format_bytes(free)} free. {_APART}"
        )


def _joined_sidecar(files: Sequence[DemoFile], order: Sequence[tuple[Path, str]]) -> dict[str, Any]:
    sidecars = {file.path: read_sidecar(file.sidecar) for file in files if file.sidecar}
    listed = {
        (path, episode.group): entry
        for path, sidecar in sidecars.items()
        for episode, entry in zip(sidecar.episodes, sidecar.document["episodes"], strict=True)
    }
    episodes = [{**listed[key], "episode_id": number} for number, key in enumerate(order)]
    return {**sidecars[files[0].path].document, "episodes": episodes}
