"""The record of our cells in an image, which tells them from what a person did."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import CellIndex
from qpcells.core.ids import find_ids
from qpcells.core.images import ImageEntry
from qpcells.core.objects import Annotation
from qpcells.core.regions import Locator
from qpcells.projects.arrays import load_arrays, save_arrays
from qpcells.projects.project import Project
from qpcells.projects.runs import Runs

RECORDS_KEPT = 10
_MOVED_PX = 0.05  # well above the rounding of an export and import

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Comparison:
    """The first three have a row for each cell in the image; `rows` maps those to the record."""

    rows: NDArray[np.intp]
    ours: Mask
    changed: Mask
    """Ours, but reclassified, moved, named or locked since."""
    present: Mask
    """For each row of the record, whether the image still has the cell."""

    @property
    def untouched(self) -> Mask:
        return self.ours & ~self.changed


def compare(written: CellIndex, now: CellIndex) -> Comparison:
    """Find what became of the cells that we wrote."""
    rows = find_ids(now.ids, written.ids)
    ours = rows >= 0
    was, found = rows[ours], np.flatnonzero(ours)
    changed = np.zeros(len(now), bool)
    changed[found] = (
        (now.classes_among(written.class_names)[found] != written.class_index[was])
        | (np.abs(now.xy_px[found] - written.xy_px[was]) > _MOVED_PX).any(axis=1)
        | (now.marked[found] & ~written.marked[was])
        | (now.kinds[found] != written.kinds[was])
    )
    present = np.zeros(len(written), bool)
    present[was] = True
    return Comparison(rows, ours, changed, present)


@dataclass(frozen=True)
class Record:
    cells: CellIndex
    """Each cell as it was predicted. One that a person deleted keeps its row."""
    groups: NDArray[np.int32]
    """Cells that were stored under one annotation share a number."""
    withheld: CellIndex
    """The latest predictions inside reviewed regions, which were not written."""
    classified: CellIndex
    """Other tools' cells, with the classes that `classify` gave them."""
    runs: Runs = field(default_factory=Runs)

    @classmethod
    def empty(cls) -> Record:
        return cls(
            CellIndex.join([]), np.empty(0, np.int32), CellIndex.join([]), CellIndex.join([])
        )

    def corrected(self, now: CellIndex) -> Mask:
        """Mark the image's cells that a person changed after we found or classified them."""
        return compare(self.cells, now).changed | compare(self.classified, now).changed

    def deleted(self, present: Mask, regions: Iterable[Annotation]) -> Mask:
        """Mark the cells that a person deleted. Emptying a whole region resets it instead."""
        deleted = ~present & np.isin(self.groups, np.unique(self.groups[present]))
        if deleted.any():
            locator = Locator(self.cells)
            for region in regions:
                if not present[rows := locator.inside(region)].any():
                    deleted[rows] = False
        return deleted

    def save(self, path: Path) -> None:
        save_arrays(path, vars(self) | {"runs": self.runs.packed()})


def record_paths(project: Project, image: ImageEntry) -> list[Path]:
    """Return the image's records, oldest first."""
    return sorted((project.state_folder / "records" / str(image.id)).glob("[0-9]" * 6 + ".npz"))


def next_record_path(project: Project, image: ImageEntry) -> Path:
    number = max((int(path.stem) for path in record_paths(project, image)), default=0) + 1
    return project.state_folder / "records" / str(image.id) / f"{number:06d}.npz"


def current_record(
    project: Project, image: ImageEntry, now: CellIndex, without: str | None = None
) -> Record:
    """Return the record that knows most of the image's cells; of equals, the newest.

    That need not be the last one written: QuPath may have saved older cells over newer ones.
    `without` is the path of a record to pass over.
    """
    best, most = None, -1
    for path in reversed(record_paths(project, image)):
        if without and path == project.folder / without:
            continue
        (ids,) = load_arrays(path, "cells.ids")
        if (known := int(np.sum(find_ids(now.ids, ids) >= 0))) > most:
            best, most = path, known
        if most == len(now):
            break
    if not best:
        return Record.empty()
    later = ("classified", "runs")  # the first records had neither
    cells, groups, withheld, classified, runs = load_arrays(
        best, "cells", "groups", "withheld", *later, optional=later
    )
    return Record(cells, groups, withheld, classified or CellIndex.join([]), Runs.unpacked(runs))
