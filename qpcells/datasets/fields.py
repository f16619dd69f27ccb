"""Cut an image's labelled regions into fields of a size that is easy to handle."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from qpcells.core.cells import Cells
from qpcells.core.errors import QpcellsError
from qpcells.core.images import Description, ImageEntry
from qpcells.core.objects import Annotation, Plane
from qpcells.core.pixels import Rgb
from qpcells.core.raster import paint_shapes
from qpcells.core.regions import RANDOM_FIELD, UNCERTAIN_FIELD, Locator, has_class
from qpcells.core.stains import Stains
from qpcells.core.tables import column_name
from qpcells.datasets.labelled import ORIGIN_KEY, REGION_KEY, TRAIN, LabelledImage, Labels
from qpcells.datasets.marks import LabelledRegion, Marks
from qpcells.markers.ihc import marker_of
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.levels import SCALE_TOLERANCE, best_level
from qpcells.slides.slide import Scale, Slide

FINEST_UM = 0.25
_LARGEST_PX, _LONE_GRID_PX = 1024, 256
_LARGEST_COUNTED_UM = 1000  # a count holds only for the whole, so such a region is never cut
_CONTEXT_UM = 24


@dataclass(frozen=True)
class Window:
    """A field's place, in samples of `step_px` from the image's corner."""

    plane: Plane
    step_px: tuple[float, float]
    left: int
    top: int
    width: int
    height: int

    def to_field(self, xy_px: np.ndarray) -> np.ndarray:
        return xy_px / self.step_px - (self.left, self.top)

    def read(self, slide: Slide, pixels: NuclearSignal | None = None) -> Rgb:
        level = best_level(slide.description.levels, min(self.step_px) / SCALE_TOLERANCE)
        box = self.left, self.top, self.width, self.height
        return (pixels or slide).read(Scale(self.step_px, level), self.plane, *box)

    def shapes(self, shapes: np.ndarray) -> np.ndarray:
        return shapely.transform(shapes, self.to_field)


@dataclass(frozen=True)
class ProjectField:
    image: LabelledImage
    window: Window
    region: LabelledRegion | None
    """None for labels that lie in no region."""
    area: BaseGeometry


def cut_fields(
    entry: ImageEntry,
    seen: Description,
    marks: Marks,
    read: Callable[[Window], Rgb],
    stain: str,
    stains: Stains | None = None,
) -> Iterator[ProjectField]:
    assert seen.pixel_size
    sample_um = max(round(FINEST_UM / max(seen.pixel_size)), 1) * max(seen.pixel_size)
    step = (sample_um / seen.pixel_size.width_um, sample_um / seen.pixel_size.height_um)
    extent, context = np.array([seen.width, seen.height]) // step, round(_CONTEXT_UM / sample_um)
    metadata = {column_name(key): value for key, value in entry.metadata.items()}
    if stain in ("", "ihc") and (marker := marker_of(None, entry.metadata, entry.name)):
        metadata.setdefault("marker", marker.name)
    locator, numbers = (
        Locator(marks.labels.index),
        {id(r): n for n, r in enumerate(marks.regions, 1)},
    )

    def field(
        number: int,
        area: BaseGeometry,
        plane: Plane,
        rows: np.ndarray,
        region: LabelledRegion | None,
    ) -> ProjectField:
        low, high = np.reshape(area.bounds, (2, 2)) / step
        (left, top), (right, bottom) = (
            np.clip([np.floor(low) - context, np.ceil(high) + context], 0, extent)
            .astype(int)
            .tolist()
        )
        window = Window(plane, step, left, top, right - left, bottom - top)
        own = {
            "image": entry.name,
            "origin_x_px": f"{left * step[0]:g}",
            "origin_y_px": f"{top * step[1]:g}",
            "z": str(plane.z),
            "t": str(plane.t),
            "stain": stain,
            "kind": region.kind if region else "lone labels",
            "purpose": _purpose(region),
            REGION_KEY: f"image{entry.id}-region{numbers[id(region)]}" if region else "",
            **({ORIGIN_KEY: marks.origin} if marks.origin else {}),
        }
        image = LabelledImage(
            id=f"image{entry.id}-{number:04d}",
            patient=metadata.get("patient") or entry.name,
            pixel_size_um=round(sample_um, 6),
            rgb=partial(read, window),
            labels=partial(
                _labels,
                marks.labels.take(rows),
                window,
                area if region else shapely.Polygon(),
                region.count if region else None,
            ),
            split=region.split if region else TRAIN,
            metadata=own
            | {f"{key} (image)" if key in own else key: value for key, value in metadata.items()},
            stains=stains,
        )
        return ProjectField(image, window, region, area)

    pieces = []
    bounds = shapely.box(0, 0, *extent * step)
    for region in marks.regions:
        if region.count is not None:
            sides_um = np.diff(np.reshape(region.area.bounds, (2, 2)), axis=0) * seen.pixel_size
            if sides_um.max() > _LARGEST_COUNTED_UM:
                raise QpcellsError(
                    f"The counted region {region.annotation.label} is over "
                    f"{_LARGEST_COUNTED_UM:,} µm across. Count smaller ones."
                )
            if (area := region.area.intersection(bounds)).area:
                pieces.append((area, region.annotation.plane, np.empty(0, int), region))
            continue
        taken = np.zeros(len(marks.labels), bool)
        for area in _pieces(region.area.intersection(bounds), _LARGEST_PX * step[0]):
            rows = locator.inside(replace(region.annotation, shape=area))
            pieces.append((area, region.annotation.plane, rows[~taken[rows]], region))
            taken[rows] = True
    lone = marks.lone[shapely.contains_xy(bounds, *marks.labels.index.xy_px[marks.lone].T)]
    index = marks.labels.index.take(lone)
    squares = np.column_stack([index.planes, index.xy_px // (_LONE_GRID_PX * step[0])])
    for square in np.unique(squares, axis=0):
        rows = lone[(squares == square).all(axis=1)]
        points = shapely.multipoints(marks.labels.index.xy_px[rows])
        pieces.append((points, Plane(int(square[0]), int(square[1])), rows, None))  # type: ignore[arg-type]
    for number, piece in enumerate(pieces, 1):
        yield field(number, *piece)


def _purpose(region: LabelledRegion | None) -> str:
    annotation = region.annotation if region else Annotation(None)
    named = (("random", RANDOM_FIELD), ("uncertain", UNCERTAIN_FIELD))
    return next((purpose for purpose, name in named if has_class(annotation, name)), "drawn")


def _pieces(area: BaseGeometry, largest_px: float) -> Iterator[BaseGeometry]:
    if not area.area:
        return
    left, top, right, bottom = area.bounds
    xs, ys = (
        np.linspace(a, b, math.ceil((b - a) / largest_px) + 1)
        for a, b in ((left, right), (top, bottom))
    )
    for row in range(len(ys) - 1):
        for column in range(len(xs) - 1):
            piece = area.intersection(shapely.box(xs[column], ys[row], xs[column + 1], ys[row + 1]))
            if piece.area >= 1:
                yield piece


def _labels(cells: Cells, window: Window, known: BaseGeometry, count: int | None) -> Labels:
    shapes, size = window.shapes(cells.outlines.shapes()), (window.height, window.width)
    mask = paint_shapes(window.shapes(np.array([known], object)), *size) > 0
    return Labels(
        xy_px=window.to_field(cells.index.xy_px),
        names=[cells.index.class_names[row] for row in cells.index.class_index],
        instances=None if shapely.is_missing(shapes).all() else paint_shapes(shapes, *size),
        known=None if mask.all() else mask,
        count=count,
    )
