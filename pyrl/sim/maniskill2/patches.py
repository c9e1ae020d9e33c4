"""What pyrl changes inside ManiSkill2 and SAPIEN. Envs made elsewhere behave as before.

Our envs are instances of a subclass of the task, in which `_Tuned` sits just above `BaseEnv`, so a task's
own overrides all still run. Without Vulkan they also get an engine that has no renderer and whose scenes
are `HeadlessScene`s.
"""

import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import trimesh
from numpy.random import default_rng

from pyrl.sim.maniskill2.builders import Forwarding
from pyrl.sim.maniskill2.headless import HeadlessScene
from pyrl.sim.maniskill2.lean_step import LeanStep
from pyrl.sim.maniskill2.simulator import sapien, sapien_env
from pyrl.sim.maniskill2.visuals import Edits, RecordedMaterial, RecordedTexture

# By the id of the real scene, which a headless one keeps alive.
_headless_scenes: "weakref.WeakValueDictionary[int, HeadlessScene]" = weakref.WeakValueDictionary()


def make_task(task: type, options: dict[str, Any], *, vulkan: bool, check: Callable[[Any], None]) -> Any:
    """Build a task. `check` sees it once its robot and cameras are configured, before anything is loaded."""

    class Checked(task, _Tuned):  # type: ignore[misc, valid-type]
        def _configure_render_cameras(self) -> None:
            super()._configure_render_cameras()
            check(self)

    # Soft-body tasks name their cache files after their class.
    Checked.__name__ = Checked.__qualname__ = task.__name__
    return Checked(**options) if vulkan else make_without_vulkan(Checked, options)


def make_without_vulkan(task: type, options: dict[str, Any]) -> Any:
    """Build a task with no renderer, and with no other change."""
    _redirect_actor_visuals()
    # BaseEnv.__init__ makes its engine and renderer through this name, and keeps them.
    sapien_env.sapien = _SapienWithoutVulkan(options)
    try:
        return task(**options)
    finally:
        sapien_env.sapien = sapien


class _Tuned(LeanStep):
    def _get_obs_images(self) -> dict[str, Any]:
        """The adapter takes the pictures, and only of the pixels that it needs."""
        return {"agent": self._get_obs_agent(), "extra": self._get_obs_extra(), "image": {}}

    def initialize_episode(self) -> None:
        """Dense rewards sample points on meshes under NumPy's global seed, which trimesh no longer uses."""
        names = vars(trimesh.util)
        shared, names["_RANDOM_DEFAULT"] = names.get("_RANDOM_DEFAULT"), default_rng(self._episode_seed)
        try:
            super().initialize_episode()
        finally:
            names["_RANDOM_DEFAULT"] = shared


class _SapienWithoutVulkan(Forwarding):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(sapien)
        edits = Edits()
        self.render_config = SimpleNamespace()
        self.Engine = functools.partial(_Engine, edits, options)
        self.SapienRenderer = functools.partial(_Renderer, edits)


class _Renderer:
    def __init__(self, edits: Edits, **_: Any) -> None:
        self._edits = edits

    def set_log_level(self, level: str) -> None:
        pass

    def create_material(self) -> RecordedMaterial:
        return RecordedMaterial(self._edits)

    create_texture_from_file = RecordedTexture
    create_texture_from_array = RecordedTexture.from_array

    def create_mesh(self, vertices: Any, indices: Any) -> SimpleNamespace:
        mesh = SimpleNamespace(vertices=vertices, indices=indices, normals=None, uvs=None)
        for name in vars(mesh).copy():
            setattr(mesh, f"set_{name}", functools.partial(setattr, mesh, name))
        return mesh


class _Engine(Forwarding):
    def __init__(self, edits: Edits, options: dict[str, Any]) -> None:
        super().__init__(sapien.Engine())
        self._edits = edits
        self._read_lazily = options.get("obs_mode") != "image"
        shaders = options.get("shader_dir", "ibl")
        self._refusals = [] if shaders == "ibl" else [f"with the shaders {shaders!r} (shader_dir)"]

    def set_renderer(self, renderer: _Renderer) -> None:
        pass

    def create_scene(self, *args: Any, **kwargs: Any) -> HeadlessScene:
        # All engines of a process share one renderer, which another env may have set.
        renderer = self.real.get_renderer()
        self.real.set_renderer(None)
        try:
            scene = self.real.create_scene(*args, **kwargs)
        finally:
            self.real.set_renderer(renderer)
        headless = _headless_scenes[id(scene)] = HeadlessScene(
            scene, self._edits, self._read_lazily, self._refusals
        )
        return headless


@functools.cache
def _redirect_actor_visuals() -> None:
    """Actors are made by C++, so their class is patched. Those of other scenes go to SAPIEN as before."""

    def redirect(name: str, when_headless: Callable[[HeadlessScene, int], Any]) -> None:
        original = getattr(sapien.ActorBase, name)

        def method(actor: Any) -> Any:
            headless = _headless_scenes.get(id(actor.get_scene()))
            return original(actor) if headless is None else when_headless(headless, actor.id)

        setattr(sapien.ActorBase, name, method)

    def show(visibility: float, headless: HeadlessScene, key: int) -> None:
        """To SAPIEN, hiding is a visibility of 0, which `set_visibility` undoes."""
        for visual in headless.visuals.get(key, ()):
            visual.set_visibility(visibility)

    redirect("hide_visual", functools.partial(show, 0.0))
    redirect("unhide_visual", functools.partial(show, 1.0))
    redirect("get_visual_bodies", lambda headless, key: list(headless.visuals.get(key, ())))
