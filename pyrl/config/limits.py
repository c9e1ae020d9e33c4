"""How large a config may be, and its reduction to plain data within those limits."""

import itertools
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from pyrl.errors import InputError

MAX_FILE_BYTES = 1_000_000
MAX_FILES = 64
MAX_NESTING = 32
MAX_VALUES = 100_000
MAX_OVERRIDE_LENGTH = 100_000


def to_plain(value: Any, where: str) -> Any:
    """A copy made of dicts, lists, tuples, numbers and text, which can be saved and sent anywhere."""
    # Counted while copying, since a small YAML file can repeat one anchor billions of times.
    counter = itertools.count(1)

    def copy(item: Any, path: str, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise InputError(f"{where} is nested more than {MAX_NESTING} levels deep. Flatten it.")
        if next(counter) > MAX_VALUES:
            raise InputError(f"{where} holds more than {MAX_VALUES:,} values. Move data out of the config.")
        if isinstance(item, (np.ndarray, np.generic)):
            item = item.tolist()
        if isinstance(item, Mapping):
            if odd := [key for key in item if not isinstance(key, (str, int)) or isinstance(key, bool)]:
                raise InputError(f"{where}: the key {f'{path}.{odd[0]}'[1:]:.200} is not text. Quote it.")
            return {key: copy(entry, f"{path}.{key}", depth + 1) for key, entry in item.items()}
        if isinstance(item, (list, tuple, range)):
            entries = [copy(entry, f"{path}.{index}", depth + 1) for index, entry in enumerate(item)]
            return tuple(entries) if isinstance(item, tuple) else entries
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if item is None or isinstance(item, (str, numbers.Real)):
            return item
        raise InputError(
            f"{where}: {path[1:]} is a {type(item).__name__}, but a config holds only numbers, text, lists "
            "and dicts. Quote text; register a class through custom_imports and give its name."
        )

    return copy(value, "", 0)
