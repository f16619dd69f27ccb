"""Run a network down a tile in bands of rows, which stay in a CPU's cache.

Each layer computes only what the next one asks for, and nothing twice. Whole layers of a large
tile would also need fresh memory, which the system is slow to clear.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_BAND_CELLS = 20_000  # of the output; fewer would spend more time in Python
_ROWS_TOGETHER = 16  # one of Winograd's patches at the coarsest level

Map = Callable[[slice, slice], Tensor]
"""Gives the (rows, columns, channels) of a layer, in its own cells from the tile's corner."""


class Remembered:
    """A map that is read from the top down, first by its widest reader.

    A reader may go back `overlap` rows. With `shared`, a second may also read the last band.
    """

    def __init__(self, source: Map, overlap: int, shared: bool = False) -> None:
        self._source, self._overlap, self._shared = source, overlap, shared
        self._held: Tensor | None = None
        self._columns, self._end = slice(0), 0

    def __call__(self, rows: slice, columns: slice) -> Tensor:
        if (held := self._held) is None:
            held, self._columns = self._source(rows, columns), columns
        elif rows.stop > self._end:
            more = self._source(slice(self._end, rows.stop), self._columns)
            held = torch.cat([held[-self._overlap :], more])
        self._end = max(self._end, rows.stop)
        self._held = held if self._shared else held[-self._overlap :].clone()
        top, left = self._end - len(held), self._columns.start
        return held[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]


def convolved(source: Map, conv: nn.Conv2d, unpadded: Callable[[Tensor], Tensor]) -> Map:
    """Return what `conv` makes of a map. `unpadded` does its sums."""
    kernel, stride, padding = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
    read = Remembered(source, kernel - stride) if kernel > stride else source

    def seen(cells: slice) -> slice:
        return slice(cells.start * stride - padding, (cells.stop - 1) * stride - padding + kernel)

    return lambda rows, columns: unpadded(read(seen(rows), seen(columns)))


def joined(coarse: Map, fine: Map) -> Map:
    """Add each coarse cell to the four beneath it. Readers must keep to whole coarse cells."""

    def compute(rows: slice, columns: slice) -> Tensor:
        above = coarse(*(slice(cells.start // 2, cells.stop // 2) for cells in (rows, columns)))
        below = fine(rows, columns).unflatten(0, (-1, 2))
        return (below + torch.stack([above, above], dim=2).flatten(1, 2)[:, None]).flatten(0, 1)

    return compute


def fill(target: Tensor, source: Map, inset: int) -> None:
    """Fill (rows, columns, channels) with a map's cells, from `inset` cells inside the tile."""
    columns, top = slice(inset, inset + target.shape[1]), inset
    rows = _ROWS_TOGETHER * max(round(_BAND_CELLS / _ROWS_TOGETHER / target.shape[1]), 1)
    # The odd rows go first, so that every band ends at a whole cell of the coarsest level.
    first = (len(target) - 1) % rows + 1
    for band in target.tensor_split(list(range(first, len(target), rows))):
        band.copy_(source(slice(top, top + len(band)), columns))
        top += len(band)
