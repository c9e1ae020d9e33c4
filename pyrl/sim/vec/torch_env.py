"""One batched env as a rank's simulators. Its tensors stay on their device, and no step loops over envs."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pyrl.errors import RunError
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.base import SimulatorSeconds, Stepped
from pyrl.sim.vec.batched_env import BatchedEnv
from pyrl.sim.vec.batched_episodes import BatchTally, EndedEpisodes
from pyrl.sim.vec.episodes import Episode, Reduction
from pyrl.utils.seeds import derive_seed, training_seed


class BatchedSimulators:
    """The instances step in lockstep: `send` takes all of them, or none."""

    def __init__(self, env: BatchedEnv, settings: EnvSettings, watched: Mapping[str, Reduction]) -> None:
        self.spec, self.num_envs = env.spec, env.num_envs
        self.groups: Sequence[range] = [range(env.num_envs)]
        self._env, self._settings = env, settings
        self._reward_factor = -settings.reward_scale if settings.use_cost else settings.reward_scale
        self._tally = BatchTally(env.num_envs, env.device, watched)
        self._obs: dict[str, Tensor] = {}
        self._seed = 0
        self._busy = 0.0
        self._camera_before = env.camera_seconds

    def reset(self, seed: int) -> None:
        with self._timed():
            self._seed = seed
            with self._own_random_numbers():
                self._obs = self._env.reset(training_seed(seed))
            self._tally.clear()
            self._require_finite(list(self._obs.values()))

    def observe(self, envs: range) -> dict[str, Tensor]:
        return {key: value[envs.start : envs.stop] for key, value in self._obs.items()}

    def send(self, envs: range, actions: Tensor) -> None:
        if envs != self.groups[0]:
            raise ValueError(f"A batched env steps all of its {self.num_envs} instances at once, not {envs}.")
        with self._timed():
            # Under autocast a policy may act in half precision.
            self._stepped = self._step(actions.float() if actions.is_floating_point() else actions)

    def receive(self, envs: range) -> Stepped:
        return self._stepped

    def seconds(self) -> SimulatorSeconds:
        camera = self._env.camera_seconds - self._camera_before
        return SimulatorSeconds(self._busy, self._busy - camera, camera)

    def close(self) -> None:
        self._env.close()

    def _step(self, actions: Tensor) -> Stepped:
        self._obs, rewards, terminated, truncated, info = self._env.step(actions)
        # All three are new tensors, since a reset may clear the env's own.
        rewards = rewards.float() * self._reward_factor
        terminated = torch.zeros_like(terminated) if self._settings.ignore_dones else terminated.clone()
        ended = terminated | truncated
        self._tally.add(rewards, info)
        if self.spec.horizon is not None:
            ended |= self._tally.lengths >= self.spec.horizon
        # The host has to wait here: a reset needs to know how many instances it concerns.
        rows = ended.nonzero().squeeze(1)
        episodes: list[Episode] | EndedEpisodes
        episodes, final_obs = (self._tally.take(rows), self._restart(rows)) if len(rows) else ([], {})
        self._require_finite([rewards, *final_obs.values(), *self._obs.values()])
        return Stepped(rewards, terminated, ended, final_obs, episodes, ended_rows=rows)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        """Returns the episodes' last observations, which are put aside before the env overwrites them."""
        last = {key: value.index_select(0, rows) for key, value in self._obs.items()}
        with self._own_random_numbers():
            first = self._env.restart(rows)
        for key, value in self._obs.items():
            value.index_copy_(0, rows, first[key])
        return last

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Tasks draw from torch's global generators, as the policy does. Neither is to move the other's."""
        device, self._seed = self._env.device, derive_seed(self._seed, "reset")
        generators: list[Any] = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index or 0])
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
        sums = [tensor.sum(dtype=torch.float32) for tensor in tensors if tensor.is_floating_point()]
        if sums and not math.isfinite(sum(sums[1:], sums[0]).item()):
            raise RunError(
                f"The batched simulation of {self._settings.env_name} gave NaN or infinity in an observation "
                "or a reward, which cannot be learned from. In ManiSkill3, look above for a request "
                "for more memory in env_cfg.sim_config. --auto-resume continues the run."
            )

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._busy += time.perf_counter() - started
