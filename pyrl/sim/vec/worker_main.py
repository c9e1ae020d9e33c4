"""What runs inside a simulator process."""

import enum
import faulthandler
import logging.handlers
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from pyrl.config.imports import CustomImports
from pyrl.config.schema import Cfg
from pyrl.errors import InputError
from pyrl.utils.processes import STOP_SIGNALS, handling

# The warnings of cameras and replays go to the rank with the next answer, so that a run says each once.
_warnings = logging.handlers.BufferingHandler(capacity=sys.maxsize)


class Outcome(enum.IntEnum):
    RETURNED = 0
    REFUSED = 1
    RAISED = 2


# A scheduler signals every process of a job; the rank ends its simulators once it has saved.
@handling(STOP_SIGNALS, lambda *_: None)
def serve(
    channel: Connection,
    env_cfg: Cfg,
    imports: CustomImports,
    num_envs: int,
    program: Callable[..., Any],
    stack_fd: int,
) -> None:
    faulthandler.enable(stack_fd, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stack_fd, all_threads=False)
    for name in ("pyrl.camera", "pyrl.demos"):
        logging.getLogger(name).addHandler(_warnings)
    envs: list[Any] = []
    running: Any = None

    def start() -> Any:
        nonlocal running
        # Imported here, so that a broken installation is reported like any other failure.
        from pyrl.sim.make import import_user_modules, make_env

        import_user_modules(imports)
        envs.extend(make_env(env_cfg) for _ in range(num_envs))
        specs = [env.spec for env in envs]
        running = program(envs)
        return specs[0]

    try:
        _answer(channel, start, ())
        while True:
            method, arguments = pickle.loads(channel.recv_bytes())
            _answer(channel, getattr(running, method), arguments)
    except (EOFError, ConnectionError):
        for env in envs:
            env.close()
        sys.stdout.flush()
        # Unloading a simulator's libraries is slow, and some crash while they do it.
        os._exit(0)


def _answer(channel: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        value, warnings = function(*arguments), [record.getMessage() for record in _warnings.buffer]
        _warnings.flush()
        reply = pickle.dumps((Outcome.RETURNED.value, value, *warnings), pickle.HIGHEST_PROTOCOL)
    except InputError as error:
        reply = pickle.dumps((Outcome.REFUSED.value, str(error)))
    except Exception:
        reply = pickle.dumps((Outcome.RAISED.value, traceback.format_exc().rstrip()))
    channel.send_bytes(reply)
