"""Writing files so that a reader finds the whole new file or none of it."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyrl.errors import InputError, RunError

PARTIAL_PREFIX = ".pyrl-partial-"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Give a temporary path to write to; when the block succeeds, sync it and rename it to `path`."""
    # The suffix stays, because ffmpeg and others choose the format from it.
    partial = path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}{path.suffix}")
    try:
        with explain_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            _sync(partial)
            partial.replace(path)
            _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def check_writable(path: Path) -> None:
    try:
        path.exists()
        folder = next(parent for parent in path.absolute().parents if parent.exists())
    except (OSError, StopIteration) as error:
        cause = error.strerror if isinstance(error, OSError) else "it names no file"
        raise InputError(f"{path} cannot be written: {cause}. Choose another path.") from None
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{path} cannot be written, as {folder} is no writable folder. Choose another path.")


@contextmanager
def explain_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"Could not write {path}: the disk is full ({os.strerror(error.errno)}). Earlier files "
            "are intact. Free some space and run the command again; training continues with --auto-resume."
        ) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
