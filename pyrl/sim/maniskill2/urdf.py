"""The visuals of a URDF file, as SAPIEN reads them."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from trimesh.transformations import euler_matrix

from pyrl.errors import InputError
from pyrl.spaces import Array

# SAPIEN renders a cylinder as a capsule of the same length, whose axis is x where the URDF's is z.
_X_TO_Z = euler_matrix(0, np.pi / 2, 0)


class UrdfVisual(NamedTuple):
    # The builder's method that adds it, and that method's arguments.
    method: str
    sizes: dict[str, Any]
    origin: Array
    name: str
    colour: tuple[float, ...] | None


def read_visuals(source: Path | str, scale: float, package_dir: str) -> dict[str, list[UrdfVisual]]:
    """The visuals by link name. `source` is a file, or the XML itself."""
    if isinstance(source, Path):
        try:
            return _parse(source.read_bytes(), source.absolute().parent, scale, package_dir)
        except (OSError, ElementTree.ParseError, ValueError) as error:
            raise InputError(
                f"The URDF {source} cannot be read ({error}). Check the task's assets."
            ) from error
    return _parse(source.encode(), Path.cwd(), scale, package_dir)


@lru_cache(maxsize=16)
def _parse(xml: bytes, folder: Path, scale: float, package_dir: str) -> dict[str, list[UrdfVisual]]:
    robot = ElementTree.fromstring(xml)
    palette = {material.get("name"): material.find("color") for material in robot.findall("material")}

    def visual(element: ElementTree.Element, geometry: ElementTree.Element) -> UrdfVisual:
        placed = element.find("origin")
        origin = euler_matrix(*_numbers(placed, "rpy", "0 0 0"))
        origin[:3, 3] = _numbers(placed, "xyz", "0 0 0") * scale
        method, sizes = _geometry(geometry, folder, scale, package_dir)
        if method == "add_capsule_visual":
            origin = origin @ _X_TO_Z
        material, tint = element.find("material"), element.find("material/color")
        if material is not None and tint is None:
            tint = palette.get(material.get("name"))
        # SAPIEN leaves a mesh the colours of its own file.
        colour = None if tint is None or geometry.tag == "mesh" else tuple(_numbers(tint, "rgba", "1 1 1 1"))
        return UrdfVisual(method, sizes, origin, element.get("name", ""), colour)

    return {
        link.get("name", ""): [
            visual(element, geometry)
            for element in link.findall("visual")
            for geometry in element.findall("geometry/*")[:1]
        ]
        for link in robot.findall("link")
    }


def _geometry(
    element: ElementTree.Element, folder: Path, scale: float, package_dir: str
) -> tuple[str, dict[str, Any]]:
    if element.tag == "box":
        return "add_box_visual", {"half_size": _numbers(element, "size", "0 0 0") * scale / 2}
    if element.tag == "mesh":
        name = element.get("filename", "")
        if name.startswith("package://"):
            folder, name = Path(package_dir or folder), name.removeprefix("package://")
        sizes = {"filename": str(folder / name), "scale": _numbers(element, "scale", "1 1 1") * scale}
        return "add_visual_from_file", sizes
    radius = float(element.get("radius", 0)) * scale
    if element.tag == "sphere":
        return "add_sphere_visual", {"radius": radius}
    half_length = max(0.0, float(element.get("length", 0)) * scale / 2 - radius)
    return "add_capsule_visual", {"radius": radius, "half_length": half_length}


def _numbers(element: ElementTree.Element | None, key: str, default: str) -> Array:
    return np.array((default if element is None else element.get(key, default)).split(), float)
