"""A small picture of a whole slide, and what its colours say about the stain."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qpcells.core.images import ImageType
from qpcells.core.objects import Plane
from qpcells.core.pixels import Rgb
from qpcells.core.stains import optical_density
from qpcells.slides.levels import best_level
from qpcells.slides.slide import Scale, Slide

_SOURCE_BLOCK_PX = 3072
_MAX_PIXELS = 6e6
_USUAL_GLASS = 245
_COARSEST_UM = 8
_WHOLE_UP_TO_PIXELS, _PATCHES, _PATCH_PX = 16e6, 7, 128


@dataclass(frozen=True)
class Overview:
    rgb: Rgb
    step_px: tuple[float, float]
    sample_um: float

    @cached_property
    def _sample(self) -> Rgb:
        stride = max(round(math.sqrt(self.rgb.size / 3 / 100_000)), 1)
        return self.rgb[::stride, ::stride].reshape(-1, 3)

    @cached_property
    def glass(self) -> NDArray[np.float64]:
        """The colour of bare glass, which is seldom quite white or neutral."""
        darkest, lightest = self._sample.min(axis=1), self._sample.max(axis=1)
        # Pure white is usually the scanner's padding, not glass.
        pale = self._sample[(darkest > 195) & (darkest < 254) & (lightest - darkest < 14)]
        if len(pale) < 0.02 * len(self._sample):
            return np.full(3, float(_USUAL_GLASS))
        # Fat is paler than other tissue but pinker than glass, so take the least pink part.
        pinkness = pale[:, 0].astype(int) + pale[:, 2] - 2 * pale[:, 1].astype(int)
        return np.asarray(np.median(pale[pinkness <= np.quantile(pinkness, 0.6)], axis=0))

    def density(self, rgb: Rgb) -> list[NDArray[np.float32]]:
        """Return the optical density against glass of red, green and blue."""
        tables = (optical_density(level).astype(np.float32) for level in self.glass)
        return [
            np.asarray(cv2.LUT(np.ascontiguousarray(rgb[..., c]), t), np.float32)
            for c, t in enumerate(tables)
        ]

    def looks_fluorescent(self) -> bool:
        """Fluorescence glows on black; brightfield has light passing through everywhere."""
        darkest, lightest = self._sample.min(axis=1), self._sample.max(axis=1)
        unlit = np.mean(lightest < 30) > 0.3 or np.mean(darkest < 12) > 0.6
        return bool(unlit and np.mean(darkest > 150) < 0.05)

    def judge_type(self) -> ImageType | None:
        """Tell H&E from IHC by whether there is eosin; None if unsure."""
        if self.looks_fluorescent():
            return ImageType.FLUORESCENCE
        red, green, blue = self.density(self._sample)
        chroma = np.maximum.reduce([red, green, blue]) - np.minimum.reduce([red, green, blue])
        stained = chroma > 0.04
        if np.count_nonzero(stained) < 50:
            return None
        eosin = np.mean(((green > 1.25 * red) & (green > 1.05 * blue))[stained])
        brown = np.mean(((blue > green) & (green > red))[stained])
        if eosin > 0.3 and brown < 0.3 * eosin:
            return ImageType.HE
        return ImageType.IHC if eosin < 0.03 or brown > 2 * eosin else None


class Coarse(NamedTuple):
    pixels: NDArray
    step_px: tuple[float, float]
    sample_um: float


def read_overview(slide: Slide, plane: Plane, workers: int = 1) -> Overview:
    return Overview(*read_coarse(slide, slide.read, plane, workers))


def read_coarse(slide: Slide, read: Callable[..., NDArray], plane: Plane, workers: int) -> Coarse:
    """Read the slide at 2 to 8 µm a pixel, or coarser if that would be over six megapixels."""
    seen = slide.description
    assert seen.pixel_size
    area_um2 = seen.width * seen.height * math.prod(seen.pixel_size)
    wanted_um = max(
        min(math.sqrt(area_um2 / 5e5), _COARSEST_UM), 2, math.sqrt(area_um2 / _MAX_PIXELS)
    )
    scale = slide.scale(wanted_um)
    width, height = (
        max(int(n / step), 1)
        for n, step in zip((seen.width, seen.height), scale.step_px, strict=True)
    )
    block = max(int(_SOURCE_BLOCK_PX * seen.levels[scale.level].downsample / max(scale.step_px)), 1)
    xs, ys = range(0, width, block), range(0, height, block)

    def part(x: int, y: int) -> NDArray:
        return read(scale, plane, x, y, min(block, width - x), min(block, height - y))

    with ThreadPoolExecutor(workers) as pool:
        rows = [[pool.submit(part, x, y) for x in xs] for y in ys]
        pixels = np.vstack([np.hstack([future.result() for future in row]) for row in rows])
    return Coarse(pixels, scale.step_px, scale.step_px[0] * seen.pixel_size.width_um)


def tissue_boxes(
    slide: Slide, scale: Scale, count: int, side_px: int, weights: Coarse | None = None
) -> list[tuple[int, int, int, int]]:
    """Spread boxes by `weights`, or else by the amount of stain. A small image is covered whole."""
    seen = slide.description
    width, height = size = np.maximum(
        np.array([seen.width, seen.height]) // scale.step_px, 1
    ).astype(int)
    box = np.minimum(side_px, size)
    corners = np.minimum(np.mgrid[0:width:side_px, 0:height:side_px].reshape(2, -1).T, size - box)
    if len(corners) > count:
        if weights is None:
            rgb, *rest = read_coarse(slide, slide.read, seen.default_plane, 1)
            weights = Coarse(np.clip(np.ptp(rgb, axis=2), 10, 40) - 10, *rest)  # type: ignore[arg-type]
        summed = np.cumsum(weights.pixels + 1e-12, dtype=float)
        spots = np.searchsorted(summed, (np.arange(count) + 0.5) / count * summed[-1])
        centres = np.column_stack(np.unravel_index(spots, weights.pixels.shape)[::-1]) + 0.5
        corners = np.clip(centres * weights.step_px / scale.step_px - box / 2, 0, size - box)
    return [(x, y, int(box[0]), int(box[1])) for x, y in corners.astype(int).tolist()]


def glance(slide: Slide, plane: Plane) -> Overview | None:
    """Return scattered patches, which show the colours for less than a whole overview costs.

    Returns None if the slide is small enough, or has a level coarse enough, to be read whole.
    """
    assert slide.description.pixel_size
    pixel_um = slide.description.pixel_size.mean_um
    level = best_level(slide.description.levels, _COARSEST_UM / pixel_um)
    downsample, width, height = slide.description.levels[level]
    if width * height < _WHOLE_UP_TO_PIXELS:
        return None
    scale = Scale((downsample, downsample), level)
    xs, ys = (
        np.linspace(0, side - _PATCH_PX, _PATCHES + 2)[1:-1].astype(int) for side in (width, height)
    )
    rows = [
        np.hstack([slide.read(scale, plane, x, y, _PATCH_PX, _PATCH_PX) for x in xs]) for y in ys
    ]
    return Overview(np.vstack(rows), scale.step_px, downsample * pixel_um)


class Looks:
    """What a slide looks like, reading no more of it than each question needs."""

    def __init__(self, slide: Slide, workers: int = 1) -> None:
        self._slide, self._workers = slide, workers

    @cached_property
    def overview(self) -> Overview:
        return read_overview(self._slide, self._slide.description.default_plane, self._workers)

    @cached_property
    def _glance(self) -> Overview:
        return glance(self._slide, self._slide.description.default_plane) or self.overview

    def glass(self) -> NDArray[np.float64]:
        return self._glance.glass

    def fluorescent(self) -> bool:
        return self._glance.looks_fluorescent() and self.overview.looks_fluorescent()

    def brightfield(self) -> bool:
        """Say whether light passes through most of it, as it never does in fluorescence."""
        return bool(
            np.median(self._glance.rgb.min(axis=2)) > 70 and np.median(self._glance.rgb) > 127
        )

    def image_type(self) -> ImageType | None:
        # Patches can miss a small biopsy, or fall on one odd part of it.
        return (
            ImageType.HE
            if self._glance.judge_type() is ImageType.HE
            else self.overview.judge_type()
        )
