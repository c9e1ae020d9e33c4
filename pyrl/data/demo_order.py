"""Which rows of the demonstrations a rank sees when. Pure arithmetic, so a position is a single number."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyrl.spaces import Array
from pyrl.utils.seeds import derive_seed


class Piece(NamedTuple):
    """Consecutive steps of one episode."""

    episode: int
    start: int
    stop: int


class DemoOrder:
    """A pass lays the shuffled episodes end to end and gives each rank an equal stretch.

    A rank cuts its stretch into equal blocks, two of which fit its window: one is being served,
    in shuffled order, while the next is read. Blocks are numbered on through all passes.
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
        shuffle_rows: bool = True,
    ) -> None:
        self.seed = seed
        self._lengths = np.asarray(lengths, np.int64)
        self._rank = rank
        self._shuffle_episodes = shuffle_episodes
        self._shuffle_rows = shuffle_rows
        total = int(self._lengths.sum())
        shared_out = total > window and total >= world_size
        self._first = total * rank // world_size if shared_out else 0
        self.rows = total * (rank + 1) // world_size - self._first if shared_out else total
        # Decided by the largest share, since all ranks must agree on whether shares change between passes.
        largest = -(-total // world_size) if shared_out else total
        self.resident = largest <= window
        self.blocks_a_pass = 1 if self.resident else -(-self.rows // max(1, window // 2))

    def locate(self, position: int) -> tuple[int, int]:
        """The block that holds the row served after `position` others, and the row's place in it."""
        passes, row = divmod(position, self.rows)
        block = passes * self.blocks_a_pass + ((row + 1) * self.blocks_a_pass - 1) // self.rows
        return block, row - self._bounds(block)[0]

    def pieces(self, block: int) -> list[Piece]:
        """What to read for a block. A resident share is the same in every pass."""
        passes = 0 if self.resident else block // self.blocks_a_pass
        episodes = self._permutation(len(self._lengths), self._shuffle_episodes, "episodes", passes)
        ends = np.cumsum(self._lengths[episodes])
        low, high = (self._first + bound for bound in self._bounds(block))
        pieces = []
        for place in range(np.searchsorted(ends, low, "right"), np.searchsorted(ends, high, "left") + 1):
            episode, end = int(episodes[place]), int(ends[place])
            begin = end - int(self._lengths[episode])
            pieces.append(Piece(episode, max(low, begin) - begin, min(high, end) - begin))
        return pieces

    def serving_order(self, block: int) -> Array:
        low, high = self._bounds(block)
        return self._permutation(high - low, self._shuffle_rows, "rows", self._rank, block)

    def _bounds(self, block: int) -> tuple[int, int]:
        index = block % self.blocks_a_pass
        return self.rows * index // self.blocks_a_pass, self.rows * (index + 1) // self.blocks_a_pass

    def _permutation(self, count: int, shuffled: bool, *purpose: int | str) -> Array:
        if not shuffled:
            return np.arange(count)
        return np.random.default_rng(derive_seed(self.seed, "demos", *purpose)).permutation(count)
