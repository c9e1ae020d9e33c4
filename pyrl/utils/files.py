"""Writing files: a reader finds the whole new file or the old one, and nothing of the user's is replaced."""

import errno
import hashlib
import itertools
import json
import logging
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pyrl.errors import InputError, RunError

logger = logging.getLogger(__name__)

PARTIAL_PREFIX = ".pyrl-partial-"
H5 = (".h5", ".hdf5")
# The outputs of the open guards, each with the stamp of what may be replaced there.
_replaceable: dict[Path, list[int] | None] = {}


@contextmanager
def guarded_output(
    output: Path,
    suffixes: Sequence[str],
    *,
    inputs: Iterable[Path | None],
    settings: Any,
    force: bool,
    companion: Path | None = None,
    config: str | None = None,
) -> Iterator[None]:
    """Wrap the work of a command that writes `output`, and perhaps a `companion`, through `atomic_path`.

    An existing file is refused at once, unless an earlier block made it from the same `inputs` and `settings`
    and nothing has touched it since. `force` lifts that, but never lets an input or the `config` be replaced.
    """
    outputs, sources = [output, *filter(None, [companion])], list(filter(None, inputs))
    for path in outputs:
        check_writable(path)
    if output.suffix not in suffixes:
        raise InputError(f"The output is {output}, but must be a file that ends in {' or '.join(suffixes)}.")
    origin = _digest([[_identity(source) for source in sources], settings])
    for path in filter(os.path.lexists, outputs):
        if path.is_dir():
            raise InputError(f"{path} is a folder, where a file is to be written. Choose another name.")
        for source in [*sources, *map(Path, filter(None, [config]))]:
            with suppress(OSError):
                if path.samefile(source):
                    raise InputError(
                        f"Writing {output} would replace the input {source}. Choose another name."
                    )
    for path in filter(os.path.lexists, outputs):
        if not force and (earlier := _origin_of(path)) != origin:
            why = "was made from other inputs or settings" if earlier else "is not pyrl's, or was edited"
            raise InputError(f"{path} exists, and {why}. Choose another name, or add --force to replace it.")
    if not force:
        _replaceable.update({path: stamp(path) if os.path.lexists(path) else None for path in outputs})
    try:
        yield
    finally:
        for path in outputs:
            _replaceable.pop(path, None)
    for path in outputs:
        # Without its receipt, an output merely needs --force the next time.
        with suppress(OSError, RunError):
            write_text(_receipt(path), json.dumps({"recipe": origin, "stamp": stamp(path)}))


def stamp(path: Path) -> list[int]:
    """Changes when the file is edited or replaced, and costs nothing however large that is."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _identity(source: Path) -> Any:
    """What pyrl made is known by its origin, so that a chain of commands can be run twice."""
    real = Path(os.path.realpath(source))
    return (_origin_of(real) or [real, stamp(real)]) if os.path.isfile(real) else real  # noqa: PTH113


def _origin_of(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        receipt = json.loads(_receipt(path).read_bytes())
        if receipt["stamp"] == stamp(path):
            return str(receipt["recipe"])
    return None


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "pyrl")  # noqa: PTH111


def _receipt(path: Path) -> Path:
    """Not beside the output: a picture or a page is to arrive alone, in whichever folder it is asked for."""
    return state_folder() / "outputs" / _digest(path.parent.resolve() / path.name)


def _digest(value: Any) -> str:
    return hashlib.blake2b(
        json.dumps(value, sort_keys=True, default=repr).encode(), digest_size=16
    ).hexdigest()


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
            move_into_place(partial, path)
            _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def move_into_place(new: Path, path: Path) -> None:
    """Rename. Hours may have passed since `guarded_output` looked, so a file that came meanwhile is kept."""
    if path in _replaceable and os.path.lexists(path) and stamp(path) != _replaceable[path]:
        kept = path.rename(unused_name(path, path.suffix))
        logger.warning(
            "Something else wrote %s while this command ran. That file is now %s.", path, kept.name
        )
    new.replace(path)


def unused_name(path: Path, suffix: str = "") -> Path:
    """The first of NAME.1, NAME.2 and so on that is free. The number goes before `suffix`."""
    names = (path.with_name(f"{path.name.removesuffix(suffix)}.{n}{suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def short_path(path: Path) -> str:
    """To show: from the current folder where it lies within, and never such that it looks like a flag."""
    relative = os.path.relpath(path)
    return (
        str(path) if relative.startswith("..") else f"./{relative}" if relative.startswith("-") else relative
    )


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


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
