"""Pictures of an episode: from its stored images or point clouds, or else from the simulator."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pyrl.data.formats.contents import DemoFile, EpisodeEntry
from pyrl.data.formats.reading import EpisodeReader, open_scanned
from pyrl.errors import InputError
from pyrl.sim.env import Env
from pyrl.sim.vec.jobs import run_jobs
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.spaces import Array
from pyrl.utils.files import atomic_path
from pyrl.utils.video import VideoWriter

FRAME_SIZE = 320
PICTURE_COLUMNS, PICTURE_ROWS = 3, 2
VIDEO_FPS = 20
_FRAMES_PER_JOB = 50
_BACKGROUND = (58, 62, 72)
# Rows: right, up and towards the viewer, for a view from above and to the front right of a robot's base.
_VIEW = np.array([[0.866, 0.5, 0.0], [-0.211, 0.366, 0.906], [0.453, -0.785, 0.423]])


class _Clip(NamedTuple):
    episode: EpisodeEntry
    states: Array
    parts: dict[str, int]


def picture_steps(episode: EpisodeEntry) -> list[int]:
    return np.linspace(0, episode.length - 1, PICTURE_COLUMNS * PICTURE_ROWS).round().astype(int).tolist()


def shows_itself(file: DemoFile) -> bool:
    return bool(_image_keys(file)) or _has_clouds(file)


def stored_frames(file: DemoFile, episode: EpisodeEntry, steps: Iterable[int]) -> Iterator[Array]:
    """What the policy is given to see."""
    with open_scanned(file) as handle:
        reader = EpisodeReader(handle, file, episode)

        def read(key: str, step: int) -> Array:
            return reader.rows(f"obs/{key}", file.obs[key].dtype, step, step + 1)[0]

        def points(step: int) -> Array:
            # The first matrix leads to the robot's base, where the scene stands still.
            to_base = read("to_frames", step)[0] if "to_frames" in file.obs else np.eye(4)
            return (read("xyz", step) @ to_base[:3, :3].T + to_base[:3, 3]) @ _VIEW.T

        if keys := _image_keys(file):
            for step in steps:
                yield _side_by_side([image for key in keys for image in _split(read(key, step))])
            return
        extent = np.concatenate([points(step)[:, :2] for step in picture_steps(episode)])
        for step in steps:
            yield _plot_cloud(points(step), read("rgb", step), extent.min(0), extent.max(0))


def read_states(file: DemoFile, episode: EpisodeEntry) -> Array:
    with open_scanned(file) as handle:
        states = EpisodeReader(handle, file, episode).states()
    if states is None or len(states) <= episode.length or episode.seed is None:
        raise InputError(
            f"{file.path} has no images, point clouds, or states with seeds, so there is nothing to show. "
            "Inspect a file that was converted to point clouds or images."
        )
    return states


def simulated_frames(
    file: DemoFile, episode: EpisodeEntry, states: Array, setup: WorkerSetup
) -> Iterator[Array]:
    with open_scanned(file) as handle:
        parts = EpisodeReader(handle, file, episode).state_parts()
    clips = (
        _Clip(episode, states[i : i + _FRAMES_PER_JOB], parts) for i in range(0, len(states), _FRAMES_PER_JOB)
    )
    return itertools.chain.from_iterable(run_jobs(setup, _render_clip, clips, num_procs=1))


def write_picture(path: Path, frames: Iterable[Array]) -> None:
    rows = np.split(np.stack(list(frames)), PICTURE_ROWS)
    with atomic_path(path) as partial:
        Image.fromarray(np.vstack([np.hstack(list(row)) for row in rows])).save(partial)


def write_video(path: Path, frames: Iterable[Array]) -> None:
    with VideoWriter(path, VIDEO_FPS) as video:
        for frame in frames:
            video.add(frame)


def _render_clip(env: Env, clip: _Clip) -> list[Array]:
    assert clip.episode.seed is not None
    env.reset(clip.episode.seed, exact=True, options=dict(clip.episode.reset_options) or None)
    frames = []
    for state in env.fit_states(clip.states, clip.parts):
        env.set_state(state)
        frames.append(env.render(FRAME_SIZE))
    return frames


def _has_clouds(file: DemoFile) -> bool:
    xyz, rgb = file.obs.get("xyz"), file.obs.get("rgb")
    return xyz is not None and rgb is not None and xyz.shape == rgb.shape and xyz.shape[1:] == (3,)


def _image_keys(file: DemoFile) -> list[str]:
    return [
        key
        for key, entry in file.obs.items()
        if entry.dtype == "uint8"
        and len(entry.shape) == 3
        and (entry.shape[2] == 3 or entry.shape[0] % 3 == 0)
        if "seg" not in key.lower()
    ]


def _split(images: Array) -> list[Array]:
    """Recorders keep one image channels-last; converted files stack their cameras channels-first."""
    if images.shape[2] == 3:
        return [images]
    return list(images.reshape(-1, 3, *images.shape[1:]).transpose(0, 2, 3, 1))


def _side_by_side(images: list[Array]) -> Array:
    sizes = [(max(1, FRAME_SIZE * image.shape[1] // image.shape[0]), FRAME_SIZE) for image in images]
    return np.hstack(
        [
            np.asarray(Image.fromarray(image).resize(size, Image.Resampling.NEAREST))
            for image, size in zip(images, sizes, strict=True)
        ]
    )


def _plot_cloud(points: Array, colours: Array, low: Array, high: Array) -> Array:
    scale = 0.9 * FRAME_SIZE / max(float((high - low).max()), 1e-6)
    far_first = np.argsort(points[:, 2])
    pixels = (points[far_first, :2] - (low + high) / 2) * [scale, -scale] + FRAME_SIZE / 2
    x, y = np.clip(pixels, 0, FRAME_SIZE - 2).astype(int).T
    frame = np.full((FRAME_SIZE, FRAME_SIZE, 3), _BACKGROUND, np.uint8)
    for down, right in itertools.product(range(2), repeat=2):
        frame[y + down, x + right] = colours[far_first]
    return frame
