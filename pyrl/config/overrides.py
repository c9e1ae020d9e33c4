"""`--cfg-options KEY=VALUE`: parsed as data, never evaluated, and merged into a config.

`ast.literal_eval` cannot read these values, since text needs no quotes, as in `[a.h5, 512 + agent_shape]`.
"""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pyrl.errors import InputError

MAX_NESTING = 32
MAX_OVERRIDE_LENGTH = 100_000

_WORDS = {"true": True, "false": False, "none": None, "null": None}
# Numbers as Python spells them. A leading zero, as in 007, leaves text.
_DIGITS = r"[0-9](?:_?[0-9]){0,400}"
_INTEGER = re.compile(r"[+-]?(0|[1-9](_?[0-9]){0,30})")
_FLOAT = re.compile(rf"[+-]?({_DIGITS}\.({_DIGITS})?|\.{_DIGITS}|{_DIGITS}(?=[eE]))([eE][+-]?{_DIGITS})?")
_ENCLOSED = re.compile(r"(dict|int|float)?([(\[{])(.*)([)\]}])", re.DOTALL)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def parse_overrides(options: Sequence[str]) -> list[tuple[str, Any]]:
    parsed = []
    for option in _rejoined(options):
        key, equals, text = option.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(
                f"--cfg-options {option!r:.200} is not of the form KEY=VALUE, as in train_cfg.n_steps=2e4. "
                "Put no space around the '=', and quote a value that has spaces."
            )
        if len(option) > MAX_OVERRIDE_LENGTH or key.count(".") >= MAX_NESTING:
            raise InputError(
                f"--cfg-options {key:.200} is over the limit of {MAX_OVERRIDE_LENGTH:,} characters and "
                f"{MAX_NESTING} levels. Shorten it."
            )
        parsed.append((key.strip(), parse_value(text, key)))
    return parsed


def _rejoined(options: Sequence[str]) -> list[str]:
    """The shell cuts an unquoted `key=[a, b]` at its spaces."""
    joined: list[str] = []
    for option in options:
        last = joined[-1] if joined and len(joined[-1]) <= MAX_OVERRIDE_LENGTH else ""
        if "=" not in option and last.count("[") > last.count("]"):
            joined[-1] += f" {option}"
        else:
            joined.append(option)
    return joined


def _names_files(text: str) -> bool:
    # Unlike pathlib's, these take any text: an unknown user, or an absolute pattern.
    path = os.path.expanduser(text)  # noqa: PTH111
    return os.path.lexists(path) or ("*" in path and any(glob.iglob(path)))  # noqa: PTH207


def parse_value(text: str, key: str, depth: int = 0) -> Any:
    """Numbers, True/False/None, lists, tuples and dicts; anything else stays the text that it is."""
    if depth > MAX_NESTING:
        raise InputError(f"--cfg-options {key} is nested more than {MAX_NESTING} levels deep. Flatten it.")
    text = text.strip()
    parts = split_values(text)
    if parts is None or (any(mark in text for mark in ",([{") and _names_files(text)):
        return text
    if len(parts) > 1:
        return [parse_value(part, key, depth + 1) for part in parts if part.strip()]
    if len(text) > 1 and text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1:
        return text[1:-1]
    enclosed = _ENCLOSED.fullmatch(text)
    if enclosed and (inner := split_values(enclosed[3])) is not None:
        items = [item for item in inner if item.strip()]
        return _parse_enclosed(text, (enclosed[1] or "") + enclosed[2], items, key, depth + 1)
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)


def _parse_enclosed(text: str, opening: str, items: list[str], key: str, depth: int) -> Any:
    if opening in ("dict(", "{"):
        pairs = [item.partition("=" if opening == "dict(" else ":") for item in items]
        if not all(separator for _, separator, _ in pairs):
            return text
        return {name.strip().strip("'\""): parse_value(value, key, depth) for name, _, value in pairs}
    values = [parse_value(item, key, depth) for item in items]
    if opening in ("[", "("):
        return values if opening == "[" else tuple(values)
    if opening in ("int(", "float(") and len(values) == 1:
        number = values[0]
        if isinstance(number, (int, float)) and abs(number) < 2**63:
            return int(number) if opening == "int(" else float(number)
    return text


def split_values(text: str) -> list[str] | None:
    """Split at commas outside brackets and quotes; None if they do not pair up."""
    parts, start, quote = [], 0, ""
    expected: list[str] = []
    for index, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and not text[index - 1 : index].isalnum():
            quote = character
        elif character in _CLOSERS:
            expected.append(_CLOSERS[character])
        elif character in _CLOSERS.values():
            if not expected or expected.pop() != character:
                return None
        elif character == "," and not expected:
            parts.append(text[start:index])
            start = index + 1
    return None if quote or expected else [*parts, text[start:]]


def apply_override(cfg: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A number indexes a list, and a dict is merged as a child config's would be."""
    cfg.update(_assign(cfg, key.split("."), value, key))


def _assign(section: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return merge(section, value)
    head, rest = path[0], path[1:]
    if isinstance(section, (list, tuple)):
        if not (_INTEGER.fullmatch(head) and -len(section) <= int(head) < len(section)):
            raise InputError(f"--cfg-options {key}: {head!r} must index a list of {len(section)} items.")
        items = list(section)
        items[int(head)] = _assign(items[int(head)], rest, value, key)
        return type(section)(items)
    if section is not None and not isinstance(section, Mapping):
        raise InputError(f"--cfg-options {key}: {section!r:.200} has no key {head!r}. Set the value itself.")
    section = section or {}
    return {**section, head: _assign(section.get(head), rest, value, key)}


def merge(old: Any, new: Any) -> Any:
    """Dicts merge key by key, unless the new one has `_delete_=True`. Any other value replaces the old."""
    if not isinstance(new, Mapping):
        return new
    kept = old if isinstance(old, Mapping) and not new.get("_delete_") else {}
    return {**kept, **{key: merge(kept.get(key), value) for key, value in new.items() if key != "_delete_"}}
