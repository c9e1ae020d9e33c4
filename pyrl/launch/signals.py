"""Turns a stop signal into an exception, exits by force if that cannot land, and passes Ctrl-Z on."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import psutil

from pyrl.errors import PyrlError, Stopped
from pyrl.utils.background import background
from pyrl.utils.processes import STOP_SIGNALS, handling

logger = logging.getLogger(__name__)

# Python runs a handler only between bytecodes, and a collective with a dead peer may never return to them.
_SECONDS_BEFORE_RESCUE = 5.0
_SECONDS_BEFORE_EXIT = 20.0


class StopGuard:
    """Within the block, the first stop signal raises `Stopped`, and a second Ctrl-C exits at once."""

    def __init__(self) -> None:
        # Saves what can be saved from another thread.
        self.rescue: Callable[[], None] = lambda: None
        self._cause: PyrlError | None = None
        self._has_raised = False
        self._left = threading.Event()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "StopGuard":
        if threading.current_thread() is not threading.main_thread():
            return self
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        self._undo.enter_context(background(self._watch, reader))
        self._undo.callback(writer.close)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        # nohup ignores SIGHUP on purpose.
        stops = [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        self._undo.enter_context(handling(stops, self._handle))
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            self._undo.enter_context(handling([signal.SIGTSTP], _suspend))
        return self

    def __exit__(self, *_: Any) -> None:
        self._left.set()
        self._undo.close()

    def fail(self, cause: PyrlError) -> None:
        """From any thread: stop as on a signal, but with this error."""
        self._cause = cause
        if signal.getsignal(signal.SIGTERM) == self._handle:
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            # A run outside the main thread cannot be interrupted, and its program is not ours to end.
            logger.error("%s", cause)

    def hold(self) -> None:
        """The run is already ending, so a signal must not interrupt its saving."""
        self._has_raised = True

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self._has_raised:
            self._has_raised = True
            raise self._cause or Stopped(number)

    def _watch(self, reader: socket.socket) -> None:
        with reader, contextlib.ExitStack() as threads:
            first = _next_stop(reader, STOP_SIGNALS)
            if first is None:
                return
            cause = self._cause or Stopped(first)
            threads.enter_context(background(self._force, cause))
            if _next_stop(reader, (signal.SIGINT,)) is not None:
                os._exit(128 + signal.SIGINT)

    def _force(self, cause: PyrlError | Stopped) -> None:
        if self._left.wait(_SECONDS_BEFORE_RESCUE):
            return
        with contextlib.suppress(PyrlError):
            self.rescue()
        if not self._left.wait(_SECONDS_BEFORE_EXIT):
            logger.error("%s", cause)
            os._exit(cause.exit_status)


def _suspend(number: int, _: FrameType | None) -> None:
    """Children have process groups of their own, which the terminal's Ctrl-Z does not reach."""
    family = psutil.Process().children(recursive=True)

    def tell_family(news: int) -> None:
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.send_signal(news)

    try:
        tell_family(signal.SIGSTOP)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    finally:
        tell_family(signal.SIGCONT)
        signal.signal(number, _suspend)


def _next_stop(reader: socket.socket, numbers: tuple[int, ...]) -> int | None:
    while received := reader.recv(1):
        if received[0] in numbers:
            return received[0]
    return None
