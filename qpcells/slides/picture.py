"""Plain PNG and JPEG pictures, treated as small slides."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from qpcells.core.images import Description, Level
from qpcells.core.objects import Plane
from qpcells.core.pixels import Reader, Rgb
from qpcells.slides.scanner import over_white

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")


def read_picture(path: Path) -> np.ndarray:
    """Ignore resolution tags, which are for printers, and EXIF rotation, as QuPath does."""
    with warnings.catch_warnings(action="ignore"), Image.open(path) as picture:
        if picture.mode in ("RGBA", "P", "CMYK"):
            return over_white(np.asarray(picture.convert("RGBA")))
        return np.asarray(picture.convert("L") if picture.mode == "LA" else picture)


class PictureReader(Reader):
    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels, coloured = pixels, pixels.ndim == 3
        self.channels_together = 3 if coloured else 1
        height, width = self._pixels.shape[:2]
        self.description = Description(
            width,
            height,
            is_rgb=coloured,
            channels=Description.channels if coloured else ("Channel 1",),
            dtype="uint8" if self._pixels.itemsize == 1 else "uint16",
            levels=(Level(1.0, width, height),),
        )

    def segment_size(self, level: int) -> tuple[int, int]:
        return self.description.width, self.description.height

    def segment(self, level: int, plane: Plane, column: int, row: int) -> Rgb:
        return np.atleast_3d(self._pixels)

    def close(self) -> None:
        """Nothing is held open."""
