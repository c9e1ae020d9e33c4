"""A ManiSkill2 task as an `Env`."""

import copy
import time
from functools import cached_property
from typing import Any

import numpy as np

from pyrl.errors import InputError
from pyrl.sim import observations
from pyrl.sim.env import Env, Step
from pyrl.sim.maniskill.observing import delta_actions, identity_of, state_names
from pyrl.sim.maniskill.task_arguments import blaming_input
from pyrl.sim.maniskill2 import cameras
from pyrl.sim.maniskill2.backend import SOFT_BODY_TASKS
from pyrl.sim.maniskill2.patches import make_task
from pyrl.sim.maniskill2.task import (
    TaskPlan,
    check_assets,
    check_cameras,
    check_choice,
    is_soft_body,
    plan_task,
)
from pyrl.sim.maniskill2.visuals import cannot_render
from pyrl.sim.point_sampling import FIRST_VIEW_PIXELS
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vulkan.choice import choose_camera_backend, renderer_options, visible_gpu
from pyrl.spaces import CRITIC_STATE, STATE, Array, EnvSpec, Obs, describe_obs

# Metres past the hole's centre. PegInsertionSide sets no such limit, so a peg behind the box counts there.
_DEEPEST_PEG_HEAD = 0.075


class ManiSkill2Env(Env):
    _first_view: observations.FirstView | None
    _is_start_set: bool

    def __init__(self, settings: EnvSettings) -> None:
        # Merely finding a soft-body task imports torch and Warp.
        if settings.env_name in SOFT_BODY_TASKS and _camera_backend_of(settings) == "embree":
            raise cannot_render(f"soft bodies ({settings.env_name})")
        self._plan = plan = plan_task(settings)
        super().__init__(settings, plan.horizon)
        if settings.critic_state and not plan.is_visual:
            raise InputError(
                f"env_cfg.critic_state is for clouds and images, but obs_mode is {plan.obs_mode!r}. "
                "Set it to False."
            )
        if settings.relative_poses and not (plan.obs_mode.startswith("state") or settings.critic_state):
            raise InputError(
                f"env_cfg.relative_poses needs obs_mode 'state', not {plan.obs_mode!r}. Set it to False; "
                "obs_frame='ee' puts a point cloud in the hand's frame."
            )
        self._uses_vulkan = (plan.is_visual or plan.is_soft_body) and self._camera_backend == "vulkan"
        if not self._uses_vulkan:
            plan.refuse_what_embree_cannot_build()
        self.native = _build(settings, plan, self._uses_vulkan)
        self._variation = None
        if settings.vary and plan.is_visual:
            # Imported here, since it needs SciPy, which most simulator processes need not wait for.
            from pyrl.sim.maniskill2.variation import SceneVariation

            self._variation = SceneVariation(self.native, settings.vary)
        self._start_observing(0)
        self._episode: tuple[int, dict[str, Any]] = (0, {})
        # A second copy of the task that has a Vulkan renderer, and the episode that it was last reset to.
        self._double: Any = None
        self._double_episode: object = None

    @cached_property
    def _camera_backend(self) -> str:
        return _camera_backend_of(self.settings)

    def get_state(self) -> Array:
        return self.native.get_state()

    def set_state(self, state: Array) -> Obs:
        expected = self.native.get_state().shape
        if np.shape(state) != expected:
            raise InputError(
                f"A state of {self.settings.env_name} has shape {expected}, not {np.shape(state)}. "
                "It comes from another task, robot or object."
            )
        self.native.set_state(np.array(state))
        if self._elapsed_steps == 0:
            # A controller that keeps a target starts from where the arm is now.
            self.native.agent.controller.reset()
            # The first state that is set is the episode's start, and any other lies later in it.
            if not self._is_start_set:
                self._first_view, self._is_start_set = None, True
        return self._observe(self.native.get_obs())

    @property
    def has_large_state(self) -> bool:
        """A soft body's has 25 numbers for each particle."""
        return is_soft_body(type(self.native))

    def render(self, size: int) -> Array:
        has_renderer = self._uses_vulkan or self._camera_backend == "embree"
        task = self.native if has_renderer else self._posed_double()
        return cameras.video_frame(task, size, with_sensors=self.settings.render_mode == "cameras")

    def close(self) -> None:
        for task in (self.native, self._double):
            if task is not None:
                task.close()

    def _describe(self) -> EnvSpec:
        task, plan, raw = self.native, self._plan, self.native.get_obs()
        obs = self._observe(raw)
        if plan.is_visual:
            parts = observations.cloud_state(raw, obs) if "xyz" in obs else observations.image_state(raw)
        else:
            parts = task._get_obs_state_dict() | self._relative_poses()
        camera = self._camera_backend if plan.is_visual else None
        return EnvSpec(
            obs=describe_obs(obs),
            state_names=state_names(parts, obs),
            action_low=tuple(task.action_space.low.tolist()),
            action_high=tuple(task.action_space.high.tolist()),
            horizon=self.horizon,
            delta_actions=delta_actions(task),
            identity=identity_of(task, "mani_skill2", self.settings, plan.obs_mode, camera),
        )

    def _reset(self, seed: int, exact: bool, options: dict[str, Any] | None) -> Obs:
        self._episode = (int(seed), dict(options or {}))
        self._start_observing(seed)
        # Without the key a task decides for itself, and some rebuild their scene every time.
        chosen = {**self._episode[1], "reconfigure": True} if exact else dict(self._episode[1])
        raw, _ = self.native.reset(seed=int(seed), options=chosen)
        if self._variation is not None:
            self._variation.apply(seed)
        return self._observe(raw)

    def _step(self, action: Array, observe: bool) -> Step:
        raw, reward, terminated, truncated, info = self.native.step(np.asarray(action))
        if "peg_head_pos_at_hole" in info:
            depth = info["peg_head_pos_at_hole"][0]
            info["strict_success"] = bool(info["success"] and depth <= _DEEPEST_PEG_HEAD)
        return Step(self._observe(raw) if observe else {}, float(reward), bool(terminated), truncated, info)

    def _start_observing(self, seed: int) -> None:
        self._camera = self._cameras_of(self.settings.camera_points)
        self._rng = np.random.default_rng(seed)
        self._first_view, self._is_start_set = None, False

    def _cameras_of(self, n_points: int) -> cameras.VulkanCameras | cameras.EmbreeCameras:
        kind = cameras.VulkanCameras if self._uses_vulkan else cameras.EmbreeCameras
        return kind(self.native, n_points, self._plan.obs_mode.endswith("robot_seg"))

    def _observe(self, raw: Any) -> Obs:
        if not self._plan.is_visual:
            if self._plan.obs_mode == "none":
                return {}
            return {STATE: observations.flatten({"state": raw, **self._relative_poses()})}
        started = time.perf_counter()
        if self._plan.obs_mode.startswith("pointcloud"):
            if (sampling := self.settings.point_sampling) and sampling.first_view and not self._first_view:
                whole = self._cameras_of(FIRST_VIEW_PIXELS).cloud(self._rng)
                self._first_view = observations.FirstView(whole, sampling, self._rng)
            cloud = self._camera.cloud(self._rng)
            obs = observations.pointcloud_observation(raw, cloud, self.settings, self._rng, self._first_view)
        else:
            obs = observations.rgbd_observation(raw, self._camera.images(), self.settings)
        self.camera_seconds += time.perf_counter() - started
        if self.settings.critic_state:
            obs[CRITIC_STATE] = self._whole_state()
        return obs

    def _whole_state(self) -> Array:
        """What obs_mode="state" would give."""
        mode, self.native._obs_mode = self.native._obs_mode, "state"
        try:
            return observations.flatten({"state": self.native.get_obs(), **self._relative_poses()})
        finally:
            self.native._obs_mode = mode

    def _relative_poses(self) -> dict[str, Any]:
        if not self.settings.relative_poses:
            return {}
        return {"relative": observations.relative_poses(self.native._get_obs_extra())}

    def _posed_double(self) -> Any:
        """State observations run with no renderer, so Vulkan renders a copy that is put in the same state."""
        if self._double is None:
            self._double = _build(self.settings, self._plan, vulkan=True)
        if self._double_episode is not self._episode:
            seed, chosen = self._double_episode = self._episode
            self._double.reset(seed=seed, options={**chosen, "reconfigure": True})
        self._double.set_state(self.native.get_state())
        return self._double


def _camera_backend_of(settings: EnvSettings) -> str:
    requested = settings.camera_backend
    return choose_camera_backend(requested, visible_gpu())[0] if requested == "auto" else requested


def _build(settings: EnvSettings, plan: TaskPlan, vulkan: bool) -> Any:
    arguments = copy.deepcopy(plan.arguments)
    if vulkan:
        arguments["renderer_kwargs"] = {**renderer_options(), **(arguments.get("renderer_kwargs") or {})}

    def check(task: Any) -> None:
        check_assets(settings, task)
        if arguments.get("control_mode") is not None and task._agent_cfg is not None:
            check_choice(settings, "control_mode", arguments["control_mode"], task._agent_cfg.controllers)
        for key in ("camera_cfgs", "render_camera_cfgs"):
            check_cameras(arguments.get(key), getattr(task, f"_{key}"), f"env_cfg.{key}")

    with blaming_input(settings.env_name, settings.simulator_options):
        try:
            return make_task(plan.task, arguments, vulkan=vulkan, check=check)
        except FileNotFoundError as error:
            raise InputError(
                f"{settings.env_name} needs files that are not here: {error} "
                "ManiSkill2 looks for assets under $MS2_ASSET_DIR, or else ./data."
            ) from error
        except RuntimeError as error:
            if not str(error).startswith("Mount actor"):
                raise
            raise InputError(
                f"{error}. In env_cfg.camera_cfgs, actor_uid must name a link for a camera of the robot, "
                "and an actor of the scene for any other."
            ) from error
