"""The pages on which a person checks thresholds."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.pixels import Rgb

_BARS, THUMB_PX = 80, 72


@dataclass(frozen=True)
class Histogram:
    """Square roots on both axes keep a small positive population in sight. Places are 0 to 1."""

    heights: list[float]
    cut: float
    ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, values: NDArray[np.floating], threshold: float) -> Histogram:
        ends = np.quantile(values, (0.002, 0.999)) if len(values) else (threshold, threshold)
        low = min(ends[0], threshold)
        span = 1.1 * (max(ends[1], threshold) - low) or 1

        def place(value: NDArray | float) -> NDArray:
            return np.sqrt(np.clip((np.asarray(value) - low) / span, 0, 1))

        counts = np.sqrt(np.histogram(place(values), _BARS, (0, 1))[0])
        ticks = [(at, f"{float(f'{low + span * at**2:.3g}'):g}") for at in (0, 0.25, 0.5, 0.75, 1)]
        return cls(
            (counts / max(counts.max(), 1)).round(3).tolist(), float(place(threshold)), ticks
        )


def thumbnail(marker: NDArray[np.floating], nuclear: NDArray[np.floating], outline: NDArray) -> Rgb:
    """Show shares of a marker in green over nuclei in blue. The outline is in their pixels."""
    planes = np.stack([0.15 * nuclear, marker + 0.2 * nuclear, 0.8 * nuclear], axis=2)
    small = (255 * np.clip(np.nan_to_num(planes), 0, 1)).astype(np.uint8)
    picture = cv2.resize(small, (THUMB_PX, THUMB_PX), interpolation=cv2.INTER_LINEAR)
    ring = np.round(outline * THUMB_PX / marker.shape[::-1] - 0.5).astype(np.int32)
    if len(ring):
        cv2.polylines(picture, [ring], True, (255, 255, 255), 1, cv2.LINE_AA)
    return np.asarray(picture, np.uint8)
