"""SAPIEN's builders, with their visuals recorded and everything else passed on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyrl.camera import mesh_files, primitives
from pyrl.camera.scene import Mesh, Shape
from pyrl.sim.maniskill2.simulator import sapien
from pyrl.sim.maniskill2.urdf import UrdfVisual, read_visuals
from pyrl.sim.maniskill2.visuals import Edits, RecordedMaterial, RecordedVisual

_ONES = (1.0, 1.0, 1.0)
_ORIGIN = sapien.Pose()


class Forwarding:
    """Behaves as the SAPIEN object `real`, apart from what a subclass defines."""

    real: Any

    def __init__(self, real: Any) -> None:
        self.__dict__["real"] = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self.real), name) and not hasattr(type(self), name):
            setattr(self.real, name, value)
        else:
            super().__setattr__(name, value)


class VisualRecorder(Forwarding):
    """The part of a `Scene` that hands out builders, and keeps the visuals of what they build."""

    def __init__(self, scene: Any, edits: Edits, read_lazily: bool, refusals: list[str]) -> None:
        super().__init__(scene)
        self.edits = edits
        edits.faded.clear()
        self.read_lazily = read_lazily
        # Features in use that cannot be rendered. They are an error only once a picture is asked for.
        self.refusals = list(refusals)
        self.visuals: dict[int, list[RecordedVisual]] = {}
        self._actors: dict[int, Any] = {}
        self._visual_count = 0

    def add_visuals(self, actor: Any, visuals: list[RecordedVisual]) -> None:
        for visual in visuals:
            visual.visual_id, visual.actor_id = self.generate_unique_render_id(), actor.id
        self.visuals[actor.id], self._actors[actor.id] = visuals, actor
        self.edits.count += 1

    def generate_unique_render_id(self) -> int:
        self._visual_count += 1
        return self._visual_count

    def create_actor_builder(self) -> "ActorBuilder":
        return ActorBuilder(self.real.create_actor_builder(), self)

    def create_articulation_builder(self) -> "ArticulationBuilder":
        return ArticulationBuilder(self.real.create_articulation_builder(), self)

    def create_urdf_loader(self) -> "UrdfLoader":
        return UrdfLoader(self.real.create_urdf_loader(), self)


class ActorBuilder(Forwarding):
    """Also stands in for a `LinkBuilder`. `color` and `material` share a position, as in SAPIEN."""

    def __init__(self, real: Any, recorder: VisualRecorder) -> None:
        super().__init__(real)
        self._recorder = recorder
        self.visuals: list[RecordedVisual] = []

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.real, name)

        def chained(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            return self if result is self.real else result

        return chained

    def add_box_visual(
        self,
        pose: Any = _ORIGIN,
        half_size: Any = _ONES,
        color: Any = _ONES,
        name: str = "",
        material: Any = None,
    ) -> "ActorBuilder":
        sizes = {"half_lengths": np.array(half_size, np.float32)}
        return self._add_primitive("box", primitives.cube, pose, half_size, material or color, name, sizes)

    def add_sphere_visual(
        self, pose: Any = _ORIGIN, radius: float = 1, color: Any = _ONES, name: str = "", material: Any = None
    ) -> "ActorBuilder":
        look, sizes = material or color, {"radius": radius}
        return self._add_primitive("sphere", primitives.sphere, pose, [radius] * 3, look, name, sizes)

    def add_capsule_visual(
        self,
        pose: Any = _ORIGIN,
        radius: float = 1,
        half_length: float = 1,
        color: Any = _ONES,
        name: str = "",
        material: Any = None,
    ) -> "ActorBuilder":
        mesh = partial(primitives.capsule, float(radius), float(half_length))
        sizes = {"radius": radius, "half_length": half_length}
        return self._add_primitive("capsule", mesh, pose, _ONES, material or color, name, sizes)

    def add_visual_from_file(
        self, filename: str, pose: Any = _ORIGIN, scale: Any = _ONES, material: Any = None, name: str = ""
    ) -> "ActorBuilder":
        load = partial(mesh_files.load_shapes, Path(filename).absolute())
        return self._add("mesh", load, pose, scale, material, name, {})

    def add_visual_from_mesh(
        self, mesh: Any, pose: Any = _ORIGIN, scale: Any = _ONES, material: Any = None, name: str = ""
    ) -> "ActorBuilder":
        shapes = [Shape(primitives.from_arrays(mesh.vertices, mesh.indices, mesh.normals, mesh.uvs))]
        return self._add("mesh", shapes.copy, pose, scale, material, name, {})

    def add_urdf_visual(self, visual: UrdfVisual) -> None:
        look = {} if visual.colour is None else {"material": self._material(visual.colour)}
        add = getattr(self, visual.method)
        add(
            pose=sapien.Pose.from_transformation_matrix(visual.origin),
            name=visual.name,
            **visual.sizes,
            **look,
        )

    def remove_all_visuals(self) -> "ActorBuilder":
        self.visuals.clear()
        return self

    def remove_visual_at(self, index: int) -> "ActorBuilder":
        del self.visuals[index]
        return self

    def build(self, name: str = "") -> Any:
        return self.dress(self.real.build(name))

    def build_kinematic(self, name: str = "") -> Any:
        return self.dress(self.real.build_kinematic(name))

    def build_static(self, name: str = "") -> Any:
        return self.dress(self.real.build_static(name))

    def dress(self, actor: Any) -> Any:
        """Give `actor` its own copy of the visuals."""
        self._recorder.add_visuals(actor, [replace(visual) for visual in self.visuals])
        return actor

    def _material(self, look: Any) -> RecordedMaterial:
        if isinstance(look, RecordedMaterial):
            return look
        material = RecordedMaterial(self._recorder.edits)
        material.base_color = [*look, 1.0][:4]
        return material

    def _add_primitive(
        self,
        kind: str,
        mesh: Callable[[], Mesh],
        pose: Any,
        scale: Any,
        look: Any,
        name: str,
        sizes: dict[str, Any],
    ) -> "ActorBuilder":
        return self._add(kind, lambda: [Shape(mesh())], pose, scale, self._material(look), name, sizes)

    def _add(
        self,
        kind: str,
        load: Callable[[], Sequence[Shape]],
        pose: Any,
        scale: Any,
        material: RecordedMaterial | None,
        name: str,
        sizes: dict[str, Any],
    ) -> "ActorBuilder":
        recorder, pose, scale = self._recorder, sapien.Pose(pose.p, pose.q), np.array(scale, np.float32)
        self.visuals.append(
            RecordedVisual(
                kind, load, pose, scale, material, name, recorder.edits, recorder.read_lazily, sizes=sizes
            )
        )
        return self


class ArticulationBuilder(Forwarding):
    def __init__(self, real: Any, recorder: VisualRecorder) -> None:
        super().__init__(real)
        self._recorder = recorder
        self._links = [ActorBuilder(link, recorder) for link in real.get_link_builders()]

    def get_link_builders(self) -> list[ActorBuilder]:
        return list(self._links)

    def create_link_builder(self, parent: ActorBuilder | None = None) -> ActorBuilder:
        self._links.append(
            ActorBuilder(self.real.create_link_builder(parent and parent.real), self._recorder)
        )
        return self._links[-1]

    def add_urdf_visuals(self, visuals: dict[str, list[UrdfVisual]]) -> "ArticulationBuilder":
        for link in self._links:
            for visual in visuals.get(link.get_name(), ()):
                link.add_urdf_visual(visual)
        return self

    def build(self, fix_root_link: bool = False) -> Any:
        return self.dress(self.real.build(fix_root_link))

    def build_kinematic(self) -> Any:
        return self.dress(self.real.build_kinematic())

    def dress(self, articulation: Any) -> Any:
        # SAPIEN lists links in the order of their builders, and numbers them in the order it builds them.
        pairs = zip(articulation.get_links(), self._links, strict=True)
        for link, builder in sorted(pairs, key=lambda pair: pair[0].id):
            builder.dress(link)
        return articulation


class UrdfLoader(Forwarding):
    """With no renderer SAPIEN drops a URDF's primitives, colours and names, so it is read again here."""

    def __init__(self, real: Any, recorder: VisualRecorder) -> None:
        super().__init__(real)
        self._recorder = recorder

    def load(self, filename: str, config: dict[str, Any] | None = None) -> Any:
        return self._dress(self._read(Path(filename)), self.real.load(filename, config or {}))

    def load_kinematic(self, filename: str, config: dict[str, Any] | None = None) -> Any:
        return self._dress(self._read(Path(filename)), self.real.load_kinematic(filename, config or {}))

    def load_from_string(
        self, urdf_string: str, srdf_string: str, config: dict[str, Any] | None = None
    ) -> Any:
        visuals = self._read(urdf_string)
        return self._dress(visuals, self.real.load_from_string(urdf_string, srdf_string, config or {}))

    def load_file_as_articulation_builder(self, filename: str, config: dict[str, Any] | None = None) -> Any:
        builder = ArticulationBuilder(
            self.real.load_file_as_articulation_builder(filename, config or {}), self._recorder
        )
        return builder.add_urdf_visuals(self._read(Path(filename)))

    def _read(self, source: Path | str) -> dict[str, list[UrdfVisual]]:
        if self.real.collision_is_visual:
            self._recorder.refusals.append("a URDF loaded with collision_is_visual")
        return read_visuals(source, self.real.scale, self.real.package_dir)

    def _dress(self, visuals: dict[str, list[UrdfVisual]], articulation: Any) -> Any:
        if articulation is None:
            return None
        for link in sorted(articulation.get_links(), key=lambda link: link.id):
            builder = ActorBuilder(None, self._recorder)
            for visual in visuals.get(link.name, ()):
                builder.add_urdf_visual(visual)
            builder.dress(link)
        return articulation
