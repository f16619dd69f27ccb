"""The nuclear signal of a fluorescence slide, scaled alike all over it."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from qpcells.core.fluorescence import Brightness, as_picture
from qpcells.core.objects import Plane
from qpcells.core.pixels import Rgb
from qpcells.slides.overview import Coarse, read_coarse, tissue_boxes
from qpcells.slides.slide import Scale, Slide
from qpcells.slides.tissue import glowing_mask, outline_of

_SAMPLE_UM = 0.5
_PATCHES, _PATCH_PX = 32, 192


class NuclearSignal:
    """The sum of some channels. Its `read` stands in for a brightfield slide's."""

    def __init__(
        self,
        slide: Slide,
        channels: Sequence[int],
        workers: int = 1,
        brightness: Brightness | None = None,
    ) -> None:
        self._slide, self.channels, self._workers = slide, channels, workers
        self.brightness = brightness or self._measure_brightness()

    def _sum(self, scale: Scale, plane: Plane, *box: int) -> NDArray[np.float32]:
        first, *others = (self._slide.read_channel(c, scale, plane, *box) for c in self.channels)
        return sum(others, first.astype(np.float32))  # 8 and 16 bits would overflow

    def shares(self, scale: Scale, plane: Plane, *box: int) -> NDArray[np.float32]:
        return self.brightness.shares(self._sum(scale, plane, *box))

    def read(self, scale: Scale, plane: Plane, *box: int) -> Rgb:
        return as_picture(self.shares(scale, plane, *box))

    @cached_property
    def _coarse(self) -> Coarse:
        seen = self._slide.description
        return read_coarse(self._slide, self._sum, seen.default_plane, self._workers)

    def where(self) -> Coarse:
        """Return how much signal each place has, above what is usual."""
        glow = np.nan_to_num(self._coarse.pixels, posinf=0, neginf=0)
        return self._coarse._replace(pixels=np.maximum(glow - np.median(glow[::3, ::3]), 0))

    def tissue(self) -> BaseGeometry:
        (pixels, step_px, sample_um), seen = self._coarse, self._slide.description
        mask = glowing_mask(self.brightness.shares(pixels), sample_um)
        return outline_of(mask, step_px, seen.width, seen.height)

    def _measure_brightness(self) -> Brightness:
        """Sample where the signal is. Most patches must agree, so bright debris changes nothing."""
        seen, scale = self._slide.description, self._slide.scale(_SAMPLE_UM)
        size = np.maximum(np.array([seen.width, seen.height]) // scale.step_px, 1).astype(int)
        if math.prod(size) <= _PATCHES * _PATCH_PX**2:
            return Brightness.of(self._sum(scale, seen.default_plane, 0, 0, *size.tolist()))
        boxes = tissue_boxes(self._slide, scale, _PATCHES, _PATCH_PX, self.where())
        levels = np.array([Brightness.of(self._sum(scale, seen.default_plane, *b)) for b in boxes])
        return Brightness(
            float(np.quantile(levels[:, 0], 0.2)), float(np.quantile(levels[:, 1], 0.7))
        )
