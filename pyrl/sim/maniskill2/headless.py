"""A SAPIEN scene with no renderer, which remembers what a renderer would have been told."""

import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrl.camera import primitives
from pyrl.camera.scene import Body, Colour, Lens, Lights, Picture, Shape, View
from pyrl.sim.maniskill2.builders import VisualRecorder
from pyrl.sim.maniskill2.simulator import sapien
from pyrl.sim.maniskill2.visuals import Edits, RecordedMaterial, RecordedVisual, cannot_render
from pyrl.spaces import Array

if TYPE_CHECKING:
    from pyrl.camera.world import World

# SAPIEN's cameras look along x with z up. These take other conventions' axes to SAPIEN's.
_FROM_OPENCV = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]], np.float32)
_OPENGL_TO_OPENCV = np.diag(np.array([1, -1, -1, 1], np.float32))
# The Scene methods whose effect only Vulkan can show.
_VULKAN_ONLY = {
    "add_spot_light": "spot lights",
    "add_active_light": "textured lights",
    "add_particle_entity": "particles",
    "set_environment_map": "environment maps",
    "set_environment_map_from_files": "environment maps",
}


class HeadlessScene(VisualRecorder):
    """Stands in for a `Scene`. Physics goes to the real one untouched."""

    def __init__(self, scene: Any, edits: Edits, read_lazily: bool, refusals: list[str]) -> None:
        super().__init__(scene, edits, read_lazily, refusals)
        self.__dict__.update(step=scene.step, get_contacts=scene.get_contacts)
        self._cameras: list[HeadlessCamera] = []
        self._lights: list[SimpleNamespace] = []
        self._ambient: Colour = (0.0, 0.0, 0.0)
        self._built_at_edit = -1
        # The last two, by what is hidden, since a video frame shows the goal marker for a moment.
        self._worlds: dict[object, tuple[World, list[Any]]] = {}

    def __getattr__(self, name: str) -> Any:
        if name in _VULKAN_ONLY:
            return lambda *args, **kwargs: self.refusals.append(_VULKAN_ONLY[name])
        return getattr(self.real, name)

    def world(self) -> "World":
        """What there is to see now."""
        if self.refusals:
            raise cannot_render(self.refusals[0])
        if self._built_at_edit != self.edits.count:
            self._worlds.clear()
            self._built_at_edit = self.edits.count
        shown = frozenset(self.edits.faded)
        if shown not in self._worlds:
            self._worlds = dict(list(self._worlds.items())[-1:]) | {shown: self._build_world()}
        world, actors = self._worlds[shown]
        for index, actor in enumerate(actors):
            world.poses[index] = actor.get_pose().to_transformation_matrix()
        return world

    def _build_world(self) -> tuple["World", list[Any]]:
        # It loads numba, which a simulator that renders nothing should not wait for.
        from pyrl.camera.world import World

        bodies: dict[int, Body] = {
            key: tuple(shape for visual in visuals for shape in visual.shapes())
            for key, visuals in self.visuals.items()
        }
        bodies = {key: body for key, body in bodies.items() if body}
        lights = Lights(self._ambient)
        for light in self._lights:
            (lights.point if light.is_point else lights.directional).append((light.vector, light.color))
        return World(list(bodies.values()), lights), [self._actors[key] for key in bodies]

    def add_ground(
        self,
        altitude: float,
        render: bool = True,
        material: Any = None,
        render_material: RecordedMaterial | None = None,
        render_half_size: Any = (10.0, 10.0),
    ) -> Any:
        ground = self.real.add_ground(altitude, False, material)
        if render:
            load = [Shape(primitives.square())].copy
            pose, scale = sapien.Pose([0, 0, altitude]), np.array([*render_half_size, 1], np.float32)
            look = render_material or RecordedMaterial(self.edits)
            self.add_visuals(ground, [RecordedVisual("mesh", load, pose, scale, look, "", self.edits, False)])
        return ground

    def remove_actor(self, actor: Any) -> None:
        self._forget([actor])
        self.real.remove_actor(actor)

    def remove_articulation(self, articulation: Any) -> None:
        self._forget(articulation.get_links())
        self.real.remove_articulation(articulation)

    def remove_kinematic_articulation(self, kinematic_articulation: Any) -> None:
        self._forget(kinematic_articulation.get_links())
        self.real.remove_kinematic_articulation(kinematic_articulation)

    def _forget(self, actors: list[Any]) -> None:
        for actor in actors:
            self.visuals.pop(actor.id, None)
            self._actors.pop(actor.id, None)
        self._worlds.clear()

    @property
    def ambient_light(self) -> Array:
        return np.array(self._ambient, np.float32)

    @ambient_light.setter
    def ambient_light(self, color: Any) -> None:
        self.set_ambient_light(color)

    def set_ambient_light(self, color: Any) -> None:
        self._ambient = _colour(color)
        self._worlds.clear()

    def add_directional_light(
        self, direction: Any, color: Any, shadow: bool = False, *_: Any, **__: Any
    ) -> Any:
        return self._add_light(False, direction, color, shadow)

    def add_point_light(self, position: Any, color: Any, shadow: bool = False, *_: Any, **__: Any) -> Any:
        return self._add_light(True, position, color, shadow)

    def _add_light(self, is_point: bool, vector: Any, color: Any, shadow: bool) -> SimpleNamespace:
        if shadow:
            self.refusals.append("shadows (enable_shadow)")
        light = SimpleNamespace(is_point=is_point, vector=np.array(vector, float), color=_colour(color))
        light.set_color = partial(self._change_light, light, "color", _colour)
        move = partial(self._change_light, light, "vector", np.array)
        setattr(light, "set_position" if is_point else "set_direction", move)
        if not is_point:
            light.direction = light.vector
        self._lights.append(light)
        self._worlds.clear()
        return light

    def _change_light(self, light: SimpleNamespace, name: str, convert: Any, value: Any) -> None:
        setattr(light, name, convert(value))
        self._worlds.clear()

    def get_all_lights(self) -> list[SimpleNamespace]:
        return list(self._lights)

    def remove_light(self, light: SimpleNamespace) -> None:
        self._lights = [other for other in self._lights if other is not light]
        self._worlds.clear()

    def add_camera(
        self, name: str, width: int, height: int, fovy: float, near: float, far: float
    ) -> "HeadlessCamera":
        self._cameras.append(HeadlessCamera(self, name, Lens.from_fov(width, height, fovy, near, far)))
        return self._cameras[-1]

    def add_mounted_camera(
        self, name: str, actor: Any, pose: Any, *lens: Any, **named: Any
    ) -> "HeadlessCamera":
        camera = self.add_camera(name, *lens, **named)
        camera.parent, camera.local_pose = actor, pose
        return camera

    def get_cameras(self) -> list["HeadlessCamera"]:
        return list(self._cameras)

    def remove_camera(self, camera: "HeadlessCamera") -> None:
        self._cameras.remove(camera)

    def update_render(self) -> None:
        """Poses are read when a picture is taken."""


def _colour(values: Any) -> Colour:
    red, green, blue = map(float, values[:3])
    return red, green, blue


class HeadlessCamera:
    """Stands in for a `CameraEntity`, so that a task's own rendering code works through Embree."""

    def __init__(self, headless: HeadlessScene, name: str, lens: Lens) -> None:
        self.name = name
        self.lens = lens
        self.parent: Any = None
        self.local_pose = sapien.Pose()
        # A cycle would keep the physics scene alive after its env has dropped it.
        self._headless = weakref.proxy(headless)
        self._picture: Picture | None = None

    def __getattr__(self, name: str) -> Any:
        if name in Lens.__dataclass_fields__:
            return getattr(self.lens, name)
        raise AttributeError(f"A camera has no {name} without Vulkan")

    def set_local_pose(self, pose: Any) -> None:
        self.local_pose = pose

    set_pose = set_local_pose

    def get_pose(self) -> Any:
        return self.local_pose if self.parent is None else self.parent.get_pose() * self.local_pose

    pose = property(get_pose)

    def set_parent(self, parent: Any, keep_pose: bool) -> None:
        if keep_pose:
            self.local_pose = self.pose if parent is None else parent.get_pose().inv() * self.pose
        self.parent = parent

    def set_focal_lengths(self, fx: float, fy: float) -> None:
        self.lens = replace(self.lens, fx=fx, fy=fy)

    def set_principal_point(self, cx: float, cy: float) -> None:
        self.lens = replace(self.lens, cx=cx, cy=cy)

    def set_perspective_parameters(
        self, near: float, far: float, fx: float, fy: float, cx: float, cy: float, skew: float
    ) -> None:
        if skew:
            self._headless.refusals.append("through a camera with skew")
        self.lens = Lens(self.width, self.height, fx, fy, cx, cy, near, far)

    def view(self) -> View:
        return View(self.lens, self.get_pose().to_transformation_matrix() @ _FROM_OPENCV)

    def get_extrinsic_matrix(self) -> Array:
        return np.linalg.inv(self.view().pose)

    def get_model_matrix(self) -> Array:
        return self.view().pose @ _OPENGL_TO_OPENCV

    def get_intrinsic_matrix(self) -> Array:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], np.float32)

    def take_picture(self) -> None:
        self._picture = self._headless.world().photograph([self.view()])[0]

    def get_uint32_texture(self, name: str) -> Array:
        return self.get_texture(name)

    def get_float_texture(self, name: str) -> Array:
        return self.get_texture(name)

    def get_texture(self, name: str) -> Array:
        picture, lens = self._picture, self.lens
        if picture is None:
            raise RuntimeError("Call take_picture first.")
        texture = np.zeros((lens.height, lens.width, 4), np.uint32 if name == "Segmentation" else np.float32)
        if name == "Color":
            # Half a step more, so that truncating to bytes gives the same bytes back.
            texture[..., :3], texture[..., 3] = (picture.rgb + np.float32(0.5)) / 255, 1
        elif name == "Position":
            rows, columns = np.ogrid[0.5 : lens.height, 0.5 : lens.width]
            texture[..., 0] = (columns - lens.cx) / lens.fx * picture.depth
            texture[..., 1] = (lens.cy - rows) / lens.fy * picture.depth
            texture[..., 2], texture[..., 3] = -picture.depth, picture.depth == 0
        elif name == "Segmentation":
            texture[..., :2] = picture.labels
        else:
            raise cannot_render(f"the camera texture {name!r}")
        return texture
