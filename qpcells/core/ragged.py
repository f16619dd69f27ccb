"""Rows of different lengths, stored end to end."""

import numpy as np
from numpy.typing import NDArray

from qpcells.core.compiled import compiled


@compiled
def copy_bytes(
    source: NDArray[np.uint8], start: int, target: NDArray[np.uint8], at: int, length: int
) -> None:
    """Unsigned indices cannot count from the end, which lets the loop be vectorised."""
    for i in range(min(length, len(source) - start)):
        target[np.uint64(at + i)] = source[np.uint64(start + i)]


@compiled
def gather(
    data: NDArray[np.uint8], starts: NDArray[np.int64], lengths: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """Join the stretches `data[start : start + length]`."""
    joined = np.empty(lengths.sum(), np.uint8)
    at = 0
    for index in range(len(starts)):
        copy_bytes(data, starts[index], joined, at, lengths[index])
        at += lengths[index]
    return joined


def offsets_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Return where each row starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
