"""Recorded and converted demonstrations, made once however many ranks and runs want them."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from pyrl.data.formats.contents import CACHED_SUFFIX, lock_path
from pyrl.data.formats.scanning import scan
from pyrl.errors import InputError

logger = logging.getLogger(__name__)


def cache_path(label: str, fingerprint: str) -> Path:
    folder = Path(os.environ.get("PYRL_DEMO_DIR") or "demos").expanduser()
    name = re.sub(r"[^\w.-]+", "_", label)[:100]
    return folder.absolute() / f"{name}-{fingerprint}{CACHED_SUFFIX}"


def is_made(path: Path) -> bool:
    """Whether the file is there and whole, with its .json if it needs one."""
    try:
        return bool(scan(path))
    except InputError:
        return False


def make_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Call `make(path)` unless the file is whole, or another process makes it meanwhile."""
    if is_made(path):
        logger.info("Using the cached demonstrations %s.", path)
        return path
    lock = FileLock(lock_path(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another process, which is making %s.", path)
        lock.acquire()
    except OSError as error:
        raise InputError(
            f"Demonstrations cannot be cached in {path.parent}: {error.strerror}. "
            "Set PYRL_DEMO_DIR to a folder that you can write to."
        ) from error
    try:
        if not is_made(path):
            if path.exists():
                logger.warning("The cached %s is damaged or incomplete, so it is made again.", path)
            make(path)
    finally:
        lock.release()
    return path
