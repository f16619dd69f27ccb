"""Combine new predictions with what an image already holds, keeping all that a person did."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from shapely.geometry.base import BaseGeometry

from qpcells.core.cells import TILE, CellIndex
from qpcells.core.objects import Annotation, Plane
from qpcells.core.regions import Locator, containers, same_nuclei
from qpcells.inference.blocks import Found
from qpcells.inference.planning import ImagePlan
from qpcells.inference.scope import Scope
from qpcells.projects.edit import Edit
from qpcells.projects.record import Record, compare


@dataclass(frozen=True)
class Merged:
    counts: dict[str, int]
    """The new cells, by class."""
    replaced: int
    kept: int
    """Cells that a person changed, added, deleted or reviewed, which were left so."""
    incomplete: bool
    """Whether regions grew while the run was under way."""


def _as_annotations(areas: Mapping[Plane, BaseGeometry]) -> list[Annotation]:
    return [Annotation(shape, plane=plane) for plane, shape in areas.items()]


def _both(
    first: Mapping[Plane, BaseGeometry], second: Mapping[Plane, BaseGeometry]
) -> dict[Plane, BaseGeometry]:
    return {
        plane: area if area == second[plane] else area.intersection(second[plane])
        for plane, area in first.items()
        if plane in second
    }


def merge(edit: Edit, plan: ImagePlan, stored: Found, record: Record, fresh: bool) -> Merged:
    """Fill in `edit`. Its image was read after the run, so it may differ from the plan's."""
    now, size = edit.data.index, plan.pixel_size
    annotations = list(edit.data.annotations)
    if plan.tissue and plan.selection.needs_tissue(annotations, size):
        annotations.append(plan.tissue)
    scope = Scope.of(annotations, now, record, plan.selection, size)
    if plan.tissue and any(annotation is plan.tissue for annotation in scope.chosen):
        edit.add_annotation(plan.tissue)
    else:
        annotations = edit.data.annotations
    holders = containers(annotations, size)
    wanted = scope.areas(plan.description.width, plan.description.height)
    analysed = _as_annotations(plan.areas)

    def redone(locator: Locator) -> np.ndarray:
        """Mark the ground on which this run has the last word."""
        covered = locator.in_any(analysed) | locator.in_any(scope.excluded)
        return np.asarray(locator.in_any(scope.chosen) & covered & ~locator.in_any(scope.reviewed))

    status, here = compare(record.cells, now), Locator(now)
    # Cells that a shrunken region still holds as children would go on counting under it.
    chosen = {id(annotation) for annotation in scope.chosen}
    stored_under = np.isin(
        edit.data.parents(), [at for at, a in holders.items() if id(a) in chosen]
    )
    stranded = stored_under & ~here.in_any([*holders.values(), *scope.reviewed])
    edit.removed_cells = (redone(here) | stranded) & (status.ours if fresh else status.untouched)
    deleted = record.deleted(status.present, holders.values())
    if fresh:
        deleted &= ~redone(Locator(record.cells))
    staying = ~edit.removed_cells & (now.kinds != TILE)

    found = stored.index
    locator = Locator(found)
    inside = locator.in_any(analysed) & locator.in_any(_as_annotations(wanted))
    frozen = locator.in_any(scope.reviewed)
    settled = CellIndex.join([now.take(staying), record.cells.take(deleted)])
    new = inside & ~frozen & ~same_nuclei(found, settled, size)
    parents, written = locator.innermost(holders), found.take(new)

    rows = np.flatnonzero(new)
    edit.add_stored(
        written,
        parents[new],
        np.split(np.arange(len(rows)), rows.searchsorted(stored.batch_starts())),
        lambda batch: stored.load(rows[batch]),
    )

    remembered = deleted.copy()
    remembered[status.rows[status.ours & ~edit.removed_cells]] = True
    carried = record.cells.take(remembered)
    earlier = record.withheld.take(~Locator(record.withheld).in_any(analysed))
    edit.record = Record(
        cells=CellIndex.join([carried, written]),
        groups=np.concatenate([Locator(carried).innermost(holders), parents[new]]),
        withheld=CellIndex.join([earlier, found.take(inside & frozen)]),
        classified=record.classified,
        runs=record.runs.covering(_both(plan.areas, wanted)).with_step("infer", plan.about()),
    )
    edit.image_type = plan.image_type if edit.data.type_constant == "UNSET" else None
    by_a_person = (
        staying & here.in_any(scope.chosen) & (~status.untouched | here.in_any(scope.reviewed))
    )
    return Merged(
        counts=written.class_counts(),
        replaced=int(edit.removed_cells.sum()),
        kept=int(by_a_person.sum() + (deleted & Locator(record.cells).in_any(scope.chosen)).sum()),
        incomplete=any(
            plane not in plan.areas
            or (area != plan.areas[plane] and area.difference(plan.areas[plane]).area > 1)
            for plane, area in wanted.items()
        ),
    )
