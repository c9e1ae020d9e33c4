"""From a ManiSkill3 task to observations and video frames, for one env in a process or thousands on a GPU."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrl.errors import InputError
from pyrl.sim import batched_observations, observations
from pyrl.sim.batched_observations import Clouds, Images
from pyrl.sim.maniskill.observing import delta_actions, identity_of, side_by_side, state_names
from pyrl.sim.maniskill3.simulator import camera
from pyrl.sim.maniskill3.task import TaskPlan
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.torch_env import describe_batch, select_envs
from pyrl.spaces import STATE, Array, EnvSpec, Obs

# Positions come in whole millimetres, so a height cannot tell the table from what lies on it.
_SCENERY = ("ground", "table-workspace")
# ManiSkill3 gives it with its cameras too, but reads it from the contact forces on one object.
_PRIVILEGED = ("is_grasped",)
_METRES = 1e-3


class Observer:
    """Takes over this one task's cameras, so that they render when asked and not within every step."""

    def __init__(self, task: Any, plan: TaskPlan, settings: EnvSettings) -> None:
        self._task, self._plan, self._settings = task, plan, settings
        self._generator = torch.Generator(task.device)
        self.camera_seconds = 0.0
        if plan.is_visual:
            if not any(isinstance(sensor, camera.Camera) for sensor in task._sensors.values()):
                raise InputError(f"{plan.name} has no cameras. Set env_cfg.obs_mode='state'.")
            self._render = task._get_obs_sensor_data
            task._get_obs_sensor_data = lambda *_: {}

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def observe(self, raw: Any, envs: Tensor | None = None) -> dict[str, Tensor]:
        """`raw` is what the task has just returned. The result has only `envs`, if they are given."""
        if not self._plan.is_visual:
            return {STATE: select_envs(raw, envs).float()}
        started = time.perf_counter()
        # With a GPU that renders for physics on the CPU, the pictures are on that GPU.
        seen = {**self._readings(raw), "pictures": self._render(), "lenses": raw["sensor_param"]}
        seen = select_envs(seen, envs, self._task.device)
        if self._plan.obs_mode == "pointcloud":
            clouds = self._clouds(seen["pictures"], seen["lenses"])
            obs = batched_observations.pointcloud_observations(seen, clouds, self._settings, self._generator)
        else:
            # Beyond 32 m the millimetres overflow.
            images = {
                name: Images(picture["rgb"], picture["depth"].clamp(min=0) * _METRES)
                for name, picture in seen["pictures"].items()
            }
            obs = batched_observations.rgbd_observations(seen, images, self._settings)
        self.camera_seconds += time.perf_counter() - started
        return obs

    def describe(self) -> EnvSpec:
        task, plan, settings = self._task, self._plan, self._settings
        raw = task.get_obs()
        obs = self.observe(raw)
        return EnvSpec(
            obs=describe_batch(obs),
            action_low=tuple(task.single_action_space.low.tolist()),
            action_high=tuple(task.single_action_space.high.tolist()),
            horizon=settings.time_limit(plan.horizon),
            delta_actions=delta_actions(task),
            identity=identity_of(
                task, "mani_skill", settings, plan.obs_mode, "vulkan" if plan.is_visual else None
            ),
            state_names=self._name_state(raw, _first_row(obs)),
        )

    def _readings(self, raw: Any) -> dict[str, Any]:
        return {
            "agent": {**raw["agent"], "base_pose": self._task.agent.robot.pose.raw_pose},
            "extra": {key: value for key, value in raw["extra"].items() if key not in _PRIVILEGED},
        }

    def _name_state(self, raw: Any, obs: Obs) -> dict[str, tuple[int, int]]:
        if self._plan.is_visual:
            readings = _first_row(self._readings(raw))
            parts = (
                observations.cloud_state(readings, obs)
                if "xyz" in obs
                else observations.image_state(readings)
            )
        else:
            parts = _first_row(self._task._get_obs_state_dict(self._task.get_info()))
        return state_names(parts, obs)

    def _clouds(self, pictures: dict[str, Any], lenses: dict[str, Any]) -> Clouds:
        xyz, rgb, labels = [], [], []
        for name, picture in pictures.items():
            in_camera = picture["position"].flatten(1, 2) * _METRES
            xyz.append(batched_observations.transform(lenses[name]["cam2world_gl"], in_camera))
            rgb.append(picture["rgb"].flatten(1, 2))
            labels.append(picture["segmentation"].flatten(1))
        seen = torch.cat(labels, 1)
        # Label 0 is where a ray met nothing.
        valid = seen != 0
        for label, part in self._task.segmentation_id_map.items():
            if part.name in _SCENERY:
                valid &= seen != label
        return Clouds(torch.cat(xyz, 1), torch.cat(rgb, 1), valid)


def _first_row(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _first_row(entry) for key, entry in value.items()}
    return value[0].cpu().numpy() if isinstance(value, Tensor) and value.ndim else value


def video_frame(task: Any, size: int, with_sensors: bool) -> Array:
    """A frame `size` high, from the task's own render cameras, which also show the goal marker."""
    _resize_render_cameras(task, size)
    panels = [task.render_rgb_array()] if task._human_render_cameras else []
    if task._sensors and (with_sensors or not panels):
        for hidden in task._hidden_objects:
            hidden.hide_visual()
        task.scene.update_render(update_sensors=True, update_human_render_cameras=False)
        task.capture_sensor_data()
        panels += [sensor.get_obs()["rgb"] for sensor in task._sensors.values()]
    if not panels:
        raise InputError(f"{type(task).__name__} has no cameras.")
    return side_by_side([panel[0].cpu().numpy() for panel in panels], size)


def _resize_render_cameras(task: Any, size: int) -> None:
    """A camera's size is fixed, so a new one takes its place and renders only the pixels that are kept."""
    cameras = task._human_render_cameras
    for name, config in [(name, each.config) for name, each in cameras.items()]:
        if config.height != size and config.intrinsic is None:
            width = max(1, round(size * config.width / config.height))
            cameras[name] = camera.Camera(replace(config, width=width, height=size), task.scene)
