"""What an observation costs: against one bare step, as the cloud grows, and against lavapipe."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

import psutil

from benchmarks.bare import OPTIONS, bare_step_measure, random_actions
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from pyrl.sim.make import make_env
from pyrl.sim.vulkan.choice import probe_vulkan

logger = logging.getLogger(__name__)

STEPS = 200
CLOUD = {"obs_mode": "pointcloud", "obs_frame": "ee", "n_points": 1200, "n_goal_points": 50}
# The usual cameras see about 3,100 points. These see 16 times as many, so neither cloud is padded.
LARGE_CAMERAS = {"width": 512, "height": 512}


def run(options: Options, steps: int = STEPS) -> Iterable[Row]:
    yield _cloud_row(options.rounds, steps)
    yield _growth_row(options.rounds, max(1, steps // 4))

    vulkan = probe_vulkan(None)
    if vulkan.works and not vulkan.hardware:
        yield _image_row(options.rounds, max(1, steps // 8), vulkan.device)
    else:
        logger.warning("Vulkan does not render with lavapipe here, so the RGB-D row is left out.")


def observation_measure(steps: int, camera_backend: str = "embree", **env_cfg: Any) -> Callable[[], float]:
    """A measure of seconds per observation, each taken after a step of the bare step's first episode."""
    env = make_env({**OPTIONS, "env_name": "PickCube-v0", "camera_backend": camera_backend, **env_cfg})
    actions = random_actions(steps)

    def measure() -> float:
        env.reset(0)
        before = env.camera_seconds
        for action in actions:
            env.step(action)
        return (env.camera_seconds - before) / steps

    env.reset(0)
    return measure


def _cloud_row(rounds: int, steps: int) -> Row:
    times = interleave(
        {"cloud": observation_measure(steps, **CLOUD), "bare": bare_step_measure(steps)}, rounds
    )
    return Row(
        "One 1,200-point observation / one bare step",
        ratios(times["cloud"], times["bare"]),
        at_most=0.35,
        detail=f"{milliseconds(times['cloud'])} against {milliseconds(times['bare'])}",
    )


def _growth_row(rounds: int, steps: int) -> Row:
    measures = {
        name: observation_measure(steps, **{**CLOUD, "n_points": count}, camera_cfgs=LARGE_CAMERAS)
        for name, count in (("usual", 1200), ("large", 12_000))
    }
    times = interleave(measures, rounds)
    return Row(
        "An observation of 12,000 points / one of 1,200, both from 512×512 cameras",
        ratios(times["large"], times["usual"]),
        at_most=10,
        detail=f"{milliseconds(times['large'])} against {milliseconds(times['usual'])}",
    )


def _image_row(rounds: int, steps: int, device: str) -> Row:
    measures = {name: observation_measure(steps, name, obs_mode="rgbd") for name in ("embree", "vulkan")}
    times = interleave({name: _on_one_core(measure) for name, measure in measures.items()}, rounds)
    return Row(
        "Two 128×128 RGB-D frames on one core: Embree / lavapipe",
        ratios(times["embree"], times["vulkan"]),
        at_most=0.2,
        detail=f"{milliseconds(times['embree'])} against {milliseconds(times['vulkan'])} on {device}",
    )


def _on_one_core(measure: Callable[[], float]) -> Callable[[], float]:
    """Lavapipe renders with a thread for every core."""

    def pinned() -> float:
        cores = os.sched_getaffinity(0)
        _pin_threads({min(cores)})
        try:
            return measure()
        finally:
            _pin_threads(cores)

    return pinned


def _pin_threads(cores: set[int]) -> None:
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
