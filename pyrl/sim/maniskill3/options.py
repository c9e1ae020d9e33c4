"""Checks the keys of `env_cfg` that go to ManiSkill3, and turns them into a task's arguments."""

import copy
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pyrl.config.schema import Count
from pyrl.errors import InputError, Problems, suggest
from pyrl.sim.maniskill.task_arguments import check_argument, task_parameters
from pyrl.sim.maniskill3.backend import VULKAN_ONLY
from pyrl.sim.maniskill3.simulator import assets, registration, sapien_env
from pyrl.sim.settings import EnvSettings

# What the task is asked to draw for each of our modes. None of the visual ones reveals objects' poses.
_NATIVE_MODES = {"state": "state", "pointcloud": "rgb+position+segmentation", "rgbd": "rgbd"}
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("obs_mode", "control_mode", "reward_mode", "shader_dir"), str | None),
    **dict.fromkeys(("sensor_configs", "human_render_camera_configs", "sim_config"), dict),
    **dict.fromkeys(("enable_shadow", "enhanced_determinism"), bool),
    "render_backend": str,
    "reconfiguration_freq": Count | None,
}
_CAMERA_KINDS = ("sensor", "human_render_camera", "viewer_camera")
_ELSEWHERE = {
    "num_envs": "Set rollout_cfg.num_envs, which scales with the GPUs, and env_cfg.sim_backend='gpu'.",
    "max_episode_steps": "Set env_cfg.horizon.",
    "camera_cfgs": "ManiSkill3 calls it sensor_configs.",
    "render_camera_cfgs": "ManiSkill3 calls it human_render_camera_configs.",
    "robot": "ManiSkill3 calls it robot_uids.",
    "parallel_in_single_scene": "It serves ManiSkill3's viewer. Remove it.",
}


@dataclass(frozen=True)
class TaskPlan:
    name: str
    task: type
    horizon: int | None
    obs_mode: str
    arguments: dict[str, Any]
    # Those of them that env_cfg gives.
    given: Mapping[str, Any]

    @property
    def is_visual(self) -> bool:
        return self.obs_mode != "state"

    @property
    def varies_its_objects(self) -> bool:
        """Tasks that draw shapes or models as they build their scene choose how often to rebuild it."""
        own = self.task.__mro__[: self.task.__mro__.index(sapien_env.BaseEnv)]
        constructors = [vars(base)["__init__"] for base in own if "__init__" in vars(base)]
        return bool(self.arguments.get("reconfiguration_freq")) or any(
            "reconfiguration_freq" in inspect.signature(each).parameters for each in constructors
        )


def task_names() -> set[str]:
    return set(registration.REGISTERED_ENVS)


def plan_task(settings: EnvSettings) -> TaskPlan:
    name, problems = settings.env_name, Problems()
    registered = registration.REGISTERED_ENVS[name]
    parameters = task_parameters(registered.cls, sapien_env.BaseEnv)
    known = parameters.keys() - _ELSEWHERE.keys()
    arguments = copy.deepcopy(registered.default_kwargs)
    for key, value in copy.deepcopy(settings.simulator_options).items():
        with problems.gather():
            if key not in known:
                hint = _ELSEWHERE.get(key) or suggest(key, known | EnvSettings.own_keys())
                raise InputError(f"env_cfg.{key} is not a known key for {name}. {hint}")
            arguments[key] = check_argument(key, value, _TYPES.get(key, parameters[key].annotation))
    choices = {"obs_mode": _NATIVE_MODES, "reward_mode": registered.cls.SUPPORTED_REWARD_MODES}
    for key, valid in choices.items():
        if arguments.get(key) is not None and arguments[key] not in valid:
            problems.add(not_a_choice(name, key, arguments[key], valid))
    if settings.camera_backend == "embree":
        problems.add(VULKAN_ONLY)
    if _lacks_assets(name):
        problems.add(f"{name} needs files that are not here. {how_to_download(name)}")
    problems.raise_if_any()
    obs_mode = arguments.get("obs_mode") or "state"
    # ManiSkill3 changes these in place, and its defaults are shared by every task of the process.
    cameras: dict[str, Any] = {f"{kind}_configs": {} for kind in _CAMERA_KINDS}
    arguments = {**cameras, **arguments, "obs_mode": _NATIVE_MODES[obs_mode]}
    return TaskPlan(
        name, registered.cls, registered.max_episode_steps, obs_mode, arguments, settings.simulator_options
    )


def not_a_choice(task: str, key: str, value: Any, valid: Collection[str]) -> str:
    return f"env_cfg.{key} is {value!r}, which {task} does not have here. Choose from: {', '.join(valid)}."


def how_to_download(name: str) -> str:
    return (
        f"Run `python -m mani_skill.utils.download_asset {name}`, or name the folder that holds "
        "ManiSkill3's downloads in MS_ASSET_DIR."
    )


def _lacks_assets(name: str) -> bool:
    """ManiSkill3 would ask on the terminal, which a simulator process does not have."""
    sources = assets.expand_data_group_into_individual_data_source_ids(name)
    return not all(map(assets.is_data_source_downloaded, sources))
