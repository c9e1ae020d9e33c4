"""One instance of a ManiSkill3 task, on its CPU backend, as an `Env`."""

from typing import Any

import numpy as np
import torch

from pyrl.errors import InputError
from pyrl.sim.env import Env, Step
from pyrl.sim.maniskill3.building import build_task, own_renderer
from pyrl.sim.maniskill3.filming import film
from pyrl.sim.maniskill3.observing import Observer
from pyrl.sim.maniskill3.options import plan_task, task_names
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import Array, EnvSpec, Obs

__all__ = ["ManiSkill3Env", "task_names"]


class ManiSkill3Env(Env):
    def __init__(self, settings: EnvSettings) -> None:
        self._plan = plan = plan_task(settings)
        super().__init__(settings, plan.horizon)
        self.native = build_task(plan, render_backend=own_renderer(plan))
        self._observer = Observer(self.native, plan, settings)

    def state_parts(self) -> dict[str, int]:
        return {name: part.shape[1] for name, part in self._state().items()}

    def get_state(self) -> Array:
        return torch.cat(list(self._state().values()), 1)[0].numpy()

    def set_state(self, state: Array) -> Obs:
        expected = (sum(self.state_parts().values()),)
        if np.shape(state) != expected:
            raise InputError(
                f"A state of {self.settings.env_name} has shape {expected}, not {np.shape(state)}. "
                "It comes from another task, robot or object."
            )
        self.native.set_state(torch.tensor(state, dtype=torch.float32)[None])
        if self._elapsed_steps == 0:
            # A controller that keeps a target starts from where the arm is now.
            self.native.agent.controller.reset()
        return self._observe(self.native.get_obs())

    def render(self, size: int) -> Array:
        return film(self.native, size, with_sensors=self.settings.render_mode == "cameras")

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

    def _state(self) -> dict[str, torch.Tensor]:
        """As ManiSkill3's `set_state` reads it, which is without the controller's targets."""
        state = self.native.get_state_dict()
        kinds = ("actors", "articulations")
        return {f"{kind}/{name}": part for kind in kinds for name, part in state.get(kind, {}).items()}


def _unbatched(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if value.numel() == 1 else value[0].numpy().copy()
