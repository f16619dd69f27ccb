"""Blend tiles from diagonally shifted grids, so that no tile's edge shows (Bao et al. 2023)."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from qpcells.core.pixels import Rgb

TILE_PX, GRIDS = 1024, 8
_CACHED_TILES = 128

Translate = Callable[[int, int, int, int], Rgb]
"""Gives the picture at left, top, width and height."""


def tile_weights(side: int) -> NDArray[np.float32]:
    """Return a half on a tile's edge, rising to 1 at its centre."""
    inward = np.minimum(np.arange(side), side - np.arange(side)).astype(np.float32)
    return np.asarray(0.5 + np.minimum.outer(inward, inward) / side, np.float32)


class Blend:
    def __init__(
        self, translate: Translate, width: int, height: int, tile_px: int = TILE_PX
    ) -> None:
        self._size, self._side, self._weights = (width, height), tile_px, tile_weights(tile_px)
        self._tile = lru_cache(_CACHED_TILES)(
            lambda x, y: translate(x, y, min(tile_px, width - x), min(tile_px, height - y))
        )

    def read(self, left: int, top: int, width: int, height: int) -> Rgb:
        """The window must lie inside the image."""
        total, weight = (
            np.zeros((height, width, 3), np.float32),
            np.zeros((height, width, 1), np.float32),
        )
        right, bottom, side = left + width, top + height, self._side
        for origin in range(0, side, side // GRIDS):
            xs, ys = (
                range(max(a - (a - origin) % side, origin), b, side)
                for a, b in ((left, right), (top, bottom))
            )
            for y in ys:
                for x in xs:
                    x0, x1, y0, y1 = (
                        max(x, left),
                        min(x + side, right),
                        max(y, top),
                        min(y + side, bottom),
                    )
                    here, there = (
                        np.s_[y0 - top : y1 - top, x0 - left : x1 - left],
                        np.s_[y0 - y : y1 - y, x0 - x : x1 - x],
                    )
                    share = self._weights[there][..., None]
                    total[here] += share * self._tile(x, y)[there]
                    weight[here] += share
        return np.rint(total / weight).astype(np.uint8)
