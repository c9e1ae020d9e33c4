"""The training side of a simulator process: steps its envs, and resets those whose episode ends."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

from pyrl.sim.demo_starts import DemoStarts, StartEnvs
from pyrl.sim.env import Env
from pyrl.sim.finite import require_finite
from pyrl.sim.vec.episodes import Episode, EpisodeTally, Reduction
from pyrl.sim.vec.shared_buffers import Slots
from pyrl.spaces import Array, Obs
from pyrl.utils.seeds import training_seed


class Stepper:
    def __init__(
        self,
        envs: list[Env],
        rows: range,
        num_envs: int,
        descriptor: int,
        watched: Mapping[str, Reduction],
        starts: DemoStarts | None,
    ) -> None:
        self._starts = starts
        self._envs = dict(zip(rows, envs, strict=True))
        self._start_envs = {row: StartEnvs(env) for row, env in self._envs.items()}
        self._slots = Slots(descriptor, envs[0].spec, num_envs)
        self._watched = watched
        self._seeds: dict[int, Iterator[int]] = {}
        self._tallies: dict[int, EpisodeTally] = {}

    def reset(self, rows: Sequence[int], seed: int) -> list[Episode]:
        """From here on, the episodes of these envs depend on `seed` and the actions alone."""
        for row in rows:
            self._seeds[row] = _episode_seeds(seed, row)
            started, camera_seconds = time.perf_counter(), self._envs[row].camera_seconds
            self._begin_episode(row, exact=True)
            self._count_time(row, started, camera_seconds)
        return []

    def step(self, rows: Sequence[int]) -> list[Episode]:
        slots, episodes = self._slots, []
        for row in rows:
            env = self._envs[row]
            started, camera_seconds = time.perf_counter(), env.camera_seconds
            obs, reward, terminated, truncated, info = env.step(slots.actions[row].copy())
            require_finite(obs, reward)
            self._tallies[row].add(reward, info)
            slots.rewards[row] = reward
            slots.terminated[row] = terminated
            slots.ended[row] = ended = terminated or truncated or self._tallies[row].is_out_of_time
            _write(slots.final_obs if ended else slots.obs, row, obs)
            if ended:
                episodes.append(self._tallies[row].episode())
                self._begin_episode(row, exact=False)
            self._count_time(row, started, camera_seconds)
        return episodes

    def _begin_episode(self, row: int, exact: bool) -> None:
        self._slots.seeds[row] = seed = next(self._seeds[row])
        envs, start = self._start_envs[row], self._starts.choose(seed) if self._starts else None
        if exact:
            envs.forget()
        env = envs.env_for(start)
        if exact and env is not envs.own:
            # Earlier episodes are to leave no trace in that one either.
            envs.own.reset(seed, exact=True)
        env.camera_seconds, self._envs[row] = self._envs[row].camera_seconds, env
        if start:
            env.reset(start.seed, exact=exact, options=dict(start.options) or None)
            obs = env.set_state(start.state)
        else:
            obs = env.reset(seed, exact=exact)
        require_finite(obs)
        _write(self._slots.obs, row, obs)
        self._tallies[row] = EpisodeTally(self._watched, start)

    def _count_time(self, row: int, started: float, camera_seconds: float) -> None:
        self._slots.seconds[row, 0] += time.perf_counter() - started
        self._slots.seconds[row, 1] += self._envs[row].camera_seconds - camera_seconds


def _episode_seeds(seed: int, row: int) -> Iterator[int]:
    return (training_seed(seed, row, episode) for episode in itertools.count())


def _write(slots: dict[str, Array], row: int, obs: Obs) -> None:
    for key, slot in slots.items():
        # NumPy would broadcast some wrong shapes without a word.
        if obs[key].shape != slot.shape[1:]:
            raise ValueError(
                f"The observation {key!r} changed shape from {slot.shape[1:]} to {obs[key].shape}."
            )
        slot[row] = obs[key]
