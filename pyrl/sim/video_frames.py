"""What a video can show beside the scene: the policy's own view, and the step, reward and success."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pyrl.sim.maniskill.observing import side_by_side
from pyrl.spaces import Array, ArraySpec, Obs, channel_axis, is_image

# Right, up and towards the viewer, who stands before the robot, to its left, and looks down at 35 degrees.
_VIEW = np.array([[-0.707, 0.707, 0], [-0.406, -0.406, 0.819], [0.579, 0.579, 0.574]])
_BACKGROUND, _SUCCESS = (24, 24, 24), (0, 110, 60)
# No robot or table is of this colour, so that white and black points both show on it.
_BEHIND_POINTS = (70, 90, 120)


class ObservationView:
    """One episode's. A cloud keeps the scale of its first frame, so that it does not jump."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._window: tuple[Array, float] | None = None

    def beside(self, frame: Array, obs: Obs) -> Array:
        if "xyz" in self._keys and obs["xyz"].shape[1:] == (3,):
            panels = [self._cloud(obs, len(frame))]
        else:
            entries = {key: ArraySpec(obs[key].shape, obs[key].dtype.name) for key in self._keys}
            pictures = [
                p for key, entry in entries.items() if is_image(key, entry) for p in _pictures(obs[key])
            ]
            panels = _in_two_rows(pictures)
        return side_by_side([frame, *panels], len(frame)) if panels else frame

    def _cloud(self, obs: Obs, size: int) -> Array:
        xyz = obs["xyz"]
        if "to_frames" in obs:
            # In the hand's frame, the whole scene would swing with each move.
            xyz = xyz @ obs["to_frames"][0, :3, :3].T + obs["to_frames"][0, :3, 3]
        seen = xyz @ _VIEW.T
        if self._window is None:
            low, high = seen[:, :2].min(0), seen[:, :2].max(0)
            self._window = (low + high) / 2, 1.25 * max(float((high - low).max()), 1e-6)
        centre, span = self._window
        is_coloured = "rgb" in self._keys and obs["rgb"].shape == xyz.shape
        colours = obs["rgb"] if is_coloured else np.full((len(xyz), 3), 255)
        picture = Image.new("RGB", (size, size), _BEHIND_POINTS)
        draw, radius = ImageDraw.Draw(picture), max(1, size // (128 if len(xyz) < 600 else 256))
        for index in seen[:, 2].argsort():
            x, y = size * (0.5 + (seen[index, :2] - centre) / span * [1, -1])
            draw.rectangle((x - radius, y - radius, x + radius, y + radius), tuple(map(int, colours[index])))
        return np.asarray(picture)


def with_caption(frame: Array, rewards: Sequence[float], successes: Sequence[bool]) -> Array:
    """A strip below the frame, which turns green once the episode has succeeded."""
    height, width, _ = frame.shape
    size = max(9, min(height // 18, width // 20))
    strip = Image.new("RGB", (width, 2 * size + 10), _SUCCESS if any(successes) else _BACKGROUND)
    outcome = "success" if successes and successes[-1] else "succeeded earlier" if any(successes) else ""
    lines = f"step {len(rewards)}   {outcome}", f"reward {sum(rewards[-1:]):.2f}   return {sum(rewards):.1f}"
    for row, line in enumerate(lines):
        ImageDraw.Draw(strip).text((4, 2 + row * (size + 2)), line, "white", _font(size))
    return np.concatenate([frame, np.asarray(strip)])


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def _pictures(image: Array) -> list[Array]:
    """Each camera's, as (H, W, 3) in bytes. Depth is bright where it is near."""
    axis = channel_axis(image.shape)
    planes = image[None] if axis is None else np.moveaxis(image, axis, 0)
    if planes.dtype == np.uint8 and len(planes) % 3 == 0:
        return [planes[first : first + 3].transpose(1, 2, 0) for first in range(0, len(planes), 3)]
    if planes.dtype != np.uint8:
        planes = np.where(planes > 0, 255 / (1 + 2 * np.abs(planes.astype(np.float32))), 0).astype(np.uint8)
    return [plane[..., None].repeat(3, axis=2) for plane in planes]


def _in_two_rows(pictures: list[Array]) -> list[Array]:
    """Colour above depth, where that makes a rectangle."""
    if not pictures or len(pictures) % 2 or len({picture.shape for picture in pictures}) > 1:
        return pictures
    half = len(pictures) // 2
    return [np.concatenate(pair) for pair in zip(pictures[:half], pictures[half:], strict=True)]
