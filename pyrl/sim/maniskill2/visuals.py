"""Stand-ins for SAPIEN's materials and render bodies. They only remember what a task tells them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from pyrl.camera import primitives
from pyrl.camera.scene import NO_NORMAL_MAPS, Material, Mesh, Shape, Texture, TextureSource, placement
from pyrl.camera.textures import TextureFile, load_texture
from pyrl.errors import InputError
from pyrl.spaces import Array

# SAPIEN's names for what the camera's Material holds.
_VALUES = {"specular": "specular", "roughness": "roughness", "metallic": "metallic"}
_COLOURS = {"base_color": "colour", "emission": "emission"}
_TEXTURES = {
    "diffuse_texture": "colour_texture",
    "roughness_texture": "roughness_texture",
    "metallic_texture": "metallic_texture",
    "emission_texture": "emission_texture",
}
_ONLY_REPEATS = (
    "The Embree camera repeats every texture, whatever its address_mode. "
    "env_cfg.camera_backend='vulkan' follows that mode."
)


def cannot_render(feature: str) -> InputError:
    return InputError(
        f"The Embree camera cannot render {feature}. Set env_cfg.camera_backend='vulkan'; "
        "`pyrl doctor` says whether Vulkan works here."
    )


class Edits:
    """Counts changes to what one env shows, so that its camera knows when to look again."""

    def __init__(self) -> None:
        self.count = 0
        # Each visual that is not wholly visible, with its visibility. Tasks change these for every frame.
        self.faded: set[tuple[RecordedVisual, float]] = set()


class RecordedMaterial:
    """Takes `material.x = value` and `material.set_x(value)` like a `RenderMaterial`."""

    _DEFAULTS: dict[str, Any] = {
        **dict.fromkeys([*_TEXTURES, "normal_texture", "transmission_texture"]),
        "base_color": (1.0, 1.0, 1.0, 1.0),
        "emission": (0.0, 0.0, 0.0, 1.0),
        "specular": 0.0,
        "roughness": 1.0,
        "metallic": 0.0,
        # Only the ray tracer reads these.
        "ior": 1.0,
        "transmission": 0.0,
    }

    def __init__(self, edits: Edits, original: Material = Material()) -> None:  # noqa: B008
        self.__dict__.update(_edits=edits, _original=original, _changes={})

    def __setattr__(self, name: str, value: Any) -> None:
        name = name.removesuffix("_filename")
        if name not in self._DEFAULTS:
            raise AttributeError(f"A material has no {name}")
        self._changes[name] = tuple(map(float, value)) if name in _COLOURS else value
        self._edits.count += 1

    def __getattr__(self, name: str) -> Any:
        if name.startswith("set_"):
            return partial(setattr, self, name.removeprefix("set_").removesuffix("_from_file"))
        if name.removesuffix("_filename") not in self._DEFAULTS:
            raise AttributeError(f"A material has no {name}")
        if name in self._changes:
            return self._changes[name]
        if name in _COLOURS:
            alpha = self._original.opacity if name == "base_color" else 1.0
            return [*getattr(self._original, _COLOURS[name]), alpha]
        if name.endswith("_filename"):
            return self._changes.get(name.removesuffix("_filename")) or ""
        return getattr(self._original, name) if name in _VALUES else self._DEFAULTS[name]

    def applied_to(self, material: Material) -> Material:
        changes = self._changes
        values: dict[str, Any] = {
            ours: float(changes[name]) for name, ours in _VALUES.items() if name in changes
        }
        values |= {ours: changes[name][:3] for name, ours in _COLOURS.items() if name in changes}
        values |= {ours: _texture(changes[name]) for name, ours in _TEXTURES.items() if name in changes}
        if "base_color" in changes:
            values["opacity"] = changes["base_color"][3]
        flaws = [*material.flaws, *([NO_NORMAL_MAPS] if changes.get("normal_texture") is not None else [])]
        if any(getattr(changes.get(name), "address_mode", "repeat") != "repeat" for name in _TEXTURES):
            flaws.append(_ONLY_REPEATS)
        return replace(material, flaws=tuple(flaws), **values)


@dataclass(frozen=True, eq=False)
class RecordedTexture:
    """Takes the arguments of the renderer's `create_texture_from_file` and `create_texture_from_array`."""

    filename: str = ""
    mipmap_levels: int = 1
    filter_mode: str = "linear"
    address_mode: str = "repeat"
    array: Array | None = None

    @classmethod
    def from_array(cls, array: Array, *args: Any, **kwargs: Any) -> "RecordedTexture":
        return replace(cls("", *args, **kwargs), array=array.copy())

    def __call__(self) -> Texture:
        bilinear = self.filter_mode == "linear"
        if self.array is None:
            return TextureFile(Path(self.filename), bilinear=bilinear)()
        return replace(load_texture(self.array, srgb=True), bilinear=bilinear)


def _texture(source: RecordedTexture | str | None) -> TextureSource | None:
    # A material's own `set_*_texture_from_file` does not blend texels.
    return TextureFile(Path(source), bilinear=False) if isinstance(source, str) else source


@dataclass
class RecordedShape:
    """A `RenderShape`: some parts of a visual, with the task's changes to their material."""

    load: Callable[[], Sequence[Shape]]
    material: RecordedMaterial
    # Whether the material stands in place of the parts' own.
    replaces: bool = False

    def set_material(self, material: RecordedMaterial) -> None:
        self.material, self.replaces = material, True
        material._edits.count += 1

    @property
    def mesh(self) -> SimpleNamespace:
        mesh = primitives.merge([part.mesh for part in self.load()])
        indices = mesh.faces.astype(np.uint32).ravel()
        return SimpleNamespace(vertices=mesh.vertices, indices=indices, normals=mesh.normals, uvs=mesh.uvs)

    def parts(self) -> list[tuple[Mesh, Material]]:
        return [
            (part.mesh, self.material.applied_to(Material() if self.replaces else part.material))
            for part in self.load()
        ]


@dataclass(eq=False)
class RecordedVisual:
    """A `RenderBody`: one visual of one actor."""

    type: str
    load: Callable[[], Sequence[Shape]]
    local_pose: Any
    scale: Array
    material: RecordedMaterial | None
    name: str
    edits: Edits
    # Reading mesh files is slow, and state observations do not need them. Until it is rendered, such a
    # visual then offers one shape for the whole file instead of one for each material.
    read_lazily: bool
    visual_id: int = 0
    actor_id: int = 0
    visibility: float = 1.0
    shade_flat: bool = False
    # The half_lengths, radius and half_length of a primitive.
    sizes: dict[str, Any] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        if name in ("get_name", "get_visual_id", "get_actor_id"):
            return partial(getattr, self, name.removeprefix("get_"))
        if name in self.__dict__.get("sizes", ()):
            return self.sizes[name]
        raise AttributeError(f"A render body has no {name} without Vulkan")

    def set_name(self, name: str) -> None:
        self.name = name

    def set_visual_id(self, id: int) -> None:
        self.visual_id = id
        self.edits.count += 1

    def set_visibility(self, visibility: float) -> None:
        self.edits.faded.discard((self, self.visibility))
        self.visibility = float(visibility)
        if self.visibility < 1:
            self.edits.faded.add((self, self.visibility))

    set_visible = set_visibility

    def get_render_shapes(self) -> list[RecordedShape]:
        return self._render_shapes

    @cached_property
    def _render_shapes(self) -> list[RecordedShape]:
        if self.read_lazily:
            return [
                RecordedShape(self.load, self.material or RecordedMaterial(self.edits), bool(self.material))
            ]
        return [
            RecordedShape(
                partial(tuple, [part]),
                self.material or RecordedMaterial(self.edits, part.material),
                bool(self.material),
            )
            for part in self.load()
        ]

    def shapes(self) -> list[Shape]:
        """What the camera renders for it."""
        if self.visibility <= 0:
            return []
        where = placement(self.local_pose.to_transformation_matrix(), self.scale)
        labels, visibility = (self.visual_id, self.actor_id), min(self.visibility, 1.0)
        return [
            Shape(primitives.faceted(mesh) if self.shade_flat else mesh, material, where, labels, visibility)
            for shape in self._render_shapes
            for mesh, material in shape.parts()
            if material.opacity > 0 or material.colour_texture
        ]
