"""What a person labelled in one image of a project, and where those labels are complete."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from qpcells.core.cells import DETECTION_SCORE, GATE_UNCONFIRMED, TILE, CellIndex, Cells
from qpcells.core.images import PixelSize
from qpcells.core.objects import SAME_NUCLEUS_UM, Annotation
from qpcells.core.outlines import Outlines
from qpcells.core.regions import (
    RANDOM_FIELD,
    Locator,
    Role,
    class_words,
    containers,
    has_class,
    is_reviewed,
    role_of,
)
from qpcells.datasets.labelled import GATED, GATED_UNCONFIRMED, TEST, TRAIN, VALIDATION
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
    count: int | None = None
    """How many cells it holds, if they were counted but not marked."""


@dataclass
class Marks:
    labels: Cells
    """A click has no outline."""
    regions: list[LabelledRegion] = field(default_factory=list)
    lone: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The rows of labels that lie in no region."""
    notes: list[str] = field(default_factory=list)
    origin: str = ""
    """Says so if gating gave the labels."""


def _split(annotation: Annotation) -> str:
    if has_class(annotation, RANDOM_FIELD):
        return TEST
    return VALIDATION if "validation" in class_words(annotation) else TRAIN


def _count(annotation: Annotation) -> int | None:
    """Read a name such as `Count: 12`, or a bare number on the class `Count`."""
    prefix = r"(count\s*[:=]?\s*)" + "?" * ("count" in class_words(annotation))
    found = re.fullmatch(prefix + r"(\d{1,6})", annotation.name.strip(), re.IGNORECASE)
    return int(found[2]) if found else None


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
    cells = data.cells_at(wanted, [DETECTION_SCORE])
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
    claims = [
        a
        for a in _areas(annotations, size)
        if is_reviewed(a)
        or class_words(a) & _FULLY_LABELLED
        or _split(a) == TEST
        or _count(a) is not None
    ]
    cells = now.kinds != TILE
    confirmed = here.in_any(filter(is_reviewed, claims)) | record.corrected(now)
    if with_predictions:
        confirmed |= here.in_any(claims)
    unconfirmed = _gating(data)
    if (gated := ~np.isnan(unconfirmed)).any():
        # Gating covers all that was found, so a region of mostly gated cells is fully labelled.
        regions = [
            a for a in containers(annotations, size).values() if not any(a is c for c in claims)
        ]
        claims += [a for a in regions if 2 * gated[rows := here.inside(a)].sum() > len(rows)]
        tested = [a for a in claims if _split(a) == TEST]
        confirmed |= gated & ~here.in_any(tested)
    labels = _merged(_drawn_labels(annotations, size), detections_at(data, cells & confirmed), size)
    marks = _marks(labels, now.take(cells & ~confirmed), claims, annotations)
    if gated.any():
        marks.origin = GATED_UNCONFIRMED if np.nanmax(unconfirmed) else GATED
    if marks.origin == GATED_UNCONFIRMED:
        marks.notes.append(
            "Its labels rest on unconfirmed thresholds. Check those, and gate again."
        )
    return marks


def _gating(data: DataFile) -> np.ndarray:
    """Return whether each cell's thresholds were unconfirmed, or NaN if it was never gated."""
    parts = [cells.measurement(GATE_UNCONFIRMED) for cells in data.batches()]
    return np.concatenate([np.empty(0, np.float32), *parts])


def settled_cells(data: DataFile, reviewed: list[Annotation], size: PixelSize) -> CellIndex:
    """Return the cells of reviewed regions, with those that a person clicked or drew."""
    if not reviewed:
        return CellIndex.join([])
    inside = Locator(data.index).in_any(reviewed) & (data.index.kinds != TILE)
    return _merged(_drawn_labels(data.annotations, size), detections_at(data, inside), size).index


def drawn_marks(annotations: list[Annotation], size: PixelSize) -> Marks:
    """Take every area as fully labelled, as is the custom in ASAP."""
    return _marks(
        _drawn_labels(annotations, size), CellIndex.join([]), _areas(annotations, size), annotations
    )


def _areas(annotations: list[Annotation], size: PixelSize) -> list[Annotation]:
    return [
        a
        for a in annotations
        if role_of(a, size) is not Role.LABEL and "ignore" not in class_words(a)
    ]


def _kind(annotation: Annotation) -> str:
    words = {word.removesuffix("s") for word in class_words(annotation)}
    return (
        "clusters"
        if "cluster" in words
        else "artifact"
        if words & {"artifact", "artefact"}
        else "regular"
    )


def _marks(
    labels: Cells, guessed: CellIndex, claims: list[Annotation], annotations: list[Annotation]
) -> Marks:
    """Settle which of the `claims` to be fully labelled hold, and where they overlap."""
    marks, labelled, predicted = Marks(labels), Locator(labels.index), Locator(guessed)
    ignored = [a for a in annotations if "ignore" in class_words(a) and a.shape.area]
    taken = list(ignored)
    for annotation in sorted(claims, key=lambda a: (_PRIORITY[_split(a)], a.shape.area)):
        inside, guesses = labelled.inside(annotation), len(predicted.inside(annotation))
        area, reviewed = annotation.shape, is_reviewed(annotation)
        count = None if reviewed else _count(annotation)
        count = None if count and count == len(inside) else count  # all are marked as well
        if _split(annotation) == TEST and not reviewed and count is None:
            taken.append(annotation)  # a random field teaches nothing, reviewed or not
            continue
        if count is None and len(inside) < guesses / 2:
            marks.notes.append(
                f"{annotation.label} is not taken as fully labelled: it has {len(inside):,} labels "
                f"and {guesses:,} unreviewed predictions. If you have checked them all, mark it as "
                "reviewed."
            )
            continue
        if (
            count is None
            and not len(inside)
            and "region" in class_words(annotation)
            and not reviewed
        ):
            marks.notes.append(f"{annotation.label} is left out, since it has no labels.")
            continue
        for other in taken:
            if other.plane == annotation.plane and other.shape.intersects(area):
                area = area.difference(other.shape)
        if count and area.area < 0.999 * annotation.shape.area:
            marks.notes.append(
                f"{annotation.label} is left out: another region takes a part of it, so its "
                "count does not hold."
            )
            continue
        taken.append(annotation)
        if area.area:
            marks.regions.append(
                LabelledRegion(
                    annotation, area, _split(annotation), _kind(annotation), reviewed, count
                )
            )
    held_back = ignored + [a for a in claims if _split(a) != TRAIN]
    placed = labelled.in_any(
        replace(r.annotation, shape=r.area) for r in marks.regions if r.count is None
    )
    named = np.array([bool(name) for name in labels.index.class_names], bool)
    marks.lone = np.flatnonzero(
        named[labels.index.class_index] & ~placed & ~labelled.in_any(held_back)
    )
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
