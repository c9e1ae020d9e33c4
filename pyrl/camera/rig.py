"""Several cameras as one long row of pixels, and which of those pixels each body may cover."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pyrl.camera.scene import Lens
from pyrl.camera.solids import BOX_EDGES, BOXES_PER_BODY
from pyrl.spaces import Array

_EDGE_STARTS, _EDGE_ENDS = np.concatenate([BOX_EDGES + 8 * box for box in range(BOXES_PER_BODY)]).T
# A body's image is bounded by an octagon, whose sides are normal to these (column, row) directions.
_SIDES = np.array([(1, 0), (0, 1), (1, 1), (1, -1), (-1, 0), (0, -1), (-1, -1), (-1, 1)], np.float32)
# In pixels, for rounding.
_MARGIN = 0.02
_FAR_OUTSIDE = np.float32(1e9)


class Spans(NamedTuple):
    """Runs of pixels within one image row, ordered by body."""

    body: Array
    first: Array
    length: Array

    def within(self, start: int, stop: int) -> "Spans":
        """Those that begin in a range of pixels."""
        chosen = (self.first >= start) & (self.first < stop)
        return Spans(self.body[chosen], self.first[chosen], self.length[chosen])

    def expand(self) -> tuple[Array, Array]:
        """Every (body, pixel) pair."""
        return self.body.repeat(self.length), _runs(self.first, self.length)


class Rig:
    """Pixels are numbered row by row, one camera after another."""

    def __init__(self, lenses: Sequence[Lens]) -> None:
        self.lenses = lenses
        self.starts = np.cumsum([0] + [lens.width * lens.height for lens in lenses])
        self.size = int(self.starts[-1])
        self.near = np.array([lens.near for lens in lenses], np.float32)
        self.far = np.array([lens.far for lens in lenses], np.float32)
        self.camera = np.arange(len(lenses), dtype=np.uint8).repeat(np.diff(self.starts))
        # A pixel's ray (x, y, 1) in the three columns of its camera, and zeros elsewhere. One matrix product
        # then moves rays of all cameras to another frame.
        self.rays = np.zeros((self.size, 3 * len(lenses)), np.float32)
        for index, lens in enumerate(lenses):
            rows, columns = np.mgrid[0.5 : lens.height, 0.5 : lens.width].reshape(2, -1)
            rays = self.rays[self.starts[index] : self.starts[index + 1], 3 * index : 3 * index + 3]
            rays[:, 0], rays[:, 1], rays[:, 2] = (columns - lens.cx) / lens.fx, (rows - lens.cy) / lens.fy, 1
        self._widths = np.array([lens.width for lens in lenses])
        self._last_rows = np.array([lens.height - 1 for lens in lenses], np.float32)
        # To pixel coordinates in which pixel centres are whole numbers.
        self._intrinsics = np.array(
            [[(lens.fx, 0, lens.cx - 0.5), (0, lens.fy, lens.cy - 0.5), (0, 0, 1)] for lens in lenses],
            np.float32,
        )

    def spans(self, to_cameras: Array, outlines: Array) -> Spans:
        """`to_cameras` is (bodies, cameras, 4, 4), and `outlines` (bodies, 1, 4, corners)."""
        limits = self._octagons(self._intrinsics @ to_cameras[:, :, :3] @ outlines)
        top = np.ceil(np.maximum(-limits[..., 5], 0))
        bottom = np.minimum(limits[..., 1], self._last_rows)
        heights = np.maximum(np.floor(bottom) - top + 1, 0).astype(np.intp).ravel()
        rows = _runs(top.astype(np.intp).ravel(), heights)
        body, camera = np.divmod(np.arange(len(heights)).repeat(heights), len(self.lenses))
        right, _, right_low, right_high, left, _, left_high, left_low = limits.reshape(-1, 8).T.repeat(
            heights, 1
        )
        width, row = self._widths[camera], rows.astype(np.float32)
        last = np.minimum(np.minimum(right, width - 1), np.minimum(right_low - row, right_high + row))
        first = np.ceil(-np.minimum(np.minimum(left, 0), np.minimum(left_high + row, left_low - row)))
        length = np.maximum(np.floor(last) - first + 1, 0).astype(np.intp)
        return Spans(body, self.starts[camera] + rows * width + first.astype(np.intp), length)

    def _octagons(self, corners: Array) -> Array:
        """How far each body reaches along each of `_SIDES`, once what is before the near plane is cut off."""
        near = self.near[:, None, None]
        starts, ends = corners.take(_EDGE_STARTS, -1), corners.take(_EDGE_ENDS, -1)
        before, after = starts[:, :, 2:] - near, ends[:, :, 2:] - near
        crosses = before * after < 0
        crossings = starts + (ends - starts) * (before / np.where(crosses, before - after, np.float32(1)))
        points = np.concatenate([corners, crossings], axis=-1)
        seen = np.concatenate([corners[:, :, 2:] >= near, crosses], axis=-1)
        reach = _SIDES @ (points[:, :, :2] / np.maximum(points[:, :, 2:], near))
        return reach.max(axis=-1, where=seen, initial=-_FAR_OUTSIDE) + np.float32(_MARGIN)


@lru_cache(maxsize=8)
def rig_of(lenses: tuple[Lens, ...]) -> Rig:
    return Rig(lenses)


def _runs(firsts: Array, lengths: Array) -> Array:
    """The ranges [first, first + length), joined."""
    ends = lengths.cumsum()
    numbers = (firsts + lengths - ends).repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers
