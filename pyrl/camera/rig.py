"""Several cameras as one long row of pixels, and which of those pixels each body may cover."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pyrl.camera.scene import Lens
from pyrl.spaces import Array

# A body's image is bounded by an octagon, whose sides are normal to these (column, row) directions.
_SIDES = [(1, 0), (0, 1), (1, 1), (1, -1), (-1, 0), (0, -1), (-1, -1), (-1, 1)]
# A third coordinate of 1 puts a point far inside every side.
_REACH = np.array([(*side, -1e9) for side in _SIDES], np.float32).T.copy()
# In pixels, for rounding.
_MARGIN = np.float32(0.02)


class Rays(NamedTuple):
    """Body i is to be tested at `pixel[bounds[i] : bounds[i + 1]]`."""

    pixel: Array
    bounds: Array

    def take(self, rows: Array) -> "Rays":
        """`rows` must ascend."""
        return Rays(self.pixel.take(rows), rows.searchsorted(self.bounds))


class Spans(NamedTuple):
    """Runs of pixels within one image row. `bounds` divides them among the bodies, as in `Rays`."""

    first: Array
    length: Array
    bounds: Array

    def within(self, start: int, stop: int) -> "Spans":
        """Those that begin in a range of pixels."""
        rows = ((self.first >= start) & (self.first < stop)).nonzero()[0]
        return Spans(self.first.take(rows), self.length.take(rows), rows.searchsorted(self.bounds))

    def expand(self) -> Rays:
        pixel, bounds = _runs(self.first, self.length)
        return Rays(pixel, bounds.take(self.bounds))


class Rig:
    """Pixels are numbered row by row, one camera after another."""

    def __init__(self, lenses: Sequence[Lens]) -> None:
        self.lenses = lenses
        self.starts = np.cumsum([0] + [lens.width * lens.height for lens in lenses])
        self.size = int(self.starts[-1])
        self.near = np.array([lens.near for lens in lenses], np.float32)
        self.far = np.array([lens.far for lens in lenses], np.float32)
        # A pixel's ray (x, y, 1) in the three columns of its camera, and zeros elsewhere. One matrix product
        # then moves rays of all cameras to another frame.
        self.rays = np.zeros((self.size, 3 * len(lenses)), np.float32)
        for index, lens in enumerate(lenses):
            rows, columns = np.mgrid[0.5 : lens.height, 0.5 : lens.width].reshape(2, -1)
            rays = self.rays[self.starts[index] : self.starts[index + 1], 3 * index : 3 * index + 3]
            rays[:, 0], rays[:, 1], rays[:, 2] = (columns - lens.cx) / lens.fx, (rows - lens.cy) / lens.fy, 1
        self._last_rows = np.array([lens.height - 1 for lens in lenses], np.float32)
        self._layouts = np.array([[lens.width for lens in lenses], self.starts[:-1]]).T
        # To homogeneous pixel coordinates: pixel centres are whole numbers, and the near plane is at 1.
        intrinsics = [
            [(lens.fx, 0, lens.cx - 0.5), (0, lens.fy, lens.cy - 0.5), (0, 0, 1)] for lens in lenses
        ]
        self._intrinsics = np.array(intrinsics, np.float32) / self.near[:, None, None]

    def spans(self, to_cameras: Array, outlines: Array, wanted: Array) -> Spans:
        """`to_cameras` is (bodies, cameras, 3, 4), `outlines` (bodies, 4, ends), and `wanted` (bodies,)."""
        bodies, cameras = to_cameras.shape[:2]
        ends = (self._intrinsics @ to_cameras).reshape(bodies, 3 * cameras, 4) @ outlines
        limits = _octagons(ends.reshape(bodies * cameras, 3, outlines.shape[2])).reshape(bodies, cameras, 8)
        top = np.ceil(np.maximum(-limits[..., 5], 0))
        bottom = np.floor(np.minimum(limits[..., 1], self._last_rows))
        heights = (np.maximum(bottom - top + 1, 0) * wanted[:, None]).astype(np.intp).ravel()
        rows, bounds = _runs(np.minimum(top, self._last_rows).astype(np.intp).ravel(), heights)

        right, _, right_low, right_high, left, _, left_high, left_low = (
            limits.reshape(-1, 8).repeat(heights, 0).T
        )
        width, start = self._layouts[None].repeat(bodies, 0).reshape(-1, 2).repeat(heights, 0).T
        row = rows.astype(np.float32)
        last = np.floor(np.minimum(right, np.minimum(right_low - row, right_high + row))).astype(np.intp)
        first = np.ceil(-np.minimum(left, np.minimum(left_high + row, left_low - row))).astype(np.intp)
        first = np.maximum(first, 0)
        length = np.maximum(np.minimum(last + 1, width) - first, 0)
        return Spans(start + rows * width + first, length, bounds[::cameras])


def _octagons(ends: Array) -> Array:
    """How far outlines (N, 3, ends) reach along each of `_SIDES`, once they are cut at the near plane."""
    count, _, length = ends.shape
    # NumPy is quick only along the last axis, so that is made long.
    points = np.ascontiguousarray(ends.transpose(1, 2, 0)).reshape(3, 2, length // 2 * count)
    to_other_end = points[:, ::-1] - points
    depth = points[2]
    share = np.maximum(1 - depth, 0) / np.maximum(to_other_end[2], 1e-9)
    points += to_other_end * np.minimum(share, 1)
    points[:2] /= np.maximum(depth, 1)
    depth[:] = share > 1
    return points.reshape(3, -1).T.dot(_REACH).reshape(length, 8 * count).max(axis=0) + _MARGIN


@lru_cache(maxsize=8)
def rig_of(lenses: tuple[Lens, ...]) -> Rig:
    return Rig(lenses)


def _runs(firsts: Array, lengths: Array) -> tuple[Array, Array]:
    """The ranges [first, first + length) joined, and where each begins, followed by the total."""
    bounds = np.zeros(len(lengths) + 1, np.intp)
    lengths.cumsum(out=bounds[1:])
    numbers = (firsts - bounds[:-1]).repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers, bounds
