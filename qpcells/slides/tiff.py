"""SVS, OME-TIFF, QPTIFF and plain TIFF.

tiffslide reads the makers' headers. Tiles are decoded by tifffile, which lies beneath it:
going around tiffslide's zarr layer halves the cost.
"""

import logging
import math
import os
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree
from numpy.typing import NDArray

from qpcells.core.images import Description, PixelSize
from qpcells.core.objects import Plane
from qpcells.core.pixels import Reader, Rgb, UnsupportedSlideError
from qpcells.slides.levels import pyramid

MAX_SEGMENT_PIXELS = 500_000_000
_RAW_STRIP_ROWS = 128
_UM_PER_UNIT = {"µm": 1, "um": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
_COLOUR = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)

# Damage is reported once, by us; tifffile would otherwise print its own lines about it too.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffReader(Reader):
    def __init__(self, path: Path, series: int = 0, read_scale: bool = True) -> None:
        self._tiff = tifffile.TiffFile(path)
        self._lock = threading.Lock()
        try:
            self.is_ome = self._tiff.is_ome
            # Only in OME-TIFF does Bio-Formats number the series as the file lists them.
            if series and not (self.is_ome and series < len(self._tiff.series)):
                raise UnsupportedSlideError(
                    f"Bio-Formats series {series} of {path} is not supported."
                )
            self._levels: list[Any] = self._tiff.series[series].levels
            self._pages = [list(level.pages) for level in self._levels]
            self._require_whole()
            self.channels_together = self._levels[0].keyframe.shaped[-1]
            size, magnification = self._scale(path, series) if read_scale else (None, None)
            self.description = self._describe(series, size, magnification)
        except BaseException:
            self.close()
            raise

    def _require_whole(self) -> None:
        for page in (page for pages in self._pages for page in pages):
            if page is None or len(page.dataoffsets) < math.prod(page.keyframe.chunked):
                raise ValueError("some of its tiles are not listed")
            ends = np.add(page.dataoffsets, page.databytecounts, dtype=np.int64)
            if ends.max() > page.parent.filehandle.size:
                raise ValueError("it is cut short")
        for level in self._levels:
            if (
                not _is_raw(level.keyframe)
                and math.prod(_chunk(level.keyframe)) > MAX_SEGMENT_PIXELS
            ):
                raise ValueError(f"a strip holds over {MAX_SEGMENT_PIXELS:,} pixels")

    def _ome_pixels(self, series: int) -> Any:
        if not self.is_ome:
            return None
        return ElementTree.fromstring(self._tiff.ome_metadata or "").findall(".//{*}Pixels")[series]

    def _scale(self, path: Path, series: int) -> tuple[PixelSize | None, float | None]:
        if (pixels := self._ome_pixels(series)) is not None:
            with suppress(KeyError, ValueError):
                units = (pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "XY")
                sizes = (float(pixels.attrib[f"PhysicalSize{axis}"]) for axis in "XY")
                return PixelSize(
                    *(s * _UM_PER_UNIT[u] for s, u in zip(sizes, units, strict=True))
                ), None
            return None, None
        if self._tiff.is_qpi:
            dots_per_um = self._levels[0].keyframe.get_resolution(tifffile.RESUNIT.MICROMETER)
            return PixelSize(*(1 / dots for dots in dots_per_um)), None
        if (self._tiff.imagej_metadata or {}).get("unit") in ("um", "micron", "µm", "\\u00B5m"):
            return PixelSize(*(1 / dots for dots in self._levels[0].keyframe.resolution)), None

        import tiffslide  # slow to import, and a project usually stores the pixel size

        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            try:
                header = tiffslide.TiffSlide(file).properties
                size = PixelSize(float(header["tiffslide.mpp-x"]), float(header["tiffslide.mpp-y"]))
                return size, float(header["tiffslide.objective-power"] or 0) or None
            except NotImplementedError, TypeError, ValueError:
                return None, None

    def _channel_names(self, series: int) -> list[str | None]:
        if (pixels := self._ome_pixels(series)) is not None:
            return [channel.get("Name") for channel in pixels.findall("{*}Channel")]
        if not self._tiff.is_qpi:
            return list((self._tiff.imagej_metadata or {}).get("Labels") or ())
        names = []
        for page in self._pages[0]:
            header = ElementTree.fromstring(page.aspage().description.encode("utf-16"))
            dye, marker = (header.findtext(tag, "").strip() for tag in ("Name", "Biomarker"))
            names.append(
                f"{marker} ({dye})" if marker and dye not in ("", marker) else marker or dye
            )
        return names

    def _describe(
        self, series: int, size: PixelSize | None, magnification: float | None
    ) -> Description:
        page, axes = self._levels[0].keyframe, _stack_axes(self._levels[0])
        is_rgb = page.photometric in _COLOUR and page.dtype == np.uint8 and "C" not in axes
        count = 3 if is_rgb else page.samplesperpixel * axes.get("C", 1)
        named = self._channel_names(series)
        named = named if len(named) == count else [None] * count
        names = [name or f"Channel {number}" for number, name in enumerate(named, 1)]
        return Description(
            width=page.imagewidth,
            height=page.imagelength,
            pixel_size=size,
            is_rgb=is_rgb,
            channels=Description.channels if is_rgb else tuple(names),
            dtype=str(page.dtype),
            size_z=axes.get("Z", 1),
            size_t=axes.get("T", 1),
            levels=pyramid([(v.keyframe.imagewidth, v.keyframe.imagelength) for v in self._levels]),
            magnification=magnification,
        )

    def segment_size(self, level: int) -> tuple[int, int]:
        page = self._levels[level].keyframe
        return (page.imagewidth, _RAW_STRIP_ROWS) if _is_raw(page) else _chunk(page)

    def segment(self, level: int, plane: Plane, column: int, row: int) -> Rgb:
        numbers = range(-(-3 // self.channels_together))
        parts = [self._part(level, plane, column, row, number, 255) for number in numbers]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2))[..., :3]

    def part(self, level: int, plane: Plane, column: int, row: int, number: int) -> NDArray:
        return self._part(level, plane, column, row, number, 0)

    def _part(
        self, level: int, plane: Plane, column: int, row: int, number: int, blank: int
    ) -> NDArray:
        """Scanners leave out the tiles of bare glass, which are filled with `blank`."""
        axes = _stack_axes(self._levels[level])
        channel, sample = divmod(number, self._levels[level].keyframe.shaped[0])
        position = {"C": channel, "Z": plane.z, "T": plane.t}
        index = (
            np.ravel_multi_index([position[a] for a in axes], list(axes.values())) if axes else 0
        )
        return self._decode(self._pages[level][index], sample, column, row, blank)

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

    def _decode(self, page: Any, sample: int, column: int, row: int, blank: int) -> NDArray:
        key = page.keyframe
        _, _, height, width, samples = key.shaped
        if _is_raw(key):
            top = row * _RAW_STRIP_ROWS
            row_bytes = width * samples * key.dtype.itemsize
            start = page.dataoffsets[0] + (sample * height + top) * row_bytes
            data = self._read(page, start, min(_RAW_STRIP_ROWS, height - top) * row_bytes)
            stored = np.frombuffer(data, key.dtype.newbyteorder(page.parent.byteorder))
            return stored.reshape(-1, width, samples)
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
        self._tiff.close()


def _is_raw(page: Any) -> bool:
    """Say whether rows can be read straight from the file, however tall its strips are."""
    return bool(page.is_final and not page.is_tiled)


def _chunk(page: Any) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, min(page.rowsperstrip, page.imagelength)


def _stack_axes(level: Any) -> dict[str, int]:
    """Return the sizes of the axes across pages. Bio-Formats takes unnamed ones as time."""
    pairs = zip(level.axes, level.shape, strict=True)
    return {
        axis if axis in "CZ" else "T": size
        for axis, size in pairs
        if axis not in "YXS" and size > 1
    }
