"""A hook that holds a run still at the step that STALL_AT names, or has its process killed."""

import os
import signal
import time

import pyrl
from pyrl.registry import HOOKS


@HOOKS.register_module()
class Stall(pyrl.Hook):
    def __init__(self, dies: bool = False):
        self.dies = dies

    def before_run(self, run):
        self.folder = run.work_dir
        if self.dies:
            os.kill(os.getpid(), signal.SIGKILL)

    def after_iteration(self, step, metrics):
        if str(step) == os.environ.get("STALL_AT"):
            (self.folder / "stalled").touch()
            time.sleep(600)
