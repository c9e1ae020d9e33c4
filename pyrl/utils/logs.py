"""The console log and a run's text log."""

import logging
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pyrl.utils.progress import console

T = TypeVar("T")

_STYLES = {logging.WARNING: "bold yellow", logging.ERROR: "bold red"}
_logger = logging.getLogger("pyrl")


class RunLog(logging.Handler):
    """The file gets every level, including what was logged before the run had a folder."""

    def __init__(self, console_level: int, rank: int) -> None:
        super().__init__()
        self.console_level = console_level
        self._rank = rank
        self.path: Path | None = None
        self._held: list[str] = []

    def write_to(self, path: Path) -> None:
        self.path = path
        self._write("")

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if self._rank > 0 and record.levelno < logging.WARNING:
            return
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        text = f"{f'[rank {self._rank}] ' if self._rank else ''}{prefix}{text}"
        if record.levelno >= self.console_level and getattr(record, "console", True):
            console().print(fitted(text), style=_STYLES.get(record.levelno), soft_wrap=True)
        self._write(f"{logging.Formatter().formatTime(record, '%Y-%m-%d %H:%M:%S')} {text}\n")

    def _write(self, line: str) -> None:
        self._held.append(line)
        if self.path is not None:
            lines, self._held = self._held, []
            # A full disk is reported by the writes that matter, and must not hide their message.
            with suppress(OSError), self.path.open("a", encoding="utf-8", errors="replace") as file:
                file.write("".join(lines))


def fitted(text: str) -> str:
    """On a terminal, wrapped between words. Paths, tables and indented commands stay whole."""
    if not console().is_terminal:
        return text
    wrapper = textwrap.TextWrapper(console().width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(line if line.startswith(" ") else wrapper.fill(line) for line in text.split("\n"))


@contextmanager
def logging_to_console(level: int = logging.INFO, rank: int = 0) -> Iterator[RunLog]:
    handler, before = RunLog(level, rank), (_logger.handlers, _logger.level, _logger.propagate)
    _logger.handlers, _logger.propagate = [handler], False
    _logger.setLevel(logging.DEBUG)
    try:
        yield handler
    finally:
        _logger.handlers, _, _logger.propagate = before
        _logger.setLevel(before[1])


@contextmanager
def muted() -> Iterator[None]:
    """For work that repeats what has been done and logged already, as when the launcher checked the run."""
    level = _logger.level
    _logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _logger.setLevel(level)


def build_copies(build: Callable[[], T], count: int) -> list[T]:
    """Only the first of them logs what there is to say of their config."""
    first = build()
    with muted():
        return [first, *(build() for _ in range(count - 1))]
