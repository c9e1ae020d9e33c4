"""Describes a ManiSkill task, and joins its cameras' pictures into a video frame."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from pyrl.sim.observations import flatten, resize
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import STATE, Array, Obs, name_columns


def identity_of(
    task: Any, package: str, settings: EnvSettings, obs_mode: str, camera: str | None
) -> dict[str, Any]:
    """`camera` is the camera backend of a visual observation."""
    identity = {
        "env_name": settings.env_name,
        "control_mode": task.control_mode,
        "obs_mode": obs_mode,
        "reward_mode": task.reward_mode,
        "versions": {name: version(name) for name in (package, "sapien")},
    }
    if camera:
        identity["camera_backend"] = camera
    if obs_mode.startswith("pointcloud"):
        identity |= {key: getattr(settings, key) for key in ("obs_frame", "n_points", "n_goal_points")}
    return identity


def delta_actions(task: Any) -> tuple[int, ...]:
    """The entries of the action that command a change or a speed, so that 0 means to stay."""
    controller: Any = getattr(task.agent, "controller", None)
    parts = getattr(controller, "controllers", None)
    if not parts or not hasattr(controller, "action_mapping"):
        return ()
    return tuple(
        index
        for name, (start, stop) in controller.action_mapping.items()
        if getattr(parts[name].config, "use_delta", "Vel" in type(parts[name]).__name__)
        for index in range(start, stop)
    )


def state_names(parts: Mapping[str, Any], obs: Obs) -> dict[str, tuple[int, int]]:
    # A task with a get_obs of its own may lay its state out in another way.
    return name_columns(parts) if np.array_equal(flatten(parts), obs.get(STATE, ())) else {}


def side_by_side(panels: Sequence[Array], height: int) -> Array:
    sizes = ((max(1, round(panel.shape[1] * height / panel.shape[0])), height) for panel in panels)
    return np.concatenate(list(map(resize, panels, sizes)), axis=1, dtype=np.uint8, casting="unsafe")
