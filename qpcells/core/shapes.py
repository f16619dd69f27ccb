"""Single geometries, made valid."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

MAX_COORDINATE_PX = 1e9
GRID_PX = 0.01
"""QuPath rounds to this before it computes with an outline."""


def repaired(shape: BaseGeometry) -> BaseGeometry:
    """Return a valid geometry that covers the same ground: a bow tie becomes two triangles."""
    if shape.is_valid:
        return shape
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def union_of(shapes: Sequence[BaseGeometry]) -> BaseGeometry:
    """Join only those that meet, which is far quicker for thousands of small regions."""
    return shapely.disjoint_subset_union_all(np.array(shapes, object))


def shape_of_ring(vertices: NDArray[np.floating]) -> BaseGeometry:
    """Return the area inside a (V, 2) ring, which may be open or cross itself."""
    if len(vertices) < 3 or (len(vertices) == 3 and (vertices[0] == vertices[2]).all()):
        return shapely.Polygon()
    return repaired(shapely.Polygon(vertices))


def ellipse(x: float, y: float, x2: float, y2: float) -> BaseGeometry:
    """Return the ellipse inside a box, with the 100 vertices that QuPath gives it."""
    turn = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    return shapely.Polygon(
        np.column_stack([x + x2 + (x2 - x) * np.cos(turn), y + y2 + (y2 - y) * np.sin(turn)]) / 2
    )


def storable(shapes: NDArray[np.object_]) -> NDArray[np.object_]:
    """Round geometries to QuPath's grid, and repair any that are invalid after that."""
    rounded = shapely.transform(shapes, lambda xy: xy.round(2))
    for row in np.flatnonzero(~shapely.is_valid(rounded) & ~shapely.is_missing(rounded)):
        rounded[row] = shapely.set_precision(repaired(rounded[row]), GRID_PX)
    return np.asarray(rounded, object)
