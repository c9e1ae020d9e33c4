"""The arrays that a rank and its simulator processes share, with a row for each env.

They live in an anonymous memory file: it needs no room in /dev/shm, and the kernel frees it when the
last process ends, however that happens.
"""

import itertools
import mmap
import os
from collections.abc import Iterator

import numpy as np

from pyrl.spaces import Array, ArraySpec, EnvSpec

_ALIGNMENT = 64


class Slots:
    def __init__(self, descriptor: int, spec: EnvSpec, num_envs: int) -> None:
        """Every process works out the same layout from the spec."""
        number, flag = ArraySpec((), "float32"), ArraySpec((), "bool")
        fields = [spec.action, number, flag, flag, ArraySpec((), "int64"), ArraySpec((2,), "float64")]
        entries = [*fields, *spec.obs.values(), *spec.obs.values()]
        sizes = [-(-entry.nbytes * num_envs // _ALIGNMENT) * _ALIGNMENT for entry in entries]
        os.ftruncate(descriptor, sum(sizes))
        memory = mmap.mmap(descriptor, sum(sizes))
        arrays: Iterator[Array] = (
            np.ndarray((num_envs, *entry.shape), entry.dtype, memory, offset)
            for entry, offset in zip(entries, itertools.accumulate(sizes, initial=0), strict=False)
        )
        self.actions: Array = next(arrays)
        self.rewards: Array = next(arrays)
        self.terminated: Array = next(arrays)
        self.ended: Array = next(arrays)
        # The seed of the episode under way, for the log if its simulator fails.
        self.seeds: Array = next(arrays)
        # Seconds so far: in all, and in the camera.
        self.seconds: Array = next(arrays)
        # After an episode ends, `obs` begins the next one and `final_obs` holds the last of the old one.
        self.obs: dict[str, Array] = {key: next(arrays) for key in spec.obs}
        self.final_obs: dict[str, Array] = {key: next(arrays) for key in spec.obs}
