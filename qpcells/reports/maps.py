"""The pictures of a slide in a report."""

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.objects import Colour
from qpcells.core.pixels import Rgb

_BITS = 3


def fitted(rgb: Rgb, longest_px: int) -> Rgb:
    scale = longest_px / max(rgb.shape[:2])
    size = [max(round(side * scale), 1) for side in rgb.shape[1::-1]]
    return np.asarray(
        cv2.resize(rgb, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC),
        np.uint8,
    )


def draw_ring(rgb: Rgb, ring: NDArray, colour: Colour, width: int = 1) -> None:
    """Draw on a picture, in its pixels."""
    if len(ring):
        points = np.round((ring - 0.5) * 2**_BITS).astype(np.int32)
        cv2.polylines(rgb, [points], True, colour, width, cv2.LINE_AA, _BITS)


def density_map(
    thumbnail: Rgb, xy: NDArray, analysed: NDArray[np.bool_], pixel_mm2: float
) -> tuple[Rgb, float]:
    """Colour the analysed ground by cells per mm², up to a top that is returned too."""
    height, width = analysed.shape
    x, y = np.clip(xy, 0, (width - 1, height - 1)).astype(int).T
    counts = np.bincount(y * width + x, minlength=analysed.size).reshape(height, width)
    sigma = max(0.04 / np.sqrt(pixel_mm2), 1.2)
    cells, ground = (
        np.asarray(cv2.GaussianBlur(a.astype(np.float32), (0, 0), sigma))
        for a in (counts, analysed)
    )
    density = cells / np.maximum(ground, 0.2) / pixel_mm2
    top = float(f"{np.percentile(density[analysed], 99.5):.2g}") if analysed.any() else 0
    colours = cv2.applyColorMap(
        cv2.convertScaleAbs(density, alpha=255 / (top or 1)), cv2.COLORMAP_VIRIDIS
    )
    faded = 160 + thumbnail.mean(axis=2, keepdims=True) * (95 / 255)
    return np.where(analysed[..., None], colours[..., ::-1], faded).astype(np.uint8), top
