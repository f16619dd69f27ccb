"""Mean intensities in each cell's nucleus, cytoplasm and membrane, for any outlines."""

import numpy as np
from numpy.typing import NDArray

from qpcells.core.compiled import compiled
from qpcells.core.outlines import Outlines
from qpcells.core.raster import covered_runs

Rings = tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]
"""The vertices, where each ring starts among them, and where each object starts among the rings."""

_IN_CELL, _IN_NUCLEUS, _ON_EDGE = 1, 2, 4
_KINDS = 8
_MEMBERS = {
    "Nucleus": [bool(kind & _IN_NUCLEUS) for kind in range(_KINDS)],
    "Cytoplasm": [kind & (_IN_CELL | _IN_NUCLEUS) == _IN_CELL for kind in range(_KINDS)],
    "Membrane": [bool(kind & _ON_EDGE) for kind in range(_KINDS)],
    "Cell": [bool(kind & _IN_CELL) for kind in range(_KINDS)],
}
NAMES = tuple(_MEMBERS)


def _rings(outlines: Outlines, step_px: NDArray, corner: NDArray) -> Rings:
    rings, owners, _ = outlines.rings()
    order = np.argsort(owners, kind="stable")
    rings = rings.take(order)
    firsts = np.searchsorted(owners[order], np.arange(len(outlines) + 1))
    return rings.vertices / step_px - corner, rings.offsets, firsts


class Compartments:
    """The pixels of some cells in one window. They are worked out once, for all its channels.

    The membrane is the cell's outermost layer of pixels.
    """

    def __init__(
        self,
        cells: Outlines,
        nuclei: Outlines,
        step_px: NDArray,
        corner: NDArray,
        shape: tuple[int, int],
    ) -> None:
        """The window has `shape` samples of `step_px`, from the sample at `corner`."""
        self._places, self._ends = _pixels(
            _rings(cells, step_px, corner), _rings(nuclei, step_px, corner), *shape
        )
        self._members = np.array(list(_MEMBERS.values()), float).T
        areas = np.diff(self._ends, prepend=0).reshape(-1, _KINDS) @ self._members
        self._areas = np.where(areas > 0, areas, np.nan)

    def means(self, channel: NDArray) -> NDArray[np.float64]:
        """Return a row a cell and a column for each of `NAMES`; NaN where there is no pixel."""
        sums = _sums(channel.ravel(), self._places, self._ends)
        return sums.reshape(-1, _KINDS) @ self._members / self._areas


@compiled
def _sums(pixels: NDArray, places: NDArray, ends: NDArray) -> NDArray[np.float64]:
    sums, first = np.zeros(len(ends)), np.uint64(0)
    for group in range(len(ends)):
        total, end = (
            pixels[:0].sum() * np.int64(0),
            np.uint64(ends[group]),
        )  # whole numbers add faster as such
        for at in range(first, end):
            total += pixels[places[at]]
        sums[group], first = total, end
    return sums


@compiled
def _toggle(mask: NDArray, rings: Rings, row: int, left: int, top: int, bit: int) -> None:
    """Flip a bit inside each ring of an object, which leaves its holes empty."""
    vertices, offsets, firsts = rings
    for ring in range(firsts[row], firsts[row + 1]):
        moved = vertices[offsets[ring] : offsets[ring + 1]].copy()
        moved[:, 0] -= left
        moved[:, 1] -= top
        for y, first, end in covered_runs(moved, mask.shape[0], mask.shape[1]):
            for x in range(first, end):
                mask[y, x] ^= bit


@compiled
def _pixels(cells: Rings, nuclei: Rings, height: int, width: int) -> tuple[NDArray, NDArray]:
    """Group each cell's pixels by kind. Return their places in the window, and each group's end."""
    count = len(cells[2]) - 1
    places, used = np.empty(400 * count, np.uint32), 0
    ends = np.zeros(count * _KINDS, np.int64)
    for row in range(count):
        x0, y0, x1, y1 = float(width), float(height), 0.0, 0.0
        for vertices, offsets, firsts in (cells, nuclei):
            for at in range(offsets[firsts[row]], offsets[firsts[row + 1]]):
                x0, x1 = min(x0, vertices[at, 0]), max(x1, vertices[at, 0])
                y0, y1 = min(y0, vertices[at, 1]), max(y1, vertices[at, 1])
        # A rim of one pixel shows where the cell ends.
        left, top = int(max(x0, 0)) - 1, int(max(y0, 0)) - 1
        right, bottom = min(int(x1) + 1, width) + 1, min(int(y1) + 1, height) + 1
        mask = np.zeros((max(bottom - top, 0), max(right - left, 0)), np.uint8)
        _toggle(mask, cells, row, left, top, _IN_CELL)
        _toggle(mask, nuclei, row, left, top, _IN_NUCLEUS)
        kinds, sizes = np.zeros_like(mask), np.zeros(_KINDS, np.int64)
        for y in range(1, mask.shape[0] - 1):
            for x in range(1, mask.shape[1] - 1):
                around = mask[y - 1, x] & mask[y + 1, x] & mask[y, x - 1] & mask[y, x + 1]
                kinds[y, x] = mask[y, x] + _ON_EDGE * (mask[y, x] & ~around & _IN_CELL)
                sizes[kinds[y, x]] += 1
        sizes[0] = 0
        if used + mask.size > len(places):
            places = np.concatenate((places, np.empty(used + mask.size, np.uint32)))
        free = used + np.cumsum(sizes) - sizes
        for y in range(1, mask.shape[0] - 1):
            for x in range(1, mask.shape[1] - 1):
                kind = kinds[y, x]
                if kind:
                    places[free[kind]] = (top + y) * width + left + x
                    free[kind] += 1
        ends[row * _KINDS : (row + 1) * _KINDS] = free
        used += int(sizes.sum())
    return places[:used], ends
