"""Choose the regions of a reader study from a project, and draw them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import shapely

from qpcells.analysis.fields import Candidates
from qpcells.core.cells import CellIndex
from qpcells.core.errors import QpcellsError
from qpcells.core.images import Description, ImageEntry, PixelSize
from qpcells.core.objects import Annotation
from qpcells.core.pixels import Rgb
from qpcells.core.raster import paint_shapes
from qpcells.core.regions import Locator, Role, role_of
from qpcells.datasets.marks import find_marks
from qpcells.inference.choosing import choose_pixel_size
from qpcells.inference.scope import Scope
from qpcells.inference.scoring import ImageScores, ScoreSettings
from qpcells.projects.project import Project
from qpcells.projects.record import current_record
from qpcells.reports.maps import draw_ring
from qpcells.slides.slide import Slide
from qpcells.workflows.checked import predictions
from qpcells.workflows.common import log

_LARGEST_PX, _FINEST_UM, _COARSEST_UM, _CONTEXT_UM = 8000, 0.25, 0.7, 25


@dataclass(frozen=True)
class Drawn:
    image: ImageEntry
    annotation: Annotation
    kind: str
    area_mm2: float
    reference: int | None
    model: int | None


def _counter(cells: CellIndex, counted: Callable[[str], bool]) -> Callable[[Annotation], int]:
    locator = Locator(
        cells.take(np.array([*map(counted, cells.class_names)], bool)[cells.class_index])
    )
    return lambda annotation: len(locator.inside(annotation))


def study_regions(
    project: Project,
    image: ImageEntry,
    seen: Description,
    given: PixelSize | None,
    counted: Callable[[str], bool],
    side_um: float,
    most: int,
    rng: np.random.Generator,
) -> tuple[list[Drawn], list[tuple[float, Drawn]]]:
    """Return the fully labelled regions, and random squares, each with its place in a lottery."""
    size = choose_pixel_size(image, seen, given)[0]
    with project.read(image) as data:
        record = current_record(project, image, data.index)
        marks, annotations = find_marks(data, record, size), data.annotations
        scores = ImageScores(
            annotations, data.index, record, replace(seen, pixel_size=size), ScoreSettings(), None
        )
        found = predictions(record, annotations)
    by_model = _counter(found if len(found) else scores.cells, counted)
    # In a region of clicks, one with no class is a cell of the kind that was looked for.
    by_labels = _counter(
        marks.labels.index, lambda name: counted(name) or not (name or marks.origin)
    )

    def drawn(annotation: Annotation, kind: str, reference: int | None) -> Drawn:
        area = annotation.shape.area * math.prod(size) / 1e6
        analysed = scores.area_mm2(annotation) > 0.99 * area
        return Drawn(
            image, annotation, kind, area, reference, by_model(annotation) if analysed else None
        )

    def labelled() -> Iterator[Drawn]:
        for region in () if marks.origin else marks.regions:
            annotation = replace(region.annotation, shape=region.area)
            if _longest_um(annotation, size) > _LARGEST_PX * _COARSEST_UM:
                log.warning(
                    "%s: %s is too large to show, and is left out.",
                    project.label(image),
                    annotation.label,
                )
            else:
                yield drawn(
                    annotation,
                    region.kind,
                    by_labels(annotation) if region.count is None else region.count,
                )

    regions, excluded = (
        [a for a in annotations if role_of(a, size) is role]
        for role in (Role.REGION, Role.EXCLUDED)
    )
    squares = []
    for plane, area in (
        scores.ground or Scope(regions, excluded, [], []).areas(seen.width, seen.height)
    ).items():
        grid = Candidates.of(
            image.id,
            area,
            plane,
            np.round(side_um / np.array(size)),
            CellIndex.join([]),
            np.empty((1, 0)),
        )
        boxes = grid.bounds[grid.shares >= 0.75]
        tickets = rng.random(len(boxes))
        for row in np.argsort(tickets)[:most]:
            shape = shapely.box(*boxes[row]).intersection(area)
            squares.append(
                (float(tickets[row]), drawn(Annotation(shape, plane=plane), "random", None))
            )
    return list(labelled()), squares


def _longest_um(annotation: Annotation, size: PixelSize) -> float:
    return float((np.diff(np.reshape(annotation.shape.bounds, (2, 2)), axis=0) * size).max())


def picture_of(slide: Slide, annotation: Annotation) -> Rgb:
    """Show a region with its outline, and a little of its surroundings faded."""
    size = slide.description.pixel_size
    assert size
    if not slide.description.is_colour:
        raise QpcellsError(
            "It is not 8-bit colour, which is all that readers can be shown. Leave it out with "
            "--image."
        )
    scale = slide.scale(max(size.mean_um, _FINEST_UM, _longest_um(annotation, size) / _LARGEST_PX))
    low, high = np.reshape(annotation.shape.bounds, (2, 2)) / scale.step_px + np.outer(
        [-1, 1], _CONTEXT_UM / (np.array(size) * scale.step_px)
    )
    corner, (width, height) = low.astype(int), (high - low).astype(int).tolist()
    rgb = slide.read(scale, annotation.plane, int(corner[0]), int(corner[1]), width, height).copy()
    shape = shapely.transform(annotation.shape, lambda xy: xy / scale.step_px - corner)
    outside = paint_shapes(np.array([shape], object), height, width) == 0
    rgb[outside] = rgb[outside] // 2 + 110
    for ring in shapely.get_rings(shapely.get_parts(shape)):
        draw_ring(rgb, shapely.get_coordinates(ring), (0, 160, 60), 2)
    return rgb
