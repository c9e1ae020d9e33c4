"""Reads the config.py of a run without running it: the inverse of `pyrl.config.text.config_source`."""

import ast
from pathlib import Path
from typing import Any

from pyrl.config.limits import MAX_FILE_BYTES

# Merging and indenting make a saved config larger than the files that it came from.
MAX_BYTES = 4 * MAX_FILE_BYTES


def read_saved_config(path: Path) -> dict[str, Any]:
    """Raises ValueError for anything but plain values."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
    try:
        return dict(map(_assignment, ast.parse(path.read_bytes()).body))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"it is not plain Python ({type(error).__name__})") from None


def _assignment(statement: ast.stmt) -> tuple[str, Any]:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return name, _value(value)
    raise ValueError(f"line {statement.lineno} is code, which a report does not run")


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=entries) if all(e.arg for e in entries):
            return {entry.arg: _value(entry.value) for entry in entries}
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(text))], keywords=[]):
            # NaN stays text: as a number, it would make a config differ from itself.
            return text if text == "nan" else float(text)
        case ast.Dict(keys=keys, values=values) if all(keys):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.List(elts=items):
            return list(map(_value, items))
        case ast.Tuple(elts=items):
            return tuple(map(_value, items))
        case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
            return ast.literal_eval(node)
    raise ValueError(f"line {node.lineno} is code, which a report does not run")
