"""Numba's compiler, with its cache on disk."""

from collections.abc import Callable
from typing import Any

from numba import njit


def cached_njit(signatures: Any = None, **options: Any) -> Callable[[Callable], Any]:
    """`njit(cache=True)`, except that having no folder to write to costs only time."""

    def build(function: Callable) -> Any:
        try:
            return njit(signatures, cache=True, **options)(function)
        except RuntimeError:  # neither the package's folder nor the user's cache is writable
            return njit(signatures, **options)(function)

    return build
