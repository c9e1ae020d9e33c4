"""The training side of a simulator process: steps its envs, and writes the results to shared memory."""

import itertools
import math
import mmap
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from pyrl.sim.demo_starts import DemoStart, DemoStarts, StartEnvs
from pyrl.sim.env import Env, require_finite
from pyrl.sim.vec.episodes import NO_START, InfoKeys, not_a_number
from pyrl.spaces import Array, ArraySpec, EnvSpec, Obs
from pyrl.utils.seeds import training_seed

_ALIGNMENT = 64
_REDUCE: dict[str, Callable[[list[float]], float]] = {"sum": sum, "mean": fmean, "min": min, "max": max}

# One episode, as a row of the table of `EpisodeStats`.
EpisodeRow = list[float]


class SharedBuffers:
    """The arrays that a rank and its simulator processes share, with the env as their first axis.

    They live in an anonymous memory file: it needs no room in /dev/shm, and the kernel frees it when the
    last process ends, however that happens. Every process works out the same layout from the spec.
    """

    def __init__(self, descriptor: int, spec: EnvSpec, num_envs: int) -> None:
        number, flag = ArraySpec((), "float32"), ArraySpec((), "bool")
        fields = [spec.action, number, flag, flag, ArraySpec((), "int64"), ArraySpec((2,), "float64")]
        entries = [*fields, *spec.obs.values(), *spec.obs.values()]
        sizes = [-(-entry.nbytes * num_envs // _ALIGNMENT) * _ALIGNMENT for entry in entries]
        os.ftruncate(descriptor, sum(sizes))
        memory = mmap.mmap(descriptor, sum(sizes))
        arrays: Iterator[Array] = (
            np.ndarray((num_envs, *entry.shape), entry.dtype, memory, offset)
            for entry, offset in zip(entries, itertools.accumulate(sizes, initial=0), strict=False)
        )
        self.actions: Array = next(arrays)
        self.rewards: Array = next(arrays)
        self.terminated: Array = next(arrays)
        self.ended: Array = next(arrays)
        # The seed of the episode under way, for the log if its simulator fails.
        self.seeds: Array = next(arrays)
        # Seconds so far: in all, and in the camera.
        self.seconds: Array = next(arrays)
        # After an episode ends, `obs` begins the next one and `final_obs` holds the last of the old one.
        self.obs: dict[str, Array] = {key: next(arrays) for key in spec.obs}
        self.final_obs: dict[str, Array] = {key: next(arrays) for key in spec.obs}


class RunningEpisode:
    """Plain lists, which cost one env's step far less than any array would."""

    def __init__(self, info_keys: InfoKeys, start: DemoStart | None = None) -> None:
        self._info_keys, self._start = info_keys, start
        self._rewards: list[float] = []
        self._info: dict[str, list[float]] = {key: [] for key in info_keys}

    def add(self, reward: float, info: Mapping[str, Any]) -> None:
        self._rewards.append(reward)
        for key, values in self._info.items():
            if key in info:
                try:
                    values.append(float(info[key]))
                except (TypeError, ValueError):
                    raise not_a_number(key, info[key]) from None

    @property
    def is_out_of_time(self) -> bool:
        return self._start is not None and len(self._rewards) >= self._start.step_limit

    def row(self) -> EpisodeRow:
        info = [_REDUCE[self._info_keys[key]](seen) if seen else math.nan for key, seen in self._info.items()]
        start = (self._start.demo, self._start.step) if self._start else NO_START
        return [len(self._rewards), sum(self._rewards), max(self._rewards), *start, *info]


class Stepper:
    """`indices` are the places of `envs` among the rank's. Calls return the episodes that have ended."""

    def __init__(
        self,
        envs: list[Env],
        indices: range,
        num_envs: int,
        descriptor: int,
        info_keys: InfoKeys,
        starts: DemoStarts | None,
    ) -> None:
        self.buffers = SharedBuffers(descriptor, envs[0].spec, num_envs)
        self._info_keys, self._starts = info_keys, starts
        self._envs = dict(zip(indices, envs, strict=True))
        self._start_envs = {index: StartEnvs(env) for index, env in self._envs.items()}
        self._seeds: dict[int, Iterator[int]] = {}
        self._episodes: dict[int, RunningEpisode] = {}

    def reset(self, indices: Sequence[int], seed: int) -> list[EpisodeRow]:
        """From here on, the episodes of these envs depend on `seed` and the actions alone."""
        for index in indices:
            self._seeds[index] = _episode_seeds(seed, index)
            started, camera_seconds = time.perf_counter(), self._envs[index].camera_seconds
            self._begin_episode(index, exact=True)
            self._count_time(index, started, camera_seconds)
        return []

    def step(self, indices: Sequence[int]) -> list[EpisodeRow]:
        buffers, finished = self.buffers, []
        for index in indices:
            env, episode = self._envs[index], self._episodes[index]
            started, camera_seconds = time.perf_counter(), env.camera_seconds
            obs, reward, terminated, truncated, info = env.step(buffers.actions[index].copy())
            require_finite(obs, reward)
            episode.add(reward, info)
            buffers.rewards[index] = reward
            buffers.terminated[index] = terminated
            buffers.ended[index] = ended = terminated or truncated or episode.is_out_of_time
            _write(buffers.final_obs if ended else buffers.obs, index, obs)
            if ended:
                finished.append(episode.row())
                self._begin_episode(index, exact=False)
            self._count_time(index, started, camera_seconds)
        return finished

    def _begin_episode(self, index: int, exact: bool) -> None:
        self.buffers.seeds[index] = seed = next(self._seeds[index])
        envs, start = self._start_envs[index], self._starts.choose(seed) if self._starts else None
        if exact:
            envs.forget()
        env = envs.env_for(start)
        if exact and env is not envs.own:
            # Earlier episodes are to leave no trace in that one either.
            envs.own.reset(seed, exact=True)
        env.camera_seconds, self._envs[index] = self._envs[index].camera_seconds, env
        obs = start.enter(env, exact) if start else env.reset(seed, exact=exact)
        require_finite(obs)
        _write(self.buffers.obs, index, obs)
        self._episodes[index] = RunningEpisode(self._info_keys, start)

    def _count_time(self, index: int, started: float, camera_seconds: float) -> None:
        self.buffers.seconds[index, 0] += time.perf_counter() - started
        self.buffers.seconds[index, 1] += self._envs[index].camera_seconds - camera_seconds


def _episode_seeds(seed: int, index: int) -> Iterator[int]:
    return (training_seed(seed, index, episode) for episode in itertools.count())


def _write(buffers: dict[str, Array], index: int, obs: Obs) -> None:
    for key, buffer in buffers.items():
        # NumPy would broadcast some wrong shapes without a word.
        if obs[key].shape != buffer.shape[1:]:
            raise ValueError(
                f"The observation {key!r} changed shape from {buffer.shape[1:]} to {obs[key].shape}."
            )
        buffer[index] = obs[key]
