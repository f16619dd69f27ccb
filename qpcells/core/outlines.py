"""Many outlines as two arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from qpcells.core.compiled import compiled
from qpcells.core.ragged import gather, offsets_of


@dataclass(frozen=True)
class Outlines:
    """Open rings, end to end, in the single precision that QuPath stores.

    A row with no vertices has no outline, unless `irregular` holds it: that is for shapes
    other than one ring, such as points, or polygons with holes.
    """

    vertices: NDArray[np.float32]
    offsets: NDArray[np.int64]
    irregular: Mapping[int, BaseGeometry] = field(default_factory=dict)

    @classmethod
    def of_rings(cls, rings: NDArray[np.floating]) -> Outlines:
        """Take (N, V, 2) rings."""
        count, corners, _ = rings.shape
        return cls(rings.reshape(-1, 2).astype(np.float32), np.arange(count + 1) * corners)

    @classmethod
    def none(cls, count: int) -> Outlines:
        return cls.of_rings(np.empty((count, 0, 2)))

    @classmethod
    def of_shapes(cls, shapes: Sequence[BaseGeometry | None] | NDArray[np.object_]) -> Outlines:
        array = np.array(shapes, object)
        plain = shapely.get_type_id(array) == shapely.GeometryType.POLYGON
        plain &= (shapely.get_num_interior_rings(array) == 0) & ~shapely.is_empty(array)
        corners = np.where(plain, shapely.get_num_coordinates(array), 0)
        closing = np.cumsum(corners[plain]) - 1
        vertices = np.delete(shapely.get_coordinates(array[plain]), closing, axis=0)
        others = np.flatnonzero(~plain & ~shapely.is_missing(array))
        irregular = {int(row): array[row] for row in others}
        return cls(vertices.astype(np.float32), offsets_of(corners - plain), irregular)

    @classmethod
    def join(cls, parts: Sequence[Outlines]) -> Outlines:
        firsts = offsets_of(np.array([len(part) for part in parts])).tolist()
        return cls(
            np.concatenate([part.vertices for part in parts]),
            offsets_of(np.concatenate([part.corners for part in parts])),
            {
                first + row: shape
                for first, part in zip(firsts, parts, strict=False)
                for row, shape in part.irregular.items()
            },
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def corners(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def take(self, rows: NDArray[np.integer]) -> Outlines:
        corners = self.corners[rows]
        raw = gather(self.vertices.reshape(-1).view(np.uint8), self.offsets[rows] * 8, corners * 8)
        kept = enumerate(rows.tolist()) if self.irregular else ()
        irregular = {new: self.irregular[old] for new, old in kept if old in self.irregular}
        return Outlines(raw.view(np.float32).reshape(-1, 2), offsets_of(corners), irregular)

    def rings(self) -> tuple[Outlines, NDArray[np.intp], NDArray[np.int_]]:
        """Return every ring by itself, the row that each belongs to, and 1, or -1 for a hole."""
        rows = np.flatnonzero(self.corners >= 3)
        parts, owners = shapely.get_parts(
            np.array(list(self.irregular.values()), object), return_index=True
        )
        rings, part = shapely.get_rings(parts, return_index=True)
        others = Outlines(
            shapely.get_coordinates(rings).astype(np.float32),
            offsets_of(shapely.get_num_coordinates(rings)),
        )
        signs = np.append(np.ones(len(rows), int), np.where(np.diff(part, prepend=-1) == 0, -1, 1))
        return (
            Outlines.join([self.take(rows), others]),
            np.append(rows, np.array(list(self.irregular), int)[owners[part]]),
            signs,
        )

    def centroids(self) -> NDArray[np.float64]:
        """Return each outline's centre of area, or NaN where there is no outline."""
        centroids = _centroids(self.vertices, self.offsets)
        for row, shape in self.irregular.items():
            if not shape.is_empty:
                centroids[row] = shape.centroid.coords[0]
        return centroids

    def bounds(self) -> NDArray[np.float64]:
        """Return each row's left, top, right and bottom, or NaN where there is no outline."""
        bounds = _bounds(self.vertices, self.offsets)
        for row, shape in self.irregular.items():
            bounds[row] = shape.bounds
        return bounds

    def shapes(self) -> NDArray[np.object_]:
        """Return shapely geometries, or None where there is no outline."""
        shapes = np.full(len(self), None, object)
        rows = np.flatnonzero(self.corners >= 3)
        rings = self.take(rows)
        owners = np.repeat(np.arange(len(rows)), rings.corners)
        shapes[rows] = shapely.polygons(shapely.linearrings(rings.vertices, indices=owners))
        for row, shape in self.irregular.items():
            shapes[row] = shape
        return shapes


@compiled
def _centroids(vertices: NDArray[np.float32], offsets: NDArray[np.int64]) -> NDArray[np.float64]:
    centroids = np.full((len(offsets) - 1, 2), np.nan)
    for row in range(len(centroids)):
        ring = vertices[offsets[row] : offsets[row + 1]]
        if not len(ring):
            continue
        # Measuring from a corner keeps the precision far from the origin.
        left, top = np.float64(ring[0, 0]), np.float64(ring[0, 1])
        area = x = y = mean_x = mean_y = 0.0
        x1 = y1 = 0.0
        for i in range(len(ring)):
            x0, y0, x1, y1 = x1, y1, ring[i, 0] - left, ring[i, 1] - top
            cross = x0 * y1 - x1 * y0
            area, x, y = area + cross, x + (x0 + x1) * cross, y + (y0 + y1) * cross
            mean_x, mean_y = mean_x + x1, mean_y + y1
        mean_x, mean_y = mean_x / len(ring), mean_y / len(ring)
        if abs(area) > 1e-9:
            mean_x, mean_y = x / (3 * area), y / (3 * area)
        centroids[row, 0], centroids[row, 1] = left + mean_x, top + mean_y
    return centroids


@compiled
def _bounds(vertices: NDArray[np.float32], offsets: NDArray[np.int64]) -> NDArray[np.float64]:
    bounds = np.full((len(offsets) - 1, 4), np.nan)
    for row in range(len(bounds)):
        if offsets[row] < offsets[row + 1]:
            left = right = vertices[offsets[row], 0]
            top = bottom = vertices[offsets[row], 1]
            for at in range(offsets[row], offsets[row + 1]):
                left, right = min(left, vertices[at, 0]), max(right, vertices[at, 0])
                top, bottom = min(top, vertices[at, 1]), max(bottom, vertices[at, 1])
            bounds[row, 0], bounds[row, 1], bounds[row, 2], bounds[row, 3] = (
                left,
                top,
                right,
                bottom,
            )
    return bounds
