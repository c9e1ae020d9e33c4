"""Several tasks as one env: each episode plays one of them, and the state ends with its one-hot id."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyrl.config.schema import Cfg
from pyrl.errors import InputError
from pyrl.registry import BACKENDS
from pyrl.sim.backend import Backend, Gpu
from pyrl.sim.env import Env, Step
from pyrl.sim.make import find_backend, make_env
from pyrl.sim.settings import TASK_SEPARATOR, EnvSettings
from pyrl.spaces import STATE, Array, ArraySpec, EnvSpec, Obs

TASK_ID = "task_id"


@BACKENDS.register_module()
class MultiTaskBackend(Backend):
    priority = -1

    def owns(self, env_name: str) -> bool:
        return TASK_SEPARATOR in env_name

    def make_env(self, settings: EnvSettings) -> Env:
        return MultiTaskEnv(settings)

    def resolve(self, settings: EnvSettings, gpus: Sequence[Gpu]) -> Cfg:
        first = _single_tasks(settings)[0]
        return find_backend(first.env_name).resolve(first, gpus)

    def renders_on_gpu(self, settings: EnvSettings, gpu: str, records_video: bool) -> bool:
        tasks = _single_tasks(settings)
        return any(find_backend(each.env_name).renders_on_gpu(each, gpu, records_video) for each in tasks)


class MultiTaskEnv(Env):
    """Seeds take the tasks in turn, so an evaluation's consecutive seeds give each an equal share."""

    applies_wrappers = True

    def __init__(self, settings: EnvSettings) -> None:
        self._names, self._pads = settings.tasks, settings.pad_tasks
        self._envs = [make_env(each) for each in _single_tasks(settings)]
        horizons = [env.horizon or 0 for env in self._envs]
        # Each task's env applies the episode rules, so this one must not apply them again.
        super().__init__(EnvSettings(settings.env_name), max(horizons) if all(horizons) else None)
        self._select(0)

    def get_state(self) -> Array:
        return self._env.get_state()

    def set_state(self, state: Array) -> Obs:
        return self._joined(self._env.set_state(state))

    def render(self, size: int) -> Array:
        return self._env.render(size)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _describe(self) -> EnvSpec:
        specs = [env.spec for env in self._envs]
        for name, spec in zip(self._names, specs, strict=True):
            self._require_fit(name, spec, specs[0])
        obs = {key: max((spec.obs[key] for spec in specs), key=lambda x: x.shape) for key in specs[0].obs}
        width = obs[STATE].shape[0] if STATE in obs else 0
        obs[STATE] = ArraySpec((width + len(specs),), "float32")
        common = {
            n: span
            for n, span in specs[0].state_names.items()
            if all(s.state_names.get(n) == span for s in specs)
        }
        return replace(
            specs[0],
            obs=obs,
            horizon=self.horizon,
            identity=specs[0].identity | {"env_name": self.settings.env_name},
            state_names=common | {TASK_ID: (width, width + len(specs))},
        )

    def _require_fit(self, name: str, spec: EnvSpec, first: EnvSpec) -> None:
        def shapes(of: EnvSpec, skipped_axes: int) -> dict[str, Any]:
            return {key: (entry.shape[skipped_axes:], entry.dtype) for key, entry in of.obs.items()}

        both = f"env_cfg.env_name lists {self._names[0]} and {name}"
        actions = [(each.action_low, each.action_high, each.num_choices) for each in (first, spec)]
        if actions[0] != actions[1]:
            raise InputError(
                f"{both}, whose actions differ in shape or range: {first.action.shape} and "
                f"{spec.action.shape}. List tasks with one robot and controller."
            )
        if STATE in spec.obs and len(spec.obs[STATE].shape) != 1:
            raise InputError(f"{both}, but the task's id needs a state that is a vector. Flatten it.")
        if shapes(spec, self._pads) != shapes(first, self._pads):
            differences = ", ".join(
                f"{key} {_shape(first, key)} and {_shape(spec, key)}"
                for key in sorted(first.obs.keys() | spec.obs.keys())
                if first.obs.get(key) != spec.obs.get(key)
            )
            remedy = "List tasks that observe the same."
            if shapes(spec, 1) == shapes(first, 1):
                remedy = (
                    "Set env_cfg.pad_tasks=True to fill the shorter ones with zeros, or list other tasks."
                )
            raise InputError(f"{both}, whose observations differ in shape: {differences}. {remedy}")

    def _reset(self, seed: int, exact: bool, options: dict[str, Any] | None) -> Obs:
        # Finding the shapes may reset the simulators.
        assert self.spec
        self._select(seed % len(self._envs))
        return self._joined(self._env.reset(seed, exact=exact, options=options))

    def _step(self, action: Array, observe: bool) -> Step:
        step = self._env.step(action, observe)
        self.camera_seconds = sum(env.camera_seconds for env in self._envs)
        return step._replace(obs=self._joined(step.obs)) if observe else step

    def _select(self, task: int) -> None:
        self._task, self._env = task, self._envs[task]
        self.native = self._env.native

    def _joined(self, obs: Obs) -> Obs:
        return with_task_id(obs, self.spec, self._task)


def with_task_id(obs: Obs, spec: EnvSpec, task: int, steps: tuple[int, ...] = ()) -> Obs:
    """One task's observation as the env of all tasks gives it. `steps` is the shape of any leading axes."""
    joined = {}
    for key, entry in spec.obs.items():
        joined[key] = np.zeros((*steps, *entry.shape), entry.dtype)
        if key in obs:
            joined[key][tuple(map(slice, obs[key].shape))] = obs[key]
    joined[STATE][..., spec.state_names[TASK_ID][0] + task] = 1
    return joined


def _shape(spec: EnvSpec, key: str) -> object:
    return spec.obs[key].shape if key in spec.obs else "none"


def _single_tasks(settings: EnvSettings) -> list[EnvSettings]:
    return [replace(settings, env_name=name) for name in settings.tasks]
