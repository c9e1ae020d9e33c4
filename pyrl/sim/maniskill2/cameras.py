"""A task's cameras as clouds, images and video frames, through either backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrl.errors import InputError
from pyrl.sim.maniskill.observing import side_by_side
from pyrl.sim.maniskill2.headless import HeadlessCamera
from pyrl.sim.observations import GROUND_HEIGHT, Cloud, Image, sample_cloud
from pyrl.spaces import Array

if TYPE_CHECKING:
    from pyrl.camera.points import PointSampler


class _Cameras:
    def __init__(self, task: Any, n_points: int = 0, robot_mask: bool = False) -> None:
        self._task = task
        self._n_points = n_points
        self._robot_mask = robot_mask

    def _sensors(self) -> dict[str, Any]:
        if not self._task._cameras:
            raise InputError(f"{type(self._task).__name__} has no cameras. Set env_cfg.obs_mode='state'.")
        return self._task._cameras

    def _segmentation(self, labels: Array) -> Array:
        """From (..., 2) visual and actor ids: the robot's mask, or SAPIEN's four channels."""
        if self._robot_mask:
            return np.isin(labels[..., 1:2], self._task.robot_link_ids)
        return np.concatenate([labels, np.zeros_like(labels)], axis=-1, dtype=np.int32, casting="unsafe")


def _segments(sensor: Any) -> bool:
    return "Segmentation" in sensor.texture_names


class EmbreeCameras(_Cameras):
    @cached_property
    def _sampler(self) -> "PointSampler":
        from pyrl.camera.points import PointSampler

        return PointSampler(self._n_points, GROUND_HEIGHT)

    def cloud(self, rng: np.random.Generator) -> Cloud:
        sensors = self._sensors().values()
        views = [sensor.camera.view() for sensor in sensors]
        points = self._sampler.sample(self._task._scene.world(), views, rng)
        segmented = all(map(_segments, sensors))
        return Cloud(points.xyz, points.rgb, self._segmentation(points.labels) if segmented else None)

    def images(self) -> dict[str, Image]:
        sensors = self._sensors()
        pictures = self._task._scene.world().photograph([sensor.camera.view() for sensor in sensors.values()])
        return {
            name: Image(
                picture.rgb,
                picture.depth[..., None],
                self._segmentation(picture.labels) if _segments(sensor) else None,
            )
            for (name, sensor), picture in zip(sensors.items(), pictures, strict=True)
        }


class VulkanCameras(_Cameras):
    def cloud(self, rng: np.random.Generator) -> Cloud:
        textures = self._textures()

        def joined(name: str) -> Array:
            return np.concatenate([each[name].reshape(-1, 4) for each in textures.values()])

        xyz = []
        for name, each in textures.items():
            to_world = self._sensors()[name].camera.get_model_matrix()
            xyz.append(each["Position"].reshape(-1, 4)[:, :3] @ to_world[:3, :3].T + to_world[:3, 3])
        labels = joined("Segmentation") if all(map(_segments, self._sensors().values())) else None
        # Colours and labels are converted after sampling, when few are left.
        cloud = Cloud(np.concatenate(xyz), joined("Color"), labels)
        xyz_kept, colours, labels = sample_cloud(cloud, joined("Position")[:, 2] < 0, self._n_points, rng)
        return Cloud(
            xyz_kept, _to_bytes(colours), None if labels is None else self._segmentation(labels[:, :2])
        )

    def images(self) -> dict[str, Image]:
        return {
            name: Image(
                _to_bytes(each["Color"]),
                -each["Position"][..., 2:3],
                self._segmentation(each["Segmentation"][..., :2]) if "Segmentation" in each else None,
            )
            for name, each in self._textures().items()
        }

    def _textures(self) -> dict[str, dict[str, Array]]:
        self._sensors()
        self._task.update_render()
        self._task.take_picture()
        return self._task.get_images()


def _to_bytes(rgba: Array) -> Array:
    return np.clip(rgba[..., :3] * 255, 0, 255).astype(np.uint8)


def video_frame(task: Any, size: int, with_sensors: bool) -> Array:
    """A frame `size` high. It comes from the task's own `render`, which is what shows the goal marker."""
    with _render_cameras_resized(task, size):
        frame = task.render()
    panels = [] if frame is None else [frame]
    if with_sensors or not panels:
        embree = any(isinstance(sensor.camera, HeadlessCamera) for sensor in task._cameras.values())
        images = (EmbreeCameras if embree else VulkanCameras)(task).images().values()
        panels += [np.concatenate([image.rgb, _grey(image.depth)]) for image in images]
    return side_by_side(panels, size)


@contextmanager
def _render_cameras_resized(task: Any, size: int) -> Iterator[None]:
    """Embree then renders only the pixels that the frame keeps. A Vulkan camera's size is fixed."""
    cameras = [
        each.camera for each in task._render_cameras.values() if isinstance(each.camera, HeadlessCamera)
    ]
    lenses = [camera.lens for camera in cameras]
    for camera in cameras:
        camera.lens = camera.lens.resized(size)
    try:
        yield
    finally:
        for camera, lens in zip(cameras, lenses, strict=True):
            camera.lens = lens


def _grey(depth: Array) -> Array:
    """Near is bright. The scale is fixed, so that a video does not flicker."""
    return np.where(depth > 0, 255 / (1 + 2 * depth), 0).astype(np.uint8).repeat(3, axis=-1)
