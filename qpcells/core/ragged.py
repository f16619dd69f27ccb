"""Rows of different lengths, stored end to end."""

import numpy as np
from numpy.typing import NDArray

from qpcells.core.compiled import compiled


@compiled
def gather(
    data: NDArray[np.uint8], starts: NDArray[np.int64], lengths: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """Join the stretches `data[start : start + length]`."""
    joined = np.empty(lengths.sum(), np.uint8)
    at = 0
    for index in range(len(starts)):
        source = data[starts[index] : starts[index] + lengths[index]]
        target = joined[at : at + lengths[index]]
        for i in range(len(source)):
            target[i] = source[i]
        at += lengths[index]
    return joined


def offsets_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Return where each row starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
