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
    lengths_px = np.linalg.norm(spokes, axis=2)
    grown = 1 + expansion_um / np.linalg.norm(spokes * size, axis=2)
    # A pair is always taken in the same order, whichever tile it is seen from.
    order = np.lexsort(centres.T[::-1])
    factors = np.empty_like(grown)
    factors[order] = _limited(centres[order], spokes[order], grown[order])
    with np.errstate(divide="ignore", invalid="ignore"):
        to_edge = np.where(spokes > 0, image_px - centres[:, None], centres[:, None]) / abs(spokes)
    factors = np.minimum(factors, np.maximum(np.fmin.reduce(to_edge, axis=2), 1))
    inner = np.minimum(factors - np.minimum(_GAP_PX / lengths_px, factors / 2), 1)
    cells, nuclei = (centres[:, None] + spokes * f[..., None] for f in (factors, inner))
    return cells.round(2), nuclei.round(2)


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
