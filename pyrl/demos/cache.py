"""The cache of recorded and converted demonstrations.

A file is made once, however many ranks and runs want it. Its name holds a hash of all that decides its
episodes, the code included.
"""

import ast
import hashlib
import importlib.util
import json
import logging
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pyrl.config.schema import Cfg
from pyrl.data.formats.contents import CACHED_SUFFIX, FORMAT_VERSION, lock_path, stamp
from pyrl.data.formats.scanning import scan
from pyrl.errors import InputError
from pyrl.registry import WRAPPERS, entries
from pyrl.sim.make import find_backend
from pyrl.sim.settings import EnvSettings
from pyrl.version import __version__

logger = logging.getLogger(__name__)
# Their versions stand for their code.
_LIBRARIES = ("abc", "builtins", "gymnasium", "typing")
_INSTALLED = ("site-packages", "dist-packages")


def cache_path(label: str, hashed: str) -> Path:
    folder = Path(os.environ.get("PYRL_DEMO_DIR") or "demos").expanduser()
    name = re.sub(r"[^\w.-]+", "_", label)[:100]
    return folder.absolute() / f"{name}-{hashed}{CACHED_SUFFIX}"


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


def fingerprint(env_cfg: Cfg, *more: Any) -> str:
    settings = EnvSettings.from_cfg(env_cfg)
    names = [str(cfg.get("type")) for cfg in settings.wrappers.values()]
    wrappers = [source_of(entries(WRAPPERS)[name]) for name in names if name in entries(WRAPPERS)]
    everything = [__version__, FORMAT_VERSION, env_cfg, *more, wrappers, _task_source(settings.env_name)]
    return digest(json.dumps(everything, sort_keys=True, default=repr))


def source_of(factory: Any) -> list[str]:
    """Hashes of the code behind a class or function, so that an edit to it makes the episodes afresh.

    Whole modules count, since a constant or a helper beside the class changes what it does.
    """
    factory = getattr(factory, "func", factory)
    parts = [
        part
        for part in getattr(factory, "__mro__", [factory])
        if part.__module__.partition(".")[0] not in _LIBRARIES
    ]
    files = (getattr(sys.modules.get(part.__module__), "__file__", None) for part in parts)
    return [getattr(part, "__qualname__", "") for part in parts] + _hashes(map(Path, filter(None, files)))


def _task_source(name: str) -> list[Any]:
    """Without importing a simulator: a user's own task has been registered by `custom_imports`."""
    sources: list[Any] = []
    for part in find_backend(name).task_code(name):
        if isinstance(part, str):
            sources += _hashes(_files_of(part.partition(":")[0]))
        else:
            sources += [part] if isinstance(part, dict) else source_of(part)
    return sources


def _hashes(files: Iterable[Path]) -> list[str]:
    """Of these modules, and of all the user's own that they import."""
    found: dict[Path, str] = {}
    waiting = list(files)
    while waiting:
        if (path := waiting.pop()) not in found:
            found[path], imported = _read_module(path, stamp(path))
            waiting += imported
    return sorted(found.values())


@cache
def _read_module(path: Path, _stamp: object) -> tuple[str, list[Path]]:
    """A hash that comments and layout leave alone, and the user's modules that this one imports."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return "", []
    imported: list[Path] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported += (file for alias in node.names for file in _files_of(alias.name))
        elif isinstance(node, ast.ImportFrom):
            for name in (".".join(filter(None, [node.module, alias.name])) for alias in node.names):
                imported += _files_in(path.parents[node.level - 1], name) if node.level else _files_of(name)
    return digest(ast.dump(tree)), list(filter(_is_users, imported))


def _files_of(module: str) -> Iterator[Path]:
    """The module's file and those of its packages, found without importing any."""
    top, _, rest = module.partition(".")
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            if spec.origin and spec.has_location:
                yield Path(spec.origin)
            for folder in spec.submodule_search_locations or ():
                yield from _files_in(Path(folder), rest)


def _files_in(folder: Path, module: str) -> Iterator[Path]:
    for part in filter(None, module.split(".")):
        yield from filter(Path.is_file, [folder / "__init__.py", folder / f"{part}.py"])
        folder /= part
    yield from filter(Path.is_file, [folder / "__init__.py"])


def _is_users(path: Path) -> bool:
    homes = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))
    return not any(part in _INSTALLED for part in path.parts) and not any(map(path.is_relative_to, homes))


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
