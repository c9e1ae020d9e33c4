"""Checks the keys of `env_cfg` that go to ManiSkill2, and turns them into a task's arguments."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pyrl.config.schema import Positive, PositiveCount, check_value
from pyrl.errors import InputError, Problems, suggest
from pyrl.sim.maniskill.task_arguments import check_arguments, task_parameters
from pyrl.sim.maniskill2.backend import SOFT_BODY_TASKS
from pyrl.sim.maniskill2.simulator import agents, import_soft_body_tasks, registration, sapien_env
from pyrl.sim.maniskill2.visuals import cannot_render
from pyrl.sim.settings import MAX_PIXELS_A_SIDE, EnvSettings

_VISUAL_MODES = ("pointcloud", "rgbd", "pointcloud_robot_seg", "rgbd_robot_seg")
_CAMERA_KEYS: dict[str, Any] = {
    "width": PositiveCount,
    "height": PositiveCount,
    "fov": Positive,
    "near": Positive,
    "far": Positive,
    "actor_uid": str | None,
    "hide_link": bool,
    "texture_names": list[Literal["Color", "Position", "Segmentation"]],
    "add_segmentation": bool,
    "use_stereo_depth": bool,
    "p": tuple[float, float, float],
    "q": tuple[float, float, float, float],
}
_TYPES: dict[str, Any] = {
    "sim_freq": PositiveCount,
    "control_freq": PositiveCount,
    "enable_shadow": bool,
    "renderer": Literal["sapien"],
    "renderer_kwargs": dict | None,
    "bg_name": Literal["minimal_bedroom"] | None,
    "control_mode": str | None,
    "render_config": dict | None,
}


@dataclass(frozen=True)
class TaskPlan:
    task: type
    horizon: int | None
    # As the user names it; the task itself only knows "image" for the visual ones.
    obs_mode: str
    arguments: dict[str, Any]

    @property
    def is_visual(self) -> bool:
        return self.obs_mode in _VISUAL_MODES

    @property
    def is_soft_body(self) -> bool:
        return is_soft_body(self.task)

    def refuse_what_embree_cannot_build(self) -> None:
        if self.is_soft_body:
            raise cannot_render(f"soft bodies ({self.task.__name__})")
        cameras = self.arguments.get("camera_cfgs") or {}
        if any(
            isinstance(cfg, Mapping) and cfg.get("use_stereo_depth") for cfg in [cameras, *cameras.values()]
        ):
            raise cannot_render("stereo depth (use_stereo_depth)")


def is_soft_body(task: type) -> bool:
    return any(base.__name__ == "MPMBaseEnv" for base in task.__mro__)


def task_names() -> set[str]:
    return set(registration.REGISTERED_ENVS) | SOFT_BODY_TASKS


def plan_task(settings: EnvSettings) -> TaskPlan:
    if settings.env_name not in registration.REGISTERED_ENVS:
        import_soft_body_tasks()
    spec = registration.REGISTERED_ENVS[settings.env_name]
    problems = Problems()
    parameters = task_parameters(spec.cls, sapien_env.BaseEnv)
    types = {name: _TYPES.get(name, each.annotation) for name, each in parameters.items()}
    types["enable_segmentation"] = bool
    arguments = {**copy.deepcopy(spec.default_kwargs), **check_arguments(settings, types, problems)}
    modes = [mode for mode in spec.cls.SUPPORTED_OBS_MODES if mode != "image"] + list(_VISUAL_MODES)
    obs_mode = arguments.get("obs_mode") or modes[0]
    choices = {
        "obs_mode": modes,
        "reward_mode": spec.cls.SUPPORTED_REWARD_MODES,
        "robot": getattr(spec.cls, "SUPPORTED_ROBOTS", None),
    }
    for key, valid in choices.items():
        with problems.gather():
            if arguments.get(key) is not None and valid is not None:
                check_choice(settings, key, arguments[key], valid)
    for key in ("camera_cfgs", "render_camera_cfgs"):
        with problems.gather():
            if arguments.get(key) is not None:
                arguments[key] = _checked_cameras(arguments[key], f"env_cfg.{key}")
    problems.raise_if_any()
    _check_frequencies({name: each.default for name, each in parameters.items()} | arguments)

    if arguments.pop("enable_segmentation", False) or obs_mode.endswith("robot_seg"):
        arguments["camera_cfgs"] = {**(arguments.get("camera_cfgs") or {}), "add_segmentation": True}
    arguments["obs_mode"] = "image" if obs_mode in _VISUAL_MODES else obs_mode
    return TaskPlan(spec.cls, spec.max_episode_steps, obs_mode, {**arguments, "render_mode": "rgb_array"})


def check_choice(settings: EnvSettings, key: str, value: Any, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        hint = suggest(value, valid)
        everything = "" if hint.startswith("Choose") else f" It has: {', '.join(valid)}."
        raise InputError(
            f"env_cfg.{key} is {value!r}, which {settings.env_name} does not have. {hint}{everything}"
        )


def check_assets(settings: EnvSettings, task: Any) -> None:
    """What would otherwise fail without a cause, or only in the episode that samples the model."""
    models = getattr(task, "model_db", None)
    for model in getattr(task, "model_ids", ()) if isinstance(models, dict) else ():
        if isinstance(model, str) and model not in task.model_db:
            raise InputError(
                f"env_cfg.model_ids has {model!r}, which is not among the models of {settings.env_name}. "
                f"{suggest(model, task.model_db)} env_cfg.model_json names another list of them."
            )
    if task._agent_cfg is not None:
        urdf = Path(agents.format_path(str(task._agent_cfg.urdf_path)))
        if not urdf.is_file():
            raise FileNotFoundError(
                f"the robot's {urdf}. For one of ManiSkill2's robots, run "
                f"`python -m mani_skill2.utils.download_asset {urdf.stem}`."
            )


def check_cameras(changes: Mapping[str, Any] | None, cameras: Mapping[str, Any], where: str) -> None:
    """`cameras` are the task's own `CameraConfig`s, to which ManiSkill2 is about to apply `changes`."""
    changes = changes or {}
    for name, value in changes.items():
        if isinstance(value, Mapping) and name not in cameras:
            raise InputError(f"{where}.{name} is not a camera of this task. {suggest(name, cameras)}")
    for name, camera in cameras.items():
        final = {**vars(camera), **changes, **changes.get(name, {})}
        if final["near"] >= final["far"]:
            raise InputError(
                f"{where} gives {name} near={final['near']} and far={final['far']}. Make near the smaller."
            )
        if final["hide_link"] and final["actor_uid"] is None:
            raise InputError(
                f"{where} sets hide_link for {name}, which is mounted on nothing. "
                "Set it under the name of a mounted camera."
            )


def _check_frequencies(final: Mapping[str, Any]) -> None:
    simulation, control = final.get("sim_freq"), final.get("control_freq")
    if isinstance(simulation, int) and isinstance(control, int) and simulation < control:
        raise InputError(
            f"env_cfg.sim_freq ({simulation}) is below control_freq ({control}), so nothing would move. "
            "Make it a multiple of control_freq."
        )


def _checked_cameras(cfgs: Any, where: str, for_all_cameras: bool = True) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for key, value in check_value(cfgs, dict, where).items():
        if for_all_cameras and isinstance(value, Mapping) and key not in _CAMERA_KEYS:
            checked[key] = _checked_cameras(value, f"{where}.{key}", for_all_cameras=False)
        elif key in _CAMERA_KEYS and (for_all_cameras or key != "add_segmentation"):
            plain = value.tolist() if hasattr(value, "tolist") else value
            checked[key] = check_value(plain, _CAMERA_KEYS[key], f"{where}.{key}")
        else:
            raise InputError(f"{where}.{key} is not a known key. {suggest(key, _CAMERA_KEYS.keys() - {key})}")
    if max(checked.get("width", 0), checked.get("height", 0)) > MAX_PIXELS_A_SIDE:
        raise InputError(
            f"{where} asks for too large an image. The limit is {MAX_PIXELS_A_SIDE} pixels a side."
        )
    if checked.get("fov", 1) >= 3.14:
        raise InputError(f"{where}.fov is {checked['fov']}, but must be in radians, and below pi.")
    if "q" in checked and abs(math.hypot(*checked["q"]) - 1) > 1e-2:
        raise InputError(f"{where}.q is {checked['q']}, but must be a quaternion (w, x, y, z) of length 1.")
    if "texture_names" in checked:
        checked["texture_names"] = tuple(checked["texture_names"])
        if not {"Color", "Position"} <= set(checked["texture_names"]):
            raise InputError(f"{where}.texture_names must include 'Color' and 'Position'.")
    # ManiSkill2 would add segmentation even for False.
    if not checked.get("add_segmentation", True):
        del checked["add_segmentation"]
    return checked
