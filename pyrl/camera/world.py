"""Pictures and point clouds of a scene."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pyrl.camera.outlines import EDGES
from pyrl.camera.rig import Rig, rig_of
from pyrl.camera.scene import Body, Lens, Lights
from pyrl.camera.shading import Shader, Surface, material_column, sample_texture, textures_of
from pyrl.camera.solids import solid_of
from pyrl.camera.tracing import Hits, Tracer
from pyrl.spaces import Array

# Pictures are drawn in bands of about this many pixels, whose temporaries stay in the cache.
_BAND_PIXELS = 8192


class View(NamedTuple):
    lens: Lens
    # From the lens's axes to the world, 4x4.
    pose: Array


class Picture(NamedTuple):
    """(H, W, 3) bytes, (H, W) metres along the camera's axis, and (H, W, 2) labels. All are 0 for the sky."""

    rgb: Array
    depth: Array
    labels: Array


class World:
    """A fixed set of bodies and lights. Set `poses`, (bodies, 4, 4), whenever the bodies move."""

    def __init__(self, bodies: Sequence[Body], lights: Lights) -> None:
        self.poses: Array = np.tile(np.eye(4, dtype=np.float32), (len(bodies), 1, 1))
        self._solids = [solid_of(body) for body in bodies]
        self.outlines = np.array([solid.outline for solid in self._solids], np.float32).reshape(
            -1, 4, 2 * EDGES
        )
        self._shader = Shader(lights)

        # Triangles are numbered through all bodies, so that one look-up serves every hit.
        self._shapes = [shape for body in bodies for shape in body]
        counts = np.array([count for solid in self._solids for count in solid.triangle_counts], np.intp)
        self._shape_of = np.arange(len(counts), dtype=np.int32).repeat(counts)
        self._shape_starts = counts.cumsum() - counts
        self._body_starts = np.cumsum([0] + [len(solid.normals) for solid in self._solids])
        self._normals = np.concatenate([np.empty((0, 3, 3), np.float32), *(s.normals for s in self._solids)])
        materials = [material_column(shape.material) for shape in self._shapes]
        self._materials = np.array(materials, np.float32).reshape(-1, 9)
        self._labels = np.array([shape.labels for shape in self._shapes], np.int32).reshape(-1, 2)
        self._textured = [index for index, shape in enumerate(self._shapes) if textures_of(shape.material)]

    def tracer(self, views: Sequence[View]) -> Tracer:
        rig = rig_of(tuple(view.lens for view in views))
        return Tracer(self._solids, self.poses, rig, np.array([view.pose for view in views], np.float32))

    def photograph(self, views: Sequence[View]) -> list[Picture]:
        tracer = self.tracer(views)
        rig = tracer.rig
        spans = tracer.spans(self.outlines, np.ones(len(self._solids), bool))
        rgb, depth = np.zeros((rig.size, 3), np.uint8), np.zeros(rig.size, np.float32)
        labels = np.zeros((rig.size, 2), np.int32)
        for start, stop in _bands(rig):
            hits = tracer.nearest(spans.within(start, stop).expand())
            colours, hit_labels = self.shade(hits, *tracer.locate(hits))
            depth[hits.pixel] = hits.depth
            _rows(rgb)[hits.pixel], _rows(labels)[hits.pixel] = _rows(colours), _rows(hit_labels)
        return [
            Picture(
                *(
                    image[start:stop].reshape(lens.height, lens.width, *image.shape[1:])
                    for image in (rgb, depth, labels)
                )
            )
            for lens, start, stop in zip(rig.lenses, rig.starts, rig.starts[1:], strict=False)
        ]

    def shade(self, hits: Hits, position: Array, ray: Array) -> tuple[Array, Array]:
        """The colours (N, 3) and labels (N, 2) of hits, given what `Tracer.locate` says of them."""
        triangle = self._body_starts.take(hits.body) + hits.triangle
        shape = self._shape_of.take(triangle)
        x, y, z = _blend(self._normals.take(triangle, axis=0), hits.u, hits.v)
        rotations = _columns(self.poses[:, :3, :3].astype(np.float32), hits.body).swapaxes(0, 1)
        normal = rotations[0] * x + rotations[1] * y + rotations[2] * z
        materials = _columns(self._materials, shape)
        for index in self._textured:
            rows = (shape == index).nonzero()[0]
            if len(rows):
                self._apply_textures(index, triangle[rows], hits.take(rows), materials, rows)
        return self._shader.shade(Surface.of(materials), position, normal, ray), self._labels.take(
            shape, axis=0
        )

    def _apply_textures(self, index: int, triangle: Array, hits: Hits, materials: Array, rows: Array) -> None:
        shape = self._shapes[index]
        uv = _blend(shape.mesh.uvs[shape.mesh.faces[triangle - self._shape_starts[index]]], hits.u, hits.v)
        for channels, texture in textures_of(shape.material):
            materials[channels, rows] = sample_texture(texture, uv)[: channels.stop - channels.start]


def _columns(table: Array, rows: Array) -> Array:
    """Rows of a table, along the last axis. Gathering whole rows first is several times faster."""
    gathered = table.take(rows, axis=0)
    return np.ascontiguousarray(gathered.transpose(*range(1, table.ndim), 0))


def _blend(corners: Array, u: Array, v: Array) -> Array:
    """From values (N, 3, C) at the corners of triangles, those (C, N) at points within them."""
    first, second, third = np.ascontiguousarray(corners.transpose(1, 2, 0))
    return first * (1 - u - v) + second * u + third * v


def _rows(array: Array) -> Array:
    """Each row as one item, which NumPy scatters several times faster."""
    return array.view(f"V{array.shape[1] * array.itemsize}")[:, 0]


def _bands(rig: Rig) -> Iterator[tuple[int, int]]:
    for lens, start, stop in zip(rig.lenses, rig.starts.tolist(), rig.starts[1:].tolist(), strict=False):
        step = max(1, _BAND_PIXELS // lens.width) * lens.width
        for first in range(start, stop, step):
            yield first, min(first + step, stop)
