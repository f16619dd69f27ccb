"""Tell the C library's allocator how we use memory."""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


@cache
def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if platform.system() == "Linux" else None
    return libc if hasattr(libc, "gnu_get_libc_version") else None


@cache
def reuse_freed_memory() -> None:
    """Let each thread keep some tens of megabytes, for the rest of the process's life.

    glibc would hand them back after every layer of a network, and clearing them anew costs a tenth
    of the time. On Dask's workers it is set to hand back even sooner.
    """
    if libc := _glibc():
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.mallopt(_TOP_PAD, 64 << 20)


def release_freed_memory() -> None:
    """Hand back what all threads keep, before a step that needs much."""
    if libc := _glibc():
        libc.malloc_trim(0)
