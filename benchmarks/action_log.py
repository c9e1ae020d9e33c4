"""Through custom_imports, makes each simulator process note its resets and actions in $PYRL_ACTION_LOGS."""

import os
import pickle
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from pyrl.sim.env import Env


@cache
def _log() -> BinaryIO:
    return Path(os.environ["PYRL_ACTION_LOGS"], str(os.getpid())).open("wb", buffering=0)


def _reset(env: Env, seed: int, *, _reset: Any = Env.reset, **options: Any) -> Any:
    _log().write(pickle.dumps((id(env), "reset", (seed, options.get("exact", False)))))
    return _reset(env, seed, **options)


def _step(env: Env, action: Any, *, _step: Any = Env.step, **options: Any) -> Any:
    _log().write(pickle.dumps((id(env), "step", action.tobytes())))
    return _step(env, action, **options)


Env.reset, Env.step = _reset, _step  # type: ignore[assignment, method-assign]
