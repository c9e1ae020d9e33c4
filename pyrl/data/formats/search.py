"""Turns the paths, folders and patterns that a user names into files."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pyrl.config.schema import format_bytes
from pyrl.data.data_sets.readers import format_of
from pyrl.data.formats.contents import is_cached
from pyrl.data.formats.hdf5 import other_format
from pyrl.data.formats.minari import METADATA, main_file
from pyrl.errors import InputError, Problems

logger = logging.getLogger(__name__)

MINARI_PREFIX = "minari:"
_SUFFIXES = (".h5", ".hdf5")
# ManiSkill2 downloads a cabinet's file to v0/rigid_body/TASK/MODEL/LINK/.
_MAX_LEVELS = 7
_MAX_LIST_BYTES = 10**7
_RECORD_SUFFIXES = (".record", ".record_episode")


def find_files(names: str | Sequence[str], where: str) -> list[Path]:
    """The files in the order named, each once. Every name must match something."""
    problems = Problems()
    found: dict[Path, Path] = {}
    for name in [names] if isinstance(names, str) else names:
        with problems.gather():
            for path in _expand(name, where):
                found.setdefault(path.resolve(), path)
    problems.raise_if_any()
    if not found:
        if not names:
            raise InputError(f"{where} is empty. Name a file, a folder or a pattern.")
        raise InputError(
            f"{where} names {names}, where there are only files of pyrl's cache, which are no sources. "
            "Name the files that they were made from, or one of them by its full name."
        )
    if len(found) > 1 and (cached := [path for path in found.values() if is_cached(path)]):
        logger.warning(
            "%s names %s, which pyrl made for its cache. Beside its source, it gives each episode twice.",
            *(where, cached[0]),
        )
    return list(found.values())


def _expand(name: str, where: str) -> list[Path]:
    if not name.strip() or "\0" in name:
        raise InputError(f"{where} holds {name!r}, which is not a path. Name a file, a folder or a pattern.")
    if name.startswith(MINARI_PREFIX):
        return [_minari_file(name.removeprefix(MINARI_PREFIX), where)]
    # os.path, since Path raises on a name that is too long or has an unknown user's ~.
    expanded = os.path.expanduser(name)  # noqa: PTH111
    exists = os.path.exists(expanded)  # noqa: PTH110
    if exists and expanded.endswith(".txt"):
        return [path for line in _listed_in(Path(expanded), where) for path in _expand(line, expanded)]
    matches = [expanded] if exists else _matches(expanded)
    if not matches:
        raise InputError(
            f"{where} names {name}, which does not exist (looked from {Path.cwd()}). Check the path."
        )
    files = []
    for path in sorted(map(Path, matches), key=_natural_order):
        if format_of(path):
            files.append(path)
        elif path.is_dir():
            found = _in_folder(path)
            files += [
                each if each.name == METADATA or format_of(each) else _usable(each, where) for each in found
            ]
        elif exists or path.suffix in _SUFFIXES:
            files.append(_usable(path, where))
    if files:
        # Only its full name makes a source of a cached file.
        return [path for path in files if path == Path(expanded) or not is_cached(path)]
    cause = other_format(Path(matches[0]))
    raise InputError(
        f"{where} names {name}, "
        + (
            f"which {cause}"
            if cause
            else "where there is no .h5 or .hdf5 file, and no data set. Check the path."
        )
    )


def _matches(pattern: str) -> list[str]:
    """A folder that exists is meant as it is written. So are brackets that match nothing as a range."""
    whole = Path(pattern)
    folder = next((parent for parent in whole.parents if os.path.isdir(parent)), Path())  # noqa: PTH112
    rest = str(whole.relative_to(folder))
    for spelling in (rest, rest.replace("[", "[[]")):
        if found := glob.glob(str(Path(glob.escape(str(folder)), spelling)), recursive=True):  # noqa: PTH207
            return found
    return []


def _listed_in(path: Path, where: str) -> list[str]:
    """A text file names a file, a folder or a pattern on each line."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_LIST_BYTES:
            raise ValueError(f"it must be a regular file of at most {format_bytes(_MAX_LIST_BYTES)}")
        names = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        if not names or any(name.endswith(".txt") for name in names):
            raise ValueError("it is empty" if not names else "it names another list")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{where} names the list {path}, but {error}. Write one .h5 path a line, in UTF-8."
        ) from None
    return names


def _in_folder(folder: Path) -> list[Path]:
    """Like ManiSkill2-Learn, look in the folder and one level down. If they hold nothing, look deeper."""
    if (data_set := main_file(folder)) and data_set.name == METADATA:
        return [data_set]
    files: list[Path] = []
    # Other tools' data sets count only where there is no HDF5 file, which may well be the import of one.
    sets: list[Path] = []
    folders, seen = [folder], {folder.resolve()}
    for level in range(1, _MAX_LEVELS + 1):
        entries = [path for each in folders for path in each.glob("[!.]*")]
        files += [path for path in entries if path.suffix in _SUFFIXES and not os.path.isdir(path)]  # noqa: PTH112
        sets += (found := [path for path in entries if format_of(path)])
        if level == 2 and not all(map(is_cached, files)):
            break
        # A link may lead back up.
        below = {p.resolve(): p for p in sorted(set(entries) - set(found)) if os.path.isdir(p)}  # noqa: PTH112
        folders = [path for real, path in below.items() if real not in seen]
        seen |= below.keys()
    return sorted(files if not all(map(is_cached, files)) else sets or files, key=_natural_order)


def _usable(path: Path, where: str) -> Path:
    if path.suffix in _RECORD_SUFFIXES:
        raise InputError(f"{where} names {path}, but pyrl does not read record files. Name the .h5 files.")
    if path.suffix not in _SUFFIXES and (cause := other_format(path)):
        raise InputError(f"{where} names {path}, which {cause}")
    if path.suffix == ".json":
        steps = path.with_suffix(".h5")
        remedy = f"Name {steps}" if steps.exists() else f"They belong in {steps}, which is missing: fetch it"
        raise InputError(f"{where} names {path}, which holds no steps. {remedy}.")
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{where} names {path}, a link to {path.readlink()}, which is missing. "
            "Fetch that, or remove the link."
        )
    if not path.is_file():
        raise InputError(f"{where} names {path}, which is not a regular file. Name an .h5 file.")
    return path


def _minari_file(dataset_id: str, where: str) -> Path:
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")
    path = main_file(root / dataset_id)
    if path is None:
        raise InputError(
            f"{where} names the Minari data set {dataset_id}, which does not exist in {root}. Fetch it with "
            f"`minari download {dataset_id}`, or set MINARI_DATASETS_PATH to the folder that holds it."
        )
    return path


def _natural_order(path: Path) -> list[tuple[int, str]]:
    parts = re.split(r"([0-9]{1,18})", str(path))
    return [(int(part) if index % 2 else -1, part) for index, part in enumerate(parts)]
