"""Keeps a page or a chart from replacing a file that pyrl did not draw."""

import os
from pathlib import Path

from pyrl.errors import InputError
from pyrl.files import check_writable

# Near the start of every page and chart.
SIGNATURE = "drawn by pyrl"
_HEAD_BYTES = 2000


def check_output(path: Path, suffix: str, force: bool) -> None:
    check_writable(path)
    if path.suffix != suffix or path.is_dir():
        raise InputError(f"The output is {path}, but must be a file whose name ends in {suffix}.")
    if path.exists() and not force and not _is_ours(path):
        raise InputError(f"{path} exists, and pyrl did not draw it. Choose another name, or add --force.")


def _is_ours(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(_HEAD_BYTES)
