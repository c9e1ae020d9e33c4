"""Builds a ManiSkill3 task, and words its complaints as errors about the config."""

import copy
import ctypes
import re
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import dacite
from filelock import FileLock
from gymnasium import spaces

from pyrl.errors import InputError
from pyrl.sim.maniskill.task_arguments import blaming_input
from pyrl.sim.maniskill3.options import TaskPlan, how_to_download, not_a_choice
from pyrl.sim.maniskill3.simulator import sapien
from pyrl.sim.vulkan.choice import INSTALL_LAVAPIPE, draws_on_card, visible_gpu

_NO_VULKAN = re.compile("vulkan|vk::|render(ing)? device", re.IGNORECASE)
_CARD_IS_FULL = re.compile("OutOfDeviceMemory|CUDA out of memory|Unable to create GPU parallelized camera")


def own_renderer(plan: TaskPlan) -> str:
    """For a simulator process, which sees one card at most."""
    return plan.arguments.get("render_backend") or ("gpu" if draws_on_card(visible_gpu()) else "cpu")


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
    if _CARD_IS_FULL.search(said):
        return (
            f"{plan.name} does not fit in the card's memory ({said.partition('. ')[0][:200]}). Lower "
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
