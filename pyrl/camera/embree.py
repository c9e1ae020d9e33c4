"""Embree's C interface, from the library that embreex ships.

embreex casts whole arrays of rays from Python. Called from compiled code instead, Embree can be told how far
each ray need go, and a ray can be restarted at once.
"""

import ctypes
import weakref
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any, NoReturn

import llvmlite.binding
import numpy as np
from embreex import rtcore_scene
from numba import types

from pyrl.spaces import Array

# A symbol is also looked up in what a library links to.
_library = ctypes.CDLL(rtcore_scene.__file__)

# From embree4/rtcore_*.h.
_ROBUST, _TRIANGLES = 4, 0
_INDEX_BUFFER, _UINT3 = 0, 0x5003
_VERTEX_BUFFER, _FLOAT3 = 1, 0x9003
# Where an RTCRayHit keeps each field, in words of 4 bytes, and a size that holds it.
ORIGIN, NEAR, DIRECTION, FAR, MASK, NORMAL, U, V, TRIANGLE, GEOMETRY = 0, 3, 4, 8, 9, 12, 15, 16, 17, 18
RAY_WORDS = 32

# For compiled code: intersect(scene, the address of an RTCRayHit, 0). By name, so that numba can cache it.
intersect: Any = types.ExternalFunction("rtcIntersect1", types.void(types.uintp, types.uintp, types.uintp))
llvmlite.binding.add_symbol("rtcIntersect1", ctypes.cast(_library.rtcIntersect1, c_void_p).value)


class TriangleScene:
    """Triangles (N, 3, 3), ready for `intersect`."""

    def __init__(self, triangles: Array) -> None:
        self.handle: int = _call("rtcNewScene", _device())
        scene, geometry = (
            c_void_p(self.handle),
            c_void_p(_call("rtcNewGeometry", _device(), c_int(_TRIANGLES))),
        )
        weakref.finalize(self, _call, "rtcReleaseScene", scene).atexit = False
        _call("rtcSetSceneFlags", scene, c_int(_ROBUST))
        vertices = np.ascontiguousarray(triangles, np.float32).reshape(-1, 3)
        faces = np.arange(len(vertices), dtype=np.uint32).reshape(-1, 3)
        for kind, layout, rows in ((_VERTEX_BUFFER, _FLOAT3, vertices), (_INDEX_BUFFER, _UINT3, faces)):
            sizes = c_size_t(3 * rows.itemsize), c_size_t(len(rows))
            buffer = _call("rtcSetNewGeometryBuffer", geometry, c_int(kind), c_int(0), c_int(layout), *sizes)
            _check()
            ctypes.memmove(buffer, rows.ctypes.data, rows.nbytes)
        _call("rtcCommitGeometry", geometry)
        _call("rtcAttachGeometry", scene, geometry)
        _call("rtcReleaseGeometry", geometry)
        _call("rtcCommitScene", scene)
        _check()

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Embree scene cannot be copied or pickled.")


@cache
def _device() -> c_void_p:
    # A simulator has one core.
    return c_void_p(_call("rtcNewDevice", c_char_p(b"threads=1")))


def _call(name: str, *arguments: Any) -> Any:
    function = getattr(_library, name)
    function.restype = c_void_p
    return function(*arguments)


def _check() -> None:
    if code := _library.rtcGetDeviceError(_device()):
        raise RuntimeError(f"Embree could not build a mesh: RTCError {code}.")
