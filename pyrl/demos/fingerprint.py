"""The hash that tells whether episodes made earlier would come out the same today."""

import ast
import hashlib
import importlib.util
import json
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pyrl.config.schema import Cfg
from pyrl.data.formats.contents import FORMAT_VERSION, stamp
from pyrl.registry import WRAPPERS, entries
from pyrl.sim.make import find_backend
from pyrl.sim.settings import EnvSettings
from pyrl.version import __version__

# Their versions stand for their code.
_LIBRARIES = ("abc", "builtins", "gymnasium", "typing")
_INSTALLED = ("site-packages", "dist-packages")


def fingerprint(env_cfg: Cfg, *more: Any) -> str:
    settings = EnvSettings.from_cfg(env_cfg)
    names = [str(cfg.get("type")) for cfg in settings.wrappers.values()]
    wrappers = [source_of(entries(WRAPPERS)[name]) for name in names if name in entries(WRAPPERS)]
    everything = [__version__, FORMAT_VERSION, env_cfg, *more, wrappers, _task_source(settings.env_name)]
    return _digest(json.dumps(everything, sort_keys=True, default=repr))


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
    return _digest(ast.dump(tree)), list(filter(_is_users, imported))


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


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
