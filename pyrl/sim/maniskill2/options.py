"""Checks the keys of `env_cfg` that go to ManiSkill2, and turns them into a task's arguments."""

import copy
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pyrl.config.values import Positive, PositiveCount, check_value
from pyrl.errors import InputError, Problems, suggest
from pyrl.sim.maniskill2.simulator import SOFT_BODY_TASKS, import_soft_body_tasks, registration, sapien_env
from pyrl.sim.maniskill2.visuals import undrawable
from pyrl.sim.settings import EnvSettings

_VISUAL_MODES = ("pointcloud", "rgbd", "pointcloud_robot_seg", "rgbd_robot_seg")
_MAX_PIXELS_A_SIDE = 4096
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
    "pose": Any,
}
_TYPES: dict[str, Any] = {
    "sim_freq": PositiveCount,
    "control_freq": PositiveCount,
    "enable_shadow": bool,
    "enable_segmentation": bool,
    "renderer": Literal["sapien"],
    "renderer_kwargs": dict | None,
    "bg_name": Literal["minimal_bedroom"] | None,
    "control_mode": str | None,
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
        return any(base.__name__ == "MPMBaseEnv" for base in self.task.__mro__)

    def refuse_what_embree_cannot_build(self) -> None:
        if self.is_soft_body:
            raise undrawable(f"soft bodies ({self.task.__name__})")
        cameras = self.arguments.get("camera_cfgs") or {}
        if any(
            isinstance(cfg, Mapping) and cfg.get("use_stereo_depth") for cfg in [cameras, *cameras.values()]
        ):
            raise undrawable("stereo depth (use_stereo_depth)")


def task_names() -> set[str]:
    return set(registration.REGISTERED_ENVS) | SOFT_BODY_TASKS


def plan_task(settings: EnvSettings) -> TaskPlan:
    spec = _registered(settings.env_name)
    options = dict(copy.deepcopy(settings.simulator_options))
    problems = Problems()
    known = _argument_names(spec.cls) | {"enable_segmentation"}
    for key, value in options.items():
        with problems.gather():
            if key not in known:
                hint = suggest(key, known | EnvSettings.own_keys())
                raise InputError(f"env_cfg.{key} is not a known key for {settings.env_name}. {hint}")
            options[key] = check_value(value, _TYPES.get(key, Any), f"env_cfg.{key}")
    arguments = {**copy.deepcopy(spec.default_kwargs), **options}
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


def check_camera_names(cfgs: Mapping[str, Any] | None, names: Collection[str], where: str) -> None:
    for name, value in (cfgs or {}).items():
        if isinstance(value, Mapping) and name not in names:
            raise InputError(f"{where}.{name} is not a camera of this task. {suggest(name, names)}")


def _registered(name: str) -> Any:
    if name in SOFT_BODY_TASKS and name not in registration.REGISTERED_ENVS:
        import_soft_body_tasks()
    if name not in registration.REGISTERED_ENVS:
        raise InputError(
            f"env_cfg.env_name is {name!r}, which is not a ManiSkill2 task. {suggest(name, task_names())}"
        )
    return registration.REGISTERED_ENVS[name]


def _argument_names(task: type) -> set[str]:
    """Tasks pass the arguments that they do not take on to their base class."""
    names = set()
    for base in task.__mro__[: task.__mro__.index(sapien_env.BaseEnv) + 1]:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names |= {
                each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            }
            if all(each.kind is not each.VAR_KEYWORD for each in parameters):
                break
    return names


def _checked_cameras(cfgs: Any, where: str, for_all_cameras: bool = True) -> dict[str, Any]:
    checked = {}
    for key, value in check_value(cfgs, dict, where).items():
        if for_all_cameras and isinstance(value, Mapping):
            checked[key] = _checked_cameras(value, f"{where}.{key}", for_all_cameras=False)
        elif key in _CAMERA_KEYS and (for_all_cameras or key not in ("add_segmentation", "pose")):
            plain = value.tolist() if hasattr(value, "tolist") else value
            checked[key] = check_value(plain, _CAMERA_KEYS[key], f"{where}.{key}")
        else:
            raise InputError(f"{where}.{key} is not a known key. {suggest(key, _CAMERA_KEYS.keys() - {key})}")
    if max(checked.get("width", 0), checked.get("height", 0)) > _MAX_PIXELS_A_SIDE:
        raise InputError(
            f"{where} asks for too large an image. The limit is {_MAX_PIXELS_A_SIDE} pixels a side."
        )
    if checked.get("fov", 1) >= 3.14:
        raise InputError(f"{where}.fov is {checked['fov']}, but must be in radians, and below pi.")
    if "texture_names" in checked:
        checked["texture_names"] = tuple(checked["texture_names"])
        if not {"Color", "Position"} <= set(checked["texture_names"]):
            raise InputError(f"{where}.texture_names must include 'Color' and 'Position'.")
    # ManiSkill2 would add segmentation even for False.
    if not checked.get("add_segmentation", True):
        del checked["add_segmentation"]
    return checked
