"""The forms in which algorithms receive data, and how it reaches their device."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pyrl.errors import InputError
from pyrl.spaces import CRITIC_STATE, Array, EnvSpec

TensorObs = dict[str, Tensor]

TRANSITION_FIELDS = ("obs", "actions", "rewards", "next_obs", "dones")


@dataclass(frozen=True)
class SampleSpec:
    """What an algorithm wants in each sample of the demonstrations. A sample never spans two episodes."""

    fields: tuple[str, ...] = ("obs", "actions")
    # The current observation and those before it. An episode's first one is repeated as padding.
    obs_steps: int = 1
    # The current action and those after it. An episode's last one is repeated as padding.
    action_steps: int = 1
    # So many of those actions lie before the current step, padded with the episode's first.
    past_actions: int = 0
    # The entries of the observation that are read. None is all.
    obs_keys: tuple[str, ...] | None = None
    # Values are bootstrapped after endings too, so one whose next observation is unknown is left out.
    ignore_dones: bool = False
    # False where the demonstrations train no critic, so that they need not hold the state that only it reads.
    critic_state: bool = True

    def __post_init__(self) -> None:
        if not {"obs", "actions"} <= set(self.fields) <= set(TRANSITION_FIELDS):
            raise InputError(
                f"SampleSpec.fields is {self.fields!r}. It must hold 'obs' and 'actions', "
                "and may hold 'rewards', 'next_obs' and 'dones'."
            )
        for name in ("obs_steps", "action_steps"):
            if not isinstance(steps := getattr(self, name), int) or steps < 1:
                raise InputError(f"SampleSpec.{name} is {steps!r}. Give a whole number of at least 1.")
        if not 0 <= self.past_actions < min(self.obs_steps, self.action_steps):
            raise InputError(
                f"SampleSpec.past_actions is {self.past_actions}. Keep it below obs_steps and action_steps."
            )

    def require_episode_of(self, longest: int, paths: Sequence[Path]) -> None:
        """`longest` is the length of the longest episode in those files."""
        if self.action_steps > longest:
            raise InputError(
                f"The algorithm learns chunks of {self.action_steps} actions, but the longest episode in "
                f"{paths[0]}{' and the other files' if paths[1:] else ''} has {longest} steps. "
                "Shorten the chunks in agent_cfg, or use longer demonstrations."
            )

    def narrow(self, spec: EnvSpec) -> EnvSpec:
        """With only the entries that are read."""
        keys = set(self.obs_keys or spec.obs) - (set() if self.critic_state else {CRITIC_STATE})
        return replace(spec, obs={key: entry for key, entry in spec.obs.items() if key in keys})


@dataclass(frozen=True)
class Batch:
    """N samples. Rewards and dones have shape (N,). A field that was not asked for is None.

    With `SampleSpec.obs_steps` above 1, each entry of `obs` and `next_obs` is (N, obs_steps, ...), oldest
    first. With `action_steps` above 1, `actions` is (N, action_steps, ...), from the current step on.
    """

    obs: TensorObs
    actions: Tensor
    rewards: Tensor | None = None
    next_obs: TensorObs | None = None
    # The episode terminated here; a time limit does not count.
    dones: Tensor | None = None
    # (N, action_steps), False where an action chunk is padded outside its episode.
    action_mask: Tensor | None = None
    # (N,), the importance weights of a prioritised replay buffer.
    weights: Tensor | None = None
    # (N,), where the samples lie in a replay buffer that wants `update_priorities` to be called.
    indices: Tensor | None = None


@dataclass(frozen=True)
class Rollout:
    """One rank's N latest transitions, with each observation stored once.

    Row `t * num_envs + e` is step t of env e; the last time step may have fewer than `num_envs` rows.
    `obs` has N rows in that order, followed by the final observation of each of `episode_ends`.
    It is on the learner's device if it fits there, and otherwise on the CPU. The rest is on the device.
    """

    obs: TensorObs
    num_envs: int
    # The row of `obs` that each transition led to.
    next_rows: Tensor
    actions: Tensor
    rewards: Tensor
    # The episode terminated here; a time limit does not count.
    dones: Tensor
    # True at a termination, a time limit, a lost simulator, and each env's last step in this rollout.
    episode_ends: Tensor
    # What the policy computed beside the actions, such as log-probabilities, N rows each.
    extras: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.rewards)

    def transitions(self) -> Batch:
        """The same steps as independent samples, each with a copy of its next observation."""
        obs = {key: value[: len(self)] for key, value in self.obs.items()}
        next_obs = {key: value[self.next_rows.to(value.device)] for key, value in self.obs.items()}
        return Batch(obs, self.actions, self.rewards, next_obs, self.dones)

    @classmethod
    def from_transitions(cls, batch: Batch) -> "Rollout":
        """Independent samples as one time step of as many envs, which is how a replay buffer takes them."""
        if batch.rewards is None or batch.next_obs is None or batch.dones is None:
            raise ValueError("A rollout needs rewards, dones and next observations.")
        count = len(batch.actions)
        obs = {key: torch.cat([value, batch.next_obs[key]]) for key, value in batch.obs.items()}
        next_rows = torch.arange(count, 2 * count, device=batch.actions.device)
        ends = torch.ones_like(next_rows, dtype=torch.bool)
        return cls(obs, count, next_rows, batch.actions, batch.rewards, batch.dones, ends, {})


class Stats(NamedTuple):
    """Of each column of a vector, over a whole data set, as float32 on the learner's device."""

    min: Tensor
    max: Tensor
    mean: Tensor
    std: Tensor


class Sampler(Protocol):
    """A replay buffer or a stream of demonstrations."""

    def __len__(self) -> int: ...

    def sample(self, count: int) -> Batch:
        """Exactly `count` samples on the learner's device, even if fewer are stored."""

    def statistics(self) -> dict[str, Stats]:
        """Of "actions", and of each observation entry that is neither an image nor a cloud, under its key."""


def compute_statistics(chunks: Iterable[Mapping[str, Array]], device: torch.device) -> dict[str, Stats]:
    """Over the first axis of each named array, holding one chunk at a time."""
    running: dict[str, tuple[int, Array, Array, Array, Array]] = {}
    for chunk in chunks:
        for name, values in chunk.items():
            first = values[0].astype(np.float64)
            count, low, high, mean, squares = running.get(name, (0, first, first, first, 0 * first))
            # Sums about the mean so far lose nothing to cancellation.
            offsets = values - mean
            count += len(values)
            shift = offsets.sum(0) / count
            squares = squares + np.einsum("i...,i...->...", offsets, offsets) - count * shift**2
            low, high = np.minimum(low, values.min(0)), np.maximum(high, values.max(0))
            running[name] = count, low, high, mean + shift, squares
    return {
        name: Stats(*torch.tensor(np.stack([*rest, np.sqrt(squares.clip(0) / count)])).float().to(device))
        for name, (count, *rest, squares) in running.items()
    }


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`. From the CPU to a GPU it goes through pinned memory, so the host does not wait."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    # The current device is set per thread, and pinning on the wrong one would open a context there.
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)


def select(tensor: Tensor, indices: Tensor, device: torch.device) -> Tensor:
    """`to_device(tensor[indices], device)` with one copy less. `indices` must be on the tensor's device."""
    if tensor.device == device:
        return tensor.index_select(0, indices)
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.index_select(0, indices).to(device)
    with torch.cuda.device(device):
        pinned = torch.empty((len(indices), *tensor.shape[1:]), dtype=tensor.dtype, pin_memory=True)
        return torch.index_select(tensor, 0, indices, out=pinned).to(device, non_blocking=True)
