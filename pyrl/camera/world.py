"""Pictures and point clouds of a scene."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from pyrl.camera.rig import Rig, rig_of
from pyrl.camera.scene import Body, Lens, Lights, Material, Shape, Texture
from pyrl.camera.shading import (
    Backdrop,
    Shader,
    Surface,
    blend,
    is_backdrop,
    material_column,
    surface_rows,
    textures_of,
)
from pyrl.camera.solids import EDGES, solid_of
from pyrl.camera.textures import sample_alpha, sample_texture
from pyrl.camera.tracing import Hits, Tracer
from pyrl.spaces import Array

logger = logging.getLogger(__name__)

# Pictures are rendered in bands of about this many pixels, whose temporaries stay in the cache.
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
        self._bodies, self._lights, self._shader = bodies, lights, Shader(lights)
        self._backdrops = [(index, body) for index, body in enumerate(bodies) if is_backdrop(body)][:1]

        # Triangles are numbered through all bodies, so that one look-up serves every hit.
        self._shapes = [shape for body in bodies for shape in body]
        counts = np.array([count for solid in self._solids for count in solid.triangle_counts], np.intp)
        self._body_starts = np.cumsum([0] + [len(solid.normals) for solid in self._solids])
        # A gather costs by the row, whatever its width. So a triangle's row holds its normals and its
        # shape, and a shape's row its body's rotation and its surface.
        normals = np.concatenate([np.empty((0, 3, 3), np.float32), *(s.normals for s in self._solids)])
        shape_of = np.arange(len(counts), dtype=np.float32).repeat(counts)
        self._triangle_rows = np.column_stack([normals.reshape(-1, 9), shape_of])
        self._body_of = np.repeat(np.arange(len(bodies)), [len(body) for body in bodies] or 0)
        materials = [material_column(shape.material) for shape in self._shapes]
        self._materials = np.array(materials, np.float32).reshape(-1, 9).T
        self._shape_rows = np.pad(surface_rows(self._materials).T, ((0, 0), (9, 0))).copy()
        self._labels = np.array([shape.labels for shape in self._shapes], np.int32).reshape(-1, 2)
        self._paint = _Paint(self._shapes)
        for flaw in {flaw for shape in self._shapes for flaw in shape.material.flaws}:
            _warn_once(flaw)

    def tracer(self, views: Sequence[View]) -> Tracer:
        rig = rig_of(tuple(view.lens for view in views))
        return self._tracer(rig, np.array([view.pose for view in views], np.float32))

    def _tracer(self, rig: Rig, camera_poses: Array) -> Tracer:
        in_holes = (lambda hits: self._alpha(hits) == 0) if self._paint.has_holes else None
        return Tracer(self._solids, self.poses, rig, camera_poses, in_holes)

    def photograph(self, views: Sequence[View]) -> list[Picture]:
        tracer = self.tracer(views)
        rig = tracer.rig
        traced = np.ones(len(self._solids), bool)
        traced[[index for index, _ in self._backdrops]] = False
        spans = tracer.spans(self.outlines, traced)
        backdrops = [Backdrop(body, self.poses[index]) for index, body in self._backdrops]
        rgb, depth = np.zeros((rig.size, 3), np.uint8), np.zeros(rig.size, np.float32)
        labels = np.zeros((rig.size, 2), np.int32)
        for camera, start, stop in _bands(rig):
            hits = tracer.nearest(spans.within(start, stop).expand())
            for backdrop in backdrops:
                (lens, pose), band = views[camera], slice(start, stop)
                eye, rays = pose[:3, 3].astype(np.float32), tracer.directions(start, stop)
                rgb[band], depth[band] = backdrop.render(lens, eye, rays, self._shader)
                for channel, label in enumerate(backdrop.labels):
                    labels[band, channel] = (depth[band] > 0) * np.int32(label)
                behind = depth.take(hits.pixel)
                hits = hits.take(((behind == 0) | (hits.depth <= behind)).nonzero()[0])
            colours, hit_labels = self.shade(tracer, hits, *tracer.locate(hits))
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

    def shade(self, tracer: Tracer, hits: Hits, position: Array, ray: Array) -> tuple[Array, Array]:
        """The colours (N, 3) and labels (N, 2) of hits, given what `Tracer.locate` says of them."""
        triangle = self._body_starts.take(hits.body) + hits.triangle
        of_triangle = _columns(self._triangle_rows, triangle)
        shape = of_triangle[9].astype(np.intp)
        self._shape_rows[:, :9] = self.poses[self._body_of, :3, :3].reshape(-1, 9)
        of_shape = _columns(self._shape_rows, shape)
        x, y, z = _blend(of_triangle[:9].reshape(3, 3, len(shape)), hits.u, hits.v)
        normal = of_shape[0:9:3] * x + of_shape[1:9:3] * y + of_shape[2:9:3] * z
        for rows, material, uv in self._paint.textured(shape, triangle, hits):
            materials = self._materials[:, shape[rows]]
            for channels, source in textures_of(material):
                texture = self._paint.textures[source]
                materials[channels] = sample_texture(texture, uv)[: channels.stop - channels.start]
            of_shape[9:, rows] = surface_rows(materials)
        rgb = self._shader.shade(Surface.of(of_shape[9:]), position, normal, ray)
        if self._paint.translucent.any() and len(rows := self._paint.translucent[shape].nonzero()[0]):
            glass = hits.take(rows)
            rgb[rows] = blend(rgb[rows], self._behind(tracer, glass.pixel), self._alpha(glass))
        return rgb, self._labels.take(shape, axis=0)

    def _alpha(self, hits: Hits) -> Array:
        triangle = self._body_starts.take(hits.body) + hits.triangle
        return self._paint.alpha(self._triangle_rows[triangle, 9].astype(np.intp), triangle, hits)

    def _behind(self, tracer: Tracer, pixel: Array) -> Array:
        """The colours of these pixels without the translucent shapes."""
        (opaque, bodies), rig = self._opaque, tracer.rig
        opaque.poses = self.poses[bodies]
        tracer = opaque._tracer(rig, tracer.camera_poses)
        start, stop = pixel.min() - max(lens.width for lens in rig.lenses), pixel.max() + 1
        rays = tracer.spans(opaque.outlines, np.ones(len(bodies), bool)).within(start, stop).expand()
        hits = tracer.nearest(rays.take(np.isin(rays.pixel, pixel).nonzero()[0]))
        rgb = np.zeros((stop - start, 3), np.uint8)
        rgb[hits.pixel - start] = opaque.shade(tracer, hits, *tracer.locate(hits))[0]
        return rgb[pixel - start]

    @cached_property
    def _opaque(self) -> tuple["World", list[int]]:
        """The world without its translucent shapes, and which of the bodies it has."""
        bodies = [tuple(shape for shape in body if not shape.is_translucent) for body in self._bodies]
        kept = [index for index, body in enumerate(bodies) if body]
        return World([bodies[index] for index in kept], self._lights), kept


class _Paint:
    """The textures and opacities of a world's shapes. A cabinet's hundred parts share a few materials."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        textured = [bool(textures_of(shape.material)) for shape in shapes]
        numbers: dict[Material, int] = {}
        self._material_of = np.full(len(shapes), -1)
        uvs = [np.empty((0, 3, 2), np.float32)]
        for index in np.flatnonzero(textured):
            shape = shapes[index]
            self._material_of[index] = numbers.setdefault(shape.material, len(numbers))
            uvs.append(shape.mesh.uvs[shape.mesh.faces])
        self._materials, self._uvs = list(numbers), np.concatenate(uvs)
        # `_uvs` leaves out the triangles of plain shapes: this many come before each shape.
        self._left_out = np.cumsum(np.where(textured, 0, [len(shape.mesh.faces) for shape in shapes]))
        sources = {source for material in numbers for _, source in textures_of(material)}
        self.textures: dict[object, Texture] = {source: source() for source in sources}
        self.has_holes = any(
            each.alpha is not None and not each.alpha.all() for each in self.textures.values()
        )
        self.translucent = np.array([shape.is_translucent for shape in shapes], bool)
        self._opacity = np.array([shape.material.opacity for shape in shapes], np.float32)
        self._visibility = np.array([shape.visibility for shape in shapes], np.float32)

    def textured(self, shape: Array, triangle: Array, hits: Hits) -> Iterator[tuple[Array, Material, Array]]:
        """For each textured material that is hit: the rows of its hits, and their coordinates (2, N)."""
        if not self._materials:
            return
        numbers = self._material_of.take(shape)
        for number in np.unique(numbers[numbers >= 0]):
            rows = (numbers == number).nonzero()[0]
            corners = self._uvs[triangle[rows] - self._left_out[shape[rows]]].transpose(1, 2, 0)
            yield rows, self._materials[number], _blend(corners, hits.u[rows], hits.v[rows])

    def alpha(self, shape: Array, triangle: Array, hits: Hits) -> Array:
        alpha = self._opacity.take(shape)
        for rows, material, uv in self.textured(shape, triangle, hits):
            if material.colour_texture is not None:
                alpha[rows] = sample_alpha(self.textures[material.colour_texture], uv)
        return alpha * self._visibility.take(shape)


@cache
def _warn_once(text: str) -> None:
    logger.warning("%s", text)


def _columns(table: Array, rows: Array) -> Array:
    """Rows of a table, as columns. Gathering whole rows first is several times faster."""
    return np.ascontiguousarray(table.take(rows, axis=0).T)


def _blend(corners: Array, u: Array, v: Array) -> Array:
    """From values (3, C, N) at the corners of triangles, those (C, N) at points within them."""
    return corners[0] * (1 - u - v) + corners[1] * u + corners[2] * v


def _rows(array: Array) -> Array:
    """Each row as one item, which NumPy scatters several times faster."""
    return array.view(f"V{array.shape[1] * array.itemsize}")[:, 0]


def _bands(rig: Rig) -> Iterator[tuple[int, int, int]]:
    """A camera, and a range of whole rows of its pixels."""
    for camera, lens in enumerate(rig.lenses):
        start, stop = rig.starts[camera : camera + 2].tolist()
        step = max(1, _BAND_PIXELS // lens.width) * lens.width
        for first in range(start, stop, step):
            yield camera, first, min(first + step, stop)
