"""Give existing detections new classes or measurements, keeping all else about them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import CellIndex, Cells
from qpcells.core.ids import find_ids
from qpcells.projects.edit import Edit
from qpcells.projects.qpdata.columns import cells_of_objects, cells_of_records
from qpcells.projects.qpdata.objects import PathObject


@dataclass(frozen=True)
class Update:
    """New values for some cells, worked out from an earlier reading of the image."""

    cells: CellIndex
    """The cells as they should become, classes included if `reclassify` is set."""
    measurements: Mapping[str, NDArray[np.float32]]
    """NaN leaves a measurement as it is."""
    reclassify: bool = False
    step: tuple[str, Mapping[str, Any]] | None = None
    """The command that gives the classes, and what it used."""

    def rows_for(self, now: CellIndex) -> NDArray[np.intp]:
        """Find each cell of the image among ours; -1 if it is not there or has moved."""
        rows = find_ids(_identity(now), _identity(self.cells))
        return (
            np.where((self.cells.xy_px[rows] == now.xy_px).all(axis=1), rows, -1)
            if len(self.cells)
            else rows
        )


def _identity(index: CellIndex) -> NDArray[np.uint64]:
    """Use the ID; a cell from before QuPath 0.4 has only its place."""
    place = np.ascontiguousarray(index.xy_px).view(np.uint64) ^ index.planes.astype(np.uint64)
    return np.where(index.ids.any(axis=1, keepdims=True), index.ids, place)


def apply_update(edit: Edit, update: Update, rows: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Replace each cell whose row is not -1 with an updated copy. Return which were replaced.

    Detections that hold others, or are held by one, stay as they are.
    """
    data, parents = edit.data, edit.data.parents()
    nested = {
        child
        for item, _ in data.detections
        if isinstance(item, PathObject)
        for child in item.children
    }

    def replace_object(view: PathObject, at: int) -> None:
        row = rows[at]
        values = {
            name: float(v[row]) for name, v in update.measurements.items() if not np.isnan(v[row])
        }
        name = (
            update.cells.class_names[update.cells.class_index[row]] if update.reclassify else None
        )
        node = edit.builder.updated(view, name, values)
        edit.add_node(node, int(parents[at]), cells_of_objects([PathObject(node)]).index)
        edit.removed_cells[at] = True

    for item, span in data.spans():
        if isinstance(item, PathObject):
            if rows[span.start] >= 0 and not item.children and item.node not in nested:
                replace_object(item, span.start)
        elif item not in nested:
            first = span.start
            for cells in cells_of_records([item]):
                at = np.arange(first, first := first + len(cells))
                # Columns hold no names, colours or odd outlines, so such cells go one by one.
                special = cells.index.marked | ~cells.index.ids.any(axis=1)
                special[[*cells.outlines.irregular, *cells.nuclei.irregular]] = True
                for place in at[special & (rows[at] >= 0)]:
                    replace_object(PathObject(item.unpack(place - span.start)[0]), place)
                plain = ~special & (rows[at] >= 0)
                edit.add_cells(
                    _updated(cells.take(plain), update, rows[at[plain]]), parents[at[plain]]
                )
                edit.removed_cells[at[plain]] = True
    return edit.removed_cells


def _updated(cells: Cells, update: Update, rows: NDArray[np.intp]) -> Cells:
    index, measurements = cells.index, dict(cells.measurements)
    if update.reclassify:
        index = replace(
            index, class_index=update.cells.class_index[rows], class_names=update.cells.class_names
        )
    for name, values in update.measurements.items():
        if not (absent := np.isnan(values[rows])).all():
            measurements[name] = np.where(absent, cells.measurement(name), values[rows])
    return replace(cells, index=index, measurements=measurements)
