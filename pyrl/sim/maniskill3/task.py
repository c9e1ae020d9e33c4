"""Checks the keys of `env_cfg` that go to ManiSkill3, builds the task, and explains what stops that."""

import copy
import ctypes
import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import dacite
from filelock import FileLock
from gymnasium import spaces

from pyrl.config.schema import Count
from pyrl.errors import InputError, Problems
from pyrl.sim.maniskill.task_arguments import blaming_input, check_arguments, task_parameters
from pyrl.sim.maniskill3.backend import VULKAN_ONLY
from pyrl.sim.maniskill3.simulator import assets, registration, sapien, sapien_env
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vulkan.choice import INSTALL_LAVAPIPE, has_gpu_driver, visible_gpu

# What the task is asked to render for each of our modes. None of the visual ones reveals objects' poses.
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
_NO_VULKAN = re.compile("vulkan|vk::|render(ing)? device", re.IGNORECASE)
_GPU_IS_FULL = re.compile("OutOfDeviceMemory|CUDA out of memory|Unable to create GPU parallelized camera")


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
        """Tasks that sample shapes or models as they build their scene choose how often to rebuild it."""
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
    types = {
        key: _TYPES.get(key, each.annotation) for key, each in parameters.items() if key not in _ELSEWHERE
    }
    arguments = copy.deepcopy(registered.default_kwargs) | check_arguments(
        settings, types, problems, _ELSEWHERE
    )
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


def own_renderer(plan: TaskPlan) -> str:
    """For a simulator process, which sees one GPU at most."""
    return plan.arguments.get("render_backend") or ("gpu" if has_gpu_driver(visible_gpu()) else "cpu")


def check_gpu_physics() -> None:
    """Raises what `load_gpu_physics` would, but starts CUDA only if the library has yet to be fetched."""
    try:
        ctypes.CDLL("libcuda.so")
    except OSError as error:
        raise InputError(
            f"env_cfg.sim_backend='gpu' needs the NVIDIA driver's libcuda.so ({error}). If there is only a "
            "libcuda.so.1, link it under that name in a folder of LD_LIBRARY_PATH."
        ) from error
    if not any(Path.home().glob(f".sapien/physx/{sapien.physx.version()}/*.so")):
        load_gpu_physics()


def load_gpu_physics() -> None:
    """SAPIEN downloads the library on first use, and ranks must not load one that is half written."""
    folder = Path.home() / ".sapien"
    try:
        folder.mkdir(exist_ok=True)
        with FileLock(folder / "pyrl.lock"):
            sapien.physx.enable_gpu()
    except (OSError, RuntimeError, BadZipFile) as error:
        cause = "the download is no zip file, perhaps a proxy's page" if type(error) is BadZipFile else error
        raise InputError(
            f"SAPIEN could not load PhysX's GPU library: {cause}. It downloads that into {folder} on first "
            "use; on a machine without a network, copy the folder from one that has run it."
        ) from error


def build_task(plan: TaskPlan, **changes: Any) -> Any:
    arguments = copy.deepcopy({**plan.arguments, "num_envs": 1, "sim_backend": "physx_cpu", **changes})
    with blaming_input(plan.name, plan.given):
        task = _construct(plan, arguments)
    if task.agent is None or not isinstance(task.single_action_space, spaces.Box):
        task.close()
        raise InputError(
            f"{plan.name} does not take one action vector: it has several robots, or none. "
            "Choose a task with one robot."
        )
    return task


def _construct(plan: TaskPlan, arguments: dict[str, Any]) -> Any:
    try:
        return plan.task(**arguments)
    except EOFError as error:
        # It asked whether to download a robot.
        robot = arguments.get("robot_uids", "ROBOT")
        raise InputError(f"{plan.name} needs a robot that is not here. {how_to_download(robot)}") from error
    except FileNotFoundError as error:
        raise InputError(f"{plan.name} lacks a file: {error}. {how_to_download(plan.name)}") from error
    except dacite.DaciteError as error:
        raise InputError(f"env_cfg.sim_config does not fit ManiSkill3's SimConfig: {error}.") from error
    except (AssertionError, AttributeError, RuntimeError) as error:
        if message := _explain(plan, str(error).strip()):
            raise InputError(message) from error
        raise


def _explain(plan: TaskPlan, said: str) -> str | None:
    if "not in supported modes" in said:
        modes = re.findall(r"'(\w+)'", said.partition("supported modes")[2])
        return not_a_choice(plan.name, "control_mode", plan.arguments["control_mode"], modes)
    if "not found in the dict of registered agents" in said:
        robots = [str(robot) for robot in getattr(plan.task, "SUPPORTED_ROBOTS", None) or ["panda"]]
        return not_a_choice(plan.name, "robot_uids", plan.arguments.get("robot_uids"), robots)
    if said.startswith("Unsupported obs mode"):
        return f"{plan.name} cannot give env_cfg.obs_mode={plan.obs_mode!r}. Choose another."
    if "valid attribute of CameraConfig" in said:
        return (
            f"In env_cfg.sensor_configs or human_render_camera_configs, {said.split()[0]!r} is neither a "
            f"camera of {plan.name} nor a camera's setting, such as width, height or fov. Correct it."
        )
    if "is not divisible by control_freq" in said:
        return f"In env_cfg.sim_config, {said} Make it a multiple."
    if _GPU_IS_FULL.search(said):
        return (
            f"{plan.name} does not fit in the GPU's memory ({said.partition('. ')[0][:200]}). Lower "
            "rollout_cfg.num_envs, or the cameras' sizes in env_cfg.sensor_configs. Each simulator process "
            "of rollout_cfg.num_procs and eval_cfg.num_procs takes memory there too."
        )
    if _NO_VULKAN.search(said):
        return (
            f"ManiSkill3 needs a Vulkan device, even for state observations, and found none ({said[:200]}). "
            f"For a software one, {INSTALL_LAVAPIPE} (with --force if this machine has a GPU that the "
            "simulators are not given). `pyrl doctor` checks a GPU's driver."
        )
    return None
