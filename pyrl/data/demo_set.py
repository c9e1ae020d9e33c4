"""The episodes that a run learns from: the order in which a rank sees their steps, and how they are read."""

import copy
import hashlib
import math
import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pyrl.data.formats.contents import DemoFile, EpisodeEntry
from pyrl.data.formats.reading import EpisodeReader, open_scanned
from pyrl.errors import InputError
from pyrl.spaces import Array, ArraySpec, EnvSpec, Obs, vector_keys
from pyrl.utils.pulse import pulse
from pyrl.utils.seeds import derive_seed

if TYPE_CHECKING:
    from pyrl.data.batch import SampleSpec

_INDEX_BYTES = 8

# The arrays of a batch, by the field of `Batch` and the key within it, which is "" outside observations.
Fields = dict[tuple[str, str], Array]


class Segment(NamedTuple):
    """Consecutive steps of one episode."""

    episode: int
    start: int
    stop: int


class DemoOrder:
    """A pass lays the shuffled episodes end to end and gives each rank an equal share.

    A rank cuts its share into equal blocks, two of which fit its window: one is being served, in shuffled
    order, while the next is read. Blocks are numbered on through all passes. It is all arithmetic, so a
    position in the stream is a single number.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        window: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        shuffle_episodes: bool = True,
        shuffle_steps: bool = True,
    ) -> None:
        self.seed = seed
        self.world_size = world_size
        self._lengths = np.asarray(lengths, np.int64)
        self._rank = rank
        self._shuffle_episodes = shuffle_episodes
        self._shuffle_steps = shuffle_steps
        total = int(self._lengths.sum())
        sharded = total > window and total >= world_size
        self._first = total * rank // world_size if sharded else 0
        self.steps = total * (rank + 1) // world_size - self._first if sharded else total
        # Decided by the largest share, since all ranks must agree on whether shares change between passes.
        largest = -(-total // world_size) if sharded else total
        self.resident = largest <= window
        self._blocks_per_pass = 1 if self.resident else -(-self.steps // max(1, window // 2))

    def locate(self, position: int) -> tuple[int, int]:
        """The block that holds the step served after `position` others, and the step's place in it."""
        passes, step = divmod(position, self.steps)
        block = passes * self._blocks_per_pass + ((step + 1) * self._blocks_per_pass - 1) // self.steps
        return block, step - self._bounds(block)[0]

    def segments(self, block: int) -> list[Segment]:
        """What to read for a block. A resident share is the same in every pass."""
        passes = 0 if self.resident else block // self._blocks_per_pass
        episodes = self._permutation(len(self._lengths), self._shuffle_episodes, "episodes", passes)
        ends = np.cumsum(self._lengths[episodes])
        low, high = (self._first + bound for bound in self._bounds(block))
        segments = []
        for place in range(np.searchsorted(ends, low, "right"), np.searchsorted(ends, high, "left") + 1):
            episode, end = int(episodes[place]), int(ends[place])
            begin = end - int(self._lengths[episode])
            segments.append(Segment(episode, max(low, begin) - begin, min(high, end) - begin))
        return segments

    def serving_order(self, block: int) -> Array:
        low, high = self._bounds(block)
        return self._permutation(high - low, self._shuffle_steps, "rows", self._rank, block)

    def _bounds(self, block: int) -> tuple[int, int]:
        index = block % self._blocks_per_pass
        return self.steps * index // self._blocks_per_pass, self.steps * (index + 1) // self._blocks_per_pass

    def _permutation(self, count: int, shuffled: bool, *purpose: int | str) -> Array:
        if not shuffled:
            return np.arange(count)
        return np.random.default_rng(derive_seed(self.seed, "demos", *purpose)).permutation(count)


@dataclass(frozen=True)
class Block:
    """N steps, which are segments laid end to end. Only the first and the last can cut an episode.

    So the `history` observations before step 0, and the actions after step N - 1, complete every sequence.
    `obs` has `history` + N rows, followed by those next observations that are not among them.
    """

    sample_spec: "SampleSpec"
    obs: Obs
    history: int
    # "actions", and where they are wanted "rewards", "dones" and "next_rows" (into `obs`).
    columns: dict[str, Array]
    # The step at which each episode begins, and where the last one ends. Those two may lie outside.
    episode_bounds: Array

    def gather(self, steps: Array) -> Fields:
        obs_steps, action_steps = self.sample_spec.obs_steps, self.sample_spec.action_steps
        fields = {(name, ""): values.take(steps, 0) for name, values in self.columns.items()}
        obs_rows, next_rows = steps, fields.pop(("next_rows", ""), None)
        if obs_steps > 1:
            first = self.episode_bounds[np.searchsorted(self.episode_bounds, steps, "right") - 1]
            obs_rows = self.history + np.maximum(steps[:, None] + np.arange(1 - obs_steps, 1), first[:, None])
            if next_rows is not None:
                next_rows = np.column_stack([obs_rows[:, 1:], next_rows])
        if action_steps > 1:
            after = np.searchsorted(self.episode_bounds, steps, "right")[:, None]
            chunks = steps[:, None] + np.arange(action_steps) - self.sample_spec.past_actions
            within = chunks.clip(self.episode_bounds[after - 1], self.episode_bounds[after] - 1)
            # Those before step 0 are kept at the end, where negative indices find them.
            fields["actions", ""] = self.columns["actions"].take(within, 0)
            fields["action_mask", ""] = chunks == within
        for key, values in self.obs.items():
            fields["obs", key] = values.take(obs_rows, 0)
            if next_rows is not None:
                fields["next_obs", key] = values.take(next_rows, 0)
        return fields


class DemoSet:
    def __init__(
        self, files: Sequence[DemoFile], spec: EnvSpec, sample_spec: "SampleSpec", per_file: int = -1
    ) -> None:
        """`per_file` keeps only the first episodes of each file, or the first steps of a flat one."""
        spec = sample_spec.narrow(spec)
        self._obs = spec.obs
        self._sample_spec = sample_spec
        self._files = {file.path: file for file in files}
        self._with_next = "next_obs" in sample_spec.fields
        kinds = {"actions": spec.action, "rewards": ArraySpec((), "float32"), "dones": ArraySpec((), "bool")}
        self._columns = {name: entry for name, entry in kinds.items() if name in sample_spec.fields}
        self._episodes: list[tuple[DemoFile, EpisodeEntry]] = []
        self.lengths: list[int] = []
        for file in files:
            for episode, length in _first_steps(file, per_file):
                # A file that lacks an episode's last observation cannot give its last transition.
                is_cut = file.successor is None and (sample_spec.ignore_dones or not episode.ends_itself)
                length = min(length, episode.length - (self._with_next and is_cut))
                if length:
                    self._episodes.append((file, episode))
                    self.lengths.append(length)
        if not self.lengths:
            raise InputError(f"{files[0].path} has no transition with a next observation. Convert it again.")
        self.steps, longest = sum(self.lengths), max(self.lengths)
        sample_spec.require_episode_of(longest, [file.path for file in files])
        # What a step takes in memory on average, with its place in the serving order.
        whole = (Segment(index, 0, length) for index, length in enumerate(self.lengths))
        self.step_bytes = (
            math.ceil(spec.obs_nbytes * (1 + sum(map(self._extra_obs, whole)) / self.steps))
            + sum(entry.nbytes for entry in self._columns.values())
            + _INDEX_BYTES * (1 + self._with_next)
        )
        # The most that a block holds of its neighbours' steps, to complete its sequences.
        history, lookahead = min(sample_spec.obs_steps, longest) - 1, sample_spec.action_steps - 1
        self.overlap_bytes = history * spec.obs_nbytes + (history + lookahead) * spec.action.nbytes

    @property
    def fingerprint(self) -> str:
        """The same for the same episodes, wherever their files have been moved."""
        parts = [(file.path.name, e.group, e.first_row, e.seed) for file, e in self._episodes]
        return hashlib.blake2b(repr((parts, self.lengths)).encode(), digest_size=8).hexdigest()

    def count_held_out(self, share: float | None) -> int:
        """At least one episode is held out, and at least one is not."""
        return min(max(1, round(share * len(self.lengths))), len(self.lengths) - 1) if share else 0

    def part(self, share: float | None, held_out: bool) -> "DemoSet":
        """Runs of any seed hold out the same episodes, so that their losses can be compared."""
        # Not NumPy's permutation, which a new version of it may change.
        order = sorted(range(len(self.lengths)), key=lambda n: hashlib.blake2b(str(n).encode()).digest())
        count, part = self.count_held_out(share), copy.copy(self)
        kept = sorted(order[:count] if held_out else order[count:])
        part._episodes, part.lengths = [self._episodes[n] for n in kept], [self.lengths[n] for n in kept]
        part.steps = sum(part.lengths)
        return part

    def read(self, segments: Sequence[Segment], read_size: int, cancelled: threading.Event) -> Block:
        """Read `read_size` steps at a time. Once `cancelled` is set, the block comes back unfinished."""
        first, last = segments[0], segments[-1]
        history = min(self._sample_spec.obs_steps - 1, first.start)
        lookahead = min(self._sample_spec.action_steps - 1, self.lengths[last.episode] - last.stop)
        starts = np.cumsum([0, *(segment.stop - segment.start for segment in segments)]).tolist()
        steps = starts[-1]
        extra_rows = np.cumsum([history + steps, *map(self._extra_obs, segments)]).tolist()
        obs = {key: _mapped((extra_rows[-1], *entry.shape), entry.dtype) for key, entry in self._obs.items()}
        columns = {
            name: np.empty((steps + (lookahead + history) * (name == "actions"), *entry.shape), entry.dtype)
            for name, entry in self._columns.items()
        }
        if self._with_next:
            columns["next_rows"] = history + np.arange(1, steps + 1)

        def read_segment(index: int, reader: EpisodeReader) -> None:
            (_, start, stop), row, end = segments[index], starts[index], starts[index + 1]
            before, after = history * (index == 0), lookahead * (index == len(segments) - 1)
            for key, target in obs.items():
                reader.fill(target[history + row - before :], f"obs/{key}", start - before, stop, read_size)
            reader.fill(columns["actions"][row:], self._actions_name(reader), start, stop + after, read_size)
            if before and self._sample_spec.past_actions:
                reader.fill(
                    columns["actions"][-before:], self._actions_name(reader), start - before, start, read_size
                )
            for name in self._columns.keys() - {"actions"}:
                reader.fill(columns[name][row:], name, start, stop, read_size)
            if self._with_next:
                extra = np.arange(extra_rows[index], extra_rows[index + 1])
                columns["next_rows"][end - len(extra) : end] = extra
                for key, target in obs.items():
                    if reader.file.successor == "next_obs":
                        reader.fill(target[extra[0] :], f"next_obs/{key}", start, stop, read_size)
                    else:
                        target[extra[0]] = reader.obs_after(key, target.dtype, stop - 1)

        bounds = np.array([-history, *starts[1:-1], steps + lookahead])
        block = Block(self._sample_spec, obs, history, columns, bounds)
        places = sorted((self._episodes[s.episode][0].path, s.episode, i) for i, s in enumerate(segments))
        for path, in_file in groupby(places, key=lambda place: place[0]):
            with open_scanned(self._files[path]) as handle:
                for _, episode, index in in_file:
                    if cancelled.is_set():
                        return block
                    pulse.beat()
                    read_segment(index, EpisodeReader(handle, *self._episodes[episode]))
        return block

    def vectors(self, read_size: int) -> Iterator[dict[str, Array]]:
        """The actions and the observation's vector entries of all steps, `read_size` steps at a time."""
        dtypes = {key: self._obs[key].dtype for key in vector_keys(self._obs)}
        places = zip(self._episodes, self.lengths, strict=True)
        for path, in_file in groupby(places, key=lambda place: place[0][0].path):
            with open_scanned(self._files[path]) as handle:
                for (file, episode), length in in_file:
                    reader = EpisodeReader(handle, file, episode)
                    for span in pairwise([*range(0, length, read_size), length]):
                        pulse.beat()
                        obs = {key: reader.rows(f"obs/{key}", dtype, *span) for key, dtype in dtypes.items()}
                        yield obs | {"actions": reader.rows(self._actions_name(reader), "float64", *span)}

    def _extra_obs(self, segment: Segment) -> int:
        """How many of a segment's next observations are not among its observations."""
        if not self._with_next:
            return 0
        has_copies = self._episodes[segment.episode][0].successor == "next_obs"
        return segment.stop - segment.start if has_copies else 1

    def _actions_name(self, reader: EpisodeReader) -> str:
        """A learner of dynamics needs the action that really led to the next observation."""
        noisy = "executed_actions" in reader.episode.columns
        return "executed_actions" if noisy and self._with_next else "actions"


def _mapped(shape: tuple[int, ...], dtype: str) -> Array:
    """Memory that is given back with the array. The heap would keep a freed block, past the budget."""
    size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    # Huge pages spare most page faults. Not every kernel, nor every build of Python, has them.
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


def _first_steps(file: DemoFile, count: int) -> Iterator[tuple[EpisodeEntry, int]]:
    for number, episode in enumerate(file.episodes):
        flat = episode.group == "/"
        if 0 <= count <= (episode.first_row if flat else number):
            return
        yield (
            episode,
            min(episode.length, count - episode.first_row) if flat and count > 0 else episode.length,
        )
