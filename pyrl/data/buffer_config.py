"""The config section of a replay buffer or a set of demonstrations, and what is built from it."""

import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import psutil
from annotated_types import Interval
from pydantic import PrivateAttr, model_validator

from pyrl.config.schema import (
    Bytes,
    Cfg,
    Count,
    CountOrAll,
    Fraction,
    PositiveCount,
    Section,
    check_arguments,
    check_restores,
    config_parameters,
    format_bytes,
    invalid,
    key_path,
    within,
)
from pyrl.data.data_sets.data_set import Selection
from pyrl.data.demo_set import DemoOrder, DemoSet
from pyrl.data.formats.contents import DemoFile, is_cached
from pyrl.data.formats.scanning import scan, select
from pyrl.errors import InputError, Problems, suggest
from pyrl.registry import BUFFERS, entries, look_up
from pyrl.spaces import EnvSpec

# Simulator processes that record demonstrations import this module, and must load no torch.
if TYPE_CHECKING:
    import torch

    from pyrl.data.batch import SampleSpec
    from pyrl.data.demo_stream import DemoStream
    from pyrl.data.replay_buffer import ReplayBuffer

logger = logging.getLogger(__name__)

STOCK_TYPE = "ReplayMemory"
# The window when dynamic loading is asked for and no size is given.
DEFAULT_WINDOW_BYTES = 10**9
DEFAULT_HELD_OUT = 0.1
# A read passes through temporary arrays, which must stay small beside the window.
_READS_PER_WINDOW = 12
# The rest of a budget in bytes is for those arrays, HDF5's own buffers and the index of episodes.
_WINDOW_SHARE = 0.85
_SUPPLIED = ("capacity", "spec", "device")


class Recording(Section):
    """The keys of `record`. Where one is None, the task's expert decides."""

    num: Annotated[int, Interval(ge=1, le=10**6)]
    # Training seeds begin at 2**30.
    seed: Annotated[int, Interval(ge=0, le=10**9)] = 0
    noise: Fraction | None = None
    hold_steps: Count | None = None
    push: Fraction = 0.0
    push_steps: Count = 50
    expert: Literal["scripted", "planner"] = "scripted"


class Augmentation(Section):
    """The keys of `augment`."""

    # Tries for each source episode. Without it, there are as many as make `tries` in all, or else one.
    copies: Annotated[int, Interval(ge=1, le=10**5)] | None = None
    tries: Annotated[int, Interval(ge=1, le=10**6)] | None = None
    noise: Fraction = 0.2
    misjudge: Fraction = 0.0
    seed: Count = 0


class Sampling(Section):
    """The keys of `sampling_cfg`."""

    type: Literal["OneStepTransition", "TStepTransition"] = "OneStepTransition"
    # The length of a window. The algorithm takes it as that of its action chunks.
    horizon: PositiveCount | None = None
    with_replacement: bool | None = None
    no_random: bool = False

    @property
    def is_uniform(self) -> bool:
        return not self.no_random and self.with_replacement is not False


class BufferConfig(Section):
    """`replay_cfg`. Its `type` names a `ReplayBuffer`, whose constructor may take further keys."""

    IGNORED_KEYS: ClassVar[Mapping[str, str]] = {
        "num_procs": "one background thread reads the files",
        "auto_buffer_resize": "ManiSkill2-Learn ignores it too",
    }
    REFUSED_KEYS: ClassVar[Mapping[str, str]] = {"data_coder_cfg": "pyrl reads HDF5, and no record files"}

    type: str = STOCK_TYPE
    capacity: CountOrAll = -1
    max_memory: Bytes | None = None
    buffer_filenames: str | list[str] | None = None
    record: Recording | None = None
    augment: Augmentation | None = None
    num_samples: CountOrAll = -1
    keys: str | list[str] | None = None
    keys_map: Cfg | None = None
    split: str | None = None
    obs_keys: list[str] | None = None
    episode_steps: PositiveCount | None = None
    keep_last_step: bool = False
    # The share of the episodes. None is `DEFAULT_HELD_OUT` in a run with no env, and otherwise 0.
    held_out: Annotated[float, Interval(ge=0, lt=1)] | None = None
    allow_failed: bool = False
    dynamic_loading: bool | None = None
    cache_size: PositiveCount = 2048
    synchronized: bool = False
    deterministic_loading: bool = False
    sampling_cfg: Sampling | None = None
    _buffer_arguments: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def parse(cls, cfg: Any, key: str) -> "BufferConfig":
        buffer_class, written = look_up(BUFFERS, cfg, key)
        if cfg["type"] == STOCK_TYPE:
            return super().parse(cfg, key)
        with within(key, cfg):
            own = cls._constructor_keys(buffer_class, cfg["type"])
        shared = {*cls.model_fields, *cls.IGNORED_KEYS, *cls.REFUSED_KEYS}
        problems = Problems()
        for name in written:
            if name not in own and name not in shared:
                problems.add(
                    f"{key_path(key)}.{name} is not a known key, and {cfg['type']}'s constructor does not "
                    f"name it. {suggest(name, {*own, *cls.model_fields})}"
                )
        with problems.gather():
            given = {name: value for name, value in written.items() if name in own}
            arguments = check_arguments(buffer_class, given, key, _SUPPLIED)
        with problems.gather():
            section = super().parse({name: cfg[name] for name in cfg if name in shared - own}, key)
        problems.raise_if_any()
        section._buffer_arguments = arguments
        return section

    @classmethod
    def _constructor_keys(cls, buffer_class: Any, name: str) -> set[str]:
        """The config keys of a user's buffer, with those that its `**kwargs` passes on to a base class."""
        from pyrl.data.replay_buffer import ReplayBuffer

        if not (inspect.isclass(buffer_class) and issubclass(buffer_class, ReplayBuffer)):
            raise invalid("type", f"is {name!r}, which must be a subclass of pyrl.ReplayBuffer.")
        try:
            inspect.signature(buffer_class).bind_partial(**dict.fromkeys(_SUPPLIED))
        except TypeError:
            raise invalid(
                "type",
                f"is {name!r}, whose constructor must take the arguments capacity, spec and device.",
            ) from None
        check_restores(buffer_class, "state_dict", "load_state_dict")
        keys: set[str] = set()
        for base in buffer_class.__mro__[: buffer_class.__mro__.index(ReplayBuffer)]:
            if "__init__" in vars(base):
                parameters, passes_on = config_parameters(base)
                keys |= parameters.keys()
                if not passes_on:
                    break
        return keys - set(_SUPPLIED)

    @model_validator(mode="after")
    def _check(self) -> "BufferConfig":
        for name in ("capacity", "num_samples"):
            if getattr(self, name) == 0:
                raise invalid(name, "is 0. Give a positive number, or -1 for all.")
        if not all(isinstance(name, str) for pair in (self.keys_map or {}).items() for name in pair):
            raise invalid("keys_map", "must map names in the file to new names.")
        return self

    @property
    def sampling(self) -> Sampling:
        return self.sampling_cfg or Sampling.model_construct()

    @property
    def file_keys(self) -> list[str]:
        """Those of the written keys that are about reading files."""
        return sorted(self.model_fields_set - {"type", "capacity", "sampling_cfg"})

    def build(self, capacity: int, spec: EnvSpec, device: "torch.device") -> "ReplayBuffer":
        """The replay buffer of one rank, whose share of the capacity the caller has worked out."""
        return entries(BUFFERS)[self.type](
            capacity=capacity, spec=spec, device=device, **self._buffer_arguments
        )

    def scan(self, path: Path) -> DemoFile:
        # What pyrl made for its cache has the new names already, and only the chosen episodes.
        return (
            scan(path)
            if is_cached(path)
            else select(scan(path, self.keys_map), self.split, self.episode_steps)
        )

    def selection(self, obs_keys: Iterable[str] | None = None) -> Selection:
        """What is imported of a data set. `obs_keys` are those in use, where that is known."""
        keys = self.obs_keys if obs_keys is None else obs_keys
        chosen = None if keys is None else tuple(keys)
        return Selection(
            self.split, self.keys_map or {}, chosen, self.num_samples, self.episode_steps, self.keep_last_step
        )

    def window_bytes(self, files: Sequence[Path], spec: EnvSpec, sample_spec: "SampleSpec") -> int:
        """The most memory that one rank's stream of these files holds."""
        demos = self._demo_set(files, spec, sample_spec)
        window = self._window_steps(demos)
        if window >= demos.steps:
            return demos.steps * demos.step_bytes
        return window * demos.step_bytes + 2 * demos.overlap_bytes

    def open_stream(
        self,
        files: Sequence[Path],
        spec: EnvSpec,
        sample_spec: "SampleSpec",
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        device: "torch.device | str" = "cpu",
        held_out: bool = False,
    ) -> "DemoStream":
        """Stream files that `prepare_demos` has checked. All ranks must be given the same seed."""
        from pyrl.data.demo_stream import DemoStream

        demos = self._demo_set(files, spec, sample_spec)
        window = self._window_steps(demos)
        if demos.count_held_out(self.held_out):
            # The two streams share the window.
            whole, demos = demos.steps, demos.part(self.held_out, held_out)
            window = max(2, window * demos.steps // whole)
        shuffled = not self.sampling.no_random
        order = DemoOrder(
            demos.lengths,
            window,
            rank=rank,
            world_size=world_size,
            seed=seed,
            shuffle_episodes=shuffled and not self.deterministic_loading,
            shuffle_steps=shuffled,
        )
        logger.info(
            "%s: %s steps in %s episodes; this rank %s %s of them in %s.",
            "Held out" if held_out else "Demonstrations",
            *(f"{demos.steps:,}", f"{len(demos.lengths):,}", "holds" if order.resident else "streams"),
            *(f"{order.steps:,}", format_bytes(min(window, order.steps) * demos.step_bytes)),
        )
        read_size = self.cache_size
        if window < demos.steps:
            read_size = max(1, min(read_size, window // _READS_PER_WINDOW))
        return DemoStream(demos, order, read_size=read_size, background=not self.synchronized, device=device)

    def holds_out(self, files: Sequence[Path], spec: EnvSpec, sample_spec: "SampleSpec") -> bool:
        return (
            bool(self.held_out) and self._demo_set(files, spec, sample_spec).count_held_out(self.held_out) > 0
        )

    def _demo_set(self, files: Sequence[Path], spec: EnvSpec, sample_spec: "SampleSpec") -> DemoSet:
        # With `augment`, num_samples has already chosen the episodes that were retraced.
        limit = self.num_samples if self.augment is None else -1
        return DemoSet([self.scan(path) for path in files], spec, sample_spec, limit)

    def _window_steps(self, demos: DemoSet) -> int:
        """How many steps a rank may hold at once."""
        step_bytes, budget = demos.step_bytes, self.max_memory
        if budget is None and self.capacity < 0 and self.dynamic_loading:
            budget = DEFAULT_WINDOW_BYTES
        # A budget in bytes takes the place of a capacity, which a base config may have set.
        steps = budget // step_bytes if budget else self.capacity if self.capacity > 0 else demos.steps
        if budget and steps < demos.steps:
            steps = int((budget - 2 * demos.overlap_bytes) // step_bytes * _WINDOW_SHARE)
        whole = f"{demos.steps:,} steps ({format_bytes(demos.steps * step_bytes)})"
        if steps < min(2, demos.steps):
            raise InputError(
                f"The demonstrations' {'max_memory' if budget else 'capacity'} has no room for two steps "
                f"of {format_bytes(step_bytes + demos.overlap_bytes)} each. Raise it."
            )
        if steps < demos.steps and self.dynamic_loading is False:
            raise InputError(
                f"The demonstrations have {whole}, but their buffer holds {steps:,} and has "
                "dynamic_loading=False. Remove that key, or raise capacity or max_memory."
            )
        if min(steps, demos.steps) * step_bytes > psutil.virtual_memory().total:
            raise InputError(
                f"The demonstrations have {whole}, and their buffer would take more memory than this "
                "machine has. Give it a budget, such as max_memory='2GB'."
            )
        return steps


class StockBufferConfig(BufferConfig):
    """The same keys in a section whose class cannot be replaced, such as that of the demonstrations."""

    @classmethod
    def _constructor_keys(cls, buffer_class: Any, name: str) -> set[str]:
        raise invalid(
            "type",
            f"is {name!r}, but only the replay_cfg of an off-policy algorithm takes a buffer of your own. "
            f"Set it to {STOCK_TYPE!r}.",
        )
