"""The vector env that a rank trains on, whether its envs are in simulator processes or in torch tensors."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pyrl.sim.env import Interface
from pyrl.sim.vec.episodes import EpisodeStats
from pyrl.spaces import EnvSpec


class VecStep(NamedTuple):
    """One step of some envs. The tensors are valid until those envs are next stepped."""

    rewards: Tensor
    terminated: Tensor
    # The envs whose episode ended, in ascending order, counted from the first env that stepped.
    ended: Tensor
    # The last observation of each of those episodes.
    final_obs: dict[str, Tensor]
    # Counted likewise: the envs whose simulator failed. They made no step, and have begun a new episode.
    lost: Sequence[int] = ()


class SimulatorSeconds(NamedTuple):
    """Totals so far. Physics and camera are means over the simulators that work side by side."""

    waited: float
    physics: float
    camera: float


class VecEnv(Interface):
    """Envs that reset themselves. Every tensor has the env as its first axis."""

    spec: EnvSpec
    num_envs: int
    # One group steps while the actions of the next are computed.
    groups: Sequence[range]
    # Whether a group can only step as a whole.
    lockstep: bool = False

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Start new episodes everywhere. From here on, they depend on `seed` and the actions alone."""

    @abstractmethod
    def observe(self, envs: range) -> dict[str, Tensor]:
        """The current observations. After an episode has ended, that is the first of the next."""

    @abstractmethod
    def step_async(self, envs: range, actions: Tensor) -> None: ...

    @abstractmethod
    def step_wait(self, envs: range) -> VecStep:
        """Wait for the step that `step_async` began."""

    @abstractmethod
    def pop_episodes(self) -> EpisodeStats:
        """The episodes that have ended since the last call. It may wait for the device, so call it rarely."""

    @abstractmethod
    def seconds(self) -> SimulatorSeconds: ...

    @abstractmethod
    def close(self) -> None: ...
