"""mmengine's classes, imported so that processes may start together on a new machine."""

import pickle
import time

from pyrl.errors import RunError

# mmengine imports yapf, whose first import gives its cache file its name before the bytes are in it.
for _ in range(50):
    try:
        from mmengine.config import ConfigDict
        from mmengine.registry import Registry

        break
    except (EOFError, pickle.UnpicklingError):
        time.sleep(0.1)
else:
    raise RunError("The cache of yapf, which mmengine imports, is damaged. Delete the folder ~/.cache/YAPF.")

__all__ = ["ConfigDict", "Registry"]
