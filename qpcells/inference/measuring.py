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

from qpcells.analysis.measurements import measure_shapes
from qpcells.core.cells import CELL, TILE, Cells
from qpcells.inference.signals import STAIN_SAMPLE_UM, Signals, compartment_means, mean_columns
from qpcells.inference.tiling import tiles_around
from qpcells.slides.slide import Slide

Columns = dict[str, NDArray[np.float32]]


def measure_cells(
    batches: Iterable[Cells],
    count: int,
    slide: Slide,
    signals: Signals | None,
    workers: int,
    scratch: BinaryIO,
) -> Columns:
    """Return a column for each measurement, with NaN where it does not apply.

    Cells are first sorted into tiles on disk, since their order says nothing about their place.
    """
    scale, lock = slide.scale(STAIN_SAMPLE_UM), Lock()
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
        for name, values in measure_together(cells, slide, signals).items():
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


def measure_together(cells: Cells, slide: Slide, signals: Signals | None) -> Columns:
    """Measure cells that lie near each other."""
    size, is_cell = slide.description.pixel_size, cells.index.kinds == CELL
    assert size
    whole, columns = measure_shapes(cells.outlines, size), {}
    if not is_cell.all():
        columns = {name: np.where(is_cell, np.nan, values) for name, values in whole.items()}
    if is_cell.any():
        nucleus = measure_shapes(cells.nuclei, size)
        columns |= {f"Nucleus: {name}": values for name, values in nucleus.items()}
        columns |= {
            f"Cell: {name}": np.where(is_cell, values, np.nan) for name, values in whole.items()
        }
        columns["Nucleus/Cell area ratio"] = nucleus["Area µm^2"] / whole["Area µm^2"]
    if signals:
        columns |= mean_columns(compartment_means(cells, slide, signals), is_cell)
    return columns
