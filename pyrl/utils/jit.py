"""Compiles functions with numba, once for each installation."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numba

F = TypeVar("F", bound=Callable[..., Any])

logger = logging.getLogger(__name__)


def compiler(**options: Any) -> Callable[[F], F]:
    """A decorator. The cache notices an edit only in a function's own file, so call none from another."""

    def decorate(function: Any) -> Any:
        try:
            return numba.njit(cache=True, error_model="numpy", **options)(function)
        except RuntimeError:
            _warn_of_no_cache()
            return numba.njit(error_model="numpy", **options)(function)

    return decorate


@cache
def _warn_of_no_cache() -> None:
    logger.warning(
        "Numba has no folder that it may write to, so each process compiles pyrl's kernels again, which "
        "takes about ten seconds. Name a folder in NUMBA_CACHE_DIR."
    )
