"""A config as text: the file that a run saves, and the differences between two configs."""

import ast
import keyword
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

ABSENT = "(not set)"
SECTION = "(a section)"
# Merging and indenting make a saved config larger than the files that it came from.
MAX_SAVED_BYTES = 4_000_000
_LINE_WIDTH = 80


def config_source(cfg: Mapping[str, Any]) -> str:
    """Python source that loads as `cfg` again."""
    return "".join(f"{name} = {_source(value, 0)}\n" for name, value in cfg.items())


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
    if "\n" not in line and indent + len(line) <= _LINE_WIDTH:
        return line
    body = "".join(f"{' ' * (indent + 4)}{item},\n" for item in items)
    return f"{opening}\n{body}{' ' * indent}{closing}"


def read_saved_config(path: Path) -> dict[str, Any]:
    """Reads what `config_source` wrote, without running it. Raises ValueError for all but plain values."""
    if path.stat().st_size > MAX_SAVED_BYTES:
        raise ValueError(f"it is larger than {MAX_SAVED_BYTES:,} bytes")
    try:
        return dict(map(_assignment, _CallsAsLiterals().visit(ast.parse(path.read_bytes())).body))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"it is not plain Python ({type(error).__name__})") from None


def _assignment(statement: ast.stmt) -> tuple[str, Any]:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            with suppress(ValueError):
                return name, ast.literal_eval(value)
    raise ValueError(f"the statement at line {statement.lineno} holds code, which a report does not run")


class _CallsAsLiterals(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        match self.generic_visit(node):
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=items) if all(i.arg for i in items):
                return ast.Dict([ast.Constant(item.arg) for item in items], [item.value for item in items])
            case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(text))], keywords=[]):
                # NaN stays text: as a number, it would make a config differ from itself.
                return ast.Constant(text if text == "nan" else float(text))
        return node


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
