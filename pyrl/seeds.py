"""Seeds derived from a run's seed. Demonstrations, training and evaluation own disjoint ranges."""

import hashlib

_TRAINING_START = 2**30
_EVALUATION_START = 2**31


def derive_seed(seed: int, *purpose: int | str) -> int:
    """A seed below 2**32 that depends on every argument, the same on any machine."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def training_seed(seed: int, *episode: int | str) -> int:
    """The seed of one training episode. Recorded demonstrations count up from 0, far below."""
    span = _EVALUATION_START - _TRAINING_START
    return _TRAINING_START + derive_seed(seed, "training", *episode) % span


def evaluation_seeds(seed: int, count: int) -> list[int]:
    """Distinct seeds for `count` evaluation episodes; a larger count only appends to them."""
    first = derive_seed(seed, "evaluation")
    span = 2**32 - _EVALUATION_START
    return [_EVALUATION_START + (first + episode) % span for episode in range(count)]
