"""A vector env around a batched simulation. Its tensors stay on their device, and no step loops over envs."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from pyrl.errors import InputError, RunError
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.base import SimulatorSeconds, VecEnv, VecStep
from pyrl.sim.vec.episodes import NO_START, EpisodeStats, InfoKeys, not_a_number
from pyrl.spaces import STATE, ArraySpec, EnvSpec, leaves
from pyrl.utils.seeds import derive_seed, training_seed

_MEMBERS = ("num_envs", "single_action_space", "reset", "step", "close")
_NEUTRAL = {"sum": 0.0, "mean": 0.0, "min": math.inf, "max": -math.inf}
_COMBINE: dict[str, Any] = {"sum": torch.add, "mean": torch.add, "min": torch.minimum, "max": torch.maximum}


class TorchVecEnv(VecEnv):
    """Adds resets, the episode rules of `env_cfg` and statistics to `batch`, which does none of them.

    `batch.step(actions)` gives Gymnasium's five values as tensors, and `batch.reset(seed, options)` resets
    all envs or those in `options["env_idx"]`. Both may return their own buffers.
    """

    lockstep = True

    def __init__(
        self,
        batch: Any,
        settings: EnvSettings,
        device: torch.device,
        info_keys: InfoKeys,
        task_horizon: int | None = None,
    ) -> None:
        if missing := [name for name in _MEMBERS if not hasattr(batch, name)]:
            raise InputError(f"The batched env {type(batch).__name__} has no {missing[0]}. Define it.")
        self.batch, self.device, self.num_envs = batch, device, batch.num_envs
        self.groups = [range(self.num_envs)]
        self._settings = settings
        self._episodes = RunningEpisodes(self.num_envs, device, info_keys)
        self._bounds: list[Tensor] = []
        self._obs: dict[str, Tensor] = {}
        self._seed = 0
        self._busy = self._camera_seconds = 0.0
        self.spec = self._describe(settings.time_limit(task_horizon))

    def reset(self, seed: int) -> None:
        with self._timed():
            self._seed = seed
            with self._own_random_numbers():
                self._obs = self._reset_all(training_seed(seed))
            self._episodes.clear()
            self._require_finite(list(self._obs.values()))

    def observe(self, envs: range) -> dict[str, Tensor]:
        return {key: value[envs.start : envs.stop] for key, value in self._obs.items()}

    def step_async(self, envs: range, actions: Tensor) -> None:
        if envs != self.groups[0]:
            raise ValueError(f"A batched env steps all of its {self.num_envs} instances at once, not {envs}.")
        with self._timed():
            # Under autocast a policy may act in half precision.
            self._result = self._step(actions.float() if actions.is_floating_point() else actions)

    def step_wait(self, envs: range) -> VecStep:
        return self._result

    def pop_episodes(self) -> EpisodeStats:
        return self._episodes.pop()

    def seconds(self) -> SimulatorSeconds:
        return SimulatorSeconds(self._busy, self._busy - self._camera_seconds, self._camera_seconds)

    def close(self) -> None:
        self.batch.close()

    # A simulator with needs of its own overrides the next four methods.
    def _describe(self, horizon: int | None) -> EnvSpec:
        obs, space = describe_batch(self._reset_all(0)), self.batch.single_action_space
        identity = {"env_name": self._settings.env_name}
        if isinstance(space, spaces.Discrete):
            return EnvSpec(obs, (), (), int(space.n), horizon, identity)
        # Actions are clipped as for the single env, which evaluates the policy.
        self._bounds = [*torch.tensor(np.array([space.low, space.high], np.float32), device=self.device)]
        return EnvSpec(obs, tuple(space.low.tolist()), tuple(space.high.tolist()), None, horizon, identity)

    def _reset_all(self, seed: int) -> dict[str, Tensor]:
        return self._observe(self.batch.reset(seed=seed)[0], None)

    def _reset_some(self, envs: Tensor) -> dict[str, Tensor]:
        """Begin new episodes in these envs, from torch's global generator, and observe only them."""
        return self._observe(self.batch.reset(options={"env_idx": envs})[0], envs)

    def _observe(self, raw: Any, envs: Tensor | None) -> dict[str, Tensor]:
        return {
            key or STATE: value if value.dtype == torch.uint8 else value.float()
            for key, value in leaves(select_envs(raw, envs))
        }

    def _step(self, actions: Tensor) -> VecStep:
        episodes = self._episodes
        raw, rewards, terminated, truncated, info = self.batch.step(
            actions.clamp(*self._bounds) if self._bounds else actions
        )
        self._obs = self._observe(raw, None)
        episodes.lengths += 1
        # These are new tensors, which matters because a reset may clear the env's own.
        rewards, terminated, truncated = self._settings.apply_episode_rules(
            rewards.float(), terminated, truncated, episodes.lengths, self.spec.horizon
        )
        episodes.add(rewards, {"success": info["is_success"], **info} if "is_success" in info else info)
        # The host has to wait here: a reset needs to know how many envs it concerns.
        ended = (terminated | truncated).nonzero().squeeze(1)
        final_obs = {key: value.index_select(0, ended) for key, value in self._obs.items()}
        if len(ended):
            episodes.finish(ended)
            with self._own_random_numbers():
                first_obs = self._reset_some(ended)
            for key, value in self._obs.items():
                value.index_copy_(0, ended, first_obs[key])
        self._require_finite([rewards, *final_obs.values(), *self._obs.values()])
        return VecStep(rewards, terminated, ended, final_obs)

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Tasks sample from torch's global generators, as the policy does. Neither may move the other's."""
        self._seed = derive_seed(self._seed, "reset")
        generators: list[Any] = [torch.default_generator]
        if self.device.type == "cuda":
            generators.append(torch.cuda.default_generators[self.device.index or 0])
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(self._seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def _require_finite(self, tensors: list[Tensor]) -> None:
        # A sum is finite only if every term is, and costs a fraction of a test of each.
        sums = [each.sum(dtype=torch.float32) for each in tensors if each.is_floating_point() and len(each)]
        if sums and not math.isfinite(sum(sums[1:], sums[0]).item()):
            raise RunError(
                f"The batched simulation of {self._settings.env_name} gave NaN or infinity in an observation "
                "or a reward, which cannot be learned from. Look above for a warning of the simulator, such "
                "as a request for more memory. --auto-resume continues the run."
            )

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._busy += time.perf_counter() - started


class RunningEpisodes:
    """Totals for each env, which stay on the device until `pop`."""

    def __init__(self, num_envs: int, device: torch.device, info_keys: InfoKeys) -> None:
        self._info_keys = info_keys
        self._given: set[str] = set()
        # The columns of `EpisodeStats`, here as rows.
        neutral = [0.0, 0.0, -math.inf, *NO_START, *(_NEUTRAL[reduction] for reduction in info_keys.values())]
        self._neutral = torch.tensor(neutral, device=device)[:, None]
        self._totals = self._neutral.repeat(1, num_envs)
        self.lengths, self._returns, self._max_rewards, _, _, *self._info = self._totals.unbind()
        self._finished: list[Tensor] = []

    def add(self, rewards: Tensor, info: Mapping[str, Any]) -> None:
        self._returns += rewards
        torch.maximum(self._max_rewards, rewards, out=self._max_rewards)
        for (key, reduction), total in zip(self._info_keys.items(), self._info, strict=True):
            if key in info:
                self._given.add(key)
                try:
                    values = torch.as_tensor(info[key], dtype=total.dtype, device=total.device).reshape(-1)
                except (TypeError, ValueError):
                    raise not_a_number(key, info[key]) from None
                if len(values) not in (1, len(total)):
                    raise not_a_number(key, info[key])
                _COMBINE[reduction](total, values, out=total)

    def finish(self, envs: Tensor) -> None:
        self._finished.append(self._totals.index_select(1, envs))
        self._totals.index_copy_(1, envs, self._neutral.expand(-1, len(envs)))

    def clear(self) -> None:
        self._totals[:] = self._neutral

    def pop(self) -> EpisodeStats:
        if not self._finished:
            return EpisodeStats()
        totals, self._finished = torch.cat(self._finished, 1).cpu().double().numpy(), []
        for (key, reduction), values in zip(self._info_keys.items(), totals[5:], strict=True):
            if key not in self._given:
                values[:] = np.nan
            elif reduction == "mean":
                values /= totals[0]
        return EpisodeStats(totals.T, self._info_keys)


def select_envs(value: Any, envs: Tensor | None, device: torch.device | None = None) -> Any:
    """Those envs, or all, of every tensor in nested dicts."""
    if isinstance(value, Mapping):
        return {key: select_envs(entry, envs, device) for key, entry in value.items()}
    if not isinstance(value, Tensor):
        raise InputError(f"A batched env must observe torch tensors, but gave {type(value).__name__}.")
    value = value if device is None else value.to(device)
    return value if envs is None else value.index_select(0, envs)


def describe_batch(obs: Mapping[str, Tensor]) -> dict[str, ArraySpec]:
    return {
        key: ArraySpec(tuple(value.shape[1:]), str(value.dtype).removeprefix("torch."))
        for key, value in obs.items()
    }
