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


def read_obj(path: Path) -> Iterator[Shape]:
    """One shape for each material, in SAPIEN's order."""
    lists: dict[str, list[str]] = {"v": [], "vt": [], "vn": []}
    materials: dict[str | None, dict[str, Any]] = {None: {}}
    names: list[str | None] = [None]
    runs: list[list[str]] = [[]]
    missing: dict[str, Any] = {}
    for key, rest in _statements(path):
        if key in lists:
            lists[key].append(rest.partition("#")[0])
        elif key == "f":
            face = rest.partition("#")[0]
            runs[-1].append(_counted_forwards(face, lists) if "-" in face else face)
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

    positions, widths = _table(lists["v"], 4)
    # A fourth number is a weight. Six are a position and a colour.
    vertices = positions[:, :3] / np.where(widths == 4, positions[:, 3], 1)[:, None]
    # Row 0 is for corners that name none.
    uvs = _table(["0 1", *lists["vt"]], 2)[0] * [1, -1] + [0, 1]
    normals = _table(["", *lists["vn"]], 3)[0]
    faces: dict[str | None, list[str]] = defaultdict(list)
    for name, run in zip(names, runs, strict=True):
        faces[name] += [face for face in run if len(face.split()) >= 3]
    for name, values in materials.items():
        if faces[name]:
            mesh = _mesh(faces[name], vertices, uvs, normals)
            yield Shape(mesh, replace(FILE_MATERIAL, **{**missing, **values}))


def _statements(path: Path) -> Iterator[tuple[str, str]]:
    """Each line's first word, in lower case, and the rest. Names keep their bytes, whatever the encoding."""
    text = path.read_text("utf-8-sig", "surrogateescape").replace("\\\n", " ")
    for line in text.split("\n"):
        if words := line.split(None, 1):
            yield words[0].lower(), words[1].strip() if len(words) > 1 else ""


def _counted_forwards(face: str, lists: dict[str, list[str]]) -> str:
    """A negative number counts back from the latest entry of its list."""

    def corner(word: str) -> str:
        parts = zip(word.split("/"), lists.values(), strict=False)
        return "/".join(str(int(n) + len(entries) + 1) if "-" in n else n for n, entries in parts)

    return " ".join(map(corner, face.split()))


def _table(lines: list[str], width: int) -> tuple[Array, Array]:
    """The first numbers of each line, filled up with zeros, and how many each line has."""
    counts = np.array([len(line.split()) for line in lines])
    numbers = np.fromiter(map(float, " ".join([*lines, "0"]).split()), float)
    places = (counts.cumsum() - counts)[:, None] + np.arange(width)
    return numbers[np.where(np.arange(width) < counts[:, None], places, -1)], counts


def _mesh(faces: list[str], vertices: Array, uvs: Array, normals: Array) -> Mesh:
    words = " ".join(faces).replace("//", "/0/").split()
    # The positions of each corner's vertex, texture coordinates and normal in their lists, from 1.
    corners = _table([word.replace("/", " ") for word in words], 3)[0].astype(int)
    if corners.min() < 0 or not corners[:, 0].all():
        raise ValueError("a face names a vertex that does not exist")
    points, sizes = vertices[corners[:, 0] - 1], np.array([len(face.split()) for face in faces])
    rows = _in_step(points, sizes)
    order = rows[primitives.triangulate(points[rows], sizes).ravel()]
    points, (_, uv, normal) = points[order], corners[order].T
    # Without normals a face is shaded flat. Files that name normals or coordinates they lack are common.
    flat = primitives.face_normals(points.reshape(-1, 3, 3)).repeat(3, axis=0)
    given = normals[np.where(normal < len(normals), normal, 0)]
    shading = np.where(given.any(axis=1, keepdims=True), given, flat)
    return primitives.from_arrays(
        points, np.arange(len(points)), shading, uvs[np.where(uv < len(uvs), uv, 0)]
    )


def _in_step(points: Array, sizes: Array) -> Array:
    """An order that starts both sides of a polygon at one corner, so that the camera finds twin triangles."""
    rows = np.arange(len(points))
    firsts: dict[frozenset[bytes], bytes] = {}
    for stop, size in zip(sizes.cumsum()[sizes > 3].tolist(), sizes[sizes > 3].tolist(), strict=True):
        places = [point.tobytes() for point in points[stop - size : stop]]
        if start := places.index(firsts.setdefault(frozenset(places), places[0])):
            rows[stop - size : stop] = np.roll(rows[stop - size : stop], -start)
    return rows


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
            # SAPIEN takes a wholly transparent material for a modelling mistake, and renders it opaque.
            values["opacity"] = (float(numbers[-1]) if key == "d" else 1 - float(numbers[0])) or 1.0
        elif key in _MAPS:
            field, srgb = _MAPS[key]
            values[field] = TextureFile(_beside(mesh, _MAP_OPTIONS.sub("", rest, count=1)), srgb)
        elif key in ("norm", "map_kn"):
            values["flaws"] = (NO_NORMAL_MAPS,)
    return last


def _beside(mesh: Path, name: str) -> Path:
    return Path(os.path.realpath(mesh.parent / name.strip('"').replace("\\", "/")))
