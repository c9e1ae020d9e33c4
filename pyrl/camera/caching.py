"""A cache that counts bytes: a cabinet is hundreds of small files, and a scan's texture is one of 50 MB."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_LIMIT = 256 * 2**20


class SizedCache(Generic[K, V]):
    """Calls `load` once for a key, for as long as its value is among those used last."""

    def __init__(self, load: Callable[[K], V], size_of: Callable[[V], int]) -> None:
        self._load, self._size_of = load, size_of
        self._values: OrderedDict[K, V] = OrderedDict()
        self._size = 0

    def __call__(self, key: K) -> V:
        if key not in self._values:
            self._values[key] = self._load(key)
            self._size += self._size_of(self._values[key])
            while self._size > _LIMIT and len(self._values) > 1:
                self._size -= self._size_of(self._values.popitem(last=False)[1])
        self._values.move_to_end(key)
        return self._values[key]
