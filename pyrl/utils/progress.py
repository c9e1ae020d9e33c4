"""Progress on standard error: live bars on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

SECONDS_BETWEEN_LINES = 15.0


@cache
def console() -> Console:
    """The one console, so that log lines appear above a live bar. Text is never read as markup."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False)


class TimeLeft(NamedTuple):
    seconds: float
    # Some stage that lies ahead has not been timed yet.
    is_rough: bool = False

    def __str__(self) -> str:
        return f"{'~' * self.is_rough}{timedelta(seconds=round(min(self.seconds, 1e9)))}"


class Status(NamedTuple):
    description: str
    done: int
    total: int
    time_left: TimeLeft | None


class Bar:
    def __init__(self, description: str, total: int, done: int, prints_lines: bool) -> None:
        self.description, self.total, self.note = description, total, ""
        # Asked whenever the bar is drawn: how much is done beyond the last `advance`, and what is going on.
        self.under_way: Callable[[], tuple[int, str]] = lambda: (0, "")
        self._done = self._done_at_start = done
        self._started = self._advanced = self._last_line = time.monotonic()
        self._prints_lines = prints_lines

    def advance(self, n: int = 1, note: str = "") -> None:
        self._done, self.note, self._advanced = self._done + n, note, time.monotonic()
        if self._prints_lines and self._advanced - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = self._advanced
            console().print(self.line(), soft_wrap=True)

    @property
    def done(self) -> int:
        return min(self.total, self._done + self.under_way()[0])

    def seconds_left(self) -> float | None:
        """Of this bar's own work, at its pace so far."""
        if (gained := self._done - self._done_at_start) <= 0:
            return None
        at_last_advance = (self._advanced - self._started) * max(0, self.total - self._done) / gained
        return max(0.0, at_last_advance - (time.monotonic() - self._advanced))

    def time_left(self) -> TimeLeft | None:
        """Of the whole run, where there is a forecast of it."""
        for forecast in _forecasts[-1:]:
            return forecast()
        return None if (seconds := self.seconds_left()) is None else TimeLeft(seconds)

    def eta(self) -> str:
        return f"ETA {left}" if (left := self.time_left()) else ""

    def line(self) -> str:
        parts = (
            f"{self.description} {self.done:,}/{self.total:,}",
            self.under_way()[1],
            self.eta(),
            self.note,
        )
        return "  ".join(filter(None, parts))


_open: list[Bar] = []
_forecasts: list[Callable[[], TimeLeft | None]] = []


def innermost_bar() -> Bar | None:
    """Safe to call from any thread."""
    return next(iter(_open[-1:]), None)


def status() -> Status | None:
    bar = innermost_bar()
    return None if bar is None else Status(bar.description, bar.done, bar.total, bar.time_left())


@contextmanager
def forecasting(time_left: Callable[[], TimeLeft | None]) -> Iterator[None]:
    """Within the block, every bar's ETA is this, and not the end of its own stage."""
    _forecasts.append(time_left)
    try:
        yield
    finally:
        _forecasts.remove(time_left)


@contextmanager
def progress_bar(
    description: str, total: int, *, done: int = 0, shown: bool = True, lines: bool = True
) -> Iterator[Bar]:
    """A bar opened inside another joins its display. Without `lines`, the caller logs its own."""
    is_live = console().is_terminal
    bar = Bar(description, total, done, shown and lines and not is_live)
    with ExitStack() as undo:
        if shown:
            _open.append(bar)
            undo.callback(_open.remove, bar)
        if shown and is_live and len(_open) == 1:
            live = Live(get_renderable=_drawn, console=console(), transient=True, refresh_per_second=2)
            undo.enter_context(live)
        yield bar


def _drawn() -> RenderableType:
    """Each bar has a line that gives way in its middle, and its note is on a line of its own."""
    lines: list[RenderableType] = []
    for index, bar in enumerate(list(_open)):
        # One forecast holds for all the bars.
        ending = (f"{bar.done}/{bar.total}", bar.under_way()[1], "" if index and _forecasts else bar.eta())
        columns = Column(no_wrap=True, max_width=32), Column(ratio=1), Column(no_wrap=True)
        grid = Table.grid(*columns, padding=(0, 1), expand=True)
        grid.width = min(console().width, 100)
        grid.add_row(
            Text(bar.description), ProgressBar(bar.total, bar.done), Text("  ".join(filter(None, ending)))
        )
        lines += [grid, Text(f"  {bar.note}", no_wrap=True, overflow="ellipsis")] if bar.note else [grid]
    return Group(*lines)
