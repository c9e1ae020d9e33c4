"""Keeps NaN and infinity from leaving a simulator."""

import math

import numpy as np

from pyrl.spaces import Obs


def require_finite(obs: Obs, reward: float = 0.0) -> None:
    if not math.isfinite(reward):
        raise FloatingPointError(f"The env's reward is {reward}. NaN and infinity cannot be learned from.")
    for key, value in obs.items():
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise FloatingPointError(f"The env's observation {key!r} holds NaN or infinity.")
