"""The forms in which agents receive data."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

TensorObs = dict[str, Tensor]


@dataclass(frozen=True)
class Transitions:
    """Independent rows. Rewards and dones have shape (N,); fields that nobody asked for are None."""

    obs: TensorObs
    actions: Tensor
    rewards: Tensor | None = None
    next_obs: TensorObs | None = None
    # The episode terminated here; a time limit does not count.
    dones: Tensor | None = None


class Sampler(Protocol):
    """A replay buffer or a stream of demonstrations."""

    def __len__(self) -> int: ...

    def sample(self, count: int) -> Transitions:
        """Exactly `count` rows on the learner's device, even if fewer are stored."""


@dataclass(frozen=True)
class Rollout:
    """One rank's N on-policy transitions, with each observation stored once.

    Row `t * num_envs + e` is step t of env e; the last time step may have fewer than `num_envs` rows.
    `obs` has N rows in that order, followed by the observations that ended a piece of an episode.
    It is on the learner's device if it fits there, and otherwise on the CPU. The rest is on the device.
    """

    obs: TensorObs
    num_envs: int
    # The row of `obs` that each transition led to.
    next_rows: Tensor
    actions: Tensor
    rewards: Tensor
    dones: Tensor
    # The last row of a piece: termination, a time limit, a lost simulator or the end of collection.
    cuts: Tensor
    # What `Agent.explore` computed beside the actions, N rows each.
    acted: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.rewards)
