"""The decorator for hot loops."""

from collections.abc import Callable
from typing import cast

from numba import njit


def compiled[F: Callable[..., object]](function: F) -> F:
    """Compile on first use, keep the result on disk, and release the GIL while running."""
    try:
        return cast(F, njit(cache=True, nogil=True, error_model="numpy")(function))
    except RuntimeError:  # a container with nowhere to keep it
        return cast(F, njit(nogil=True, error_model="numpy")(function))
