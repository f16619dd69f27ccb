"""Resampling whose result depends only on where a sample lies, never on the tile around it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qpcells.core.compiled import compiled
from qpcells.core.pixels import Rgb


class Taps(NamedTuple):
    """For each sample along one axis: its first source pixel, and the weights from there on."""

    first: NDArray[np.int64]
    weights: NDArray[np.float32]

    @property
    def start(self) -> int:
        return int(self.first[0])

    @property
    def stop(self) -> int:
        return int(self.first[-1]) + self.weights.shape[1]


def taps(centres: NDArray[np.float64], step: float) -> Taps:
    """Average over each sample's footprint when shrinking; interpolate cubically when enlarging."""
    if step >= 1:
        left = centres - step / 2
        first = np.floor(left)
        aligned = step.is_integer() and np.array_equal(first, left)
        edges = first[:, None] + np.arange(int(step) + 1 if aligned else int(np.ceil(step)) + 2)
        weights = np.diff(np.clip(edges - left[:, None], 0, step)) / step
    else:
        first = np.floor(centres - 0.5) - 1
        away = np.abs(first[:, None] + np.arange(4) + 0.5 - centres[:, None])
        near, far = (1.25 * away - 2.25) * away**2 + 1, -0.75 * (((away - 5) * away + 8) * away - 4)
        weights = np.where(away <= 1, near, far)
    return Taps(first.astype(np.int64), weights.astype(np.float32))


def resample(source: NDArray, rows: Taps, columns: Taps) -> NDArray:
    """Resample colours, or one channel, that span each axis's taps from `start` to `stop`."""
    if rows.weights.shape[1] == columns.weights.shape[1] == 1:
        return source
    if source.ndim == 2:
        return _filter_channel(
            source,
            rows.first - rows.start,
            rows.weights,
            columns.first - columns.start,
            columns.weights,
        )
    flat = source.reshape(len(source), -1)
    return _filter(
        flat, rows.first - rows.start, rows.weights, columns.first - columns.start, columns.weights
    )


@compiled
def _mix_rows(
    source: NDArray, top: int, weights: NDArray[np.float32], line: NDArray[np.float32]
) -> None:
    line[:] = 0
    for tap in range(len(weights)):
        row, weight = source[top + tap], weights[tap]
        for i in range(len(line)):
            line[i] += weight * np.float32(row[i])


@compiled
def _filter_channel(
    source: NDArray,
    tops: NDArray[np.int64],
    row_weights: NDArray[np.float32],
    lefts: NDArray[np.int64],
    column_weights: NDArray[np.float32],
) -> NDArray[np.float32]:
    result = np.empty((len(tops), len(lefts)), np.float32)
    line = np.empty(source.shape[1], np.float32)
    for y in range(len(tops)):
        _mix_rows(source, tops[y], row_weights[y], line)
        for x in range(len(lefts)):
            total = np.float32(0)
            for tap in range(column_weights.shape[1]):
                total += column_weights[x, tap] * line[np.uint64(lefts[x] + tap)]
            result[y, x] = total
    return result


@compiled
def _filter(
    source: Rgb,
    tops: NDArray[np.int64],
    row_weights: NDArray[np.float32],
    lefts: NDArray[np.int64],
    column_weights: NDArray[np.float32],
) -> Rgb:
    result = np.empty((len(tops), len(lefts), 3), np.uint8)
    line = np.empty(source.shape[1], np.float32)
    for y in range(len(tops)):
        _mix_rows(source, tops[y], row_weights[y], line)
        for x in range(len(lefts)):
            red = green = blue = np.float32(0.5)
            for tap in range(column_weights.shape[1]):
                at, weight = np.uint64(3 * (lefts[x] + tap)), column_weights[x, tap]
                red += weight * line[at]
                green += weight * line[at + np.uint64(1)]
                blue += weight * line[at + np.uint64(2)]
            result[y, x, 0] = min(max(int(red), 0), 255)
            result[y, x, 1] = min(max(int(green), 0), 255)
            result[y, x, 2] = min(max(int(blue), 0), 255)
    return result
