"""`env_cfg.vary`: draws each episode's colours, light, camera poses and distractors from its seed.

It uses only calls that SAPIEN's scene and our headless one share, and never touches the physics.
"""

from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from pyrl.sim.maniskill2.simulator import sapien
from pyrl.sim.settings import Variation
from pyrl.spaces import Array
from pyrl.utils.seeds import derive_seed

# Distractors lie within this distance of the objects' centre, along x and y, and keep this gap to them.
_SPREAD_METRES, _GAP_METRES = 0.18, 0.04
_PLACING_TRIES = 50


class SceneVariation:
    def __init__(self, task: Any, cfg: Variation) -> None:
        self._task, self._cfg = task, cfg
        self._scene: Any = None

    def apply(self, seed: int) -> None:
        """Call it after each reset. Each kind has a random stream of its own, so that the others stay."""
        if self._scene is not self._task._scene:
            self._note_originals()
        for vary in (self._colours, self._light, self._cameras, self._distractors):
            vary(np.random.default_rng(derive_seed(int(seed), "vary", vary.__name__)))

    def _note_originals(self) -> None:
        self._scene = scene = self._task._scene
        self._ambient = np.array(scene.ambient_light[:3])
        self._lights = [
            (light, np.array(light.color[:3]), np.array(getattr(light, "direction", ())))
            for light in scene.get_all_lights()
        ]
        # Reading a SAPIEN camera's own local_pose raises a TypeError.
        self._poses = [(each.camera, each.camera_cfg.pose) for each in self._task._cameras.values()]
        self._added: list[Any] = []

    def _objects(self) -> list[Any]:
        """Not the robot, the ground, or markers such as a goal's, which have no collision shape."""
        task = self._task
        others = [each for each in task._articulations if each is not task.agent.robot]
        bodies = [*task._actors, *(link for each in others for link in each.get_links())]
        return [body for body in bodies if body.name != "ground" and body.get_collision_shapes()]

    def _colours(self, rng: np.random.Generator) -> None:
        for body in self._objects() if self._cfg.colours else ():
            colour = _draw_colour(self._cfg.colours, rng)
            for shape in (
                shape for visual in body.get_visual_bodies() for shape in visual.get_render_shapes()
            ):
                material = shape.material
                material.set_base_color([*colour, material.base_color[3]])

    def _light(self, rng: np.random.Generator) -> None:
        if not (strength := self._cfg.light):
            return

        def factors() -> Array:
            return (1 + strength * rng.uniform(-1, 1)) * (1 + strength / 4 * rng.uniform(-1, 1, 3))

        self._scene.set_ambient_light(self._ambient * factors())
        for light, colour, direction in self._lights:
            light.set_color(colour * factors())
            if direction.size:
                light.set_direction(Rotation.from_rotvec(strength * rng.uniform(-1, 1, 3)).apply(direction))

    def _cameras(self, rng: np.random.Generator) -> None:
        shift, turn = self._cfg.camera_shift, self._cfg.camera_turn
        for camera, pose in self._poses if shift or turn else ():
            quaternion = np.roll(Rotation.from_rotvec(rng.uniform(-turn, turn, 3)).as_quat(), 1)
            camera.set_local_pose(pose * sapien.Pose(rng.uniform(-shift, shift, 3), quaternion))

    def _distractors(self, rng: np.random.Generator) -> None:
        cfg = self._cfg
        while self._added:
            self._scene.remove_actor(self._added.pop())
        if not cfg.distractors:
            return
        taken = np.array([body.pose.p[:2] for body in self._objects()]).reshape(-1, 2)
        centre = taken.mean(0) if len(taken) else np.zeros(2)
        for number in range(cfg.distractors):
            size, builder = rng.uniform(*cfg.distractor_size), self._scene.create_actor_builder()
            colour, kind = (
                _draw_colour(cfg.distractor_colours or True, rng),
                rng.choice(cfg.distractor_shapes),
            )
            if kind == "sphere":
                height = size
                builder.add_sphere_visual(radius=size, color=colour)
            elif kind == "capsule":
                height = size * rng.uniform(0.3, 0.6)
                builder.add_capsule_visual(radius=height, half_length=size - height, color=colour)
            else:
                width, height = size * rng.uniform(0.3, 1, 2)
                builder.add_box_visual(half_size=[size, width, height], color=colour)
            places = centre + rng.uniform(-_SPREAD_METRES, _SPREAD_METRES, (_PLACING_TRIES, 2))
            gaps = np.linalg.norm(places[:, None] - taken, axis=2).min(1, initial=np.inf)
            place = places[np.minimum(gaps, size + _GAP_METRES).argmax()]
            heading = rng.uniform(0, np.pi)
            self._added.append(builder.build_static(f"distractor_{number}"))
            self._added[-1].set_pose(sapien.Pose([*place, height], [np.cos(heading), 0, 0, np.sin(heading)]))
            taken = np.vstack([taken, place])


def _draw_colour(choices: Any, rng: np.random.Generator) -> list[float]:
    return rng.random(3).tolist() if choices is True else list(choices[rng.integers(len(choices))])
