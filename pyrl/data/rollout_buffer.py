"""The buffer that the collector fills, reused from one rollout to the next."""

import torch
from torch import Tensor

from pyrl.data.batch import Rollout, TensorObs
from pyrl.spaces import EnvSpec

# The rest of the GPU's memory is left to the update.
_SHARE_OF_FREE_DEVICE_MEMORY = 0.5


class RolloutBuffer:
    """Holds the layout that `Rollout` describes. A `Rollout` from `finish` is valid until `begin`."""

    def __init__(self, spec: EnvSpec, num_envs: int, device: torch.device) -> None:
        self._spec = spec
        self._num_envs = num_envs
        self._device = device
        self._obs: TensorObs = {}
        self._obs_capacity = 0

    def begin(self, size: int) -> None:
        self._size = self._obs_count = size
        self._reserve(size + self._num_envs + size // (self._spec.horizon or size), keep=0)
        self._columns: dict[str, Tensor] = {}
        self._extras: dict[str, Tensor] = {}
        self._episode_ends = torch.zeros(size, dtype=torch.bool, device=self._device)
        self._next_rows = torch.arange(self._num_envs, size + self._num_envs, device=self._device)

    def write_actions(self, rows: slice, obs: TensorObs, actions: Tensor, extras: dict[str, Tensor]) -> None:
        for key, stored in self._obs.items():
            stored[rows] = obs[key]
        self._write(self._columns, "actions", rows, actions)
        for key, value in extras.items():
            self._write(self._extras, key, rows, value)

    def write_rewards(self, rows: slice, rewards: Tensor, dones: Tensor) -> None:
        self._write(self._columns, "rewards", rows, rewards)
        self._write(self._columns, "dones", rows, dones)

    def end_episodes(self, rows: Tensor, final_obs: TensorObs) -> None:
        """End an episode at each of `rows`. A row that already ends one stays as it is."""
        rows = rows.to(self._device)
        is_open = ~self._episode_ends[rows]
        self.end_running_episodes(
            rows[is_open], {key: obs[is_open.to(obs.device)] for key, obs in final_obs.items()}
        )

    def end_running_episodes(self, rows: Tensor, final_obs: TensorObs) -> None:
        """The same for rows that are known to end no episode yet, which needs no GPU synchronisation."""
        rows = rows.to(self._device)
        first, self._obs_count = self._obs_count, self._obs_count + len(rows)
        self._reserve(self._obs_count, keep=first)
        for key, stored in self._obs.items():
            stored[first : self._obs_count] = final_obs[key]
        self._episode_ends.index_fill_(0, rows, True)
        self._next_rows.index_copy_(0, rows, torch.arange(first, self._obs_count, device=self._device))

    def end_episode_before(self, row: int) -> None:
        """The step from `row` never happened, so its observation ends the episode that led to it."""
        if row >= self._num_envs:
            final_obs = {key: stored[row : row + 1] for key, stored in self._obs.items()}
            self.end_episodes(torch.tensor([row - self._num_envs]), final_obs)

    def finish(self, current_obs: TensorObs) -> Rollout:
        """`current_obs` is each env's latest observation, at which its running episode is truncated."""
        last_rows = torch.arange(max(0, self._size - self._num_envs), self._size)
        envs = last_rows % self._num_envs
        self.end_episodes(
            last_rows, {key: value[envs.to(value.device)] for key, value in current_obs.items()}
        )
        obs = {key: stored[: self._obs_count] for key, stored in self._obs.items()}
        return Rollout(
            obs,
            self._num_envs,
            self._next_rows,
            episode_ends=self._episode_ends,
            extras=self._extras,
            **self._columns,
        )

    def _write(self, columns: dict[str, Tensor], name: str, rows: slice, values: Tensor) -> None:
        if name not in columns:
            columns[name] = values.new_empty((self._size, *values.shape[1:]), device=self._device)
        columns[name][rows] = values

    def _reserve(self, count: int, keep: int) -> None:
        if count <= self._obs_capacity:
            return
        # Spare rows cost no host memory until they are written, and spare us most reallocations.
        self._obs_capacity = count + count // 16
        on_device = _fits(self._obs_capacity * self._spec.obs_nbytes, self._device)
        for key, entry in self._spec.obs.items():
            grown = torch.empty(
                (self._obs_capacity, *entry.shape),
                dtype=getattr(torch, entry.dtype),
                device=self._device if on_device else "cpu",
            )
            if keep:
                grown[:keep] = self._obs[key][:keep]
            self._obs[key] = grown


def _fits(size: int, device: torch.device) -> bool:
    return device.type != "cuda" or size < _SHARE_OF_FREE_DEVICE_MEMORY * torch.cuda.mem_get_info(device)[0]
