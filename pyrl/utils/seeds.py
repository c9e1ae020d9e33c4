"""Seeds derived from a run's seed. Demonstrations, training, validation and tests own disjoint ranges."""

import hashlib

_CARRIED_OVER_START = 2**29
_TRAINING_START = 2**30
_EVALUATION_START = 2**31
_TEST_START = 2**32 - 2**26


def derive_seed(seed: int, *purpose: int | str) -> int:
    """A seed below 2**32 that depends on every argument, the same on any machine."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def carried_over_seed(seed: int, *episode: int | str) -> int:
    """The seed of a new start that a demonstration is carried over to."""
    span = _TRAINING_START - _CARRIED_OVER_START
    return _CARRIED_OVER_START + derive_seed(seed, "carried over", *episode) % span


def training_seed(seed: int, *episode: int | str) -> int:
    """The seed of one training episode. Recorded demonstrations count up from 0, far below."""
    span = _EVALUATION_START - _TRAINING_START
    return _TRAINING_START + derive_seed(seed, "training", *episode) % span


def evaluation_seeds(seed: int, count: int, *, test: bool = False) -> list[int]:
    """Distinct seeds for `count` episodes; a larger count only appends to them.

    Those of training's own evaluations choose model_best, so a `test` takes its episodes from another range.
    """
    start, end = (_TEST_START, 2**32) if test else (_EVALUATION_START, _TEST_START)
    first = derive_seed(seed, "evaluation") % _EVALUATION_START
    return [start + (first + episode) % (end - start) for episode in range(count)]
