"""What a person labelled in one image of a project, and where those labels are complete."""

from dataclasses import dataclass, field, replace

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from qpcells.core.cells import TILE, CellIndex, Cells
from qpcells.core.images import PixelSize
from qpcells.core.objects import Annotation
from qpcells.core.outlines import Outlines
from qpcells.core.regions import (
    RANDOM_FIELD,
    SAME_NUCLEUS_UM,
    Locator,
    Role,
    class_words,
    has_class,
    is_reviewed,
    role_of,
)
from qpcells.datasets.labelled import TEST, TRAIN, VALIDATION
from qpcells.evaluation.matching import match_points
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.record import Record

_FULLY_LABELLED = {"training", "validation", "region", "clusters", "artifact", "artefact"}
_PRIORITY = {TEST: 0, VALIDATION: 1, TRAIN: 2}


@dataclass(frozen=True)
class LabelledRegion:
    annotation: Annotation
    area: BaseGeometry
    """The part in which every cell is labelled, and which no other region claims."""
    split: str
    kind: str
    reviewed: bool


@dataclass
class Marks:
    labels: Cells
    """A click has no outline."""
    regions: list[LabelledRegion] = field(default_factory=list)
    lone: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The rows of labels that lie in no region."""
    notes: list[str] = field(default_factory=list)


def _split(annotation: Annotation) -> str:
    if has_class(annotation, RANDOM_FIELD):
        return TEST
    return VALIDATION if "validation" in class_words(annotation) else TRAIN


def _drawn_labels(annotations: list[Annotation], size: PixelSize) -> Cells:
    rows = []
    for annotation in annotations:
        # A starred class is never a cell type.
        if role_of(annotation, size) is Role.LABEL and not annotation.class_name.endswith("*"):
            parts = shapely.get_parts(annotation.shape)
            rows += [(annotation, p) for p in parts if p.area or (p.geom_type == "Point" and p)]
    names = tuple(dict.fromkeys(annotation.class_name for annotation, _ in rows))
    xy = shapely.get_coordinates(shapely.centroid(np.array([part for _, part in rows], object)))
    index = CellIndex.new(
        xy, np.array([names.index(a.class_name) for a, _ in rows], int), names, Annotation.plane
    )
    index = replace(index, planes=np.array([a.plane for a, _ in rows], np.int32).reshape(-1, 2))
    return Cells(
        index,
        Outlines.of_shapes([part if part.area else None for _, part in rows]),
        Outlines.none(len(rows)),
    )


def detections_at(data: DataFile, wanted: np.ndarray) -> Cells:
    """Return the chosen detections, each with its nucleus as its outline and its centre."""
    parts, first = [], 0
    for cells in data.batches() if wanted.any() else ():
        parts.append(cells.take(wanted[first : first + len(cells)]))
        first += len(cells)
    cells = Cells.join(parts)
    shapes = np.where(
        shapely.is_missing(nuclei := cells.nuclei.shapes()), cells.outlines.shapes(), nuclei
    )
    index = replace(
        cells.index,
        xy_px=np.where(np.isnan(centres := cells.nuclei.centroids()), cells.index.xy_px, centres),
    )
    outlines = Outlines.of_shapes(np.where(shapely.area(shapes) > 0, shapes, np.array(None)))
    return Cells(index, outlines, Outlines.none(len(cells)), cells.measurements)


def find_marks(
    data: DataFile, record: Record, size: PixelSize, with_predictions: bool = False
) -> Marks:
    annotations, now, here = data.annotations, data.index, Locator(data.index)
    roles = [role_of(annotation, size) for annotation in annotations]
    areas = [a for a, role in zip(annotations, roles, strict=True) if role is not Role.LABEL]
    ignored = [a for a in areas if "ignore" in class_words(a)]
    claims = [
        a
        for a in areas
        if "ignore" not in class_words(a)
        and (is_reviewed(a) or class_words(a) & _FULLY_LABELLED or _split(a) == TEST)
    ]
    claims.sort(key=lambda a: (_PRIORITY[_split(a)], a.shape.area))

    cells = now.kinds != TILE
    confirmed = here.in_any(filter(is_reviewed, claims)) | record.corrected(now)
    if with_predictions:
        confirmed |= here.in_any(claims)
    marks = Marks(
        _merged(_drawn_labels(annotations, size), detections_at(data, cells & confirmed), size)
    )
    labelled, predicted = Locator(marks.labels.index), Locator(now.take(cells & ~confirmed))

    taken = list(ignored)
    for annotation in claims:
        inside, guesses = labelled.inside(annotation), len(predicted.inside(annotation))
        words, area = class_words(annotation), annotation.shape
        if _split(annotation) == TEST and not is_reviewed(annotation):
            taken.append(annotation)  # a random field teaches nothing, reviewed or not
            continue
        if len(inside) < guesses / 2:
            marks.notes.append(
                f"{annotation.label} is not taken as fully labelled: it has {len(inside):,} "
                "labels and "
                f"{guesses:,} unreviewed predictions. If you have checked them all, mark it as "
                "reviewed."
            )
            continue
        if not len(inside) and "region" in words and not is_reviewed(annotation):
            marks.notes.append(f"{annotation.label} is left out, since it has no labels.")
            continue
        for other in taken:
            if other.plane == annotation.plane and other.shape.intersects(area):
                area = area.difference(other.shape)
        taken.append(annotation)
        kind = (
            "clusters"
            if "clusters" in words
            else "artifact"
            if words & {"artifact", "artefact"}
            else "regular"
        )
        if area.area:
            marks.regions.append(
                LabelledRegion(annotation, area, _split(annotation), kind, is_reviewed(annotation))
            )
    held_back = ignored + [a for a in claims if _split(a) != TRAIN]
    placed = labelled.in_any(
        replace(region.annotation, shape=region.area) for region in marks.regions
    )
    named = np.array([bool(name) for name in marks.labels.index.class_names], bool)[
        marks.labels.index.class_index
    ]
    marks.lone = np.flatnonzero(named & ~placed & ~labelled.in_any(held_back))
    return marks


def _merged(drawn: Cells, detections: Cells, size: PixelSize) -> Cells:
    """A label drawn on a detection replaces it. A click keeps the detection's outline."""

    def places(index: CellIndex) -> np.ndarray:
        return np.column_stack([index.xy_px * size, index.planes * 1e3])

    match = match_points(places(drawn.index), places(detections.index), SAME_NUCLEUS_UM)
    shapes, xy = drawn.outlines.shapes(), drawn.index.xy_px.copy()
    names = [drawn.index.class_names[row] for row in drawn.index.class_index]
    under = detections.take(match.prediction_index)
    for at, (row, shape) in enumerate(zip(match.label_index, under.outlines.shapes(), strict=True)):
        names[row] = names[row] or under.index.class_names[under.index.class_index[at]]
        if shapes[row] is None:
            shapes[row], xy[row] = shape, under.index.xy_px[at]
    class_names, class_index = np.unique(np.array(names, str), return_inverse=True)
    index = replace(
        drawn.index,
        xy_px=xy,
        class_names=tuple(class_names.tolist()),
        class_index=class_index.astype(np.int32),
    )
    rest = detections.take(np.delete(np.arange(len(detections)), match.prediction_index))
    return Cells.join(
        [Cells(index, Outlines.of_shapes(shapes), drawn.nuclei), replace(rest, measurements={})]
    )
