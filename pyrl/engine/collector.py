"""Steps a rank's simulators with a policy, for an exact number of transitions."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyrl.data.batches import Rollout, TensorObs
from pyrl.data.rollout import RolloutStorage
from pyrl.sim.episodes import Episode
from pyrl.sim.simulators import Simulators

Explore = Callable[[TensorObs], tuple[Tensor, dict[str, Tensor]]]


class Collector:
    def __init__(self, simulators: Simulators, device: torch.device) -> None:
        self.simulators = simulators
        self._device = device
        self._storage = RolloutStorage(simulators.spec, simulators.num_envs, device)

    @torch.no_grad()
    def collect(self, size: int, explore: Explore) -> tuple[Rollout, list[Episode]]:
        """The groups of envs take turns in a fixed order, so timing never changes the result."""
        num_envs = self.simulators.num_envs
        self._storage.begin(size)
        episodes: list[Episode] = []
        under_way: dict[range, tuple[range, int]] = {}
        for first_row in range(0, size + num_envs, num_envs):
            for group in self.simulators.groups:
                if group in under_way:
                    episodes += self._finish_step(*under_way.pop(group), explore)
                if envs := range(group.start, min(group.stop, size - first_row)):
                    self._begin_step(envs, first_row, explore)
                    under_way[group] = envs, first_row
        return self._storage.finish(self.simulators.observe(range(num_envs))), episodes

    def _begin_step(self, envs: range, first_row: int, explore: Explore) -> None:
        obs = {
            key: value.to(self._device, non_blocking=True)
            for key, value in self.simulators.observe(envs).items()
        }
        actions, acted = explore(obs)
        # Stored first: once the action is sent, the simulator overwrites the observation.
        self._storage.write_choice(slice(first_row + envs.start, first_row + envs.stop), obs, actions, acted)
        self.simulators.send(envs, actions)

    def _finish_step(self, envs: range, first_row: int, explore: Explore) -> list[Episode]:
        episodes: list[Episode] = []
        waiting = [envs]
        while waiting:
            envs = waiting.pop()
            stepped = self.simulators.receive(envs)
            rows = slice(first_row + envs.start, first_row + envs.stop)
            self._storage.write_outcome(rows, stepped.rewards, stepped.terminated)
            if stepped.episodes:
                episodes += stepped.episodes
                ended = stepped.ended.nonzero().squeeze(1)
                final_obs = {key: value[ended] for key, value in stepped.final_obs.items()}
                self._storage.cut(ended + rows.start, final_obs)
            # A failed simulator made no transition. Its row is taken again, from a new episode.
            for env in stepped.lost:
                self._storage.cut_before(first_row + env)
                waiting.append(range(env, env + 1))
                self._begin_step(waiting[-1], first_row, explore)
        return episodes
