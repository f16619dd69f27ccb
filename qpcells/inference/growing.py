"""Turn the nuclei of all tiles into measured cell objects.

This is a second pass, since a cell's outline depends on nuclei in the tiles around its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import shapely
from numpy.typing import NDArray

from qpcells.analysis.expansion import expand
from qpcells.core.cells import CELL, Cells
from qpcells.core.objects import Plane
from qpcells.core.outlines import Outlines
from qpcells.inference.measuring import measure_together
from qpcells.inference.signals import Signals
from qpcells.models.compact.layout import RAYS
from qpcells.slides.slide import Slide

Rings = NDArray[np.float32]


class Neighbours:
    """Finds the nuclei of other tiles that a tile's own could grow into."""

    def __init__(
        self, planes: Sequence[Plane], outlines: Callable[[int], Outlines], reach_px: float
    ) -> None:
        @lru_cache(16)
        def load(number: int) -> tuple[Rings, NDArray[np.float64]]:
            """Return each nucleus, and the box that it may grow to fill."""
            own = outlines(number)
            return own.vertices.reshape(-1, RAYS, 2), own.bounds() + reach_px * np.array(
                [-1, -1, 1, 1]
            )

        self._planes, self._load = planes, load
        self._boxes = [
            shapely.box(*boxes[:, :2].min(0), *boxes[:, 2:].max(0)) if len(boxes) else None
            for _, boxes in map(load, range(len(planes)))
        ]
        self._tree = shapely.STRtree(np.array(self._boxes, object))

    def around(self, number: int) -> Rings:
        near = [np.empty((0, RAYS, 2), np.float32)]
        if (box := self._boxes[number]) is not None:
            low, high = np.reshape(box.bounds, (2, 2))
            for other in self._tree.query(box).tolist():
                if other != number and self._planes[other] == self._planes[number]:
                    rings, boxes = self._load(other)
                    near.append(rings[((boxes[:, 2:] > low) & (boxes[:, :2] < high)).all(axis=1)])
        return np.concatenate(near)


def grow(own: Cells, around: Rings, slide: Slide, signals: Signals, expansion_um: float) -> Cells:
    if not len(own):
        return own
    seen = slide.description
    assert seen.pixel_size
    rings = np.concatenate([own.outlines.vertices.reshape(-1, RAYS, 2), around])
    grown = expand(rings, expansion_um, seen.pixel_size, (seen.width, seen.height))
    outlines, nuclei = (Outlines.of_rings(part[: len(own)]) for part in grown)
    index = replace(own.index, xy_px=outlines.centroids(), kinds=np.full(len(own), CELL, np.uint8))
    cells = Cells(index, outlines, nuclei)
    scores = {n: v for n, v in own.measurements.items() if not np.isnan(v).all()}
    return replace(cells, measurements={**measure_together(cells, slide, signals), **scores})
