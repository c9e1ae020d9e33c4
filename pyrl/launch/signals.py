"""Turns a stop signal into an exception, and ends the process by force if that exception cannot land."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from pyrl.background import background
from pyrl.errors import PyrlError, Stopped

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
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
        for number in STOP_SIGNALS:
            # nohup ignores SIGHUP on purpose.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._undo.callback(
                    signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL
                )
        return self

    def __exit__(self, *_: Any) -> None:
        self._left.set()
        self._undo.close()

    def fail(self, cause: PyrlError) -> None:
        """From any thread: stop as on a signal, but with this error."""
        self._cause = cause
        os.kill(os.getpid(), signal.SIGTERM)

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


def _next_stop(reader: socket.socket, numbers: tuple[int, ...]) -> int | None:
    while received := reader.recv(1):
        if received[0] in numbers:
            return received[0]
    return None
