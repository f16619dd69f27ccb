"""Grow star-shaped nuclei into cells that overlap no neighbour."""

import numpy as np
from numpy.typing import NDArray

from qpcells.core.compiled import compiled
from qpcells.core.images import PixelSize

_GAP_PX = 0.04  # above QuPath's rounding, and single precision far from the origin
_LEAST_SHARE = 0.2  # of the way between two centres


def expand(
    rings_px: NDArray[np.floating], expansion_um: float, size: PixelSize, image_px: tuple[int, int]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return cells and nuclei for (N, V, 2) rings, whose vertices lie on even rays from +x.

    Two neighbours are parted by the straight line that leaves most room between their nuclei. A
    cell keeps all its vertices on its own side of each such line, so it cannot cross one. Nuclei
    that overlap are trimmed to fit.
    """
    rings = rings_px.astype(np.float64)
    centres = np.column_stack([rings[:, rings.shape[1] // 4, 0], rings[:, 0, 1]])
    spokes = rings - centres[:, None]
    # A pair is always taken in the same order, whichever tile it is seen from.
    order, factors = np.lexsort(centres.T[::-1]), np.empty(rings.shape[:2])
    wanted = _wanted(centres, spokes, expansion_um, *size, *image_px)
    factors[order] = _limited(centres[order], spokes[order], wanted[order])
    return _outlines(centres, spokes, factors)


@compiled
def _wanted(
    centres: NDArray,
    spokes: NDArray,
    expansion_um: float,
    width_um: float,
    height_um: float,
    width: int,
    height: int,
) -> NDArray[np.float64]:
    """Return how many times as long each spoke would grow, if only the image's edge stopped it."""
    factors = np.empty(spokes.shape[:2])
    for i in range(len(spokes)):
        for k in range(spokes.shape[1]):
            x, y = spokes[i, k, 0], spokes[i, k, 1]
            factor = 1 + expansion_um / np.sqrt((x * width_um) ** 2 + (y * height_um) ** 2)
            for along, start, side in ((x, centres[i, 0], width), (y, centres[i, 1], height)):
                if not 0 <= start + along * factor <= side:
                    factor = max(((along > 0) * side - start) / along, 1) if along else 1
            factors[i, k] = factor
    return factors


@compiled
def _outlines(centres: NDArray, spokes: NDArray, factors: NDArray) -> tuple[NDArray, NDArray]:
    cells, nuclei = np.empty_like(spokes), np.empty_like(spokes)
    for i in range(len(spokes)):
        for k in range(spokes.shape[1]):
            outer, length = factors[i, k], np.sqrt(spokes[i, k, 0] ** 2 + spokes[i, k, 1] ** 2)
            inner = min(outer - min(_GAP_PX / length, outer / 2), 1)
            for axis in range(2):
                cells[i, k, axis] = (
                    np.rint(100 * (centres[i, axis] + spokes[i, k, axis] * outer)) / 100
                )
                nuclei[i, k, axis] = (
                    np.rint(100 * (centres[i, axis] + spokes[i, k, axis] * inner)) / 100
                )
    return cells, nuclei


@compiled
def _limited(centres: NDArray, spokes: NDArray, factors: NDArray) -> NDArray[np.float64]:
    """Shorten `factors` for each pair of neighbours. Centres are sorted by x."""
    count, corners = factors.shape
    angles = np.arange(corners) * (2 * np.pi / corners)
    across, down = np.cos(angles), np.sin(angles)
    extents, reach = np.zeros((count, corners)), np.zeros(count)
    for i in range(count):
        for k in range(corners):
            x, y = spokes[i, k, 0], spokes[i, k, 1]
            reach[i] = max(reach[i], np.sqrt(x * x + y * y) * factors[i, k])
            for way in range(corners):
                extents[i, way] = max(extents[i, way], x * across[way] + y * down[way])
    widest = reach.max() if count else 0.0
    for i in range(count):
        for j in range(i + 1, count):
            dx, dy = centres[j, 0] - centres[i, 0], centres[j, 1] - centres[i, 1]
            if dx > reach[i] + widest + 1:
                break
            distance = np.sqrt(dx * dx + dy * dy)
            if distance > reach[i] + reach[j] + 2 * _GAP_PX:
                continue
            best, most_room, apart = 0, -np.inf, distance
            for way in range(corners):
                along = dx * across[way] + dy * down[way]
                room = along - extents[i, way] - extents[j, (way + corners // 2) % corners]
                if along >= distance / 2 and room > most_room:
                    best, most_room, apart = way, room, along
            line = extents[i, best] + most_room / 2
            line = min(max(line, _LEAST_SHARE * apart), (1 - _LEAST_SHARE) * apart)
            for cell, sign, limit in ((i, 1, line), (j, -1, apart - line)):
                for k in range(corners):
                    out = sign * (
                        spokes[cell, k, 0] * across[best] + spokes[cell, k, 1] * down[best]
                    )
                    if out > 0:
                        factors[cell, k] = min(factors[cell, k], max(limit - _GAP_PX, 0.05) / out)
    return factors
