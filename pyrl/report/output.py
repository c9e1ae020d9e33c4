"""Keeps a page or a chart from replacing a file that pyrl did not draw."""

import os
from pathlib import Path

from pyrl.errors import InputError

# Near the start of every page and chart.
SIGNATURE = "drawn by pyrl"
_HEAD_BYTES = 2000


def check_output(path: Path, suffix: str, force: bool) -> None:
    check_writable(path)
    if path.suffix != suffix or path.is_dir():
        raise InputError(f"The output is {path}, but must be a file whose name ends in {suffix}.")
    if path.exists() and not force and not _is_ours(path):
        raise InputError(f"{path} exists, and pyrl did not draw it. Choose another name, or add --force.")


def check_writable(path: Path) -> None:
    try:
        path.exists()
        folder = next(parent for parent in path.absolute().parents if parent.exists())
    except (OSError, StopIteration) as error:
        cause = error.strerror if isinstance(error, OSError) else "it names no file"
        raise InputError(f"{path} cannot be written: {cause}. Choose another path.") from None
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{path} cannot be written, as {folder} is no writable folder. Choose another path.")


def _is_ours(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(_HEAD_BYTES)
