"""Fluorescent nuclei as a picture that the networks take: dark on white, like a stain."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.pixels import Rgb

FULL_DENSITY = 0.8
"""The optical density at which the brightest nuclei are drawn."""


class Brightness(NamedTuple):
    """What counts as empty and as a bright nucleus, over a whole slide."""

    dark: float
    bright: float

    @classmethod
    def of(cls, values: NDArray) -> Brightness:
        finite = values[np.isfinite(values)]
        dark, bright = np.percentile(finite, (1, 99.7)) if finite.size else (0, 0)
        return cls(float(dark), float(bright))

    def shares(self, values: NDArray) -> NDArray[np.float32]:
        """Scale so that empty is 0 and bright is 1. What is no number counts as empty."""
        span = np.float32(self.bright - self.dark or np.inf)
        return np.fmax((np.asarray(values, np.float32) - np.float32(self.dark)) / span, 0)


def as_picture(shares: NDArray[np.float32]) -> Rgb:
    """Draw shares as optical density, which keeps detail in dim nuclei and never clips."""
    light = cv2.exp(np.minimum(shares, 4) * np.float32(-np.log(10) * FULL_DENSITY))
    grey = cv2.convertScaleAbs(light, alpha=255)
    return np.asarray(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), np.uint8)
