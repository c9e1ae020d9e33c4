"""Users' names and settings as text that any format can hold."""

from typing import Any


def printable(text: str, lines: bool = True) -> str:
    """A file name may hold control characters and undecodable bytes, which XML and UTF-8 cannot."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or (lines and char == "\n") else "\ufffd" for char in text)


def setting_text(value: Any) -> str:
    """Short enough for a cell or a legend. Of a path, the end says most."""
    text = value if isinstance(value, str) else repr(value)
    return text if len(text) <= 60 else f"...{text[-57:]}"
