"""Threads that end with their block."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

# One that is stuck on a lost host must not keep the process from ending.
_PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def background(work: Callable[..., None], *arguments: Any) -> Iterator[None]:
    """The block must tell `work` to return, and then waits for it.

    Python kills a thread that is still running at exit. If that thread is inside torch, even only to free a
    tensor, the process aborts, and a finished run reports a crash.
    """
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join(_PATIENCE_SECONDS)
