"""Progress on standard error: a live bar on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

SECONDS_BETWEEN_LINES = 15.0


@cache
def console() -> Console:
    """The one console, so that log lines appear above a live bar. Text is never read as markup."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False)


class Bar:
    def __init__(
        self, description: str, total: int, done: int, display: Progress | None, shown: bool
    ) -> None:
        self._description = description
        self._total = total
        self._done = self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        self._display = display
        self._prints_lines = shown and display is None
        if display is not None:
            self._task = display.add_task(description, total=total, completed=done, note="")

    def advance(self, n: int = 1, note: str = "") -> None:
        self._done += n
        text = "  ".join(part for part in (self.eta(), note) if part)
        if self._display is not None:
            self._display.update(self._task, completed=self._done, note=text)
        elif self._prints_lines and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            console().print(f"{self._description} {self._done:,}/{self._total:,}  {text}", soft_wrap=True)

    def eta(self) -> str:
        gained = self._done - self._done_at_start
        if gained <= 0:
            return ""
        seconds = (time.monotonic() - self._started) * max(0, self._total - self._done) / gained
        return f"ETA {timedelta(seconds=round(seconds))}"


_live: list[Progress] = []


@contextmanager
def progress_bar(
    description: str, total: int, *, done: int = 0, shown: bool = True, lines: bool = True
) -> Iterator[Bar]:
    """A bar opened inside another joins its display. Without `lines`, the caller logs its own."""
    if not (shown and console().is_terminal):
        yield Bar(description, total, done, None, shown and lines)
    elif _live:
        try:
            yield Bar(description, total, done, _live[0], shown)
        finally:
            _live[0].remove_task(_live[0].task_ids[-1])
    else:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(table_column=Column(no_wrap=True)),
            # It takes the room that is left, so on a narrow terminal it is the note that gets cut.
            TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        )
        with Progress(
            *columns, console=console(), transient=True, refresh_per_second=2, expand=True
        ) as display:
            _live.append(display)
            try:
                yield Bar(description, total, done, display, shown)
            finally:
                _live.clear()
