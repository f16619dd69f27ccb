"""Find and measure the cells of many tiles at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from qpcells.analysis.measurements import measure_shapes, measure_stains
from qpcells.core.cells import CONFIDENCE, DETECTION_SCORE, CellIndex, Cells
from qpcells.core.compiled import compiled
from qpcells.core.images import PixelSize
from qpcells.core.outlines import Outlines
from qpcells.core.stains import Stains
from qpcells.core.threads import in_order
from qpcells.inference.tiling import Tile
from qpcells.slides.slide import Scale

if TYPE_CHECKING:
    from qpcells.inference.detector import Detector


@compiled
def _placed(rings: NDArray, origins: NDArray, across: float, down: float) -> NDArray[np.float64]:
    """Shift each ring, then scale it. NumPy is slow at this, since the last axis is so short."""
    placed = np.empty(rings.shape)
    for ring in range(len(rings)):
        for corner in range(rings.shape[1]):
            placed[ring, corner, 0] = (rings[ring, corner, 0] + origins[ring, 0]) * across
            placed[ring, corner, 1] = (rings[ring, corner, 1] + origins[ring, 1]) * down
    return placed


@dataclass(frozen=True)
class Scanner:
    read: Callable[..., NDArray]
    """Gives the detector's pixels, from the arguments of `Slide.read`."""
    scale: Scale
    pixel_size: PixelSize
    detector: Detector
    class_names: tuple[str, ...]
    stains: Stains | None
    """With none, nothing is measured yet."""
    original: Callable[..., NDArray] | None = None
    """Gives the pixels to measure, if the detector's are translated."""

    def scan(self, tiles: Sequence[Tile], workers: int) -> Iterator[Cells]:
        with self.detector.running():
            yield from in_order(self.cells_in, tiles, workers)

    def cells_in(self, tile: Tile) -> Cells:
        corner, margin = np.array([tile.left, tile.top]), self.detector.margin_px
        size = tile.width + 2 * margin, tile.height + 2 * margin
        where = self.scale, tile.plane, tile.left - margin, tile.top - margin, *size
        rgb = self.read(*where)
        nuclei = self.detector.detect(rgb, (tile.left, tile.top))
        rings = _placed(nuclei.outline_px, nuclei.cell_px + corner, *self.scale.step_px)
        outlines = Outlines.of_rings(rings.round(2, out=rings))
        classes = nuclei.class_probabilities.argmax(axis=1)
        measurements: dict[str, NDArray[np.floating]] = {}
        if self.stains:
            in_tile = _placed(nuclei.outline_px, nuclei.cell_px + margin, 1.0, 1.0).reshape(-1, 2)
            if self.detector.draws_outlines:
                measurements |= measure_shapes(outlines, self.pixel_size)
            rgb = self.original(*where) if self.original else rgb
            measurements |= measure_stains(in_tile, outlines.offsets, rgb, self.stains)
        measurements[CONFIDENCE] = nuclei.class_probabilities.max(axis=1)
        measurements[DETECTION_SCORE] = nuclei.score
        return Cells(
            CellIndex.new(outlines.centroids(), classes, self.class_names, tile.plane),
            outlines,
            Outlines.none(len(outlines)),
            measurements,
        )
