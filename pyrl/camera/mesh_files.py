"""Reads mesh and texture files, and gives them the materials that SAPIEN would."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from PIL import Image

from pyrl.camera import primitives
from pyrl.camera.scene import Material, Mesh, Shape, Texture
from pyrl.errors import InputError
from pyrl.spaces import Array

_LINEAR = np.linspace(0, 1, 256, dtype=np.float32)
_SRGB = np.where(_LINEAR <= 0.04045, _LINEAR / 12.92, ((_LINEAR + 0.055) / 1.055) ** 2.4).astype(np.float32)


class UndrawableMaterial(Exception):
    """Names a feature of a file's material that the camera does not have."""


@lru_cache(maxsize=128)
def load_shapes(path: Path) -> tuple[Shape, ...]:
    """One shape for each material of each object in the file."""
    if not path.is_file():
        raise InputError(f"The mesh file {path} does not exist. Check the task's assets.")
    scene = trimesh.load_scene(path, process=False)
    shapes = []
    for node in scene.graph.nodes_geometry:
        matrix, name = scene.graph[node]
        part = scene.geometry[name]
        if isinstance(part, trimesh.Trimesh) and len(part.faces):
            shapes.append(Shape(_mesh(part, matrix), _material(part)))
    return tuple(shapes)


def load_texture(source: Any, srgb: bool = False) -> Texture:
    image = Image.open(source) if isinstance(source, (str, Path)) else source
    return Texture(np.asarray(image.convert("RGB")), _SRGB if srgb else _LINEAR)


def _mesh(part: Any, matrix: Array) -> Mesh:
    uvs = getattr(part.visual, "uv", None)
    vertices = part.vertices @ matrix[:3, :3].T + matrix[:3, 3]
    normals = part.vertex_normals @ np.linalg.pinv(matrix[:3, :3])
    return primitives.from_arrays(
        vertices, part.faces, normals, None if uvs is None else uvs * [1, -1] + [0, 1]
    )


def _material(part: Any) -> Material:
    colour = part.visual.material.baseColorFactor / 255
    return Material(tuple(colour[:3]), specular=0.5)
