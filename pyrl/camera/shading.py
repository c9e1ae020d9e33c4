"""Colours of surface points: ambient light, plus Lambert and GGX terms for each light, then gamma."""

import math

import numpy as np

from pyrl.camera.scene import Lights, Material, TextureSource
from pyrl.spaces import Array
from pyrl.utils.jit import compiler

_GAMMA = 2.2
_TINY = 1e-6
# A material's `specular` of 1 reflects this share of light that falls straight on.
_DIELECTRIC_REFLECTANCE = 0.08
_AMBIENT, _SUN, _LAMP = 0, 1, 2
# A power costs as much as all the rest. These are the least light for each byte, and a first guess of the
# byte from the light's square root, which is at most 1 too low.
_LEAST_LIGHT = (np.arange(257) / 255) ** _GAMMA
_GUESSES = 1024
_GUESS = (255 * (np.arange(_GUESSES + 1) / _GUESSES) ** (2 / _GAMMA)).astype(np.uint8)

_compiled = compiler()

Vector = tuple[float, float, float]


def material_row(material: Material) -> tuple[float, ...]:
    return (*material.colour, *material.emission, material.specular, material.roughness, material.metallic)


def textures_of(material: Material) -> list[tuple[slice, TextureSource]]:
    """Each texture, with the part of the material's row that it replaces."""
    textures = [
        (slice(0, 3), material.colour_texture),
        (slice(3, 6), material.emission_texture),
        (slice(7, 8), material.roughness_texture),
        (slice(8, 9), material.metallic_texture),
    ]
    return [(part, texture) for part, texture in textures if texture is not None]


def light_rows(lights: Lights) -> Array:
    """For each light: its kind, the direction to it or its position, and its colour."""
    suns = [(_SUN, *-vector / np.linalg.norm(vector), *colour) for vector, colour in lights.directional]
    lamps = [(_LAMP, *position, *colour) for position, colour in lights.point]
    return np.array([(_AMBIENT, 0, 0, 0, *lights.ambient), *suns, *lamps], np.float64)


@_compiled
def shade(hits: Array, materials: Array, normals: Array, poses: Array, lights: Array) -> Array:
    """(N, 3) bytes. Each hit has a `material_row`, and each triangle three `normals` in its body's frame."""
    rgb = np.empty((len(hits), 3), np.uint8)
    for index in range(len(hits)):
        hit = hits[index]
        normal, to_eye = _normal(hit, normals, poses), _unit((-hit.ray[0], -hit.ray[1], -hit.ray[2]))
        normal_eye = _dot(normal, to_eye)
        specular, roughness, metallic = materials[index, 6], materials[index, 7], materials[index, 8]
        red, green, blue = materials[index, 3], materials[index, 4], materials[index, 5]
        for light in range(len(lights)):
            kind, to_light = lights[light, 0], (lights[light, 1], lights[light, 2], lights[light, 3])
            # The light that leaves is own * the surface's colour + white.
            own, white = 1.0, 0.0
            if kind != _AMBIENT:
                strength = 1.0
                if kind == _LAMP:
                    at = hit.position
                    to_light = (to_light[0] - at[0], to_light[1] - at[1], to_light[2] - at[2])
                    strength, to_light = 1 / max(_dot(to_light, to_light), 1e-8), _unit(to_light)
                normal_light = _dot(normal, to_light)
                if normal_light <= 0:
                    continue
                glossy, fresnel = _gloss(normal_light, normal_eye, _dot(to_eye, to_light), roughness)
                arriving, reflected = normal_light * strength, glossy * (1 - fresnel)
                own = arriving * ((1 - metallic) * (1 / math.pi) + reflected * metallic)
                dielectric = specular * (1 - metallic) * _DIELECTRIC_REFLECTANCE
                white = arriving * (reflected * dielectric + glossy * fresnel)
            red += lights[light, 4] * (own * materials[index, 0] + white)
            green += lights[light, 5] * (own * materials[index, 1] + white)
            blue += lights[light, 6] * (own * materials[index, 2] + white)
        rgb[index, 0], rgb[index, 1], rgb[index, 2] = _encode(red), _encode(green), _encode(blue)
    return rgb


def blend(front: Array, behind: Array, alpha: Array) -> Array:
    """(N, 3) bytes of a translucent surface over what is behind it. SAPIEN weighs the front twice."""
    front, behind = (((rgb + 0.5) / 255) ** _GAMMA for rgb in (front, behind))
    light = front * np.square(alpha)[:, None] + behind * (1 - alpha)[:, None]
    return (255 * light.clip(0, 1) ** (1 / _GAMMA)).astype(np.uint8)


@_compiled
def _gloss(normal_light: float, normal_eye: float, eye_light: float, roughness: float) -> tuple[float, float]:
    """From three cosines: the GGX term with Schlick's masking, and Schlick's Fresnel weight."""
    # The half vector is (light + eye) / span, so its cosines follow from the others.
    span = math.sqrt(max(2 + 2 * eye_light, _TINY))
    normal_half, eye_half = min(max((normal_light + normal_eye) / span, _TINY), 1.0), 0.5 * span
    alpha_squared, k = roughness**4, (roughness + 1) ** 2 / 8
    spread = (normal_half**2 * (alpha_squared - 1) + 1) ** 2
    masking = (max(normal_eye, _TINY) * (1 - k) + k) * (normal_light * (1 - k) + k)
    # The spherical Gaussian form, with the base changed from 2 to e.
    fresnel = math.exp(np.float32((-3.85025 * eye_half - 4.84036) * eye_half))
    return alpha_squared / max(4 * math.pi * spread * masking, _TINY), fresnel


@_compiled
def _normal(hit: np.record, normals: Array, poses: Array) -> Vector:
    """Blended between the triangle's corners, and turned into the world."""
    x = y = z = 0.0
    for axis in range(3):
        first = normals[hit.triangle, 0, axis]
        part = first + (normals[hit.triangle, 1, axis] - first) * hit.u
        part += (normals[hit.triangle, 2, axis] - first) * hit.v
        x += poses[hit.body, 0, axis] * part
        y += poses[hit.body, 1, axis] * part
        z += poses[hit.body, 2, axis] * part
    return _unit((x, y, z))


@_compiled
def _dot(first: Vector, second: Vector) -> float:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@_compiled
def _unit(vector: Vector) -> Vector:
    scale = 1 / math.sqrt(_dot(vector, vector) + 1e-30)
    return vector[0] * scale, vector[1] * scale, vector[2] * scale


@_compiled
def _encode(light: float) -> int:
    # Written so that NaN is black, and never an index.
    light = min(light, 1.0) if light > 0 else 0.0
    guess = int(_GUESS[int(math.sqrt(light) * _GUESSES)])
    return guess + (light >= _LEAST_LIGHT[guess + 1])
