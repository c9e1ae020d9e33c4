"""Steps a rank's simulators with a policy, for an exact number of transitions."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyrl.data.batch import Rollout, TensorObs
from pyrl.data.rollout_buffer import RolloutBuffer
from pyrl.sim.vec.base import Simulators, Stepped
from pyrl.sim.vec.batched_episodes import EndedEpisodes
from pyrl.sim.vec.episodes import Episode, EpisodeLog
from pyrl.sim.vec.torch_env import BatchedSimulators
from pyrl.utils.pulse import pulse

Explore = Callable[[TensorObs], tuple[Tensor, dict[str, Tensor]]]


class Collector:
    def __init__(self, simulators: Simulators, device: torch.device) -> None:
        self.simulators = simulators
        self._device = device
        self._storage = RolloutBuffer(simulators.spec, simulators.num_envs, device)
        self._in_lockstep = isinstance(simulators, BatchedSimulators)
        self._size = 0

    @torch.no_grad()
    def collect(self, size: int, explore: Explore) -> tuple[Rollout, EpisodeLog]:
        """The groups of envs take turns in a fixed order, so timing never changes the result."""
        num_envs = self.simulators.num_envs
        self._size = size
        self._storage.begin(size)
        ended: list[Episode | EndedEpisodes] = []
        under_way: dict[range, tuple[range, int]] = {}
        for first_row in range(0, size + num_envs, num_envs):
            for group in self.simulators.groups:
                if group in under_way:
                    ended += self._finish_step(*under_way.pop(group), explore)
                if wanted := self._stored(group, first_row):
                    envs = group if self._in_lockstep else wanted
                    self._begin_step(envs, first_row, explore)
                    under_way[group] = envs, first_row
        rollout = self._storage.finish(self.simulators.observe(range(num_envs)))
        singles = [each for each in ended if isinstance(each, Episode)]
        return rollout, EpisodeLog(
            singles, [each.fetch() for each in ended if isinstance(each, EndedEpisodes)]
        )

    def _stored(self, envs: range, first_row: int) -> range:
        """Those of `envs` that have a row in this time step: in the last, it may not be all."""
        return range(envs.start, min(envs.stop, self._size - first_row))

    def _begin_step(self, envs: range, first_row: int, explore: Explore) -> None:
        pulse.beat()
        obs = {
            key: value.to(self._device, non_blocking=True)
            for key, value in self.simulators.observe(envs).items()
        }
        actions, extras = explore(obs)
        kept = len(self._stored(envs, first_row))
        rows = slice(first_row + envs.start, first_row + envs.start + kept)
        # Stored first: once the action is sent, the simulator overwrites the observation.
        self._storage.write_actions(rows, _first(obs, kept), actions[:kept], _first(extras, kept))
        if kept < len(envs) and first_row > 0:
            # The others step too, unrecorded, so their pieces end where they stand now.
            last_rows = torch.arange(rows.stop - len(envs), first_row)
            self._storage.end_episodes(last_rows, {key: value[kept:] for key, value in obs.items()})
        self.simulators.send(envs, actions)

    def _finish_step(self, envs: range, first_row: int, explore: Explore) -> list[Episode | EndedEpisodes]:
        episodes: list[Episode | EndedEpisodes] = []
        waiting = [envs]
        while waiting:
            envs = waiting.pop()
            stepped = self.simulators.receive(envs)
            kept = len(self._stored(envs, first_row))
            rows = slice(first_row + envs.start, first_row + envs.start + kept)
            self._storage.write_rewards(rows, stepped.rewards[:kept], stepped.terminated[:kept])
            if stepped.episodes:
                episodes += stepped.episodes if isinstance(stepped.episodes, list) else [stepped.episodes]
                ended, final_obs = _endings(stepped, kept)
                self._storage.end_running_episodes(ended + rows.start, final_obs)
            # A failed simulator made no transition. Its row is taken again, from a new episode.
            for env in stepped.lost:
                self._storage.end_episode_before(first_row + env)
                waiting.append(range(env, env + 1))
                self._begin_step(waiting[-1], first_row, explore)
        return episodes


def _endings(stepped: Stepped, kept: int) -> tuple[Tensor, TensorObs]:
    """Which of the first `kept` envs ended an episode, and the last observation of each."""
    if (ended := stepped.ended_rows) is None:
        ended = stepped.ended.nonzero().squeeze(1)
        return ended, {key: value[ended] for key, value in stepped.final_obs.items()}
    count = len(ended) if kept == len(stepped.ended) else int((ended < kept).sum())
    return ended[:count], _first(stepped.final_obs, count)


def _first(tensors: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    return {key: value if value.shape[0] == count else value[:count] for key, value in tensors.items()}
