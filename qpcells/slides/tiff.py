"""The pixels of SVS, OME-TIFF, QPTIFF and plain TIFF.

Tiles are decoded by tifffile, which lies beneath tiffslide: going around tiffslide's zarr layer
halves the cost.
"""

import logging
import math
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpcells.core.objects import Plane
from qpcells.core.pixels import Reader, Rgb, UnsupportedSlideError
from qpcells.slides.tiff_header import TiffHeader

MAX_SEGMENT_PIXELS = 500_000_000
_RAW_STRIP_ROWS = 128

# Damage is reported once, by us; tifffile would otherwise print its own lines about it too.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def require_whole(series: Any) -> None:
    for level in series.levels:
        for page in level.pages:
            if page is None or len(page.dataoffsets) < math.prod(page.keyframe.chunked):
                raise ValueError("some of its tiles are not listed")
            ends = np.add(page.dataoffsets, page.databytecounts, dtype=np.int64)
            if ends.max() > page.parent.filehandle.size:
                raise ValueError("it is cut short")
        if not _is_raw(level.keyframe) and math.prod(_chunk(level.keyframe)) > MAX_SEGMENT_PIXELS:
            raise ValueError(f"a strip holds over {MAX_SEGMENT_PIXELS:,} pixels")


class TiffReader(Reader):
    def __init__(
        self, path: Path, series: int = 0, pages_as: str | None = None, read_scale: bool = True
    ) -> None:
        self._header, self._lock = TiffHeader(path, pages_as), threading.Lock()
        try:
            if series >= self._header.series_count:
                raise UnsupportedSlideError(
                    f"Bio-Formats series {series} of {path} is not supported."
                )
            require_whole(stack := self._header.file.series[series])
            self._levels: list[Any] = stack.levels
            self._pages = [list(level.pages) for level in self._levels]
            # ImageJ lists only the first page of a stack over 4 GB. The rest follow it, unpacked.
            self._unlisted_bytes = stack.keyframe.nbytes if stack.is_truncated else 0
            self._axes = self._header.axes(series)
            self.channels_together = self._levels[0].keyframe.shaped[-1]
            self.description = self._header.describe(series, read_scale)
        except BaseException:
            self.close()
            raise

    def segment_size(self, level: int) -> tuple[int, int]:
        page = self._levels[level].keyframe
        return (page.imagewidth, _RAW_STRIP_ROWS) if _is_raw(page) else _chunk(page)

    def segment(self, level: int, plane: Plane, column: int, row: int) -> Rgb:
        return self._channels(level, plane, column, row, range(3), 255)

    def part(self, level: int, plane: Plane, column: int, row: int, number: int) -> NDArray:
        first = number * self.channels_together
        wanted = range(first, first + self.channels_together)
        return self._channels(level, plane, column, row, wanted, 0)

    def _channels(
        self, level: int, plane: Plane, column: int, row: int, wanted: range, blank: int
    ) -> NDArray:
        """Bio-Formats interleaves the first level's colours, but may store the others' apart."""
        together = self._levels[level].keyframe.shaped[-1]
        numbers = range(wanted[0] // together, wanted[-1] // together + 1)
        parts = [self._stored(level, plane, column, row, number, blank) for number in numbers]
        pixels = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)
        return pixels[..., wanted[0] % together :][..., : len(wanted)]

    def _stored(
        self, level: int, plane: Plane, column: int, row: int, number: int, blank: int
    ) -> NDArray:
        """Scanners leave out the tiles of bare glass, which are filled with `blank`."""
        axes = self._axes
        channel, sample = divmod(number, self._levels[level].keyframe.shaped[0])
        position = {"C": channel, "Z": plane.z, "T": plane.t}
        index = (
            np.ravel_multi_index([position[a] for a in axes], list(axes.values())) if axes else 0
        )
        page = self._pages[level][0 if self._unlisted_bytes else index]
        if _is_raw(page.keyframe):
            return self._raw_rows(page, sample, row, int(index) * self._unlisted_bytes)
        return self._decode(page, sample, column, row, blank)

    def _read(self, page: Any, offset: int, count: int) -> bytes:
        file = page.parent.filehandle
        with self._lock:
            file.open()  # the other files of a multi-file OME-TIFF are kept closed
        if hasattr(os, "pread"):  # many threads would queue for the file's one position
            data: bytes = os.pread(file.fileno(), count, offset)
        else:
            with self._lock:
                file.seek(offset)
                data = file.read(count)
        if len(data) < count:
            raise ValueError("it is cut short")
        return data

    def _raw_rows(self, page: Any, sample: int, row: int, skipped_bytes: int) -> NDArray:
        key, top = page.keyframe, row * _RAW_STRIP_ROWS
        _, _, height, width, samples = key.shaped
        row_bytes = width * samples * key.dtype.itemsize
        start = page.dataoffsets[0] + skipped_bytes + (sample * height + top) * row_bytes
        data = self._read(page, start, min(_RAW_STRIP_ROWS, height - top) * row_bytes)
        stored = np.frombuffer(data, key.dtype.newbyteorder(page.parent.byteorder))
        return stored.reshape(-1, width, samples)

    def _decode(self, page: Any, sample: int, column: int, row: int, blank: int) -> NDArray:
        key = page.keyframe
        _, _, height, width, samples = key.shaped
        chunk_width, chunk_height = _chunk(key)
        index = (sample * -(-height // chunk_height) + row) * -(-width // chunk_width) + column
        if not (count := page.databytecounts[index]):
            return np.full((chunk_height, chunk_width, samples), blank, key.dtype)
        data = self._read(page, page.dataoffsets[index], count)
        pixels, _, _ = key.decode(
            data, index, jpegtables=page.jpegtables, jpegheader=key.jpegheader
        )
        return np.asarray(pixels[0])

    def close(self) -> None:
        self._header.close()


def _is_raw(page: Any) -> bool:
    """Say whether rows can be read straight from the file, however tall its strips are."""
    return bool(page.is_final and not page.is_tiled)


def _chunk(page: Any) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, min(page.rowsperstrip, page.imagelength)
