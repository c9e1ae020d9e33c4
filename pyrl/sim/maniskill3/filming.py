"""Video frames of a ManiSkill3 task."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyrl.errors import InputError
from pyrl.sim.maniskill3.simulator import camera
from pyrl.sim.observations_math import resize
from pyrl.spaces import Array


def film(task: Any, size: int, with_sensors: bool) -> Array:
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
    return np.concatenate([_with_height(panel[0].cpu().numpy(), size) for panel in panels], axis=1)


def _resize_render_cameras(task: Any, size: int) -> None:
    """A camera's size is fixed, so a new one takes its place and draws only the pixels that are kept."""
    cameras = task._human_render_cameras
    for name, config in [(name, each.config) for name, each in cameras.items()]:
        if config.height != size and config.intrinsic is None:
            width = max(1, round(size * config.width / config.height))
            cameras[name] = camera.Camera(replace(config, width=width, height=size), task.scene)


def _with_height(image: Array, height: int) -> Array:
    width = max(1, round(image.shape[1] * height / image.shape[0]))
    return resize(image, (width, height)).astype(np.uint8, copy=False)
