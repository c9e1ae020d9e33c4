"""Child processes that cannot outlive their parent, and that never re-run the user's main script."""

import contextlib
import ctypes
import fcntl
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from pyrl.utils.streams import forgiving_output

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_F_SETSIG = 10
_SECONDS_TO_EXIT = 5.0
# A process group of its own keeps the child from the terminal's Ctrl-C: the parent decides how it ends.
# The parent's import path comes as arguments, since pyrl itself may be found only through it.
_BOOTSTRAP = """
import os, sys
os.setpgid(0, 0)
sys.path[:] = sys.argv[3:]
from pyrl.utils.processes import _serve
_serve()
"""

_handled: list[int] = []
_forking = threading.local()
_fuse: list[int] = []


def memory_file(name: str) -> int:
    """The descriptor of a file in memory, which children can share and which no kill can leave behind."""
    # conda builds Python against so old a C library that it has no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return descriptor


class Child:
    """Runs `main(channel, *arguments)` in a fresh interpreter. Both ends talk through `channel`."""

    def __init__(
        self,
        main: Callable[..., None],
        arguments: Sequence[Any],
        environment: Mapping[str, str | None],
        inherited_fds: Sequence[int] = (),
        quiet: bool = False,
    ) -> None:
        ours, theirs = socket.socketpair()
        variables = {
            name: value for name, value in {**os.environ, **environment}.items() if value is not None
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), str(os.getpid()), *sys.path],
                env=variables,
                stdin=subprocess.DEVNULL,
                # What a simulator, NCCL or a user's module prints must not mix with --json output.
                stdout=subprocess.DEVNULL if quiet or not sys.__stderr__ else sys.__stderr__.fileno(),
                pass_fds=[theirs.fileno(), *inherited_fds],
            )
        self._has_ended = False
        self.pid = self._process.pid
        self.channel = Connection(ours.detach())
        self.send((main, arguments))

    def send(self, message: Any) -> None:
        """A dead child is no error here: the next read from `channel` finds out."""
        with contextlib.suppress(ConnectionError):
            self.channel.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def end(self, patience: float = 0.0) -> int:
        """Give the child `patience` seconds to exit, kill what is left, and return its exit code."""
        if not self._has_ended:
            self._has_ended = True
            self.channel.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
            # The whole group, since a video encoder or a user's env may have children of its own.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.kill()
        return self._process.wait()

    def cause_of_death(self) -> str:
        """End a child whose channel has closed. A kill that is sent from here is not the cause."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_EXIT)
        has_exited, code = not self.is_alive(), self.end()
        return describe_exit(code) if has_exited else "closed its connection, but did not exit"


@contextlib.contextmanager
def first_imports() -> Iterator[None]:
    """Keep the garbage collector off what loads here: with torch, its scans add a second to a command."""
    with contextlib.ExitStack() as undo:
        # A process that has torch already is the user's own, and its objects must stay collectable.
        if "torch" not in sys.modules and gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
            undo.callback(gc.freeze)
        yield


@contextlib.contextmanager
def handling(numbers: Sequence[int], handler: Callable[..., None]) -> Iterator[None]:
    """Handle these signals in this process, but not in its forks: a `multiprocessing.Pool` needs SIGTERM."""
    with contextlib.ExitStack() as undo:
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
            _handled.append(number)
            undo.callback(_handled.remove, number)
        yield


def _hold_signals() -> None:
    # A signal that reached the fork before its handlers are reset would be swallowed.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handled)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_fork() -> None:
    if _handled:
        signal.set_wakeup_fd(-1)
    for number in _handled:
        signal.signal(number, signal.SIG_DFL)
    while _fuse:
        os.close(_fuse.pop())
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_start_fork)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = " (the kernel sends it when memory runs out)" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


def _serve() -> None:
    descriptor, parent = int(sys.argv[1]), int(sys.argv[2])
    del sys.argv[1:]
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)
    _take_group_along()
    channel = Connection(descriptor)
    with forgiving_output(), contextlib.suppress(EOFError, ConnectionError):
        with first_imports():
            main, arguments = channel.recv()
        main(channel, *arguments)


def _take_group_along() -> None:
    """However this process dies, the kernel then kills what it has started, with no parent needed for that.

    Death closes one of these sockets first, and the other tells the process group so, with SIGKILL.
    """
    _fuse.extend(end.detach() for end in socket.socketpair())
    for end in _fuse:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
