"""Cover an area with tiles."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from qpcells.core.cells import CellIndex
from qpcells.core.objects import Plane
from qpcells.models.compact.layout import MARGIN_PX
from qpcells.slides.slide import Scale

TILE_GRID_PX = 64
"""A multiple of every network's alignment. Coarser means fewer shapes to compile kernels for."""

GPU_TILE_PX = 1536
_AROUND_PX = 1024
REACH_PX = 16
"""How far outside an area a grid cell may find a nucleus inside it. Our models need up to 8."""
_LEAST_SHARED_PX = 640


class Tile(NamedTuple):
    """The core of a tile, in the model's pixels from the image's corner."""

    plane: Plane
    left: int
    top: int
    width: int
    height: int


def default_tile_px(workers: int) -> int:
    """Larger tiles waste less on margins, but each worker holds one in memory."""
    return 2560 if workers <= 4 else 1792 if workers <= 8 else 1024


def shared_tile_px(area_px: float, workers: int) -> int:
    """Return the side at which margins and workers that idle at the end waste least together."""
    best = (2 * MARGIN_PX * area_px / max(workers - 1, 1e-3)) ** (1 / 3)
    return max(round(best), _LEAST_SHARED_PX)


def cover(
    area: BaseGeometry,
    plane: Plane,
    scale: Scale,
    tile_px: int,
    trim: bool,
    reach_px: int = REACH_PX,
) -> Iterator[Tile]:
    """Yield the tiles that an area touches, row by row; with `trim`, shrunk to what it needs."""
    if area.is_empty:
        return
    tile_px = -(-tile_px // TILE_GRID_PX) * TILE_GRID_PX
    # Growing each piece alone is far quicker than growing all, and they may well overlap.
    pieces = shapely.get_parts(shapely.transform(area, lambda xy: xy / scale.step_px))
    if reach_px:
        pieces = shapely.buffer(shapely.simplify(pieces, 2), reach_px, quad_segs=2)
    left, top, right, bottom = _snapped(shapely.total_bounds(pieces)).tolist()
    for y in range(top, bottom, tile_px):
        # Cutting out the row first keeps an intricate outline from being walked for every tile.
        row = _clipped(pieces, left, y, right, y + tile_px)
        for x in range(left, right, tile_px):
            if not len(parts := _clipped(row, x, y, x + tile_px, y + tile_px)):
                continue
            for x0, y0, x1, y1 in _boxes(parts) if trim else [(x, y, x + tile_px, y + tile_px)]:
                yield Tile(plane, x0, y0, x1 - x0, y1 - y0)


def tiles_around(
    cells: CellIndex, scale: Scale, trim: bool = True
) -> Iterator[tuple[Tile, NDArray[np.intp]]]:
    """Yield the tiles that hold cells, row by row, each with the rows of its cells."""
    xy = cells.xy_px / scale.step_px
    keys = np.column_stack([cells.planes, xy[:, ::-1] // _AROUND_PX]).astype(np.int64)
    order = np.lexsort(keys.T[::-1])
    cuts = np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1
    for rows in np.split(order, cuts) if len(order) else ():
        z, t, y, x = keys[rows[0]].tolist()
        whole = (x * _AROUND_PX, y * _AROUND_PX, (x + 1) * _AROUND_PX, (y + 1) * _AROUND_PX)
        x0, y0, x1, y1 = (
            _snapped(np.append(xy[rows].min(axis=0), xy[rows].max(axis=0) + 1e-6)).tolist()
            if trim
            else whole
        )
        yield Tile(Plane(z, t), x0, y0, x1 - x0, y1 - y0), rows


def _clipped(pieces: NDArray[np.object_], *box: int) -> NDArray[np.object_]:
    parts: NDArray[np.object_] = shapely.get_parts(shapely.clip_by_rect(pieces, *box))
    return parts[~shapely.is_empty(parts)]


def _snapped(bounds: NDArray[np.float64]) -> NDArray[np.int_]:
    """Widen rows of left, top, right and bottom to the grid."""
    steps = bounds / TILE_GRID_PX
    return np.hstack([np.floor(steps[..., :2]), np.ceil(steps[..., 2:])]).astype(int) * TILE_GRID_PX


def _boxes(parts: NDArray[np.object_]) -> list[tuple[int, int, int, int]]:
    """Return boxes around the parts, joined wherever they overlap or that saves work."""

    def cost(boxes: NDArray) -> NDArray:
        return (boxes[..., 2:] - boxes[..., :2] + MARGIN_PX).prod(axis=-1)

    apart = np.empty((0, 4), int)
    for box in _snapped(shapely.bounds(parts)):
        while True:
            both = np.hstack([np.minimum(apart, box)[:, :2], np.maximum(apart, box)[:, 2:]])
            overlap = ((apart[:, :2] < box[2:]) & (box[:2] < apart[:, 2:])).all(axis=1)
            near = np.flatnonzero(overlap | (cost(both) <= cost(apart) + cost(box)))
            if not len(near):
                break
            box, apart = both[near[0]], np.delete(apart, near[0], axis=0)
        apart = np.vstack([apart, box])
    whole = _snapped(shapely.total_bounds(parts))[None]
    return list(map(tuple, (whole if cost(apart).sum() >= cost(whole).sum() else apart).tolist()))
