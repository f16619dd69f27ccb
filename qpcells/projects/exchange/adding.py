"""Put another tool's objects into an image, beside what is there."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import shapely
from numpy.typing import NDArray

from qpcells.core.cells import KINDS, CellIndex, Cells
from qpcells.core.errors import QpcellsError
from qpcells.core.ids import find_ids, ids_of, new_ids
from qpcells.core.images import Description, PixelSize
from qpcells.core.objects import Annotation
from qpcells.core.outlines import Outlines
from qpcells.core.regions import Locator, containers
from qpcells.core.shapes import MAX_COORDINATE_PX, storable
from qpcells.projects.checking import fingerprint
from qpcells.projects.edit import Edit
from qpcells.projects.exchange.features import Feature
from qpcells.projects.qpdata.rois import roi_node, roi_shape

_OUTSIDE_SHARE = 0.5


@dataclass(frozen=True)
class Added:
    annotations: int
    detections: int
    already_there: int


class Placed:
    """A file's objects, valid and in QuPath's pixels. Detections are held as columns."""

    def __init__(
        self,
        batches: Iterable[Sequence[Feature]],
        matrix: NDArray,
        seen: Description | None,
        source: str,
    ) -> None:
        self.annotations: list[Feature] = []
        self.cells: list[Cells] = []
        self.class_names: dict[str, None] = {}
        self.without_extent = 0
        vertices, outside, covers_centre = 0, 0, False
        for features in batches:
            kept = _moved(features, matrix, source)
            self.without_extent += len(features) - len(kept)
            if seen:
                _require_planes(kept, seen, source)
                shapes = np.array([feature.shape for feature in kept], object)
                xy, size = shapely.get_coordinates(shapes), np.array([seen.width, seen.height])
                slack = 0.01 * size.max()
                vertices += len(xy)
                outside += int(((xy < -slack) | (xy > size + slack)).any(axis=1).sum())
                covers_centre |= bool(shapely.contains(shapes, shapely.Point(size / 2)).any())
            self._keep(kept)
        if seen and outside > _OUTSIDE_SHARE * vertices and not covers_centre:
            raise QpcellsError(
                f"Most of {source} lies outside the image, which is {seen.width} x {seen.height} "
                "pixels. Check that it belongs to this image, or pass --scale."
            )

    def _keep(self, features: Sequence[Feature]) -> None:
        by_layout: dict[tuple[str, ...], list[Feature]] = {}
        for feature in features:
            if feature.kind == "annotation":
                self.annotations.append(feature)
            else:
                by_layout.setdefault(tuple(feature.measurements), []).append(feature)
        self.cells += map(_cells, by_layout.values())
        self.class_names |= dict.fromkeys(f.class_name for f in features if f.class_name)


def _require_planes(features: Sequence[Feature], seen: Description, source: str) -> None:
    if not all(0 <= f.plane.z < seen.size_z and 0 <= f.plane.t < seen.size_t for f in features):
        raise QpcellsError(
            f"{source} has objects in planes that the image lacks. Check that it belongs to "
            "this image."
        )


def _moved(features: Sequence[Feature], matrix: NDArray, source: str) -> list[Feature]:
    """Move features and make them valid; those with no extent are dropped."""
    columns = []
    for column in ([f.shape for f in features], [f.nucleus for f in features]):
        array = np.array(column, object)
        if not (np.abs(shapely.get_coordinates(array)) < MAX_COORDINATE_PX).all():
            raise QpcellsError(f"{source} has coordinates that no image can have. Export it again.")
        moved = shapely.transform(array, lambda xy: xy @ matrix[:2, :2].T + matrix[:2, 2])
        columns.append(storable(moved))
    shapes, nuclei = columns
    for feature, shape, nucleus in zip(features, shapes, nuclei, strict=True):
        feature.shape = shape
        feature.nucleus = nucleus if nucleus and feature.kind == "cell" else None
    return list(compress(features, ~shapely.is_empty(shapes)))


def add_placed(edit: Edit, placed: Placed, pixel_size: PixelSize) -> Added:
    """Add what the image lacks. An object that is there already is never replaced or doubled."""
    annotations = list(edit.data.annotations)
    ids, prints = {a.id for a in annotations if a.id}, {fingerprint(a) for a in annotations}
    for annotation in map(_annotation, placed.annotations):
        if annotation.id not in ids and fingerprint(annotation) not in prints:
            edit.add_annotation(annotation)
            annotations.append(annotation)
            ids.add(edit.added_annotations[-1].id)  # type: ignore[arg-type]

    index = CellIndex.join([cells.index for cells in placed.cells])
    now = edit.data.index
    new = (find_ids(index.ids, now.ids) < 0) & ~np.isin(_places(index), _places(now))
    new &= find_ids(index.ids, index.ids) == np.arange(len(index))
    parents, first = Locator(index).innermost(containers(annotations, pixel_size)), 0
    for cells in placed.cells:
        rows = slice(first, first + len(cells))
        edit.add_cells(cells.take(new[rows]), parents[rows][new[rows]])
        first = rows.stop
    added = len(edit.added_annotations), int(new.sum())
    return Added(*added, len(placed.annotations) + len(index) - sum(added))


def _places(index: CellIndex) -> NDArray[np.int64]:
    x, y = np.nan_to_num(index.xy_px * 20).round().astype(np.int64).T
    return np.asarray(((x * 2**26 + y) * 31 + index.planes[:, 0]) * 1009 + index.planes[:, 1])


def _annotation(feature: Feature) -> Annotation:
    names = ("class_name", "name", "plane", "id", "locked", "colour", "measurements", "metadata")
    annotation = Annotation(feature.shape, **{name: getattr(feature, name) for name in names})
    # The shape as it will be read back, after single precision has had its effect.
    return replace(annotation, shape=roi_shape(roi_node(feature.shape, feature.plane)))


def _cells(features: Sequence[Feature]) -> Cells:
    outlines = Outlines.of_shapes([feature.shape for feature in features])
    rows: dict[str, int] = {}
    classes = [rows.setdefault(feature.class_name, len(rows)) for feature in features]
    ids = ids_of(feature.id for feature in features)
    index = CellIndex(
        ids=np.where(ids.any(axis=1, keepdims=True), ids, new_ids(len(ids))),
        xy_px=outlines.centroids(),
        planes=np.array([feature.plane for feature in features], np.int32),
        class_index=np.array(classes, np.int32),
        class_names=tuple(rows),
        kinds=np.array([KINDS.index(feature.kind) for feature in features], np.uint8),
        marked=np.array([bool(feature.name) for feature in features]),
    )
    values = np.array([list(feature.measurements.values()) for feature in features])
    with np.errstate(over="ignore"):
        measurements = dict(zip(features[0].measurements, values.astype(np.float32).T, strict=True))
    names = {row: feature.name for row, feature in enumerate(features) if feature.name}
    return Cells(
        index, outlines, Outlines.of_shapes([f.nucleus for f in features]), measurements, names
    )
