"""Probes that go well and badly. Child processes import this."""

import ctypes
import os
import time


def surroundings():
    print("A library's chatter must not spoil --json.")
    return {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "DISPLAY")}


def fail():
    raise ImportError("libcudnn.so:\n  not found.")


def crash():
    ctypes.string_at(0)


def hang():
    time.sleep(600)
