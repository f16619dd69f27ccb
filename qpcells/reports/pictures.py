"""Small pictures inside a page."""

import base64
from collections.abc import Sequence

import cv2
import numpy as np

from qpcells.core.pixels import Rgb


def data_address(rgb: Rgb, quality: int = 88) -> str:
    encoded = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return "data:image/jpeg;base64," + base64.b64encode(encoded.tobytes()).decode()


def strip(pictures: Sequence[Rgb], side_px: int) -> str | None:
    """Put the top left squares of some pictures side by side."""
    if not pictures:
        return None
    row = np.full((side_px, len(pictures), side_px + 2, 3), 255, np.uint8)
    for number, picture in enumerate(pictures):
        square = picture[:side_px, :side_px]
        row[: len(square), number, : square.shape[1]] = square
    return data_address(row.reshape(side_px, -1, 3))
