"""One instance of a ManiSkill3 task, on its CPU backend, as an `Env`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyrl.errors import InputError
from pyrl.sim.env import Env, Step
from pyrl.sim.maniskill3.observing import Observer, video_frame
from pyrl.sim.maniskill3.task import build_task, check_gpu_physics, own_renderer, plan_task
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vulkan.choice import visible_gpu
from pyrl.spaces import Array, EnvSpec, Obs

_STATE_KINDS = ("actors", "articulations")
# The pose and velocities of an articulation's root, which come before its joints.
_ROOT_WIDTH = 13


class ManiSkill3Env(Env):
    def __init__(self, settings: EnvSettings) -> None:
        settings.refuse_maniskill2_keys()
        self._plan = plan = plan_task(settings)
        super().__init__(settings, plan.horizon)
        if settings.is_batched and visible_gpu():
            # This env is built first, so that the run does not fail after its demonstrations are made.
            check_gpu_physics()
        self.native = build_task(plan, render_backend=own_renderer(plan))
        self._observer = Observer(self.native, plan, settings)

    def state_parts(self) -> dict[str, int]:
        return {name: part.shape[1] for name, part in _state(self.native).items()}

    def fit_states(self, states: Array, parts: Mapping[str, int]) -> Array:
        own = self.state_parts()
        if not own or not parts or (own.keys() != parts.keys() and [*own.values()] == [*parts.values()]):
            return states
        split = dict(zip(parts, np.split(states, np.cumsum([*parts.values()])[:-1], -1), strict=True))
        fitted = []
        for name, width in own.items():
            part = split.get(name, states[..., :0])
            if name.startswith("articulations/") and part.shape[-1] > width:
                # A GPU batch pads positions and velocities with zeros, up to its largest number of joints.
                joints, padded = ((each - _ROOT_WIDTH) // 2 for each in (width, part.shape[-1]))
                padding = _ROOT_WIDTH + np.r_[joints:padded, padded + joints : 2 * padded]
                part = part if part[..., padding].any() else np.delete(part, padding, -1)
            if part.shape[-1] != width:
                raise InputError(
                    f"its states have {part.shape[-1]} numbers for {name}, but this scene has {width}. "
                    "They come from another task, robot or object."
                )
            fitted.append(part)
        return np.concatenate(fitted, -1)

    def get_state(self) -> Array:
        return torch.cat(list(_state(self.native).values()), 1)[0].numpy()

    def set_state(self, state: Array) -> Obs:
        restore(self.native, state)
        if self._elapsed_steps == 0:
            # A controller that keeps a target starts from where the arm is now.
            self.native.agent.controller.reset()
        return self._observe(self.native.get_obs())

    def render(self, size: int) -> Array:
        return video_frame(self.native, size, with_sensors=self.settings.render_mode == "cameras")

    def close(self) -> None:
        self.native.close()

    def _describe(self) -> EnvSpec:
        return self._observer.describe()

    def _reset(self, seed: int, exact: bool, options: dict[str, Any] | None) -> Obs:
        seed, options = int(seed), dict(options or {})
        self._observer.seed(seed)
        raw, _ = self.native.reset(seed=seed, options={**options, "reconfigure": True} if exact else options)
        return self._observe(raw)

    def _step(self, action: Array, observe: bool) -> Step:
        raw, reward, terminated, _, info = self.native.step(torch.tensor(action, dtype=torch.float32)[None])
        obs = self._observe(raw) if observe else {}
        return Step(obs, float(reward), bool(terminated), False, {k: _unbatched(v) for k, v in info.items()})

    def _observe(self, raw: Any) -> Obs:
        obs = {key: rows[0].numpy() for key, rows in self._observer.observe(raw).items()}
        self.camera_seconds = self._observer.camera_seconds
        return obs


def restore(task: Any, state: Array) -> None:
    """ManiSkill3's own `set_state` cuts the vector as the scene of its constructor needed."""
    widths = {name: part.shape[1] for name, part in _state(task).items()}
    if np.shape(state) != (expected := (sum(widths.values()),)):
        raise InputError(
            f"A state of this task has shape {expected}, not {np.shape(state)}. "
            "It comes from another task, robot or object."
        )
    parts: dict[str, dict[str, torch.Tensor]] = {kind: {} for kind in _STATE_KINDS}
    values = torch.tensor(state, dtype=torch.float32)[None].split(list(widths.values()), 1)
    for key, part in zip(widths, values, strict=True):
        kind, _, name = key.partition("/")
        parts[kind][name] = part
    task.set_state_dict(parts)


def _state(task: Any) -> dict[str, torch.Tensor]:
    """Without the controller's targets, which `set_state_dict` does not read."""
    state = task.get_state_dict()
    return {f"{kind}/{name}": part for kind in _STATE_KINDS for name, part in state.get(kind, {}).items()}


def _unbatched(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if value.numel() == 1 else value[0].numpy().copy()
