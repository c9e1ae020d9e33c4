"""What the collector needs from one rank's simulators, whether they are processes or one batched env."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from pyrl.sim.vec.batched_episodes import EndedEpisodes
from pyrl.sim.vec.episodes import Episode
from pyrl.spaces import EnvSpec


class Stepped(NamedTuple):
    """One step of some envs. The tensors are valid until those envs are next stepped."""

    rewards: Tensor
    terminated: Tensor
    ended: Tensor
    # The last observation of an episode, in the rows where `ended` is set.
    final_obs: dict[str, Tensor]
    # One for each row where `ended` is set.
    episodes: list[Episode] | EndedEpisodes
    # Envs whose simulator failed. They made no step, and now stand at the start of a new episode.
    lost: Sequence[int] = ()
    # The rows where `ended` is set, if they are known already. `final_obs` then has only those.
    ended_rows: Tensor | None = None


class SimulatorSeconds(NamedTuple):
    """Totals so far. Physics and camera are means over the simulators that work side by side."""

    waited: float
    physics: float
    camera: float


class Simulators(Protocol):
    spec: EnvSpec
    num_envs: int
    # One group steps while the actions of the next are computed.
    groups: Sequence[range]

    def reset(self, seed: int) -> None:
        """Start new episodes everywhere. From here on, they depend on `seed` and the actions alone."""

    def observe(self, envs: range) -> dict[str, Tensor]:
        """Where these envs stand. An env whose episode has ended stands at the start of the next."""

    def send(self, envs: range, actions: Tensor) -> None: ...

    def receive(self, envs: range) -> Stepped:
        """Wait for the step that `send` began."""

    def seconds(self) -> SimulatorSeconds: ...

    def close(self) -> None: ...
