"""Steps a rank's vector env with a policy, for an exact number of transitions."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyrl.data.batch import Rollout, TensorObs
from pyrl.data.rollout_buffer import RolloutBuffer
from pyrl.errors import InputError
from pyrl.policies.base import State
from pyrl.sim.vec.base import VecEnv
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.utils.pulse import pulse

# From observations and state to actions, the new state, and extras to store with the transitions.
Explore = Callable[[TensorObs, State], tuple[Tensor, State, dict[str, Tensor]]]


class Collector:
    """Keeps the policy's state for each env, and restores it whenever that env begins an episode."""

    def __init__(self, vec_env: VecEnv, device: torch.device, initial_state: Callable[[int], State]) -> None:
        self.vec_env = vec_env
        self._device = device
        self._buffer = RolloutBuffer(vec_env.spec, vec_env.num_envs, device)
        self._initial = {
            key: value.detach().to(device) for key, value in initial_state(vec_env.num_envs).items()
        }
        self._state = {key: value.clone() for key, value in self._initial.items()}
        self._size = 0
        # The transitions so far of the collection that is under way, or else of the last one.
        self.collected = 0
        if wrong := [key for key, value in self._state.items() if value.shape[:1] != (vec_env.num_envs,)]:
            raise InputError(
                f"{_name(initial_state)} gave {wrong[0]!r} the shape {tuple(self._state[wrong[0]].shape)}, "
                f"but its first axis must count the {vec_env.num_envs} envs."
            )

    def reset(self, seed: int) -> None:
        self.vec_env.reset(seed)
        self._restore_state(slice(None))

    @torch.no_grad()
    def collect(self, size: int, explore: Explore) -> tuple[Rollout, EpisodeStats]:
        """The groups of envs take turns in a fixed order, so timing never changes the result."""
        vec_env, self._size = self.vec_env, size
        self._buffer.begin(size)
        # `offset` is the index of the sample that env 0 gives in a time step.
        under_way: dict[range, tuple[range, int]] = {}
        for offset in range(0, size + vec_env.num_envs, vec_env.num_envs):
            self.collected = min(offset, size)
            for group in vec_env.groups:
                if group in under_way:
                    self._finish_step(*under_way.pop(group), explore)
                if wanted := self._stored(group, offset):
                    envs = group if vec_env.lockstep else wanted
                    self._begin_step(envs, offset, explore)
                    under_way[group] = envs, offset
        return self._buffer.finish(vec_env.observe(range(vec_env.num_envs))), vec_env.pop_episodes()

    def _stored(self, envs: range, offset: int) -> range:
        """Those of `envs` that have a sample in this time step: in the last, it may not be all."""
        return range(envs.start, min(envs.stop, self._size - offset))

    def _begin_step(self, envs: range, offset: int, explore: Explore) -> None:
        pulse.beat()
        obs = {
            key: each.to(self._device, non_blocking=True) for key, each in self.vec_env.observe(envs).items()
        }
        # A copy, since the actions, the extras and the new state may all be views of it.
        state = {key: value[envs.start : envs.stop].clone() for key, value in self._state.items()}
        actions, state, extras = explore(obs, state)
        if state or self._state:
            self._keep_state(envs, state, explore)
        kept = len(self._stored(envs, offset))
        samples = slice(offset + envs.start, offset + envs.start + kept)
        # Stored first: once the action is sent, the simulator overwrites the observation.
        self._buffer.write_actions(samples, _first(obs, kept), actions[:kept], _first(extras, kept))
        if kept < len(envs) and offset > 0:
            # The others step too, unrecorded, so their trajectories end where they stand now.
            previous = torch.arange(samples.stop - len(envs), offset)
            self._buffer.end_episodes(previous, {key: value[kept:] for key, value in obs.items()})
        self.vec_env.step_async(envs, actions)

    def _finish_step(self, envs: range, offset: int, explore: Explore) -> None:
        waiting = [envs]
        while waiting:
            envs = waiting.pop()
            rewards, terminated, ended, final_obs, lost = self.vec_env.step_wait(envs)
            kept = len(self._stored(envs, offset))
            samples = slice(offset + envs.start, offset + envs.start + kept)
            self._buffer.write_rewards(samples, rewards[:kept], terminated[:kept])
            if count := ended.shape[0]:
                count = count if kept == len(envs) else int((ended < kept).sum())
                self._buffer.end_running_episodes(ended[:count] + samples.start, _first(final_obs, count))
                if self._state:
                    self._restore_state(ended.to(self._device) + envs.start)
            # A failed simulator made no transition. Its step is taken again, from a new episode.
            for index in lost:
                env = envs[index]
                self._buffer.end_episode_before(offset + env)
                self._restore_state(env)
                waiting.append(range(env, env + 1))
                self._begin_step(waiting[-1], offset, explore)

    def _keep_state(self, envs: range, state: State, explore: Explore) -> None:
        given = {key: tuple(value.shape) for key, value in state.items()}
        expected = {key: (len(envs), *value.shape[1:]) for key, value in self._state.items()}
        if given != expected:
            raise InputError(
                f"{_name(explore)} returned a state with the shapes {given}, but must keep those of "
                f"initial_state, which are {expected}."
            )
        for key, value in self._state.items():
            value[envs.start : envs.stop] = state[key]

    def _restore_state(self, envs: Tensor | slice | int) -> None:
        for key, value in self._state.items():
            value[envs] = self._initial[key][envs]


def _first(tensors: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    return {key: value if value.shape[0] == count else value[:count] for key, value in tensors.items()}


def _name(function: object) -> str:
    return getattr(function, "__qualname__", "The policy")
