"""The decorator for hot loops."""

from collections.abc import Callable
from typing import TypeVar, cast

from numba import njit

F = TypeVar("F", bound=Callable[..., object])


def compiled(function: F) -> F:
    """Compile on first use, keep the result on disk, and release the GIL while running."""
    try:
        return cast(F, njit(cache=True, nogil=True, error_model="numpy")(function))
    except RuntimeError:  # a container with nowhere to keep it
        return cast(F, njit(nogil=True, error_model="numpy")(function))
