"""Hands a rank's cores to the learner while its simulators wait, and takes them back after."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def learner_threads(cores: int) -> int:
    """OMP_NUM_THREADS caps it, unless torchrun set that by itself."""
    cap = os.environ.get("OMP_NUM_THREADS", "")
    is_torchrun_default = cap == "1" and "TORCHELASTIC_RUN_ID" in os.environ
    return max(1, min(cores, int(cap))) if cap.isdecimal() and not is_torchrun_default else cores


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
