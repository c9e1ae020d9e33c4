"""Colours of surface points: ambient light, plus Lambert and GGX terms for each light, then gamma.

Vectors are (3, N) and float32, so that every operation runs along one long row.
"""

from typing import NamedTuple

import numpy as np

from pyrl.camera import primitives
from pyrl.camera.scene import Body, Lens, Lights, Material, TextureSource
from pyrl.spaces import Array

_GAMMA = 2.2
_TINY = 1e-6
# A material's `specular` of 1 reflects this share of light that falls straight on.
_DIELECTRIC_REFLECTANCE = 0.08


class Surface(NamedTuple):
    """What shading needs of the materials at N points, as views of what `surface_rows` gives."""

    colour: Array
    emission: Array
    reflectance: Array
    diffuse: Array
    alpha_squared: Array
    # The k of Schlick's masking term.
    k: Array

    @classmethod
    def of(cls, rows: Array) -> "Surface":
        return cls(rows[:3], rows[3:6], rows[6:9], rows[9], rows[10], rows[11])


def surface_rows(materials: Array) -> Array:
    """(12, N), from `material_column`s (9, N). Without textures this is needed once for each shape."""
    specular, roughness, metallic = materials[6:]
    reflectance = materials[:3] * metallic + specular * (1 - metallic) * _DIELECTRIC_REFLECTANCE
    scalars = [(1 - metallic) / np.pi, np.square(np.square(roughness)), np.square(roughness + 1) / 8]
    return np.concatenate([materials[:6], reflectance, scalars])


def material_column(material: Material) -> tuple[float, ...]:
    return (*material.colour, *material.emission, material.specular, material.roughness, material.metallic)


def textures_of(material: Material) -> list[tuple[slice, TextureSource]]:
    """Each texture, with the rows of the material's column that it replaces."""
    textures = [
        (slice(0, 3), material.colour_texture),
        (slice(3, 6), material.emission_texture),
        (slice(7, 8), material.roughness_texture),
        (slice(8, 9), material.metallic_texture),
    ]
    return [(rows, texture) for rows, texture in textures if texture is not None]


class Shader:
    def __init__(self, lights: Lights) -> None:
        directions = np.array([vector for vector, _ in lights.directional], np.float32).reshape(-1, 3)
        self._to_suns = -directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self._lamps = np.array([vector for vector, _ in lights.point], np.float32).reshape(-1, 3, 1)
        colours = [colour for _, colour in lights.directional + lights.point]
        self._colours = np.array(colours, np.float32).reshape(-1, 3).T
        self._ambient = np.array(lights.ambient, np.float32)[:, None]

    def shade(self, surface: Surface, position: Array, normal: Array, ray: Array) -> Array:
        """(N, 3) bytes. `ray` points away from the eye. It and `normal` may have any length."""
        normal, to_eye = normal / _length(normal), ray / -_length(ray)
        normal_eye = _dot(normal, to_eye)
        normal_light, eye_light, strength = self._light_angles(position, normal, to_eye)

        # The half vector is (light + eye) / span, so its products follow from those above.
        span = np.sqrt(np.maximum(2 + 2 * eye_light, _TINY))
        normal_half = _within_unit((normal_light + normal_eye) / span)
        eye_half = 0.5 * span
        normal_light, normal_eye = np.maximum(normal_light, 0), np.maximum(normal_eye, _TINY)
        arriving = normal_light * strength

        alpha_squared, k = surface.alpha_squared, surface.k
        spread = np.square(np.square(normal_half) * (alpha_squared - 1) + 1)
        rest = 1 - k
        masking = (normal_eye * rest + k) * (normal_light * rest + k)
        glossy = arriving * alpha_squared / np.maximum(4 * np.pi * spread * masking, _TINY)
        # Schlick's Fresnel weight in its spherical Gaussian form, with the base changed from 2 to e.
        grazing = glossy * np.exp((-3.85025 * eye_half - 4.84036) * eye_half)

        light = surface.colour * (self._colours.dot(arriving * surface.diffuse) + self._ambient)
        light += surface.reflectance * self._colours.dot(glossy - grazing)
        light += self._colours.dot(grazing)
        light += surface.emission
        return _encode(light)

    def _light_angles(
        self, position: Array, normal: Array, to_eye: Array
    ) -> tuple[Array, Array, Array | float]:
        """For each light and point: the cosines with the normal and with the eye, and the fall-off."""
        normal_light, eye_light = self._to_suns.dot(normal), self._to_suns.dot(to_eye)
        if not len(self._lamps):
            return normal_light, eye_light, 1.0
        to_lamps = (self._lamps - position).swapaxes(0, 1)
        distance = np.maximum(_length(to_lamps), 1e-4)
        return (
            np.concatenate([normal_light, _dot(to_lamps, normal[:, None]) / distance]),
            np.concatenate([eye_light, _dot(to_lamps, to_eye[:, None]) / distance]),
            np.concatenate([np.ones_like(normal_light), 1 / np.square(distance)]),
        )


def blend(front: Array, behind: Array, alpha: Array) -> Array:
    """(N, 3) bytes of a translucent surface over what is behind it. SAPIEN weighs the front twice."""
    front, behind = (((rgb.T + np.float32(0.5)) / 255) ** _GAMMA for rgb in (front, behind))
    return _encode(front * np.square(alpha) + behind * (1 - alpha))


def _dot(first: Array, second: Array) -> Array:
    products = first * second
    return products[0] + products[1] + products[2]


def _length(vectors: Array) -> Array:
    return np.sqrt(_dot(vectors, vectors) + 1e-30)


def _within_unit(values: Array) -> Array:
    return np.minimum(np.maximum(values, _TINY, out=values), 1, out=values)


def _encode(light: Array) -> Array:
    # NumPy vectorises exp and log, but not power.
    light = np.log(_within_unit(light), out=light)
    light *= 1 / _GAMMA
    light = np.exp(light, out=light)
    light *= 255
    rgb = np.empty(light.shape[::-1], np.uint8)
    for channel in range(3):
        rgb[:, channel] = light[channel]
    return rgb


def is_backdrop(body: Body) -> bool:
    if len(body) != 1 or body[0].mesh is not primitives.square() or textures_of(body[0].material):
        return False
    return not body[0].is_translucent and bool(
        np.linalg.det(np.reshape(body[0].placement, (3, 4))[:, :3]) > 0
    )


class Backdrop:
    """A plain rectangle, such as the ground. It fills most of a picture, so it is rendered in closed form."""

    def __init__(self, body: Body, pose: Array) -> None:
        (shape,) = body
        self.labels = shape.labels
        to_world = pose @ np.reshape([*shape.placement, 0, 0, 0, 1], (4, 4))
        self._to_square = np.linalg.inv(to_world)[:3].astype(np.float32)
        self._surface = Surface.of(surface_rows(np.array([material_column(shape.material)], np.float32).T))

    def render(self, lens: Lens, eye: Array, rays: Array, shader: Shader) -> tuple[Array, Array]:
        """Colours (N, 3) and depths along the world directions `rays` (3, N). Both are 0 for a miss."""
        start, step = self._to_square @ np.append(eye, np.float32(1)), self._to_square[:, :3].dot(rays)
        # From behind, or along a ray that leads away, the depth comes out beyond a limit.
        depth = max(start[2], 0) / np.maximum(-step[2], 1e-20)
        x, y = np.abs(start[:2, None] + step[:2] * depth)
        hit = (np.maximum(x, y) <= 1) & (depth >= lens.near) & (depth <= lens.far)
        depth *= hit
        normal = np.broadcast_to(self._to_square[2, :3, None], rays.shape)
        rgb = shader.shade(self._surface, eye[:, None] + rays * depth, normal, rays)
        rgb[~hit] = 0
        return rgb, depth
