"""The one table that shows a sweep: live on a terminal, and as a line for each change anywhere else."""

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from pydantic_core import from_json
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from pyrl.engine.run_dir import RunDir
from pyrl.report.runs import is_number
from pyrl.utils.progress import Status, TimeLeft, console

logger = logging.getLogger(__name__)

State = Literal["running", "failed", "waiting", "done"]

_STYLES = {"running": "bold", "failed": "red", "waiting": "dim", "done": "green"}
_SCORES = {"test/success_rate": "success {:.2f}", "test/mean_reward": "reward {:.4g}"}
_SCORES |= {"env/success_mean": "train {:.2f}", "env/rewards_mean": "train {:.4g}"}


@dataclass
class Entry:
    folder: RunDir
    state: State = "waiting"
    status: Status | None = None
    started: float = 0.0
    # How long it ran in this attempt.
    seconds: float = 0.0
    score: str = ""
    _read_to: int = 0
    _best_key: int = len(_SCORES)

    def read_score(self) -> None:
        """The latest evaluation, or failing that the latest training episodes. Only new lines are read."""
        with suppress(OSError), self.folder.metrics.open("rb") as file:
            # A resumed run cuts the file back.
            file.seek(self._read_to if self._read_to <= self.folder.metrics.stat().st_size else 0)
            for line in (line for line in iter(file.readline, b"") if line.endswith(b"\n")):
                self._read_to = file.tell()
                with suppress(ValueError, AttributeError):
                    row = from_json(line)
                    for rank, (key, form) in enumerate(_SCORES.items()):
                        if rank <= self._best_key and is_number(row.get(key)):
                            self._best_key, self.score = rank, form.format(row[key])


class Board:
    def __init__(self, entries: Sequence[Entry], jobs: int) -> None:
        self._entries, self._jobs = entries, jobs

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not console().is_terminal:
            yield
            return
        with Live(get_renderable=self.drawn, console=console(), refresh_per_second=2):
            yield

    def change(self, entry: Entry, state: State) -> None:
        entry.state, entry.status, now = state, None, time.monotonic()
        entry.started, entry.seconds = (now, 0.0) if state == "running" else (0.0, now - entry.started)
        entry.read_score()
        if not console().is_terminal:
            detail = (
                "" if state == "running" else f" after {TimeLeft(entry.seconds)}, {entry.score or 'no score'}"
            )
            logger.info("%s: %s%s. %s", entry.folder.path.name, state, detail, self.summary())

    def time_left(self) -> TimeLeft | None:
        """A waiting run is taken to last as long as the others do, and to go to the first free slot."""
        running = [entry for entry in self._entries if entry.state == "running"]
        known = {
            id(e): status.time_left.seconds for e in running if (status := e.status) and status.time_left
        }
        now = time.monotonic()
        lengths = [entry.seconds for entry in self._entries if entry.state == "done" and entry.seconds]
        lengths += [now - entry.started + known[id(entry)] for entry in running if id(entry) in known]
        if not lengths:
            return None
        usual = statistics.fmean(lengths)
        free_at = [known.get(id(entry), max(0.0, usual - (now - entry.started))) for entry in running]
        free_at += [0.0] * (self._jobs - len(free_at))
        for _ in range(waiting := sum(entry.state == "waiting" for entry in self._entries)):
            free_at[free_at.index(min(free_at))] += usual
        return TimeLeft(max(free_at), is_rough=bool(waiting) or len(known) < len(running))

    def summary(self) -> str:
        states = [entry.state for entry in self._entries]
        counts = ", ".join(f"{states.count(state)} {state}" for state in _STYLES if state in states)
        left = self.time_left() if {"running", "waiting"} & set(states) else None
        return f"{counts}; ETA {left}" if left else counts

    def drawn(self) -> RenderableType:
        """Where the window is too low for all runs, those at work and those that failed are shown."""
        urgent = sorted(self._entries, key=lambda entry: list(_STYLES).index(entry.state))
        shown = {id(entry) for entry in urgent[: max(1, console().height - 4)]}
        widths = {"Stage": 10, "Done": 4, "Score": 14, "ETA": 9}
        room = max(10, console().width - sum(widths.values()) - 2 * len(widths))
        columns = (Column(name, width=width, no_wrap=True) for name, width in widths.items())
        table = Table(Column("Run", no_wrap=True), *columns, box=None, pad_edge=False)
        for entry in (entry for entry in self._entries if id(entry) in shown):
            name, status = entry.folder.path.name, entry.status
            # The end of a name has the seed.
            name = name if len(name) <= room else f"{name[: room // 2 - 1]}…{name[-(room // 2) :]}"
            stage = status.description.lower() if status else entry.state
            done = f"{status.done / max(1, status.total):4.0%}" if status else ""
            cells = name, stage, done, entry.score, str(status.time_left or "") if status else ""
            table.add_row(*map(Text, cells), style=_STYLES[entry.state])
        return Group(table, Text(self.summary()))
