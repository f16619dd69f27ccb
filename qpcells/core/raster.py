"""Which pixels a polygon covers: those whose centre lies inside it."""

import numpy as np
import shapely
from numpy.typing import NDArray

from qpcells.core.compiled import compiled
from qpcells.core.ragged import offsets_of

STORED_RAYS = 64
"""More than a network predicts, so that a rotated outline can be resampled."""
STORED_ANGLES = 2 * np.pi * np.arange(STORED_RAYS) / STORED_RAYS
STORED_DIRECTIONS = np.stack([np.cos(STORED_ANGLES), np.sin(STORED_ANGLES)], axis=1)


@compiled
def covered_runs(ring: NDArray[np.float64], height: int, width: int) -> NDArray[np.int64]:
    """Return (row, first column, end column) for each run of pixels inside a (V, 2) ring."""
    top = max(int(np.ceil(ring[:, 1].min() - 0.5)), 0)
    bottom = min(int(np.ceil(ring[:, 1].max() - 0.5)), height)
    runs = np.empty((max(bottom - top, 0) * (len(ring) // 2), 3), np.int64)
    crossings = np.empty(len(ring))
    count = 0
    for row in range(top, bottom):
        y = row + 0.5
        found = 0
        for i in range(len(ring)):
            x0, y0, x1, y1 = ring[i - 1, 0], ring[i - 1, 1], ring[i, 0], ring[i, 1]
            if (y0 <= y) != (y1 <= y):
                x = x0 + (y - y0) / (y1 - y0) * (x1 - x0)
                place = found
                while place and crossings[place - 1] > x:
                    crossings[place] = crossings[place - 1]
                    place -= 1
                crossings[place] = x
                found += 1
        for i in range(0, found, 2):
            runs[count, 0] = row
            runs[count, 1] = min(max(int(np.ceil(crossings[i] - 0.5)), 0), width)
            runs[count, 2] = min(max(int(np.ceil(crossings[i + 1] - 0.5)), 0), width)
            count += 1
    return runs[:count]


@compiled
def paint_labels(outlines: NDArray[np.float64], height: int, width: int) -> NDArray[np.int32]:
    """Draw (N, V, 2) outlines as labels 1..N. A shared pixel goes to the nearer centre."""
    labels = np.zeros((height, width), np.int32)
    nearest = np.full((height, width), np.inf, np.float32)
    for index, ring in enumerate(outlines):
        x, y = ring[:, 0].mean() - 0.5, ring[:, 1].mean() - 0.5
        for row, first, end in covered_runs(ring, height, width):
            for column in range(first, end):
                distance = (column - x) ** 2 + (row - y) ** 2
                if distance < nearest[row, column]:
                    labels[row, column], nearest[row, column] = index + 1, distance
    return labels


def paint_shapes(shapes: NDArray[np.object_], height: int, width: int) -> NDArray[np.int32]:
    """Draw geometries, holes and all, as labels 1..N. A shared pixel goes to the smaller one."""
    parts, owners = shapely.get_parts(shapes, return_index=True)
    order = np.argsort(-shapely.area(parts), kind="stable")
    rings, part_rows = shapely.get_rings(parts[order], return_index=True)
    offsets = offsets_of(shapely.get_num_coordinates(rings))
    is_hole = np.diff(part_rows, prepend=-1) == 0
    numbers = np.where(is_hole, 0, owners[order][part_rows] + 1)
    return _paint_rings(shapely.get_coordinates(rings), offsets, numbers, height, width)


@compiled
def _paint_rings(
    vertices: NDArray[np.float64],
    offsets: NDArray[np.int64],
    numbers: NDArray[np.int64],
    height: int,
    width: int,
) -> NDArray[np.int32]:
    labels = np.zeros((height, width), np.int32)
    for index in range(len(numbers)):
        for row, first, end in covered_runs(
            vertices[offsets[index] : offsets[index + 1]], height, width
        ):
            labels[row, first:end] = numbers[index]
    return labels


def label_centres(instances: NDArray) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray]:
    """Number a label image's objects from 1. Also return their centres and their old numbers."""
    numbers, inverse = np.unique(np.append(0, instances), return_inverse=True)
    rows: NDArray[np.int32] = inverse[1:].reshape(instances.shape).astype(np.int32)
    y, x = np.nonzero(rows)
    sums = [np.bincount(rows[y, x], w, len(numbers))[1:] for w in (x + 0.5, y + 0.5, None)]
    return rows, np.asarray(np.column_stack(sums[:2]) / sums[2][:, None], float), numbers[1:]


@compiled
def cast_rays(instances: NDArray[np.int32], xy_px: NDArray[np.float64]) -> NDArray[np.float64]:
    """Measure from each centre to its instance's edge, stepping over small gaps."""
    step_px, gap_px = 0.25, 4.0
    height, width = instances.shape
    rays = np.zeros((len(xy_px), STORED_RAYS))
    for ray in range(STORED_RAYS):
        angle = 2 * np.pi * ray / STORED_RAYS
        dx, dy = np.cos(angle), np.sin(angle)
        for nucleus in range(len(xy_px)):
            distance = step_px / 2
            while distance < rays[nucleus, ray] + gap_px:
                x, y = xy_px[nucleus, 0] + distance * dx, xy_px[nucleus, 1] + distance * dy
                if 0 <= x < width and 0 <= y < height and instances[int(y), int(x)] == nucleus + 1:
                    rays[nucleus, ray] = distance + step_px / 2
                distance += step_px
    return rays
