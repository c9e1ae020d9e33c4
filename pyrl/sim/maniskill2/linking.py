"""Lets SAPIEN 2 be imported on a machine with no graphics libraries.

SAPIEN links against the Vulkan loader, OpenGL and X11, though its physics calls none of them. For each
that is missing, an empty library of the same name is loaded, and SAPIEN's symbols are bound on first call.
"""

import ctypes
import importlib.util
import os
import struct
from functools import cache
from pathlib import Path

from pyrl.utils.processes import memory_file

_GRAPHICS_LIBRARIES = ("libvulkan.so.1", "libGL.so.1", "libX11.so.6")


@cache
def prepare_sapien_import() -> tuple[str, ...]:
    """Call before anything imports `sapien`. Returns the libraries that had to be stood in for.

    It imports nothing, and does nothing where SAPIEN 2 is not installed.
    """
    spec = importlib.util.find_spec("mani_skill2") and importlib.util.find_spec("sapien")
    if not spec or not spec.origin:
        return ()
    missing = tuple(name for name in _GRAPHICS_LIBRARIES if not can_load(name))
    for name in missing:
        load_empty_library(name)
    if missing:
        # ctypes and `import` both bind every symbol at once, so this goes to dlopen itself.
        for extension in Path(spec.origin).parent.glob("core/pysapien.*.so"):
            ctypes.CDLL(None).dlopen(os.fsencode(extension), os.RTLD_LAZY)
    return missing


def can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def load_empty_library(name: str) -> None:
    # The descriptor stays open: the dynamic linker takes a path that it has seen before for the same library.
    descriptor = memory_file(name)
    os.write(descriptor, _empty_library(name))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _empty_library(name: str) -> bytes:
    """An x86-64 ELF shared object that has a name and no symbols."""
    dynamic_at = 64 + 3 * 56
    hash_at = dynamic_at + 7 * 16
    symbols_at = hash_at + 16
    strings_at = symbols_at + 24
    strings = b"\0" + name.encode() + b"\0"
    size = strings_at + len(strings)
    header = struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 3, 62, 1, 0, 64, 0, 0, 64, 56, 3, 64, 0, 0)
    # PT_LOAD, PT_DYNAMIC and PT_GNU_STACK, all readable and writable, none executable.
    segments = [(1, 0, size, 4096), (2, dynamic_at, 7 * 16, 8), (0x6474E551, 0, 0, 16)]
    # DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_SONAME and DT_NULL.
    dynamic = [(4, hash_at), (5, strings_at), (6, symbols_at), (10, len(strings)), (11, 24), (14, 1), (0, 0)]
    return b"".join(
        [
            header,
            *(struct.pack("<IIQQQQQQ", kind, 6, at, at, at, n, n, align) for kind, at, n, align in segments),
            *(struct.pack("<QQ", *entry) for entry in dynamic),
            struct.pack("<IIII", 1, 1, 0, 0),
            bytes(24),
            strings,
        ]
    )
