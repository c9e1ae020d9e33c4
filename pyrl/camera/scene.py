"""What the camera renders: rigid bodies made of triangle meshes, and lights. Lengths are in metres."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyrl.spaces import Array

Colour = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Mesh:
    """Triangles, anticlockwise seen from outside. Never change one: what is built from it is cached."""

    vertices: Array
    faces: Array
    # One per vertex. Texture coordinates start at the image's top left corner.
    normals: Array
    uvs: Array


@dataclass(frozen=True, eq=False)
class Texture:
    """An image that repeats in both directions."""

    # (H, W, 3) bytes, and the linear value of each of the 256.
    texels: Array
    levels: Array
    # Whether the four nearest texels are blended, or the nearest is taken.
    bilinear: bool = True
    # (H, W, 1) bytes, unless all are opaque. Where it is 0, a colour texture cuts a hole in its surface.
    alpha: Array | None = None


# Images are read only when they are rendered, so a mesh's geometry depends on none.
TextureSource = Callable[[], Texture]


@dataclass(frozen=True)
class Material:
    """The metallic-roughness model. A texture replaces the value of the same name."""

    colour: Colour = (1.0, 1.0, 1.0)
    specular: float = 0.0
    roughness: float = 1.0
    metallic: float = 0.0
    emission: Colour = (0.0, 0.0, 0.0)
    colour_texture: TextureSource | None = None
    roughness_texture: TextureSource | None = None
    metallic_texture: TextureSource | None = None
    emission_texture: TextureSource | None = None
    # Below 1, what is behind shows through: by this much, or else by the colour texture's alpha.
    opacity: float = 1.0
    # Warnings about what it will be rendered without.
    flaws: tuple[str, ...] = ()


# What SAPIEN gives a mesh whose file says nothing. No file changes its `specular`.
FILE_MATERIAL = Material((0.6, 0.6, 0.6), specular=0.5)
NO_NORMAL_MAPS = "The Embree camera leaves out normal maps. env_cfg.camera_backend='vulkan' renders them."


@dataclass(frozen=True)
class Shape:
    mesh: Mesh
    material: Material = Material()
    # From the mesh to its body: the top three rows of an affine matrix, which may scale.
    placement: tuple[float, ...] = (1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0)
    # What segmentation images show: the id of the shape, and that of its body.
    labels: tuple[int, int] = (0, 0)
    # It scales the material's opacity.
    visibility: float = 1.0

    @property
    def is_translucent(self) -> bool:
        return min(self.visibility, self.material.opacity) < 1


# The shapes of one body move together.
Body = tuple[Shape, ...]


@dataclass
class Lights:
    ambient: Colour = (0.0, 0.0, 0.0)
    # (the direction in which the light travels, colour)
    directional: list[tuple[Array, Colour]] = field(default_factory=list)
    # (position, colour at a distance of one metre)
    point: list[tuple[Array, Colour]] = field(default_factory=list)


@dataclass(frozen=True)
class Lens:
    """A pinhole camera that looks along its z axis, with x to the right and y down. Sizes are in pixels."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    near: float
    far: float

    @classmethod
    def from_fov(cls, width: int, height: int, fovy: float, near: float, far: float) -> "Lens":
        focal = float(height / 2 / np.tan(fovy / 2))
        return cls(width, height, focal, focal, width / 2, height / 2, near, far)

    def resized(self, height: int) -> "Lens":
        """The same view at another resolution."""
        width = max(1, round(self.width * height / self.height))
        x, y = width / self.width, height / self.height
        return Lens(width, height, self.fx * x, self.fy * y, self.cx * x, self.cy * y, self.near, self.far)


class View(NamedTuple):
    lens: Lens
    # From the lens's axes to the world, 4x4.
    pose: Array


class Picture(NamedTuple):
    """(H, W, 3) bytes, (H, W) metres along the camera's axis, and (H, W, 2) labels. All are 0 for the sky."""

    rgb: Array
    depth: Array
    labels: Array


def placement(matrix: Array, scale: Array | Sequence[float] = (1, 1, 1)) -> tuple[float, ...]:
    """The `Shape.placement` that scales a mesh along its own axes and then moves it by a 4x4 matrix."""
    return tuple((matrix[:3] * [*scale, 1]).ravel().tolist())
