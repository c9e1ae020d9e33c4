"""The keys of a `ReplayMemory` section: a replay buffer's size, or a set of demonstrations."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import psutil
from pydantic import Field

from pyrl.config.schema import (
    Cfg,
    Count,
    CountOrAll,
    Fraction,
    PositiveCount,
    construct,
    format_bytes,
    invalid,
    key_path,
    parse_bytes,
)
from pyrl.data.demo_files.contents import DemoFile
from pyrl.data.demo_files.scanning import scan
from pyrl.data.demo_order import DemoOrder
from pyrl.data.demo_set import DemoSet
from pyrl.errors import InputError
from pyrl.registry import BUFFERS
from pyrl.spaces import EnvSpec

if TYPE_CHECKING:
    import torch

    from pyrl.data.demo_stream import DemoStream

logger = logging.getLogger(__name__)

# The window when dynamic loading is asked for and no size is given.
DEFAULT_WINDOW_BYTES = 10**9
# A read passes through temporary arrays, which must stay small beside the window.
_READS_A_WINDOW = 12
# The rest of a budget in bytes is for those arrays, HDF5's own buffers and the index of episodes.
_WINDOW_SHARE = 0.85


@dataclass(frozen=True)
class Recording:
    """The keys of `record`. Where one is None, the task's expert decides."""

    num: Annotated[int, Field(ge=1, le=10**6)]
    # Training seeds begin at 2**30.
    seed: Annotated[int, Field(ge=0, le=10**9)] = 0
    noise: Fraction | None = None
    hold_steps: Count | None = None
    push: Fraction = 0.0
    push_steps: Count = 50
    expert: Literal["scripted", "planner"] = "scripted"


@dataclass(frozen=True)
class Augmentation:
    """The keys of `augment`."""

    # Tries for each source episode. Without it, there are as many as make `tries` in all, or else one.
    copies: Annotated[int, Field(ge=1, le=10**5)] | None = None
    tries: Annotated[int, Field(ge=1, le=10**6)] | None = None
    noise: Fraction = 0.2
    seed: Count = 0


@dataclass(frozen=True)
class Sampling:
    """The keys of `sampling_cfg`."""

    REFUSED_KEYS: ClassVar[Mapping[str, str]] = {"horizon": "every agent learns from single transitions"}

    type: Literal["OneStepTransition"] = "OneStepTransition"
    with_replacement: bool | None = None
    no_random: bool = False


@BUFFERS.register_module()
@dataclass(frozen=True)
class ReplayMemory:
    IGNORED_KEYS: ClassVar[Mapping[str, str]] = {
        "num_procs": "one background thread reads the files",
        "auto_buffer_resize": "ManiSkill2-Learn ignores it too",
    }
    REFUSED_KEYS: ClassVar[Mapping[str, str]] = {"data_coder_cfg": "pyrl reads HDF5, and no record files"}

    capacity: CountOrAll = -1
    max_memory: str | PositiveCount | None = None
    buffer_filenames: str | list[str] | None = None
    record: Cfg | None = None
    augment: Cfg | None = None
    num_samples: CountOrAll = -1
    keys: str | list[str] | None = None
    keys_map: Cfg | None = None
    allow_failed: bool = False
    dynamic_loading: bool | None = None
    cache_size: PositiveCount = 2048
    synchronized: bool = False
    deterministic_loading: bool = False
    sampling_cfg: Cfg | None = None

    def __post_init__(self) -> None:
        for name in ("capacity", "num_samples"):
            if getattr(self, name) == 0:
                raise invalid(name, "is 0. Give a positive number, or -1 for all.")
        if not all(isinstance(name, str) for pair in (self.keys_map or {}).items() for name in pair):
            raise invalid("keys_map", "must map names in the file to new names.")
        # Parsed now, so that a mistake is reported under its full key.
        _ = self.recording, self.augmentation, self.sampling, self.budget

    @property
    def recording(self) -> Recording | None:
        return None if self.record is None else construct(Recording, self.record, "record")

    @property
    def augmentation(self) -> Augmentation | None:
        return None if self.augment is None else construct(Augmentation, self.augment, "augment")

    @property
    def sampling(self) -> Sampling:
        return construct(Sampling, self.sampling_cfg or {}, "sampling_cfg")

    @property
    def budget(self) -> int | None:
        return None if self.max_memory is None else parse_bytes(self.max_memory, key_path("max_memory"))

    def scan(self, path: Path) -> DemoFile:
        return scan(path, self.keys_map)

    def window_bytes(self, files: Sequence[Path], spec: EnvSpec, fields: tuple[str, ...]) -> int:
        """The most memory that one rank's stream of these files holds."""
        demos = self._demo_set(files, spec, fields)
        return min(self._window_rows(demos), demos.rows) * demos.row_bytes

    def open_stream(
        self,
        files: Sequence[Path],
        spec: EnvSpec,
        fields: tuple[str, ...],
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        device: "torch.device | str" = "cpu",
    ) -> "DemoStream":
        """Stream files that `prepare_demos` has checked. All ranks must be given the same seed."""
        # Imported here, since commands that only handle files need no torch.
        import torch

        from pyrl.data.demo_stream import DemoStream

        demos = self._demo_set(files, spec, fields)
        window = self._window_rows(demos)
        shuffled = not self.sampling.no_random
        order = DemoOrder(
            demos.lengths,
            window,
            rank=rank,
            world_size=world_size,
            seed=seed,
            shuffle_episodes=shuffled and not self.deterministic_loading,
            shuffle_rows=shuffled,
        )
        logger.info(
            "Demonstrations: %s steps in %s episodes; this rank %s %s of them in %s.",
            *(f"{demos.rows:,}", f"{len(demos.lengths):,}", "holds" if order.resident else "streams"),
            *(f"{order.rows:,}", format_bytes(min(window, order.rows) * demos.row_bytes)),
        )
        most = self.cache_size if window >= demos.rows else min(self.cache_size, window // _READS_A_WINDOW)
        options: dict[str, Any] = {"rows_a_read": max(1, most), "background": not self.synchronized}
        return DemoStream(demos, order, world_size=world_size, device=torch.device(device), **options)

    def _demo_set(self, files: Sequence[Path], spec: EnvSpec, fields: tuple[str, ...]) -> DemoSet:
        # With `augment`, num_samples has already chosen the episodes that were retraced.
        limit = self.num_samples if self.augment is None else -1
        return DemoSet([self.scan(path) for path in files], spec, fields, limit)

    def _window_rows(self, demos: DemoSet) -> int:
        row_bytes, budget = demos.row_bytes, self.budget
        if budget is None and self.capacity < 0 and self.dynamic_loading:
            budget = DEFAULT_WINDOW_BYTES
        # A budget in bytes takes the place of a capacity, which a base config may have set.
        rows = budget // row_bytes if budget else self.capacity if self.capacity > 0 else demos.rows
        if budget and rows < demos.rows:
            rows = int(rows * _WINDOW_SHARE)
        whole = f"{demos.rows:,} steps ({format_bytes(demos.rows * row_bytes)})"
        if rows < min(2, demos.rows):
            raise InputError(
                f"The demonstrations' {'max_memory' if budget else 'capacity'} has no room for two steps "
                f"of {format_bytes(row_bytes)} each. Raise it."
            )
        if rows < demos.rows and self.dynamic_loading is False:
            raise InputError(
                f"The demonstrations have {whole}, but their buffer holds {rows:,} and has "
                "dynamic_loading=False. Remove that key, or raise capacity or max_memory."
            )
        if min(rows, demos.rows) * row_bytes > psutil.virtual_memory().total:
            raise InputError(
                f"The demonstrations have {whole}, and their buffer would take more memory than this "
                "machine has. Give it a budget, such as max_memory='2GB'."
            )
        return rows
