"""Reads mesh and texture files, and gives them the materials and normals that SAPIEN would."""

import io
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import collada
import numpy as np
import trimesh
from collada.common import DaeBrokenRefError, DaeUnsupportedError
from PIL import Image

from pyrl.camera import primitives
from pyrl.camera.scene import Colour, Material, Mesh, Shape, Texture
from pyrl.errors import InputError
from pyrl.spaces import Array

_LINEAR = np.linspace(0, 1, 256, dtype=np.float32)
_SRGB = np.where(_LINEAR <= 0.04045, _LINEAR / 12.92, ((_LINEAR + 0.055) / 1.055) ** 2.4).astype(np.float32)
# SAPIEN gives this to every material from a file, whatever the file says.
_SPECULAR = 0.5
_IGNORED_TRANSFORM = 0.01
_DEFAULT_GREY = (0.6, 0.6, 0.6)
_MTL_MAPS = {"map_ke": "emission_texture", "map_pr": "roughness_texture", "map_pm": "metallic_texture"}


class Undrawable(Exception):
    """Names a feature of a file that the camera does not have."""


@lru_cache(maxsize=128)
def load_shapes(path: Path) -> tuple[Shape, ...]:
    """One shape for each material of each object in the file."""
    if not path.is_file():
        raise InputError(f"The mesh file {path} does not exist. Check the task's assets.")
    suffix = path.suffix.lower()
    if suffix not in (".dae", ".obj", ".glb", ".gltf", ".stl", ".ply"):
        raise Undrawable(f"meshes in the {suffix} format")
    try:
        shapes = tuple(_collada_shapes(path) if suffix == ".dae" else _trimesh_shapes(path, suffix))
    except (Undrawable, InputError):
        raise
    # The parsers meet a damaged file with errors of every kind.
    except Exception as error:
        raise InputError(
            f"The mesh file {path} cannot be read ({error}). Check the task's assets."
        ) from error
    if not shapes:
        raise InputError(f"The mesh file {path} holds no triangles. Check the task's assets.")
    return shapes


def load_texture(source: Any, srgb: bool = False, channel: str | None = None) -> Texture:
    """From a file, an array of bytes or a PIL image. A `channel`, such as "G", stands for all three."""
    try:
        image = Image.fromarray(source) if isinstance(source, np.ndarray) else source
        image = (image if isinstance(image, Image.Image) else Image.open(image)).convert("RGBA")
    except OSError as error:
        raise InputError(
            f"The texture {source} cannot be read ({error}). Check the task's assets."
        ) from error
    if not np.asarray(image.getchannel("A")).all():
        raise Undrawable("textures with see-through texels")
    texels = np.asarray((image.getchannel(channel) if channel else image).convert("RGB"))
    return Texture(texels, _SRGB if srgb else _LINEAR)


def _trimesh_shapes(path: Path, suffix: str) -> Iterator[Shape]:
    scene = trimesh.load_scene(path, process=False)
    for node in scene.graph.nodes_geometry:
        matrix, name = scene.graph[node]
        part = scene.geometry[name]
        if not isinstance(part, trimesh.Trimesh) or not len(part.faces):
            continue
        # `vertex_normals` makes some up where the file has none.
        normals = part.vertex_normals if "vertex_normals" in part._cache else None
        mesh = _mesh(part.vertices, part.faces, normals, getattr(part.visual, "uv", None), matrix)
        source = getattr(part.visual, "material", None)
        if suffix == ".obj":
            # Its corners belong to one face each, so without normals it is shaded flat.
            yield Shape(
                primitives.faceted(mesh) if normals is None else mesh, _mtl_material(source, path.parent)
            )
        else:
            yield Shape(mesh, _gltf_material(source) if suffix in (".glb", ".gltf") else Material())


def _mesh(vertices: Array, faces: Array, normals: Array | None, uvs: Array | None, matrix: Array) -> Mesh:
    """`matrix` places the part within its file, and `uvs` start at the bottom left."""
    # SAPIEN skips so small a transform, and thus draws the Panda's fourth link 3 mm from where its file says.
    if np.abs(matrix - np.eye(4)).max() <= _IGNORED_TRANSFORM:
        matrix = np.eye(4)
    vertices = vertices @ matrix[:3, :3].T + matrix[:3, 3]
    faces = faces[:, ::-1] if np.linalg.det(matrix) < 0 else faces
    if normals is None:
        # A vertex takes the normal of the last face that uses it.
        normals = np.zeros_like(vertices)
        normals[faces] = primitives.face_normals(vertices[faces])[:, None]
    else:
        normals = normals @ np.linalg.pinv(matrix[:3, :3])
    return primitives.from_arrays(
        vertices, faces, normals, None if uvs is None else uvs[:, :2] * [1, -1] + [0, 1]
    )


def _mtl_material(source: Any, folder: Path) -> Material:
    said = getattr(source, "kwargs", {})
    _refuse(has_normal_map="norm" in said, opacity=float(said.get("d", [1])[0]))
    textures = {
        name: load_texture(folder / said[key][-1], srgb=key == "map_ke")
        for key, name in _MTL_MAPS.items()
        if key in said
    }
    # Where the file names no image, trimesh makes one up.
    if getattr(source, "image", None) is not None and "file_path" in source.image.info:
        textures["colour_texture"] = load_texture(source.image, srgb=True)
    return Material(
        _colour(said.get("kd", _DEFAULT_GREY)),
        _SPECULAR,
        float(said.get("pr", [1])[0]),
        float(said.get("pm", [0])[0]),
        _colour(said.get("ke", 0)),
        **textures,
    )


def _gltf_material(source: Any) -> Material:
    def said(name: str, default: Any = None) -> Any:
        value = getattr(source, name, None)
        return default if value is None else value

    rgba = np.array(said("baseColorFactor", [255] * 4)) / 255
    _refuse(has_normal_map=said("normalTexture") is not None, opacity=rgba[3])
    images = {
        "colour_texture": (said("baseColorTexture"), True, None),
        "emission_texture": (said("emissiveTexture"), True, None),
        "roughness_texture": (said("metallicRoughnessTexture"), False, "G"),
        "metallic_texture": (said("metallicRoughnessTexture"), False, "B"),
    }
    return Material(
        _colour(rgba),
        _SPECULAR,
        said("roughnessFactor", 1.0),
        said("metallicFactor", 1.0),
        _colour(said("emissiveFactor", 0)),
        **{name: load_texture(*how) for name, how in images.items() if how[0] is not None},
    )


def _collada_shapes(path: Path) -> Iterator[Shape]:
    """Not through trimesh, which would drop the file's unit and spend most of its time merging vertices."""
    document = collada.Collada(str(path), ignore=[DaeUnsupportedError, DaeBrokenRefError])
    to_metres = np.diag([document.assetInfo.unitmeter or 1.0] * 3 + [1.0])
    for geometry in document.scene.objects("geometry"):
        for primitive in geometry.original.primitives:
            part = primitive.triangleset() if hasattr(primitive, "triangleset") else primitive
            if not isinstance(part, collada.triangleset.TriangleSet) or not len(part):
                continue
            corners = part.vertex[part.vertex_index.ravel()]
            normals = None if part.normal is None else part.normal[part.normal_index.ravel()]
            uvs = part.texcoordset[0][part.texcoord_indexset[0].ravel()] if part.texcoordset else None
            faces = np.arange(len(corners)).reshape(-1, 3)
            binding = geometry.materialnodebysymbol.get(primitive.material)
            mesh = _mesh(corners, faces, normals, uvs, to_metres @ geometry.matrix)
            yield Shape(mesh, _collada_material(binding and binding.target))


def _collada_material(source: Any) -> Material:
    if source is None:
        return Material(_DEFAULT_GREY, _SPECULAR)
    effect = source.effect
    if isinstance(effect.transparent, tuple) and isinstance(effect.transparency, float):
        # SAPIEN takes a wholly transparent material for a modelling mistake, and draws it opaque.
        _refuse(has_normal_map=False, opacity=effect.transparent[3] * effect.transparency or 1)
    _refuse(has_normal_map=effect.bumpmap is not None, opacity=1)
    values: dict[str, Any] = {"colour": _DEFAULT_GREY}
    for name, value in (("colour", effect.diffuse), ("emission", effect.emission)):
        if isinstance(value, collada.material.Map):
            values[f"{name}_texture"] = load_texture(io.BytesIO(value.sampler.surface.image.data), srgb=True)
        elif value is not None:
            values[name] = _colour(value)
    if isinstance(effect.shininess, float):
        values["roughness"] = 1 - 0.4 * min(max(effect.shininess, 0) / 1000, 1) ** 0.5
    return Material(specular=_SPECULAR, **values)


def _colour(values: Any) -> Colour:
    red, green, blue = np.resize(np.array(values, float), 3).tolist()
    return red, green, blue


def _refuse(has_normal_map: bool, opacity: float) -> None:
    if has_normal_map:
        raise Undrawable("normal maps")
    if opacity < 1:
        raise Undrawable("transparent materials")
