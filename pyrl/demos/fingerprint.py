"""The hash that tells whether episodes made earlier would come out the same today."""

import hashlib
import inspect
import json
from typing import Any

from pyrl.config.values import Cfg
from pyrl.data.demo_files.contents import FORMAT_VERSION
from pyrl.registry import WRAPPERS, entries
from pyrl.sim.settings import EnvSettings
from pyrl.version import __version__

_LIBRARIES = ("abc", "builtins", "gymnasium", "typing")


def fingerprint(env_cfg: Cfg, *more: Any) -> str:
    settings = [__version__, FORMAT_VERSION, env_cfg, *more, *_wrapper_sources(env_cfg)]
    text = json.dumps(settings, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def source_of(factory: Any) -> list[str]:
    """The code of a class and its ancestors, so that an edit to it makes the episodes afresh."""
    sources = []
    for part in getattr(factory, "__mro__", [factory]):
        if part.__module__.partition(".")[0] not in _LIBRARIES:
            try:
                sources.append(inspect.getsource(part))
            except (OSError, TypeError):
                sources.append(part.__qualname__)
    return sources


def _wrapper_sources(env_cfg: Cfg) -> list[list[str]]:
    names = [str(cfg.get("type")) for cfg in EnvSettings.from_cfg(env_cfg).wrappers.values()]
    return [source_of(entries(WRAPPERS)[name]) for name in names if name in entries(WRAPPERS)]
