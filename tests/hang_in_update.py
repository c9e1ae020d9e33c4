"""Through custom_imports: once an iteration is logged, rank 1 hangs in a C call that holds the GIL."""

import ctypes

import torch.distributed as dist

from pyrl.agents.common.gradients import GradientStep
from pyrl.engine.trainer import Trainer
from pyrl.launch import ranks


def _hang(_):
    while True:
        ctypes.PyDLL(None).sleep(600)


def _report(*arguments, report=Trainer._report):
    report(*arguments)
    if dist.get_rank() == 1:
        GradientStep.begin = _hang


Trainer._report = _report
# Rank 1 cannot answer, so the launcher would wait all of this time for it.
ranks._SECONDS_TO_SAVE = 9.0
