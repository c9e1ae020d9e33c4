"""A config as text: the file that a run saves, and the differences between two configs."""

import keyword
import math
from collections.abc import Mapping
from typing import Any

ABSENT = "(not set)"
SECTION = "(a section)"
_LINE_WIDTH = 100


def config_source(cfg: Mapping[str, Any]) -> str:
    """Python source that loads as `cfg` again."""
    return "".join(f"{name} = {_source(value, 0)}\n" for name, value in cfg.items())


def flatten(cfg: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in cfg.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = list(value) if isinstance(value, tuple) else value
    return flat


def differences(*configs: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The dotted keys on which the configs do not all agree, with each one's value."""
    flats = [flatten(cfg) for cfg in configs]
    keys = dict.fromkeys(key for flat in flats for key in flat)
    rows = {key: [_value_at(flat, key) for flat in flats] for key in keys}
    return {key: values for key, values in rows.items() if any(value != values[0] for value in values)}


def _value_at(flat: Mapping[str, Any], key: str) -> Any:
    if key in flat:
        return flat[key]
    return SECTION if any(other.startswith(f"{key}.") for other in flat) else ABSENT


def _source(value: Any, indent: int) -> str:
    if isinstance(value, Mapping):
        if all(
            isinstance(k, str) and k.isascii() and k.isidentifier() and not keyword.iskeyword(k)
            for k in value
        ):
            return _enclose("dict(", [f"{k}={_source(v, indent + 4)}" for k, v in value.items()], ")", indent)
        pairs = [f"{_source(k, 0)}: {_source(v, indent + 4)}" for k, v in value.items()]
        return _enclose("{", pairs, "}", indent)
    if isinstance(value, (list, tuple)):
        items = [_source(item, indent + 4) for item in value]
        if isinstance(value, list):
            return _enclose("[", items, "]", indent)
        return f"({items[0]},)" if len(items) == 1 else _enclose("(", items, ")", indent)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    # Doubled braces would be substituted when the file is loaded.
    return repr(value).replace("{{", r"{\x7b")


def _enclose(opening: str, items: list[str], closing: str, indent: int) -> str:
    line = f"{opening}{', '.join(items)}{closing}"
    if "\n" not in line and indent + len(line) <= _LINE_WIDTH - 20:
        return line
    body = "".join(f"{' ' * (indent + 4)}{item},\n" for item in items)
    return f"{opening}\n{body}{' ' * indent}{closing}"
