"""Find and measure the cells of many tiles at once."""

import os
import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from qpcells.analysis.measurements import measure_shapes, measure_stains
from qpcells.core.cells import CONFIDENCE, DETECTION_SCORE, CellIndex, Cells
from qpcells.core.outlines import Outlines
from qpcells.core.stains import Stains
from qpcells.inference.tiling import Tile
from qpcells.models.compact.layout import MARGIN_PX
from qpcells.slides.slide import Scale, Slide

if TYPE_CHECKING:
    from qpcells.inference.detector import Detector


def usable_cores() -> int:
    """Count the cores that this process may use, which on a cluster is fewer than the node has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Scanner:
    slide: Slide
    scale: Scale
    stains: Stains
    detector: "Detector"
    class_names: tuple[str, ...]

    def scan(self, tiles: Sequence[Tile], workers: int) -> Iterator[tuple[Tile, Cells]]:
        """Yield each tile's cells in order, keeping only a few tiles ahead."""
        with self.detector.running(), ThreadPoolExecutor(workers) as pool:
            ahead: deque[tuple[Tile, Future[Cells]]] = deque()
            try:
                for tile in tiles:
                    ahead.append((tile, pool.submit(self.cells_in, tile)))
                    if len(ahead) > 4 * workers:
                        done, future = ahead.popleft()
                        yield done, future.result()
                for done, future in ahead:
                    yield done, future.result()
            finally:
                pool.shutdown(cancel_futures=True)

    def cells_in(self, tile: Tile) -> Cells:
        corner = np.array([tile.left, tile.top])
        size = tile.width + 2 * MARGIN_PX, tile.height + 2 * MARGIN_PX
        rgb = self.slide.read(
            self.scale, tile.plane, tile.left - MARGIN_PX, tile.top - MARGIN_PX, *size
        )
        nuclei = self.detector.detect(rgb)
        rings = (nuclei.outline_px + (nuclei.cell_px + corner)[:, None]) * self.scale.step_px
        outlines = Outlines.of_rings(rings.round(2))
        classes = nuclei.class_probabilities.argmax(axis=1)
        in_tile = nuclei.outline_px + (nuclei.cell_px + MARGIN_PX)[:, None]
        assert self.slide.description.pixel_size
        return Cells(
            CellIndex.new(outlines.centroids(), classes, self.class_names, tile.plane),
            outlines,
            Outlines.none(len(outlines)),
            {
                **measure_shapes(outlines, self.slide.description.pixel_size),
                **measure_stains(in_tile.reshape(-1, 2), outlines.offsets, rgb, self.stains),
                CONFIDENCE: nuclei.class_probabilities.max(axis=1),
                DETECTION_SCORE: nuclei.score,
            },
        )


class Spool:
    """Holds found cells on disk, so that memory does not fill with outlines."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._indexes: list[CellIndex] = []

    def append(self, cells: Cells) -> None:
        if len(cells):
            pickle.dump(cells, self._file, pickle.HIGHEST_PROTOCOL)
            self._indexes.append(cells.index)

    def index(self) -> CellIndex:
        self._indexes = [CellIndex.join(self._indexes)]
        return self._indexes[0]

    def __iter__(self) -> Iterator[Cells]:
        end = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)
        while self._file.tell() < end:
            yield pickle.load(self._file)  # noqa: S301 - our own file, which has no name
