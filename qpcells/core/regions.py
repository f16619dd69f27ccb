"""What annotations mean, and which cells lie in them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from qpcells.core.cells import CellIndex
from qpcells.core.classes import class_parts
from qpcells.core.images import PixelSize
from qpcells.core.objects import ROOT, SAME_NUCLEUS_UM, Annotation, Plane

TISSUE_CLASS = "Tissue"
UNCERTAIN_FIELD, RANDOM_FIELD = "Review: Uncertain", "Review: Random"
HOTSPOT, TUMOUR_CENTRE, INVASIVE_MARGIN = "qpcells: Hotspot", "qpcells: Centre", "qpcells: Margin"
REVIEWED_MEASUREMENT, FIELD_SIZE = "qpcells: Reviewed", "qpcells: Field size µm"
LARGEST_CELL_UM = 30
_SQUARES = 64
USUAL_PIXEL = PixelSize(0.5, 0.5)
"""For an uncalibrated image, where it only decides what counts as small or near."""


class Role(Enum):
    REGION = auto()
    EXCLUDED = auto()
    TRAINING = auto()
    LABEL = auto()
    """A point, a line, or an outline no larger than a cell."""
    MISSING_CORE = auto()
    FIELD = auto()
    """One that `review` placed. It never chooses what is analysed."""
    DERIVED = auto()
    """A hotspot, or a tumour's centre or margin. Nor does it."""


def class_words(annotation: Annotation) -> set[str]:
    """Return the names of its class, in lower case and without a star."""
    return {part.casefold().rstrip("*") for part in class_parts(annotation.class_name)}


def role_of(annotation: Annotation, pixel_size: PixelSize) -> Role:
    names = class_words(annotation)
    area_um2 = annotation.shape.area * pixel_size.width_um * pixel_size.height_um
    if annotation.is_core:
        return Role.MISSING_CORE if annotation.missing else Role.REGION
    if has_class(annotation, UNCERTAIN_FIELD) or has_class(annotation, RANDOM_FIELD):
        return Role.FIELD
    if has_class(annotation, "qpcells"):
        return Role.DERIVED
    if area_um2 and names & {"ignore", "artifact", "artefact"}:
        return Role.EXCLUDED
    if area_um2 <= math.pi * (LARGEST_CELL_UM / 2) ** 2:
        return Role.LABEL
    return Role.TRAINING if names & {"training", "validation"} else Role.REGION


def is_reviewed(annotation: Annotation) -> bool:
    """Say whether a person vouches for every cell in it: by our script, its class or its name."""
    words = [*class_parts(annotation.class_name), annotation.name]
    marked = annotation.measurements.get(REVIEWED_MEASUREMENT, 0) > 0
    return marked or any(word.strip().casefold().rstrip("*") == "reviewed" for word in words)


def has_class(annotation: Annotation, wanted: str) -> bool:
    """Match a class or one derived from it, in any letter case."""
    names, start = class_parts(annotation.class_name.casefold()), class_parts(wanted.casefold())
    return names[: len(start)] == start if start else not names


def _touching(shape: BaseGeometry, x: NDArray, y: NDArray) -> NDArray[np.bool_]:
    """Of many points within its bounds, only those in squares on its outline are tested singly."""
    shapely.prepare(shape)
    if len(x) < 20 * _SQUARES**2:
        return shapely.intersects_xy(shape, x, y)
    left, top, right, bottom = shape.bounds
    side = max(right - left, bottom - top) / (_SQUARES - 1)
    rows, columns = np.divmod(np.arange(_SQUARES**2), _SQUARES)
    xs, ys, slack = left + columns * side, top + rows * side, side / 100
    squares = shapely.box(xs - slack, ys - slack, xs + side + slack, ys + side + slack)
    whole = shapely.contains(shape, squares)
    square = ((y - top) / side).astype(np.int32) * _SQUARES + ((x - left) / side).astype(np.int32)
    inside = whole.take(square)
    unsure = np.flatnonzero((shapely.intersects(shape, squares) & ~whole).take(square))
    inside[unsure] = shapely.intersects_xy(shape, x[unsure], y[unsure])
    return inside


class Locator:
    """Finds the cells in annotations by their centroids, as QuPath counts them."""

    def __init__(self, cells: CellIndex) -> None:
        self._cells = cells
        self._by_x = np.argsort(cells.xy_px[:, 0])
        self._x, self._y = (axis.take(self._by_x) for axis in cells.xy_px.T)
        self._z, self._t = (axis.take(self._by_x) for axis in cells.planes.T)
        self._last: tuple[Any, NDArray[np.intp]] = None, self._by_x

    def __len__(self) -> int:
        return len(self._cells)

    def inside(self, annotation: Annotation) -> NDArray[np.intp]:
        """Return the rows of the cells in one annotation."""
        if not (annotation.shape.area and len(self._x)):
            return np.empty(0, np.intp)
        # A whole slide's outline is asked for several times in a row.
        if (where := (annotation.plane, annotation.shape)) != self._last[0]:
            self._last = where, self._search(*where)
        return self._last[1]

    def _search(self, plane: Plane, shape: BaseGeometry) -> NDArray[np.intp]:
        left, top, right, bottom = shape.bounds
        band = slice(np.searchsorted(self._x, left), np.searchsorted(self._x, right, "right"))
        y, z, t = self._y[band], self._z[band], self._t[band]
        near = band.start + np.flatnonzero(
            (y >= top) & (y <= bottom) & (z == plane.z) & (t == plane.t)
        )
        return self._by_x[near[_touching(shape, self._x[near], self._y[near])]]

    def in_any(self, annotations: Iterable[Annotation]) -> NDArray[np.bool_]:
        mask = np.zeros(len(self._cells), bool)
        for annotation in annotations:
            mask[self.inside(annotation)] = True
        return mask

    def innermost(self, annotations: Mapping[int, Annotation]) -> NDArray[np.int32]:
        """Return the key of the smallest annotation around each cell, or `ROOT`."""
        keys = np.full(len(self._cells), ROOT, np.int32)
        for key in sorted(annotations, key=lambda key: -annotations[key].shape.area):
            keys[self.inside(annotations[key])] = key
        return keys


def containers(annotations: Sequence[Annotation], pixel_size: PixelSize) -> dict[int, Annotation]:
    """Return, by position, the annotations that cells are stored under."""
    roles = (Role.REGION, Role.TRAINING)
    return {at: a for at, a in enumerate(annotations) if role_of(a, pixel_size) in roles}


def same_nuclei(cells: CellIndex, others: CellIndex, pixel_size: PixelSize) -> NDArray[np.bool_]:
    """Mark the one cell, if any, that shows the same nucleus as each of `others`."""
    same = np.zeros(len(cells), bool)
    others = others.take(np.isfinite(others.xy_px[:, 0]))
    if len(cells) and len(others):
        from scipy.spatial import KDTree  # slow to import, and a first run never needs it

        def places(index: CellIndex) -> NDArray[np.float64]:
            return np.column_stack([np.nan_to_num(index.xy_px) * pixel_size, index.planes * 1e3])

        tree = KDTree(places(cells), balanced_tree=False, compact_nodes=False)
        _, nearest = tree.query(places(others), distance_upper_bound=SAME_NUCLEUS_UM)
        nearest = np.asarray(nearest)
        same[nearest[nearest < len(cells)]] = True
    return same
