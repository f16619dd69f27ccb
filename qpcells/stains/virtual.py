"""Virtual H&E with no training: nuclei absorb like haematoxylin, and structure like eosin."""

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.pixels import Rgb

REACH_UM = 16
"""How far around a pixel its colour depends on."""

_COLOURS = np.array([(1.35, 1.9, 0.85), (0.16, 0.85, 0.36)], np.float32)
_GLASS = 245


def render(nuclear: NDArray[np.float32], structure: NDArray[np.float32], pixel_um: float) -> Rgb:
    """Take both as shares of their bright levels."""
    side = 2 * int(REACH_UM / pixel_um) + 1
    # Few panels stain all cytoplasm, so there is some wherever nuclei are.
    crowding = np.asarray(cv2.GaussianBlur(np.minimum(nuclear, 0.5), (side, side), side / 5))
    eosin = 0.5 * np.minimum(structure, 1.5) + 0.7 * crowding / (crowding + 0.04)
    haematoxylin = np.minimum(nuclear, 1.5) ** np.float32(0.8)
    amounts = cv2.merge(
        [haematoxylin, (eosin * (1 - 0.5 * np.minimum(nuclear, 1))).astype(np.float32)]
    )
    return np.asarray(
        cv2.convertScaleAbs(cv2.exp(cv2.transform(amounts, -_COLOURS.T)), alpha=_GLASS), np.uint8
    )
