"""An image as QuPath presents it, at any scale."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qpcells.core.errors import QpcellsError
from qpcells.core.images import PixelSize
from qpcells.core.objects import Plane
from qpcells.core.pixels import Reader, Rgb, UnsupportedSlideError
from qpcells.slides.levels import SCALE_TOLERANCE, best_level
from qpcells.slides.resampling import resample, taps

_CACHE_BYTES, _PART_CACHE_BYTES = 96 << 20, 448 << 20
_CACHED_STRIP_ROWS = 4096  # strips span the image, so a row of tiles needs them all at once

Segments = Callable[[int, int], NDArray]
"""Gives the pixels at a column and row of a reader's grid."""


@dataclass(frozen=True)
class Scale:
    """A grid of samples that starts at the image's corner."""

    step_px: tuple[float, float]
    """QuPath's pixels a sample, in x and y."""
    level: int


class Slide:
    """A reader's pixels, seen through QuPath's crops and quarter turns."""

    def __init__(self, reader: Reader, source: str) -> None:
        self.description = reader.description
        self.source = source
        self._reader = reader
        self._to_file = np.eye(3, dtype=int)
        self._window = np.array([[0, 0], [reader.description.width, reader.description.height]])
        self._order = [0, 1, 2]
        levels = range(len(reader.description.levels))
        part_bytes = reader.channels_together * np.dtype(reader.description.dtype).itemsize
        self._segments = [self._cached(reader.segment, level, 3, _CACHE_BYTES) for level in levels]
        self._parts = [self._cached(reader.part, n, part_bytes, _PART_CACHE_BYTES) for n in levels]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.forget_pixels()
        self._reader.close()

    def forget_pixels(self) -> None:
        """Empty the caches."""
        for cached in (*self._segments, *self._parts):
            cached.cache_clear()

    def _cached(
        self, read: Callable[..., NDArray], level: int, pixel_bytes: int, most_bytes: int
    ) -> Any:
        width, height = self._reader.segment_size(level)
        strips = width >= self._reader.description.levels[level].width
        count = most_bytes // (width * height * pixel_bytes)
        return lru_cache(max(count, strips * _CACHED_STRIP_ROWS // height, 2))(partial(read, level))

    def wrap(self, builder: Mapping[str, Any]) -> None:
        """Apply one of QuPath's wrapping servers, or refuse it by name."""
        kind, width, height = (
            builder.get("builderType"),
            self.description.width,
            self.description.height,
        )
        rotations = {
            "ROTATE_NONE": [[1, 0, 0], [0, 1, 0]],
            "ROTATE_90": [[0, 1, 0], [-1, 0, height]],
            "ROTATE_180": [[-1, 0, width], [0, -1, height]],
            "ROTATE_270": [[0, -1, width], [1, 0, 0]],
        }
        if kind == "cropped":
            to_inner = [[1, 0, int(builder["region"]["x"])], [0, 1, int(builder["region"]["y"])]]
        elif kind == "rotated" and builder.get("rotation") in rotations:
            to_inner = rotations[builder["rotation"]]
        elif kind == "swapRedBlue" and sorted(builder.get("order", "")) == ["B", "G", "R"]:
            to_inner = rotations["ROTATE_NONE"]
            self._order = [self._order["RGB".index(colour)] for colour in builder["order"]]
        elif kind == "pyramidize":
            return
        else:
            raise UnsupportedSlideError(
                f"QuPath shows it through a server of the kind '{kind}', which qpcells cannot "
                "reproduce."
            )
        self.description = self.description.wrapped(builder)
        self._to_file = self._to_file @ np.array([*to_inner, [0, 0, 1]])
        corners = np.array([[0, 0, 1], [self.description.width, self.description.height, 1]])
        self._window = np.clip(np.sort((corners @ self._to_file.T)[:, :2], axis=0), *self._window)

    @property
    def to_file(self) -> NDArray[np.int_]:
        """The 3x3 matrix from QuPath's pixels to those of the file's first level."""
        return self._to_file

    def use_pixel_size(self, size: PixelSize | None) -> None:
        self.description = replace(self.description, pixel_size=size)

    def use_channel_names(self, names: tuple[str, ...]) -> None:
        if len(names) == len(self.description.channels):
            self.description = replace(self.description, channels=names)

    def scale(self, sample_um: float) -> Scale:
        """Choose the level and grid for samples of about `sample_um`.

        A step near a whole number of the level's pixels is made exactly that: it is faster,
        and spares the detail that interpolation would blur.
        """
        assert self.description.pixel_size
        wanted = [sample_um / side for side in self.description.pixel_size]
        level = best_level(self.description.levels, min(wanted))
        downsample = self.description.levels[level].downsample

        def snapped(step: float) -> float:
            whole = max(round(step / downsample), 1) * downsample
            return whole if abs(math.log(step / whole)) <= math.log(SCALE_TOLERANCE) else step

        return Scale((snapped(wanted[0]), snapped(wanted[1])), level)

    def read(self, scale: Scale, plane: Plane, left: int, top: int, width: int, height: int) -> Rgb:
        """Return (height, width, 3) samples of the grid. Beyond the image lies white."""
        segments = partial(self._segments[scale.level], plane)
        pixels = self._sampled(segments, np.full(3, 255, np.uint8), scale, left, top, width, height)
        return np.ascontiguousarray(
            pixels if self._order == [0, 1, 2] else pixels[..., self._order]
        )

    def read_channel(self, channel: int, scale: Scale, plane: Plane, *box: int) -> NDArray:
        """Return one channel of the same samples: as stored, or as floats if it is resampled.

        Beyond the image lies zero.
        """
        stored = self._order[channel] if channel < 3 else channel
        number, sample = divmod(stored, self._reader.channels_together)

        def segments(column: int, row: int) -> NDArray:
            return self._parts[scale.level](plane, column, row, number)[..., sample]

        blank = np.zeros((), np.promote_types(self.description.dtype, np.uint8))
        return np.ascontiguousarray(self._sampled(segments, blank, scale, *box))

    def _sampled(self, segments: Segments, blank: NDArray, scale: Scale, *box: int) -> NDArray:
        left, top, width, height = box
        downsample = self.description.levels[scale.level].downsample
        samples = (np.arange(left, left + width) + 0.5, np.arange(top, top + height) + 0.5)
        axes = []
        for x_factor, y_factor, origin in self._to_file[:2]:
            axis, sign = int(x_factor == 0), x_factor + y_factor
            centres = (origin + sign * samples[axis] * scale.step_px[axis]) / downsample
            axes.append(taps(centres[::sign], scale.step_px[axis] / downsample))
        columns, rows = axes
        source = self._read_level(
            segments, blank, scale.level, columns.start, rows.start, columns.stop, rows.stop
        )
        x_sign, y_sign = self._to_file[:2, :2].sum(axis=1)
        pixels = resample(source, rows, columns)[::y_sign, ::x_sign]
        return pixels.swapaxes(0, 1) if self._to_file[0, 0] == 0 else pixels

    def _read_level(
        self,
        segments: Segments,
        blank: NDArray,
        level: int,
        left: int,
        top: int,
        right: int,
        bottom: int,
    ) -> NDArray:
        pixels = np.empty((bottom - top, right - left, *blank.shape), blank.dtype)
        downsample, *size = self.description.levels[level]
        window = np.minimum(np.round(self._window / downsample), size)
        (x0, y0), (x1, y1) = np.clip(window, (left, top), (right, bottom)).astype(int).tolist()
        if (x0, y0, x1, y1) != (left, top, right, bottom):
            pixels.fill(blank.max())
        if x0 == x1 or y0 == y1:
            return pixels
        width, height = self._reader.segment_size(level)
        for y in range(y0 - y0 % height, y1, height):
            for x in range(x0 - x0 % width, x1, width):
                xa, xb, ya, yb = max(x, x0), min(x + width, x1), max(y, y0), min(y + height, y1)
                target = pixels[ya - top : yb - top, xa - left : xb - left]
                try:
                    segment = segments(x // width, y // height)
                    target[:] = segment[ya - y : yb - y, xa - x : xb - x].reshape(target.shape)
                except QpcellsError, MemoryError:
                    raise
                except Exception as error:  # each codec has errors of its own
                    raise QpcellsError(
                        f"Cannot read {self.source} near its pixel x={x * downsample:.0f}, "
                        f"y={y * downsample:.0f}: {error}. Copy the slide again from the scanner."
                    ) from error
        return pixels
