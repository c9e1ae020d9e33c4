"""Simulator processes that write into shared memory, and are replaced when they fail."""

import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrl.errors import InputError
from pyrl.sim.demo_starts import DemoStarts
from pyrl.sim.vec.base import SimulatorSeconds, Stepped
from pyrl.sim.vec.episodes import Episode, Reduction
from pyrl.sim.vec.shared_buffers import Slots
from pyrl.sim.vec.stepper import Stepper
from pyrl.sim.vec.worker import Worker, WorkerFailure, WorkerSetup, close_workers
from pyrl.utils.processes import memory_file
from pyrl.utils.seeds import derive_seed

# A simulator that always dies sooner than this is broken, not unlucky.
_STEPS_TO_FORGIVE = 1000


class _Lane:
    """One worker and the calls that it still owes. A call is known by the envs that it concerns."""

    def __init__(self, worker: Worker, rows: range) -> None:
        self.worker = worker
        self.rows = rows
        # Envs that have no episode, because their process is new.
        self.idle = set(rows)
        self._owed: deque[tuple[int, ...]] = deque()
        self._answers: dict[tuple[int, ...], list[Episode]] = {}
        self._steps_survived = 0

    def call(self, method: str, rows: tuple[int, ...], *arguments: Any) -> None:
        self.worker.send(method, rows, *arguments)
        self._owed.append(rows)

    def answer(self, rows: tuple[int, ...], slots: Slots) -> list[Episode] | None:
        """None if the process failed before it answered, or was never asked."""
        while rows in self._owed:
            try:
                self._answers[self._owed[0]] = self.worker.receive()
            except WorkerFailure as failure:
                seeds = ", ".join(str(slots.seeds[row]) for row in self._owed[0])
                self._owed.clear()
                self.idle = set(self.rows)
                self._steps_survived = 0
                self.worker.replace(failure, f"in the episode of seed {seeds}")
            else:
                self._steps_survived += len(self._owed.popleft())
        if self._steps_survived >= _STEPS_TO_FORGIVE:
            self.worker.forgive()
        return self._answers.pop(rows, None)


# A lane, and those of its envs that a call concerns.
_Share = tuple[_Lane, tuple[int, ...]]


class ProcessPool:
    """Env e lives in process e % num_procs, so each half of the envs keeps all processes busy if it can."""

    def __init__(
        self,
        setup: WorkerSetup,
        num_procs: int,
        envs_per_proc: int,
        watched: Mapping[str, Reduction],
        starts: DemoStarts | None = None,
    ) -> None:
        self.num_envs = num_procs * envs_per_proc
        middle = (self.num_envs + 1) // 2
        self.groups: Sequence[range] = [
            half for half in (range(middle), range(middle, self.num_envs)) if half
        ]
        self._lanes: list[_Lane] = []
        self._seed = 0
        self._waited = 0.0
        self._shares: dict[range, list[_Share]] = {}
        self._views: dict[range, tuple[dict[str, Tensor], Stepped]] = {}
        with ExitStack() as stack:
            descriptor = memory_file("pyrl-slots")
            stack.callback(os.close, descriptor)
            stack.callback(lambda: close_workers([lane.worker for lane in self._lanes]))
            shared = [descriptor] if starts is None else [descriptor, starts.descriptor]
            for index in range(num_procs):
                rows = range(index, self.num_envs, num_procs)
                program = partial(
                    Stepper,
                    rows=rows,
                    num_envs=self.num_envs,
                    descriptor=descriptor,
                    watched=watched,
                    starts=starts,
                )
                self._lanes.append(_Lane(Worker(setup, program, index, envs_per_proc, shared), rows))
            self.spec = self._lanes[0].worker.spec
            if any(lane.worker.spec.obs != self.spec.obs for lane in self._lanes):
                raise InputError("Copies of the env differ in their observation's shape. Make it fixed.")
            self._slots = Slots(descriptor, self.spec, self.num_envs)
            self._cleanup = stack.pop_all()

    def reset(self, seed: int) -> None:
        self._seed = seed
        self._reset(self._shares_of(range(self.num_envs)))

    def observe(self, envs: range) -> dict[str, Tensor]:
        return self._views_of(envs)[0]

    def send(self, envs: range, actions: Tensor) -> None:
        self._slots.actions[envs.start : envs.stop] = actions.cpu().numpy()
        for lane, rows in self._shares_of(envs):
            if lane.idle.isdisjoint(rows):
                lane.call("step", rows)

    def receive(self, envs: range) -> Stepped:
        episodes, failed = self._gather(self._shares_of(envs))
        lost = [row for _, rows in failed for row in rows]
        if lost:
            self._slots.ended[lost] = False
            self._reset(failed)
        return self._views_of(envs)[1]._replace(episodes=episodes, lost=lost)

    def seconds(self) -> SimulatorSeconds:
        busy, camera = (self._slots.seconds.sum(0) / len(self._lanes)).tolist()
        return SimulatorSeconds(self._waited, busy - camera, camera)

    def close(self) -> None:
        self._cleanup.close()

    def _reset(self, shares: list[_Share]) -> None:
        while shares:
            # A new seed each time, so that an episode that crashed its simulator is not played again.
            self._seed = derive_seed(self._seed, "reset")
            for lane, rows in shares:
                lane.call("reset", rows, self._seed)
                lane.idle.difference_update(rows)
            _, shares = self._gather(shares)

    def _gather(self, shares: list[_Share]) -> tuple[list[Episode], list[_Share]]:
        started = time.perf_counter()
        episodes, failed = [], []
        for lane, rows in shares:
            answer = lane.answer(rows, self._slots)
            if answer is None:
                failed.append((lane, rows))
            else:
                episodes += answer
        self._waited += time.perf_counter() - started
        return episodes, failed

    def _shares_of(self, envs: range) -> list[_Share]:
        if envs not in self._shares:
            shares = [(lane, tuple(row for row in lane.rows if row in envs)) for lane in self._lanes]
            self._shares[envs] = [(lane, rows) for lane, rows in shares if rows]
        return self._shares[envs]

    def _views_of(self, envs: range) -> tuple[dict[str, Tensor], Stepped]:
        if envs not in self._views:
            slots, rows = self._slots, slice(envs.start, envs.stop)
            obs, final_obs = (
                {key: torch.from_numpy(array[rows]) for key, array in arrays.items()}
                for arrays in (slots.obs, slots.final_obs)
            )
            rewards, terminated, ended = (
                torch.from_numpy(array[rows]) for array in (slots.rewards, slots.terminated, slots.ended)
            )
            self._views[envs] = obs, Stepped(rewards, terminated, ended, final_obs, [])
        return self._views[envs]
