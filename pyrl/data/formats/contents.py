"""What a demonstration file holds, in the same terms for every layout."""

import enum
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pyrl.spaces import TASK_ARGUMENTS, ArraySpec, EnvSpec

FORMAT_NAME = "pyrl demonstrations"
FORMAT_VERSION = 1
CACHED_SUFFIX = ".cached.h5"


class Layout(enum.Enum):
    PYRL = "pyrl"
    MANISKILL2_LEARN = "ManiSkill2-Learn"
    MANISKILL2 = "ManiSkill2"
    MANISKILL3 = "ManiSkill3"
    ROBOMIMIC = "robomimic"
    MINARI = "Minari"
    D4RL = "D4RL"
    LEROBOT = "LeRobot"
    RLDS = "RLDS"
    CALVIN = "CALVIN"
    ZARR = "zarr"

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
    # Those of the task's constructor. They differ within a file only after a merge. None where not kept.
    arguments: Mapping[str, Any] | None = None
    # The task's other verdicts on the last step, such as "open_enough", where a .json keeps them.
    last_flags: Mapping[str, bool] = field(default_factory=dict)
    # Of the actions, to know the episode again in another file.
    checksum: int = 0
    # Each text under the step from which it holds.
    instructions: Mapping[int, str] = field(default_factory=dict)
    # The last step is an ending, so it needs no next observation. Only noted where that one is lacking.
    ends_itself: bool = False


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
    # Episodes that the .json omits.
    unlisted: int = 0
    # The `stamp` of the file that was scanned, for which alone this description holds.
    stamp: tuple[int, ...] = ()
    # Steps a second.
    fps: float | None = None
    # The groups in each.
    splits: Mapping[str, Collection[str]] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return sum(episode.length for episode in self.episodes)


def stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file is replaced, edited or deleted."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def lock_path(cached: Path) -> Path:
    return cached.with_name(f".{cached.name}.lock")


def is_cached(path: Path) -> bool:
    """Whether pyrl made the file for its cache. The first release marked those by their locks alone."""
    is_hashed = re.search(r"-[0-9a-f]{12}\.h5$", path.name) is not None
    return path.name.endswith(CACHED_SUFFIX) or (is_hashed and lock_path(path).exists())


def summarize(file: DemoFile) -> dict[str, Any]:
    """What `pyrl demos inspect` shows, as plain data. None stands for what the file does not record."""
    lengths = [episode.length for episode in file.episodes]
    outcomes = [episode.success for episode in file.episodes]
    successes = outcomes.count(True) if any(outcome is not None for outcome in outcomes) else None
    identity = dict(file.identity)
    identity.pop("env_name", None)
    texts = dict.fromkeys(text for episode in file.episodes for text in episode.instructions.values() if text)
    if not identity.get(TASK_ARGUMENTS):
        identity.pop(TASK_ARGUMENTS, None)
    return {
        "path": str(file.path),
        "layout": file.layout.value,
        "origin": file.origin,
        "task": file.task,
        "control_mode": identity.pop("control_mode", None),
        "settings": identity,
        "episodes": len(lengths),
        "steps": sum(lengths),
        "lengths": {"min": min(lengths), "mean": sum(lengths) / len(lengths), "max": max(lengths)},
        "successes": successes,
        "success_rate": None if successes is None else successes / len(lengths),
        "obs": {key: asdict(entry) for key, entry in file.obs.items()},
        "actions": asdict(file.action),
        "fields": sorted(file.fields),
        "instructions": list(texts),
        "fps": file.fps,
        "splits": list(file.splits),
        "has_states": any(name.startswith("env_") for name in file.episodes[0].columns),
        "file_bytes": file.path.stat().st_size,
        "memory_bytes": sum(lengths) * sum(entry.nbytes for entry in (*file.obs.values(), file.action)),
    }
