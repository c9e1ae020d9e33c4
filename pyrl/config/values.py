"""Checks a config value against the type annotation of the argument that receives it."""

import math
import numbers
import re
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pyrl.errors import InputError


@dataclass(frozen=True)
class Range:
    """Limits for a number, as in `Annotated[float, Range(at_least=0, at_most=1)]`."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    def holds(self, value: float) -> bool:
        return (
            (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
        )

    def __str__(self) -> str:
        limits = {"at least": self.at_least, "above": self.above, "at most": self.at_most}
        return " and ".join(f"{word} {limit:g}" for word, limit in limits.items() if limit is not None)


Cfg = Mapping[str, Any]
Count = Annotated[int, Range(at_least=0)]
PositiveCount = Annotated[int, Range(at_least=1)]
CountOrAll = Annotated[int, Range(at_least=-1)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]

# YAML reads 2e4 and 3e-4 as text, since its floats need a dot and a signed exponent.
_EXPONENT_FORM = re.compile(r"[+-]?[0-9]{1,20}(\.[0-9]{0,20})?[eE][+-]?[0-9]{1,3}")
_BYTE_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*(?:([KMGT])(I?))?B\s*", re.ASCII | re.I)
_NAMES = {
    int: "a whole number",
    float: "a finite number",
    bool: "True or False",
    str: "text",
    type(None): "None",
}


class _Mismatch(Exception):
    pass


def check_value(value: Any, annotation: Any, where: str) -> Any:
    """Return `value` as the annotated type (2e4 becomes 20000), or raise an InputError."""
    try:
        return _convert(value, annotation)
    except _Mismatch:
        raise InputError(f"{where} is {value!r:.200}, but must be {_describe(annotation)}.") from None


def parse_bytes(value: str | float, where: str) -> int:
    """Read a size such as "2GB" or "512 MiB"; a bare number counts bytes."""
    if not isinstance(value, str):
        return int(check_value(value, PositiveCount, where))
    match = _BYTE_SIZE.fullmatch(value)
    if match:
        power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
        if size > 0:
            return size
    raise InputError(f"{where} is {value!r:.200}, but must be a size such as '2GB' or '512MiB'.")


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _convert(value: Any, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        converted = _convert(value, arguments[0])
        _require(all(limit.holds(converted) for limit in arguments[1:] if isinstance(limit, Range)))
        return converted
    if origin in (Union, types.UnionType):
        return _convert_to_any_of(value, arguments)
    if origin is Literal:
        _require(any(type(value) is type(choice) and value == choice for choice in arguments))
    elif origin in (list, tuple, Sequence):
        return _convert_items(value, origin, arguments)
    elif origin in (dict, Mapping) or annotation is dict:
        _require(isinstance(value, Mapping))
    elif annotation in (int, float):
        return _convert_number(value, annotation)
    elif annotation is bool:
        _require(isinstance(value, int) and value in (0, 1))
        return bool(value)
    elif annotation in _NAMES:
        _require(isinstance(value, annotation))
    return value


def _convert_to_any_of(value: Any, alternatives: tuple[Any, ...]) -> Any:
    # The value's own type goes first, so that 1 stays a number in `bool | float`.
    for alternative in sorted(alternatives, key=lambda kind: kind is bool and type(value) is not bool):
        try:
            return _convert(value, alternative)
        except _Mismatch:
            continue
    raise _Mismatch


def _convert_items(value: Any, origin: Any, arguments: tuple[Any, ...]) -> Any:
    _require(isinstance(value, (list, tuple)))
    if origin is tuple and arguments[-1] is not Ellipsis:
        _require(len(value) == len(arguments))
        return tuple(_convert(item, kind) for item, kind in zip(value, arguments, strict=True))
    items = [_convert(item, arguments[0]) for item in value]
    return tuple(items) if origin is tuple else items


def _convert_number(value: Any, kind: type) -> Any:
    if isinstance(value, str) and _EXPONENT_FORM.fullmatch(value):
        value = float(value)
    _require(isinstance(value, numbers.Real) and not isinstance(value, bool))
    _require(abs(value) < 2**63 if isinstance(value, int) else math.isfinite(value))
    _require(kind is float or (value == int(value) and abs(value) < 2**63))
    return kind(value)


def _require(condition: bool) -> None:
    if not condition:
        raise _Mismatch


def _describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return f"{_describe(arguments[0])}, {arguments[1]}"
    if origin in (Union, types.UnionType):
        return " or ".join(_describe(alternative) for alternative in arguments)
    if origin is Literal:
        return " or ".join(repr(choice) for choice in arguments)
    if origin is tuple and arguments[-1] is not Ellipsis:
        return f"a list of {len(arguments)} items ({_describe(arguments[0])})"
    if origin in (list, tuple, Sequence):
        return f"a list (each {_describe(arguments[0])})"
    if origin in (dict, Mapping) or annotation is dict:
        return "a dict"
    return _NAMES.get(annotation, "a value")
