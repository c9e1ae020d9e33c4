"""Reads OBJ and MTL files by the rules of Assimp, which is SAPIEN's mesh loader.

trimesh has other rules, and drops in silence the material of a scan that has no `usemtl` line, a texture
outside the mesh's folder, and any texture with options.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyrl.camera import primitives
from pyrl.camera.scene import FILE_MATERIAL, NO_NORMAL_MAPS, Mesh, Shape
from pyrl.camera.textures import TextureFile
from pyrl.spaces import Array

_COLOURS = {"kd": "colour", "ke": "emission"}
_NUMBERS = {"pr": "roughness", "pm": "metallic"}
# The material's field, and whether the image is in sRGB. SAPIEN ignores bump, specular and opacity maps.
_MAPS = {
    "map_kd": ("colour_texture", True),
    "map_ke": ("emission_texture", True),
    "map_emissive": ("emission_texture", True),
    "map_pr": ("roughness_texture", False),
    "map_pm": ("metallic_texture", False),
}
# Such as "-s 2 2 2 -clamp on", before a map's file. SAPIEN ignores these too.
_MAP_OPTIONS = re.compile(r"(-(imfchan|type)\s+\S+\s+|-\w+\s+((on|off|[-+.\de]+)\s+)+)*")

# The positions of a corner's vertex, texture coordinates and normal in their lists, from 1. 0 is for none.
_Corner = list[int]


def read_obj(path: Path) -> Iterator[Shape]:
    """One shape for each material, in SAPIEN's order."""
    lists: dict[str, list[list[str]]] = {"v": [], "vt": [], "vn": []}
    materials: dict[str | None, dict[str, Any]] = {None: {}}
    names: list[str | None] = [None]
    runs: list[list[list[_Corner]]] = [[]]
    missing: dict[str, Any] = {}
    for key, rest in _statements(path):
        if key in lists:
            lists[key].append(rest.partition("#")[0].split())
        elif key == "f":
            sizes = [len(each) for each in lists.values()]
            runs[-1].append([_corner(word, sizes) for word in rest.partition("#")[0].split()])
        elif key == "usemtl" and rest:
            materials.setdefault(rest, {})
            names.append(rest)
            runs.append([])
        elif key == "mtllib":
            # Until a `usemtl` says otherwise, the library's last material holds.
            named = _beside(path, rest)
            if found := [each for each in (named, path.with_suffix(".mtl")) if each.is_file()]:
                names[-1] = _read_mtl(found[0], path, materials) or names[-1]
            else:
                missing = {"flaws": (f"The material file {named} does not exist, so its mesh is grey.",)}
    if not lists["v"]:
        raise ValueError("it has no vertices")

    # A fourth number is a weight. Six are a position and a colour.
    weights = np.array([row[3] if len(row) == 4 else 1 for row in lists["v"]], float)[:, None]
    vertices = _table(lists["v"], 3)[1:] / weights
    uvs, normals = _table(lists["vt"], 2) * [1, -1] + [0, 1], _table(lists["vn"], 3)
    uvs[0] = 0
    polygons: dict[str | None, list[list[_Corner]]] = defaultdict(list)
    for name, run in zip(names, runs, strict=True):
        polygons[name] += [polygon for polygon in run if len(polygon) >= 3]
    for name, values in materials.items():
        if polygons[name]:
            mesh = _mesh(polygons[name], vertices, uvs, normals)
            yield Shape(mesh, replace(FILE_MATERIAL, **{**missing, **values}))


def _statements(path: Path) -> Iterator[tuple[str, str]]:
    """Each line's first word, in lower case, and the rest. Names keep their bytes, whatever the encoding."""
    text = path.read_text("utf-8-sig", "surrogateescape").replace("\\\n", " ")
    for line in text.split("\n"):
        if words := line.split(None, 1):
            yield words[0].lower(), words[1].strip() if len(words) > 1 else ""


def _corner(word: str, sizes: list[int]) -> _Corner:
    """A negative number counts back from the latest entry."""
    numbers = [int(part or 0) for part in f"{word}//".split("/")[:3]]
    return [n + size + 1 if n < 0 else n for n, size in zip(numbers, sizes, strict=True)]


def _table(rows: list[list[str]], width: int) -> Array:
    """With a row of zeros first, for corners that name none."""
    return np.array([[*row, 0, 0, 0][:width] for row in [[], *rows]], float)


def _mesh(polygons: list[list[_Corner]], vertices: Array, uvs: Array, normals: Array) -> Mesh:
    corners = np.array([corner for polygon in _in_step(polygons, vertices) for corner in polygon])
    if corners.min() < 0 or not corners[:, 0].all():
        raise ValueError("a face names a vertex that does not exist")
    points = vertices[corners[:, 0] - 1]
    order = primitives.triangulate(points, np.array([len(polygon) for polygon in polygons])).ravel()
    points, (_, uv, normal) = points[order], corners[order].T
    # Without normals a face is shaded flat. Files that name normals or coordinates they lack are common.
    flat = primitives.face_normals(points.reshape(-1, 3, 3)).repeat(3, axis=0)
    given = normals[np.where(normal < len(normals), normal, 0)]
    shading = np.where(given.any(axis=1, keepdims=True), given, flat)
    return primitives.from_arrays(
        points, np.arange(len(points)), shading, uvs[np.where(uv < len(uvs), uv, 0)]
    )


def _in_step(polygons: list[list[_Corner]], vertices: Array) -> Iterator[list[_Corner]]:
    """Start both sides of a two-sided polygon at one corner, so that the camera finds twin triangles."""
    firsts: dict[frozenset[bytes], bytes] = {}
    for polygon in polygons:
        start = 0
        if len(polygon) > 3:
            places = [vertices[corner[0] - 1].tobytes() for corner in polygon]
            start = places.index(firsts.setdefault(frozenset(places), places[0]))
        yield polygon[start:] + polygon[:start]


def _read_mtl(path: Path, mesh: Path, materials: dict[str | None, dict[str, Any]]) -> str | None:
    """Add to `materials`, and return the last one's name. Paths start from the mesh's folder."""
    last = None
    for key, rest in _statements(path):
        values = materials[last]
        numbers = rest.partition("#")[0].split()
        if key == "newmtl":
            last = rest or "unnamed"
            materials.setdefault(last, {})
        elif not numbers:
            continue
        elif key in _COLOURS:
            values[_COLOURS[key]] = tuple(map(float, [*numbers, "0", "0"][:3]))
        elif key in _NUMBERS:
            values[_NUMBERS[key]] = float(numbers[0])
        elif key in ("d", "tr"):
            # SAPIEN takes a wholly transparent material for a modelling mistake, and draws it opaque.
            values["opacity"] = (float(numbers[-1]) if key == "d" else 1 - float(numbers[0])) or 1.0
        elif key in _MAPS:
            field, srgb = _MAPS[key]
            values[field] = TextureFile(_beside(mesh, _MAP_OPTIONS.sub("", rest, count=1)), srgb)
        elif key in ("norm", "map_kn"):
            values["flaws"] = (NO_NORMAL_MAPS,)
    return last


def _beside(mesh: Path, name: str) -> Path:
    return Path(os.path.realpath(mesh.parent / name.strip('"').replace("\\", "/")))
