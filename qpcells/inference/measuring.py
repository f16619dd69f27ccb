"""Measure cells that were found already, whatever their outlines."""

import os
import pickle
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from qpcells.analysis.measurements import measure_shapes, measure_stains
from qpcells.core.cells import CELL, TILE, Cells
from qpcells.core.images import PixelSize
from qpcells.core.objects import Plane
from qpcells.core.outlines import Outlines
from qpcells.core.stains import Stains
from qpcells.inference.tiling import tiles_around
from qpcells.slides.slide import Scale, Slide

SAMPLE_UM = 0.5
_LARGEST_PX = 4096  # no cell spans more; a detection that does gets no stain measurements

Columns = dict[str, NDArray[np.float32]]


def measure_cells(
    batches: Iterable[Cells],
    count: int,
    slide: Slide,
    stains: Stains | None,
    workers: int,
    scratch: BinaryIO,
) -> Columns:
    """Return a column for each measurement, with NaN where it does not apply.

    Cells are first sorted into tiles on disk, since their order says nothing about their place.
    """
    assert slide.description.pixel_size
    size, scale, lock = slide.description.pixel_size, slide.scale(SAMPLE_UM), Lock()
    stored, first = defaultdict(list), 0
    for cells in batches:
        usable = np.flatnonzero((cells.index.kinds != TILE) & np.isfinite(cells.index.xy_px[:, 0]))
        for tile, rows in tiles_around(cells.index.take(usable), scale, trim=False):
            stored[tile].append(scratch.seek(0, os.SEEK_END))
            part = cells.take(usable[rows])
            pickle.dump(
                (first + usable[rows], Cells(part.index, part.outlines, part.nuclei)), scratch
            )
        first += len(cells)
    columns: Columns = defaultdict(lambda: np.full(count, np.nan, np.float32))

    def work(offsets: list[int]) -> None:
        with lock:
            parts = []
            for offset in offsets:
                scratch.seek(offset)
                parts.append(pickle.load(scratch))  # noqa: S301 - our own file, which has no name
        rows, cells = (
            np.concatenate([rows for rows, _ in parts]),
            Cells.join([cells for _, cells in parts]),
        )
        for name, values in _measure(cells, slide, scale, size, stains).items():
            with lock:
                if not np.isnan(values).all():
                    columns[name][rows] = values

    with ThreadPoolExecutor(workers) as pool:
        list(
            pool.map(
                work,
                [stored[tile] for tile in sorted(stored, key=lambda t: (t.plane, t.top, t.left))],
            )
        )
    return dict(columns)


def _measure(
    cells: Cells, slide: Slide, scale: Scale, size: PixelSize, stains: Stains | None
) -> Columns:
    plane, is_cell = Plane(*cells.index.planes[0].tolist()), cells.index.kinds == CELL

    def of(outlines: Outlines) -> Columns:
        columns = measure_shapes(outlines, size)
        rings, owners, signs = outlines.rings()
        if stains and len(rings.vertices):
            vertices, centre = (
                rings.vertices / scale.step_px,
                np.median(cells.index.xy_px, axis=0) / scale.step_px,
            )
            low, high = np.clip(
                [vertices.min(axis=0), vertices.max(axis=0) + 1],
                centre - _LARGEST_PX,
                centre + _LARGEST_PX,
            ).astype(int)
            rgb = slide.read(scale, plane, *low.tolist(), *(high - low).tolist())
            columns |= measure_stains(
                vertices - low, rings.offsets, rgb, stains, (owners, signs, len(outlines))
            )
        return columns

    whole = of(cells.outlines)
    columns = {name: np.where(is_cell, np.nan, values) for name, values in whole.items()}
    if is_cell.any():
        nucleus = of(cells.nuclei)
        columns |= {f"Nucleus: {name}": values for name, values in nucleus.items()}
        columns |= {
            f"Cell: {name}": np.where(is_cell, values, np.nan) for name, values in whole.items()
        }
        columns["Nucleus/Cell area ratio"] = nucleus["Area µm^2"] / whole["Area µm^2"]
    return columns
