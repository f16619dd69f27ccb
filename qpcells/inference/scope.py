"""Decide which parts of an image a run analyses."""

from collections.abc import Sequence
from dataclasses import dataclass

import shapely
from shapely.geometry.base import BaseGeometry

from qpcells.core.cells import TILE, CellIndex
from qpcells.core.images import PixelSize
from qpcells.core.objects import Annotation, Plane
from qpcells.core.regions import TISSUE_CLASS, Locator, Role, has_class, is_reviewed, role_of
from qpcells.core.shapes import union_of
from qpcells.projects.record import Record, compare

# A person adds a few cells to ours; another tool adds about as many as we found.
ADDED_BY_HAND, _ADDED_SHARE = 20, 0.25


@dataclass(frozen=True)
class Selection:
    """The user's choice of regions. With none given, all count."""

    classes: Sequence[str] = ()
    ids: Sequence[str] = ()
    whole_image: bool = False

    @property
    def restricted(self) -> bool:
        return bool(self.classes or self.ids)

    def chooses(self, annotation: Annotation, role: Role) -> bool:
        if not self.restricted:
            return role is Role.REGION
        named = str(annotation.id) in self.ids or any(
            has_class(annotation, c) for c in self.classes
        )
        return named and role is not Role.LABEL and not has_class(annotation, "Ignore*")

    def needs_tissue(self, annotations: Sequence[Annotation], pixel_size: PixelSize) -> bool:
        if self.restricted:
            return False
        if self.whole_image:
            return not any(has_class(annotation, TISSUE_CLASS) for annotation in annotations)
        roles = {role_of(annotation, pixel_size) for annotation in annotations}
        return not roles & {Role.REGION, Role.MISSING_CORE}


@dataclass(frozen=True)
class Scope:
    chosen: list[Annotation]
    excluded: list[Annotation]
    reviewed: list[Annotation]
    skipped: list[tuple[Annotation, int]]
    """Regions that hold another tool's detections, and how many."""

    @classmethod
    def of(
        cls,
        annotations: Sequence[Annotation],
        cells: CellIndex,
        record: Record,
        selection: Selection,
        pixel_size: PixelSize,
    ) -> Scope:
        foreign = Locator(cells.take(~compare(record.cells, cells).ours & (cells.kinds != TILE)))
        recorded = Locator(record.cells) if len(foreign) else foreign
        scope = cls([], [], [a for a in annotations if is_reviewed(a)], [])
        for annotation in annotations:
            role = role_of(annotation, pixel_size)
            if selection.chooses(annotation, role):
                theirs, ours = len(foreign.inside(annotation)), len(recorded.inside(annotation))
                if theirs > (max(ADDED_BY_HAND, _ADDED_SHARE * ours) if ours else 0):
                    scope.skipped.append((annotation, theirs))
                else:
                    scope.chosen.append(annotation)
            elif role is Role.EXCLUDED:
                scope.excluded.append(annotation)
        return scope

    def areas(self, width_px: int, height_px: int) -> dict[Plane, BaseGeometry]:
        """Return the ground to analyse in each plane: inside the image, and not excluded."""
        areas = {}
        for plane in sorted({annotation.plane for annotation in self.chosen}):
            wanted, unwanted = (
                union_of([a.shape for a in group if a.plane == plane])
                for group in (self.chosen, self.excluded)
            )
            image = shapely.box(0, 0, width_px, height_px)
            area = wanted if image.covers(wanted) else wanted.intersection(image)
            if (area := area if unwanted.is_empty else area.difference(unwanted)).area:
                areas[plane] = area
        return areas
