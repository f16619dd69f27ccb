"""Turn the nuclei of all tiles into measured cell objects.

This is a second pass, since a cell's outline depends on nuclei in the tiles around its own.
"""

import os
import pickle
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import shapely
from numpy.typing import NDArray

from qpcells.analysis.expansion import expand
from qpcells.core.cells import CELL, Cells
from qpcells.core.outlines import Outlines
from qpcells.inference.measuring import measure_together
from qpcells.inference.scanning import in_order
from qpcells.inference.signals import Signals
from qpcells.models.compact.layout import RAYS
from qpcells.slides.slide import Slide


class Grower:
    def __init__(
        self, slide: Slide, signals: Signals, expansion_um: float, scratch: BinaryIO
    ) -> None:
        assert slide.description.pixel_size
        self._slide, self._signals, self._size = slide, signals, slide.description.pixel_size
        self._expansion_um, self._file, self._lock = expansion_um, scratch, threading.Lock()
        self._offsets: list[int] = []
        self._boxes: list[shapely.Polygon | None] = []

    def add(self, nuclei: Cells) -> None:
        """Take one tile's nuclei."""
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(nuclei, self._file, pickle.HIGHEST_PROTOCOL)
        boxes = self._reached(nuclei)
        self._boxes.append(
            shapely.box(*boxes[:, :2].min(0), *boxes[:, 2:].max(0)) if len(nuclei) else None
        )

    def _reached(self, nuclei: Cells) -> NDArray[np.float64]:
        """Return the box that each nucleus may grow to fill."""
        reach = self._expansion_um / min(self._size) + 1
        return nuclei.outlines.bounds() + reach * np.array([-1, -1, 1, 1])

    def cells(self, workers: int) -> Iterator[Cells]:
        """Yield each tile's cells, in the order in which they were added."""
        tree = shapely.STRtree(np.array(self._boxes, object))
        return in_order(lambda number: self._grown(number, tree), range(len(self._boxes)), workers)

    def _load(self, number: int) -> Cells:
        with self._lock:
            self._file.seek(self._offsets[number])
            return pickle.load(self._file)  # noqa: S301 - our own file, which has no name

    def _grown(self, number: int, tree: shapely.STRtree) -> Cells:
        own, box, seen = self._load(number), self._boxes[number], self._slide.description
        if box is None:
            return own
        low, high = np.reshape(box.bounds, (2, 2))
        rings = [own.outlines.vertices.reshape(-1, RAYS, 2)]
        for other in (self._load(n) for n in tree.query(box) if n != number):
            if (other.index.planes[0] == own.index.planes[0]).all():
                boxes = self._reached(other)
                near = ((boxes[:, 2:] > low) & (boxes[:, :2] < high)).all(axis=1)
                rings.append(other.outlines.vertices.reshape(-1, RAYS, 2)[near])
        grown = expand(
            np.concatenate(rings), self._expansion_um, self._size, (seen.width, seen.height)
        )
        outlines, nuclei = (Outlines.of_rings(part[: len(own)]) for part in grown)
        index = replace(
            own.index, xy_px=outlines.centroids(), kinds=np.full(len(own), CELL, np.uint8)
        )
        cells = Cells(index, outlines, nuclei)
        scores = {n: v for n, v in own.measurements.items() if not np.isnan(v).all()}
        measured = measure_together(cells, self._slide, self._signals)
        return replace(cells, measurements={**measured, **scores})
