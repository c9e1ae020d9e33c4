"""Keeps a command from writing over anything that it could not make again."""

from collections.abc import Iterable
from pathlib import Path

from pyrl.data.demo_files.hdf5 import open_hdf5
from pyrl.errors import InputError
from pyrl.files import check_writable


def check_output(
    output: Path, inputs: Iterable[Path | None], *, origin: str, force: bool, companion: Path | None = None
) -> None:
    """A file whose own origin begins with `origin` came from the same command, and is replaced unasked."""
    if output.suffix not in (".h5", ".hdf5") or output.is_dir():
        raise InputError(f"The output is {output}, but must be a file whose name ends in .h5.")
    existing = [path for path in (output, companion) if path is not None and path.exists()]
    for source in filter(None, inputs):
        if any(path.samefile(source) for path in existing):
            raise InputError(f"Writing {output} would replace the input {source}. Choose another name.")
    if existing and not force and not _origin_of(output).startswith(origin):
        raise InputError(
            f"{existing[0]} exists, and this command did not make it. Choose another name, or add --force."
        )
    check_writable(output)


def _origin_of(path: Path) -> str:
    try:
        with open_hdf5(path) as file:
            return str(file.attrs.get("origin", ""))
    except InputError:
        return ""
