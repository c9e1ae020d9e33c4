"""What a demonstration file holds, in the same terms for every layout."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyrl.spaces import ArraySpec, EnvSpec

FORMAT_NAME = "pyrl demonstrations"
FORMAT_VERSION = 1


class Layout(enum.Enum):
    PYRL = "pyrl"
    MANISKILL2_LEARN = "ManiSkill2-Learn"
    MANISKILL2 = "ManiSkill2"
    MANISKILL3 = "ManiSkill3"
    ROBOMIMIC = "robomimic"
    MINARI = "Minari"

    @property
    def is_raw(self) -> bool:
        """Written by a simulator's recorder, with a .json beside it."""
        return self in (Layout.MANISKILL2, Layout.MANISKILL3)


@dataclass(frozen=True)
class EpisodeEntry:
    """Where an episode lies in its file, and how it began and ended."""

    group: str
    length: int
    # Maps our names ("actions", "obs/xyz", "next_obs/state", ...) to paths within the group.
    columns: Mapping[str, str]
    # Above 0 only in flat files, whose episodes share their arrays.
    first_row: int = 0
    # At any step. None where the file does not say.
    success: bool | None = None
    seed: int | None = None
    reset_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class DemoFile:
    path: Path
    layout: Layout
    episodes: tuple[EpisodeEntry, ...]
    # One step, in the types that it is read as.
    obs: dict[str, ArraySpec]
    action: ArraySpec
    # The fields of a transition that every episode can give.
    fields: frozenset[str]
    # How the observation after a step is kept: a copy of each ("next_obs"), only the last ("final_obs"),
    # as one more row of "obs", or not at all for an episode's last step (None).
    successor: str | None
    task: str | None = None
    # As much of `EnvSpec.identity` as the file records.
    identity: dict[str, Any] = field(default_factory=dict)
    # Our own layout alone records this.
    spec: EnvSpec | None = None
    sidecar: Path | None = None
    # What made the file, if pyrl did.
    origin: str | None = None

    @property
    def steps(self) -> int:
        return sum(episode.length for episode in self.episodes)
