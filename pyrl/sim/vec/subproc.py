"""A vector env of simulator processes that write into shared memory, and are replaced when they fail."""

import os
import time
from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrl.errors import InputError
from pyrl.sim.demo_starts import DemoStarts
from pyrl.sim.vec.base import SimulatorSeconds, VecEnv, VecStep
from pyrl.sim.vec.episodes import EpisodeStats, InfoKeys
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.sim.vec.stepper import EpisodeRow, SharedBuffers, Stepper
from pyrl.sim.vec.worker import Worker, WorkerFailure, close_workers
from pyrl.utils.processes import memory_file
from pyrl.utils.seeds import derive_seed

# A simulator that always dies sooner than this is broken, not unlucky.
_STEPS_TO_RESET_FAILURES = 1000


class _Shard:
    """One worker's envs, and its pending calls. A call is known by the envs that it concerns."""

    def __init__(self, worker: Worker, envs: range) -> None:
        self.worker = worker
        self.envs = envs
        # Envs that have no episode, because their process is new.
        self.idle = set(envs)
        self._pending: deque[tuple[int, ...]] = deque()
        self._answers: dict[tuple[int, ...], list[EpisodeRow]] = {}
        self._steps_survived = 0

    def call(self, method: str, envs: tuple[int, ...], *arguments: Any) -> None:
        self.worker.send(method, envs, *arguments)
        self._pending.append(envs)

    def answer(self, envs: tuple[int, ...], buffers: SharedBuffers) -> list[EpisodeRow] | None:
        """None if the process failed before it answered, or was never asked."""
        while envs in self._pending:
            try:
                self._answers[self._pending[0]] = self.worker.receive()
            except WorkerFailure as failure:
                seeds = ", ".join(str(buffers.seeds[env]) for env in self._pending[0])
                self._pending.clear()
                self.idle = set(self.envs)
                self._steps_survived = 0
                self.worker.replace(failure, f"in the episode of seed {seeds}")
            else:
                self._steps_survived += len(self._pending.popleft())
        if self._steps_survived >= _STEPS_TO_RESET_FAILURES:
            self.worker.reset_failures()
        return self._answers.pop(envs, None)


# A shard, and those of its envs that a call concerns.
_Call = tuple[_Shard, tuple[int, ...]]


class SubprocVecEnv(VecEnv):
    """Env e lives in process e % num_procs, so each half of the envs keeps all processes busy if it can."""

    def __init__(
        self, setup: WorkerSetup, num_procs: int, info_keys: InfoKeys, starts: DemoStarts | None = None
    ) -> None:
        envs_per_proc = setup.rollout.envs_per_proc
        self.num_envs = num_procs * envs_per_proc
        middle = (self.num_envs + 1) // 2
        self.groups = [half for half in (range(middle), range(middle, self.num_envs)) if half]
        self._info_keys = info_keys
        self._shards: list[_Shard] = []
        self._episodes: list[EpisodeRow] = []
        self._seed = 0
        self._waited = 0.0
        self._calls: dict[range, list[_Call]] = {}
        self._views: dict[range, tuple[dict[str, Tensor], VecStep]] = {}
        with ExitStack() as stack:
            descriptor = memory_file("pyrl-buffers")
            stack.callback(os.close, descriptor)
            stack.callback(lambda: close_workers([shard.worker for shard in self._shards]))
            shared = [descriptor] if starts is None else [descriptor, starts.descriptor]
            common: dict[str, Any] = dict(descriptor=descriptor, info_keys=info_keys, starts=starts)
            for index in range(num_procs):
                envs = range(index, self.num_envs, num_procs)
                program = partial(Stepper, indices=envs, num_envs=self.num_envs, **common)
                self._shards.append(_Shard(Worker(setup, program, index, envs_per_proc, shared), envs))
            self.spec = self._shards[0].worker.spec
            if any(shard.worker.spec.obs != self.spec.obs for shard in self._shards):
                raise InputError("Copies of the env differ in their observation's shape. Make it fixed.")
            self._buffers = SharedBuffers(descriptor, self.spec, self.num_envs)
            self._cleanup = stack.pop_all()

    def reset(self, seed: int) -> None:
        self._seed = seed
        self._reset(self._calls_for(range(self.num_envs)))

    def observe(self, envs: range) -> dict[str, Tensor]:
        return self._views_of(envs)[0]

    def step_async(self, envs: range, actions: Tensor) -> None:
        self._buffers.actions[envs.start : envs.stop] = actions.cpu().numpy()
        for shard, own in self._calls_for(envs):
            if shard.idle.isdisjoint(own):
                shard.call("step", own)

    def step_wait(self, envs: range) -> VecStep:
        episodes_before, buffers = len(self._episodes), self._buffers
        failed, step = self._wait(self._calls_for(envs)), self._views_of(envs)[1]
        if failed:
            lost = [env for _, own in failed for env in own]
            buffers.ended[lost] = False
            self._reset(failed)
            step = step._replace(lost=[env - envs.start for env in lost])
        if len(self._episodes) > episodes_before:
            (ended,) = buffers.ended[envs.start : envs.stop].nonzero()
            final = {key: torch.from_numpy(obs[envs.start + ended]) for key, obs in buffers.final_obs.items()}
            step = step._replace(ended=torch.from_numpy(ended), final_obs=final)
        return step

    def pop_episodes(self) -> EpisodeStats:
        rows, self._episodes = self._episodes, []
        return EpisodeStats(rows, self._info_keys)

    def seconds(self) -> SimulatorSeconds:
        busy, camera = (self._buffers.seconds.sum(0) / len(self._shards)).tolist()
        return SimulatorSeconds(self._waited, busy - camera, camera)

    def close(self) -> None:
        self._cleanup.close()

    def _reset(self, calls: list[_Call]) -> None:
        while calls:
            # A new seed each time, so that an episode that crashed its simulator is not played again.
            self._seed = derive_seed(self._seed, "reset")
            for shard, own in calls:
                shard.call("reset", own, self._seed)
                shard.idle.difference_update(own)
            calls = self._wait(calls)

    def _wait(self, calls: list[_Call]) -> list[_Call]:
        """Returns those that failed."""
        started, failed = time.perf_counter(), []
        for shard, own in calls:
            if (finished := shard.answer(own, self._buffers)) is None:
                failed.append((shard, own))
            else:
                self._episodes += finished
        self._waited += time.perf_counter() - started
        return failed

    def _calls_for(self, envs: range) -> list[_Call]:
        if envs not in self._calls:
            calls = [(shard, tuple(env for env in shard.envs if env in envs)) for shard in self._shards]
            self._calls[envs] = [(shard, own) for shard, own in calls if own]
        return self._calls[envs]

    def _views_of(self, envs: range) -> tuple[dict[str, Tensor], VecStep]:
        """The shared observations, and the result of a step in which no episode ends."""
        if envs not in self._views:
            buffers, part = self._buffers, slice(envs.start, envs.stop)
            obs = {key: torch.from_numpy(array[part]) for key, array in buffers.obs.items()}
            rewards, terminated = map(torch.from_numpy, (buffers.rewards[part], buffers.terminated[part]))
            none = {key: value[:0] for key, value in obs.items()}
            self._views[envs] = obs, VecStep(rewards, terminated, torch.zeros(0, dtype=torch.long), none)
        return self._views[envs]
