"""Through custom_imports: once the file $PYRL_CHAOS exists, a process dies half-way through a checkpoint."""

import os
import signal
from pathlib import Path

from pyrl.utils import files


def _sync(path, sync=files._sync):
    trigger = Path(os.environ["PYRL_CHAOS"])
    if path.suffix == ".ckpt" and trigger.exists():
        trigger.unlink()
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    sync(path)


files._sync = _sync
