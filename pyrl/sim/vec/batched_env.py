"""Many instances of a task that step together in torch tensors, as `sim_backend="gpu"` asks for."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator
from torch import Tensor

from pyrl.errors import InputError
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import STATE, ArraySpec, EnvSpec


class BatchStep(NamedTuple):
    obs: dict[str, Tensor]
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Mapping[str, Any]


class BatchedEnv:
    """A vector env in ManiSkill3's convention that never resets itself. It may return its buffers."""

    spec: EnvSpec

    def __init__(self, vector: Any, device: torch.device) -> None:
        self.vector = vector
        self.device = device
        self.num_envs: int = vector.num_envs

    @property
    def camera_seconds(self) -> float:
        return 0.0

    def reset(self, seed: int) -> dict[str, Tensor]:
        return self._observe(self.vector.reset(seed=seed)[0], None)

    def restart(self, rows: Tensor) -> dict[str, Tensor]:
        """Begin new episodes in these instances, from torch's global generator, and observe only them."""
        return self._observe(self.vector.reset(options={"env_idx": rows})[0], rows)

    def step(self, actions: Tensor) -> BatchStep:
        raw, rewards, terminated, truncated, info = self.vector.step(actions)
        return BatchStep(self._observe(raw, None), rewards, terminated, truncated, info)

    def close(self) -> None:
        self.vector.close()

    def _observe(self, raw: Any, rows: Tensor | None) -> dict[str, Tensor]:
        return dict(_entries(take_rows(raw, rows), ""))


class _RegisteredBatch(BatchedEnv):
    """Treats actions and success as `GymnasiumEnv` does for the single env, which evaluates the policy."""

    def __init__(self, vector: Any, device: torch.device) -> None:
        super().__init__(vector, device)
        space = vector.single_action_space
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else ()
        self._bounds = [torch.tensor(bound, dtype=torch.float32, device=device) for bound in bounds]

    def step(self, actions: Tensor) -> BatchStep:
        step = super().step(actions.clamp(*self._bounds) if self._bounds else actions)
        if "is_success" in step.info:
            return step._replace(info={"success": step.info["is_success"], **step.info})
        return step


def open_registered(settings: EnvSettings, num_envs: int, device: torch.device) -> BatchedEnv:
    """The `vector_entry_point` of a task in Gymnasium's registry."""
    name, registered = settings.env_name, gym.spec(settings.env_name)
    options = {**registered.kwargs, **settings.simulator_options}
    env = _RegisteredBatch(vector_creator(name)(num_envs=num_envs, device=device, **options), device)
    obs, actions = describe_rows(env.reset(0)), env.vector.single_action_space
    shared: dict[str, Any] = {"horizon": settings.time_limit(registered.max_episode_steps)}
    if isinstance(actions, spaces.Discrete):
        shared["num_choices"] = int(actions.n)
    else:
        shared |= {"action_low": tuple(actions.low.tolist()), "action_high": tuple(actions.high.tolist())}
    env.spec = EnvSpec(obs, identity={"env_name": name}, **shared)
    return env


def vector_creator(name: str) -> Any:
    creator: Any = gym.spec(name).vector_entry_point if name in gym.registry else None
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    # Gymnasium's own vector envs work in NumPy, and take no device.
    if creator is None or "device" not in inspect.signature(creator).parameters:
        raise InputError(
            f"env_cfg.sim_backend is 'gpu', but {name} has no batched simulation. Remove the key, choose a "
            "ManiSkill3 task, or register a vector_entry_point that takes num_envs and a torch device."
        )
    return creator


def take_rows(value: Any, rows: Tensor | None, device: torch.device | None = None) -> Any:
    """Those rows, or all, of every tensor in nested dicts."""
    if isinstance(value, Mapping):
        return {key: take_rows(entry, rows, device) for key, entry in value.items()}
    if not isinstance(value, Tensor):
        raise InputError(f"A batched env must observe torch tensors, but gave {type(value).__name__}.")
    value = value if device is None else value.to(device)
    return value if rows is None else value.index_select(0, rows)


def describe_rows(obs: Mapping[str, Tensor]) -> dict[str, ArraySpec]:
    return {
        key: ArraySpec(tuple(rows.shape[1:]), str(rows.dtype).removeprefix("torch."))
        for key, rows in obs.items()
    }


def _entries(value: Any, key: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Mapping):
        for name, entry in value.items():
            yield from _entries(entry, f"{key}/{name}" if key else name)
    else:
        yield key or STATE, value if value.dtype == torch.uint8 else value.float()
