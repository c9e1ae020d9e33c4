"""Reads mesh files, and gives them the materials and normals that SAPIEN would."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import collada
import numpy as np
import trimesh
from collada.common import DaeBrokenRefError, DaeUnsupportedError
from trimesh.resolvers import FilePathResolver

from pyrl.camera import primitives
from pyrl.camera.caching import SizedCache
from pyrl.camera.obj_files import read_obj
from pyrl.camera.scene import FILE_MATERIAL, NO_NORMAL_MAPS, Colour, Material, Mesh, Shape
from pyrl.camera.textures import TextureFile, load_texture
from pyrl.errors import InputError
from pyrl.spaces import Array

_IGNORED_TRANSFORM = 0.01


def _read_shapes(path: Path) -> tuple[Shape, ...]:
    """One shape for each material of each object in the file. No image is read yet."""
    if not path.is_file():
        raise InputError(f"The mesh file {path} does not exist. Check the task's assets.")
    readers = dict.fromkeys((".glb", ".gltf", ".stl", ".ply"), _trimesh_shapes)
    read = {**readers, ".obj": read_obj, ".dae": _collada_shapes}.get(path.suffix.lower())
    if read is None:
        raise InputError(
            f"The Embree camera cannot read meshes in the {path.suffix} format ({path}). Convert the file "
            "to OBJ or glTF, or set env_cfg.camera_backend='vulkan'."
        )
    try:
        return tuple(read(path))
    # The parsers meet a damaged file with errors of every kind.
    except Exception as error:
        raise InputError(
            f"The mesh file {path} cannot be read ({error}). Check the task's assets."
        ) from error


def _size(shapes: tuple[Shape, ...]) -> int:
    return sum(array.nbytes for shape in shapes for array in vars(shape.mesh).values())


load_shapes = SizedCache(_read_shapes, _size)


class _Neighbours(FilePathResolver):
    """Finds what a file refers to in any folder. trimesh would drop an image that is missing in silence."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), allow_anywhere=True)
        self.flaws: tuple[str, ...] = ()

    def get(self, name: str) -> Any:
        try:
            return super().get(unquote(name))
        except OSError:
            self.flaws += (f"{Path(self.parent, name)} cannot be read, so its mesh is rendered without it.",)
            raise


def _trimesh_shapes(path: Path) -> Iterator[Shape]:
    neighbours = _Neighbours(path)
    scene = trimesh.load_scene(path, resolver=neighbours, process=False)
    if scene.is_empty:
        raise ValueError("it has no vertices")
    materials: dict[int, Material] = {}
    for node in scene.graph.nodes_geometry:
        matrix, name = scene.graph[node]
        part = scene.geometry[name]
        if not isinstance(part, trimesh.Trimesh) or not len(part.faces):
            continue
        # `vertex_normals` makes some up where the file has none.
        normals = part.vertex_normals if "vertex_normals" in part._cache else None
        mesh = _mesh(part.vertices, part.faces, normals, getattr(part.visual, "uv", None), matrix)
        if path.suffix.lower() in (".stl", ".ply"):
            yield Shape(mesh)
        else:
            source = getattr(part.visual, "material", None)
            yield Shape(mesh, materials.setdefault(id(source), _gltf_material(source, neighbours.flaws)))


def _mesh(vertices: Array, faces: Array, normals: Array | None, uvs: Array | None, matrix: Array) -> Mesh:
    """`matrix` places the part within its file, and `uvs` start at the bottom left."""
    # SAPIEN skips so small a transform: the Panda's fourth link appears 3 mm from where its file says.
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


def _gltf_material(source: Any, flaws: tuple[str, ...]) -> Material:
    def said(name: str, default: Any = None) -> Any:
        value = getattr(source, name, None)
        return default if value is None else value

    rgba = np.array(said("baseColorFactor", [255] * 4)) / 255
    images = {
        "colour_texture": (said("baseColorTexture"), True, None),
        "emission_texture": (said("emissiveTexture"), True, None),
        "roughness_texture": (said("metallicRoughnessTexture"), False, "G"),
        "metallic_texture": (said("metallicRoughnessTexture"), False, "B"),
    }
    textures: dict[str, Any] = {
        name: cache(partial(load_texture, *how)) for name, how in images.items() if how[0] is not None
    }
    return replace(
        FILE_MATERIAL,
        colour=_colour(rgba),
        roughness=said("roughnessFactor", 1.0),
        metallic=said("metallicFactor", 1.0),
        emission=_colour(said("emissiveFactor", 0)),
        # SAPIEN takes a wholly transparent material for a modelling mistake, and renders it opaque.
        opacity=float(rgba[3]) or 1.0,
        flaws=flaws if said("normalTexture") is None else (*flaws, NO_NORMAL_MAPS),
        **textures,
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
            yield Shape(mesh, _collada_material(binding and binding.target, path.parent))


def _collada_material(source: Any, folder: Path) -> Material:
    if source is None:
        return FILE_MATERIAL
    effect = source.effect
    values: dict[str, Any] = {"flaws": () if effect.bumpmap is None else (NO_NORMAL_MAPS,)}
    if isinstance(effect.transparent, tuple) and isinstance(effect.transparency, float):
        values["opacity"] = effect.transparent[3] * effect.transparency or 1.0
    for name, value in (("colour", effect.diffuse), ("emission", effect.emission)):
        if isinstance(value, collada.material.Map):
            image = unquote(value.sampler.surface.image.path.strip()).removeprefix("file://")
            values[f"{name}_texture"] = TextureFile(folder / image, srgb=True)
        elif value is not None:
            values[name] = _colour(value)
    if isinstance(effect.shininess, float):
        values["roughness"] = 1 - 0.4 * min(max(effect.shininess, 0) / 1000, 1) ** 0.5
    return replace(FILE_MATERIAL, **values)


def _colour(values: Any) -> Colour:
    red, green, blue = np.resize(np.array(values, float), 3).tolist()
    return red, green, blue
