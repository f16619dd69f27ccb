"""Scanners' own formats, through OpenSlide: MRXS, NDPI, SCN, BIF, Philips, DICOM and others."""

from pathlib import Path

import cv2
import numpy as np
import openslide

from qpcells.core.images import Description, PixelSize
from qpcells.core.objects import Plane
from qpcells.core.pixels import Reader, Rgb
from qpcells.slides.levels import pyramid

_SEGMENT_PX = 512


def scanner_format(path: Path) -> str | None:
    vendor: str | None = openslide.OpenSlide.detect_format(path)
    return vendor


def openslide_opens(path: Path) -> bool:
    """It recognises some TIFFs whose compression it lacks, which QuPath gives to Bio-Formats."""
    try:
        openslide.OpenSlide(path.resolve()).close()
    except openslide.OpenSlideError:
        return False
    return True


class OpenSlideReader(Reader):
    def __init__(self, path: Path) -> None:
        self._slide = openslide.OpenSlide(path.resolve())
        header = self._slide.properties
        sides = [float(header.get(f"openslide.mpp-{axis}", 0)) for axis in "xy"]
        self.description = Description(
            *self._slide.dimensions,
            pixel_size=PixelSize(*sides) if all(sides) else None,
            levels=pyramid(self._slide.level_dimensions),
            magnification=float(header.get("openslide.objective-power", 0)) or None,
        )
        self.vendor: str = header["openslide.vendor"]
        self.dicom_series: str | None = header.get("dicom.SeriesInstanceUID")
        bounds = [header.get(f"openslide.bounds-{name}") for name in ("x", "y", "width", "height")]
        self.bounds = None if None in bounds else tuple(int(str(value)) for value in bounds)
        """The scanned part as x, y, width and height, which is all that QuPath shows."""

    def segment_size(self, level: int) -> tuple[int, int]:
        return _SEGMENT_PX, _SEGMENT_PX

    def segment(self, level: int, plane: Plane, column: int, row: int) -> Rgb:
        # OpenSlide divides the position by its own downsample, not by ours.
        step = _SEGMENT_PX * self._slide.level_downsamples[level]
        corner = round(column * step), round(row * step)
        return over_white(
            np.asarray(self._slide.read_region(corner, level, self.segment_size(level)))
        )

    def close(self) -> None:
        self._slide.close()


def over_white(rgba: Rgb) -> Rgb:
    """Show what is transparent, such as unscanned parts, as glass."""
    rgb = np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)
    if rgba[..., 3].min() == 255:
        return rgb
    opacity = rgba[..., 3].astype(np.float32) / 255
    return np.asarray(cv2.blendLinear(rgb, np.full_like(rgb, 255), opacity, 1 - opacity), np.uint8)
