"""Propose a marker's threshold from its cells' means. It is only a start for a person."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SAMPLE, _BINS = 100_000, 256
_CLEAR_SPREADS, _FAR_SPREADS = 3, 10


class Proposal(NamedTuple):
    threshold: float
    doubtful: bool
    """Whether the cells showed no second population."""


def sample_of(means: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return the sorted means of some cells. Beyond that many, more say nothing new."""
    some = means[:: max(len(means) // _SAMPLE, 1)]
    return np.sort(some[np.isfinite(some)])


def _otsu(values: NDArray[np.floating]) -> float:
    """Split sorted values on a square-root scale, which evens out their spreads."""
    floor, top = values[len(values) // 100], values[int(0.999 * (len(values) - 1))]
    if top == floor:
        return float(floor + values[-1]) / 2
    counts, edges = np.histogram(np.sqrt(np.clip(values, floor, top) - floor, dtype=float), _BINS)
    share, moment = (np.cumsum(part)[:-1] / len(values) for part in (counts, counts * edges[1:]))
    mean = np.average(edges[1:], weights=counts)
    between = (mean * share - moment) ** 2 / np.maximum(share * (1 - share), 1e-12)
    best = np.flatnonzero(between >= between.max() * (1 - 1e-9))  # all of an empty gap ties
    return float(floor + edges[1 + best[len(best) // 2]] ** 2)


def propose(means: NDArray[np.floating]) -> Proposal:
    """Split by Otsu's method, but never inside the background, as it would if none is positive."""
    values = sample_of(means)
    if not len(values) or values[0] == values[-1]:
        return Proposal(float(2 * abs(values.max(initial=0)) + 1), True)
    threshold = first = _otsu(values)
    below, middle, spread = 0, 0.0, 0.0
    while below != (below := max(int(np.searchsorted(values, threshold)), 1)):
        # Positive cells cannot reach the background's lower half, so that shows its spread.
        middle = values[below // 2]
        spread = middle - values[int(0.16 * below)]
        threshold = max(threshold, float(middle + _CLEAR_SPREADS * spread))
    if threshold == first:
        return Proposal(threshold, False)
    rare = values[below:]
    if np.count_nonzero(rare > middle + _FAR_SPREADS * spread) >= max(len(values) / 1000, 3):
        return Proposal(max(_otsu(rare), threshold), False)
    return Proposal(threshold, True)
