"""Builds a ManiSkill3 task, and words its complaints as errors about the config."""

import copy
import re
from typing import Any

import dacite
from gymnasium import spaces

from pyrl.errors import InputError
from pyrl.sim.maniskill3.options import TaskPlan, how_to_download, not_a_choice
from pyrl.sim.vulkan import INSTALL_LAVAPIPE, draws_on_card, visible_gpu

_NO_VULKAN = re.compile("vulkan|vk::|render(ing)? device", re.IGNORECASE)
_CARD_IS_FULL = re.compile("OutOfDeviceMemory|CUDA out of memory|Unable to create GPU parallelized camera")


def own_renderer(plan: TaskPlan) -> str:
    """For a simulator process, which sees one card at most."""
    return plan.arguments.get("render_backend") or ("gpu" if draws_on_card(visible_gpu()) else "cpu")


def build_task(plan: TaskPlan, **changes: Any) -> Any:
    arguments = copy.deepcopy({**plan.arguments, "num_envs": 1, "sim_backend": "physx_cpu", **changes})
    try:
        task = plan.task(**arguments)
    except EOFError as error:
        # It asked whether to download a robot.
        robot = arguments.get("robot_uids", "ROBOT")
        raise InputError(f"{plan.name} needs a robot that is not here. {how_to_download(robot)}") from error
    except dacite.DaciteError as error:
        raise InputError(f"env_cfg.sim_config does not fit ManiSkill3's SimConfig: {error}.") from error
    except (AssertionError, AttributeError, RuntimeError) as error:
        if message := _explain(plan, str(error).strip()):
            raise InputError(message) from error
        raise
    if task.agent is None or not isinstance(task.single_action_space, spaces.Box):
        task.close()
        raise InputError(
            f"{plan.name} does not take one action vector: it has several robots, or none. "
            "Choose a task with one robot."
        )
    return task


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
