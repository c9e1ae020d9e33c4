"""Pictures and point clouds of a scene."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

import numpy as np

from pyrl.camera.scene import Body, Lights, Material, Picture, Shape, Texture, View
from pyrl.camera.shading import blend, light_rows, material_row, shade, textures_of
from pyrl.camera.solids import EDGES, solid_of
from pyrl.camera.textures import sample_alpha, sample_texture
from pyrl.camera.tracing import BODY, Rig, trace
from pyrl.spaces import Array

logger = logging.getLogger(__name__)

# Pictures are rendered in bands of this many pixels, whose hits stay in the cache.
_BAND_PIXELS = 8192
_FROM_THE_NEAR_PLANE = np.empty((0, 0), np.float32)


class World:
    """A fixed set of bodies and lights. Set `poses`, (bodies, 4, 4), whenever the bodies move."""

    def __init__(self, bodies: Sequence[Body], lights: Lights) -> None:
        self.poses: Array = np.tile(np.eye(4, dtype=np.float32), (len(bodies), 1, 1))
        self.rays_cast = 0
        self._bodies, self._lights, self._light_rows = bodies, lights, light_rows(lights)
        # Kept, since Embree's scenes live as long as these do.
        self._solids = solids = [solid_of(body) for body in bodies]
        self._outlines = np.array([solid.outline for solid in solids], np.float32).reshape(-1, 3, 2 * EDGES)
        firsts = np.cumsum([0] + [len(solid.normals) for solid in solids])
        self._body_rows = np.array(
            [*zip((solid.scene.handle for solid in solids), firsts, strict=False)], BODY
        )
        self._normals = np.concatenate([np.empty((0, 3, 3), np.float32), *(each.normals for each in solids)])

        shapes = [shape for body in bodies for shape in body]
        counts = np.array([count for solid in solids for count in solid.triangle_counts], np.intp)
        self._shape_of = np.arange(len(shapes), dtype=np.int32).repeat(counts)
        self._materials = np.array([material_row(each.material) for each in shapes], np.float32).reshape(
            -1, 9
        )
        self._labels = np.array([shape.labels for shape in shapes], np.int32).reshape(-1, 2)
        self._paint = _Paint(shapes)
        for flaw in {flaw for shape in shapes for flaw in shape.material.flaws}:
            _warn_once(flaw)

    def photograph(self, views: Sequence[View]) -> list[Picture]:
        rig = Rig(views)
        rgb, depth = np.zeros((rig.size, 3), np.uint8), np.zeros(rig.size, np.float32)
        labels = np.zeros((rig.size, 2), np.int32)
        for first in range(0, rig.size, _BAND_PIXELS):
            hits = self.nearest(rig, np.ones(min(_BAND_PIXELS, rig.size - first), bool), first)
            pixel = hits["pixel"].astype(np.intp)
            depth[pixel] = hits["depth"]
            _rows(rgb)[pixel], _rows(labels)[pixel] = map(_rows, self.shade(rig, hits))
        return [
            Picture(
                *(
                    image[start:stop].reshape(lens.height, lens.width, *image.shape[1:])
                    for image in (rgb, depth, labels)
                )
            )
            for (lens, _), start, stop in zip(views, rig.starts, rig.starts[1:], strict=False)
        ]

    def nearest(self, rig: Rig, chosen: Array, first: int = 0, floor: float = -np.inf) -> Array:
        """The `HIT`s above `floor` of the `chosen` pixels, a mask that starts at pixel `first`."""
        if not self._paint.has_holes:
            return self._trace(rig, chosen, first, _FROM_THE_NEAR_PLANE, floor)
        # Seen from below, a hole under the floor may show something above it.
        lowest = floor if (rig.poses[:, 2, 3] > floor).all() else -np.inf
        beyond, found = np.zeros((len(self._solids), len(chosen)), np.float32), []
        while True:
            hits = self._trace(rig, chosen, first, beyond, lowest)
            is_hole = self._alpha(hits) == 0
            found.append(hits[~is_hole & (hits["position"][:, 2] > floor)])
            if not len(holes := hits[is_hole]):
                return np.concatenate(found)
            chosen, again = np.zeros_like(chosen), holes["pixel"] - first
            chosen[again], beyond[holes["body"], again] = True, holes["depth"]

    def _trace(self, rig: Rig, chosen: Array, first: int, beyond: Array, floor: float) -> Array:
        scene = self._body_rows, self._outlines, self.poses, rig.lenses, rig.poses
        hits, rays = trace(*scene, first, chosen, beyond, float(floor))
        self.rays_cast += rays
        return hits

    def shade(self, rig: Rig, hits: Array) -> tuple[Array, Array]:
        """The colours (N, 3) and labels (N, 2) of hits."""
        shape = self._shape_of.take(hits["triangle"])
        materials = self._materials.take(shape, axis=0)
        for rows, material, uv in self._paint.textured(shape, hits):
            for part, source in textures_of(material):
                values = sample_texture(self._paint.textures[source], uv)
                materials[rows, part] = values[: part.stop - part.start].T
        rgb = shade(hits, materials, self._normals, self.poses, self._light_rows)
        if self._paint.has_glass and len(rows := self._paint.translucent[shape].nonzero()[0]):
            glass = hits.take(rows)
            rgb[rows] = blend(rgb[rows], self._behind(rig, glass["pixel"]), self._alpha(glass))
        return rgb, self._labels.take(shape, axis=0)

    def _alpha(self, hits: Array) -> Array:
        return self._paint.alpha(self._shape_of.take(hits["triangle"]), hits)

    def _behind(self, rig: Rig, pixel: Array) -> Array:
        """The colours of these pixels without the translucent shapes."""
        (opaque, bodies), first = self._opaque, int(pixel.min())
        opaque.poses = self.poses[bodies]
        chosen = np.zeros(pixel.max() + 1 - first, bool)
        chosen[pixel - first] = True
        hits = opaque.nearest(rig, chosen, first)
        rgb = np.zeros((len(chosen), 3), np.uint8)
        rgb[hits["pixel"] - first] = opaque.shade(rig, hits)[0]
        return rgb[pixel - first]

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
        self.has_glass = bool(self.translucent.any())
        self._opacity = np.array([shape.material.opacity for shape in shapes], np.float32)
        self._visibility = np.array([shape.visibility for shape in shapes], np.float32)

    def textured(self, shape: Array, hits: Array) -> Iterator[tuple[Array, Material, Array]]:
        """For each textured material that is hit: the rows of its hits, and their coordinates (2, N)."""
        if not self._materials:
            return
        numbers = self._material_of.take(shape)
        for number in np.unique(numbers[numbers >= 0]):
            rows = (numbers == number).nonzero()[0]
            triangle, u, v = (hits[field][rows] for field in ("triangle", "u", "v"))
            first, second, third = self._uvs[triangle - self._left_out[shape[rows]]].transpose(1, 2, 0)
            yield rows, self._materials[number], first * (1 - u - v) + second * u + third * v

    def alpha(self, shape: Array, hits: Array) -> Array:
        alpha = self._opacity.take(shape)
        for rows, material, uv in self.textured(shape, hits):
            if material.colour_texture is not None:
                alpha[rows] = sample_alpha(self.textures[material.colour_texture], uv)
        return alpha * self._visibility.take(shape)


@cache
def _warn_once(text: str) -> None:
    logger.warning("%s", text)


def _rows(array: Array) -> Array:
    """Each row as one item, which NumPy scatters several times faster."""
    return array.view(f"V{array.shape[1] * array.itemsize}")[:, 0]
