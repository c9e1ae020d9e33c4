"""What the engine needs from a learning algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from pyrl.data.batch import Batch, Rollout, Sampler, TensorObs
from pyrl.distributed import Group
from pyrl.policies.actor import Policy
from pyrl.spaces import EnvSpec

# Values may stay on the device: the engine reads them once per iteration.
Metrics = Mapping[str, Tensor | float]


@dataclass(frozen=True)
class AgentContext:
    """Where an agent runs. Its `batch_size` argument is this rank's share of the minibatch."""

    spec: EnvSpec
    device: torch.device = torch.device("cpu")
    group: Group = field(default_factory=Group)


@dataclass(frozen=True)
class Experience:
    """What one update may learn from."""

    rollout: Rollout | None = None
    replay: Sampler | None = None
    demos: Sampler | None = None
    # The share of the run's steps that is done, for schedules.
    progress: float = 0.0


class Agent(ABC):
    """Learns a policy. Draws from torch's global random streams, which the engine seeds each iteration."""

    regime: ClassVar[Literal["on_policy", "off_policy", "offline"]]
    # The fields of `Batch` that it reads from demonstrations.
    demo_fields: tuple[str, ...] = ("obs", "actions")
    # It cannot run without them.
    needs_demos: bool = False

    policy: Policy
    # Gradient steps of cloning that remain before reinforcement learning begins.
    cloning_steps_left: int = 0

    def clone(self, demos: Sampler) -> Metrics:
        """Take one of the `cloning_steps_left`."""
        raise NotImplementedError

    def explore(self, obs: TensorObs) -> tuple[Tensor, dict[str, Tensor]]:
        """Actions to collect with, and by-products that come back as `Rollout.extras`."""
        raise NotImplementedError

    def observe(self, transitions: Batch, episodes_ended: int) -> None:  # noqa: B027
        """See fresh off-policy data, once per collection; `episodes_ended` counts this rank's."""

    def begin_new_run(self) -> None:  # noqa: B027
        """Called when the checkpoint just loaded starts a new run, rather than continuing its own."""

    @abstractmethod
    def update(self, experience: Experience) -> Metrics:
        """On-policy: all epochs over the rollout. Otherwise: one gradient step."""

    def check_updates(self) -> None:  # noqa: B027
        """Wait for the updates that are queued on the GPU, and raise a RunError if one has failed."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data, equal on all ranks. The key "policy" holds `policy.state_dict()`."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore everything, or raise an InputError that names what differs."""

    @abstractmethod
    def load_reference_state(self, state: Mapping[str, Any], partial: bool = False) -> None:
        """The same for the `state_dict` of a ManiSkill2-Learn checkpoint.

        With `partial`, the user has dropped entries on purpose, and what is absent starts afresh.
        """
