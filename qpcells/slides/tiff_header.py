"""What a TIFF says about its images, read as QuPath's Bio-Formats reads it."""

import math
import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree
from tifffile import COMPRESSION, PHOTOMETRIC, RESUNIT

from qpcells.core.images import Description, PixelSize
from qpcells.core.objects import Colour, unpack_colour
from qpcells.core.pixels import UnsupportedSlideError
from qpcells.slides.levels import pyramid

_UM_PER_UNIT = {
    **dict.fromkeys(("µm", "um", "micron", "microns", "\\u00B5m"), 1),
    **{"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6},
}
_COLOUR = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
_DECODED_AS_RGB = ("JPEG", "JP2")  # parts of the names of the codecs that undo YCbCr


class TiffHeader:
    """Holds the file open. `pages_as` names the axis of a bare stack of pages: C, Z or T."""

    def __init__(self, path: Path, pages_as: str | None = None) -> None:
        self._path, self._pages_as = path, pages_as
        self.file = tifffile.TiffFile(path)
        try:
            if self.file.is_shaped and len(self.file.series) > 1 and not self._own_axes(0):
                # Pages that were written one at a time are one stack to Bio-Formats.
                self.file.close()
                self.file = tifffile.TiffFile(path, is_shaped=False)
            if pages_as and not (self.is_bare and len(self._own_axes(0)) < 2):
                raise UnsupportedSlideError(
                    "QuPath opens it with '--dims', which qpcells cannot reproduce."
                )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.file.close()

    @property
    def is_bare(self) -> bool:
        """Whether it lacks a header that Bio-Formats knows, so that its pages count as time."""
        return not (self.file.is_ome or self.file.is_imagej or self.file.is_qpi or self.file.is_svs)

    @property
    def series_count(self) -> int:
        """Only in OME-TIFF does Bio-Formats number the series as the file lists them."""
        return len(self.file.series) if self.file.is_ome else 1

    def _own_axes(self, series: int) -> dict[str, int]:
        stack = self.file.series[series]
        axes: dict[str, int] = {}
        for axis, size in zip(stack.axes, stack.shape, strict=True):
            # The later axes lie within a page, whatever they are called.
            if size > 1 and math.prod(axes.values()) < stack.size // stack.keyframe.size:
                named = axis if axis in "CZ" else "T"
                axes[named] = axes.get(named, 1) * size
        return axes

    def axes(self, series: int) -> dict[str, int]:
        """Return the sizes of the axes across pages, the slowest first."""
        return {self._pages_as or axis: size for axis, size in self._own_axes(series).items()}

    def describe(self, series: int, read_scale: bool = True) -> Description:
        levels, axes = self.file.series[series].levels, self.axes(series)
        page = levels[0].keyframe
        self._require_known_colours(page)
        coloured = page.photometric in _COLOUR or page.samplesperpixel == 3
        is_rgb = coloured and page.dtype == np.uint8 and "C" not in axes
        count = 3 if is_rgb else page.samplesperpixel * axes.get("C", 1)
        channels = self._channels(series)
        channels = channels if len(channels) == count and not is_rgb else [(None, None)] * count
        names = [name or f"Channel {number}" for number, (name, _) in enumerate(channels, 1)]
        size, magnification = self._scale(series) if read_scale else (None, None)
        return Description(
            width=page.imagewidth,
            height=page.imagelength,
            pixel_size=size,
            is_rgb=is_rgb,
            channels=Description.channels if is_rgb else tuple(names),
            channel_colours=tuple(colour for _, colour in channels),
            dtype=str(page.dtype),
            size_z=axes.get("Z", 1),
            size_t=axes.get("T", 1),
            levels=pyramid([(v.keyframe.imagewidth, v.keyframe.imagelength) for v in levels]),
            magnification=magnification,
        )

    def _require_known_colours(self, page: Any) -> None:
        kind, codec = PHOTOMETRIC(page.photometric), COMPRESSION(page.compression).name
        raw = kind is PHOTOMETRIC.YCBCR and not any(part in codec for part in _DECODED_AS_RGB)
        if raw or kind not in (*_COLOUR, *_GREY):
            name = "CMYK" if kind is PHOTOMETRIC.SEPARATED else kind.name
            raise UnsupportedSlideError(
                f"{self._path} stores its colours as {name}, which qpcells cannot read. "
                "Save it as RGB."
            )

    @cached_property
    def _ome_pixels(self) -> list[Any]:
        return ElementTree.fromstring(self.file.ome_metadata or "").findall(".//{*}Pixels")

    def _scale(self, series: int) -> tuple[PixelSize | None, float | None]:
        page = self.file.series[series].keyframe
        if self.file.is_ome:
            pixels = self._ome_pixels[series]
            with suppress(KeyError, ValueError):
                units = (_UM_PER_UNIT[pixels.get(f"PhysicalSize{a}Unit", "µm")] for a in "XY")
                sizes = (float(pixels.attrib[f"PhysicalSize{axis}"]) for axis in "XY")
                return PixelSize(*(s * u for s, u in zip(sizes, units, strict=True))), None
            return None, None
        with suppress(ZeroDivisionError):
            if unit_um := _UM_PER_UNIT.get((self.file.imagej_metadata or {}).get("unit", "")):
                return PixelSize(*(unit_um / dots for dots in page.resolution)), None
            if self.file.is_svs:
                return self._aperios_scale()
            if "XResolution" in page.tags and page.resolutionunit != RESUNIT.NONE:
                dots_per_um = page.get_resolution(RESUNIT.MICROMETER)
                return PixelSize(*(1 / dots for dots in dots_per_um)), None
        return None, None

    def _aperios_scale(self) -> tuple[PixelSize | None, float | None]:
        import tiffslide  # slow to import, and a project usually stores the pixel size

        with warnings.catch_warnings(action="ignore"), self._path.open("rb") as file:
            try:
                header = tiffslide.TiffSlide(file).properties
                size = PixelSize(float(header["tiffslide.mpp-x"]), float(header["tiffslide.mpp-y"]))
                return size, float(header["tiffslide.objective-power"] or 0) or None
            except NotImplementedError, TypeError, ValueError:
                return None, None

    def _channels(self, series: int) -> list[tuple[str | None, Colour | None]]:
        if self.file.is_ome:
            listed = self._ome_pixels[series].findall("{*}Channel")
            return [(channel.get("Name"), _colour(channel.get("Color"))) for channel in listed]
        if self.file.is_qpi:
            return [_qptiff_channel(page.aspage()) for page in self.file.series[0].pages if page]
        return [(name, None) for name in (self.file.imagej_metadata or {}).get("Labels") or ()]


def _qptiff_channel(page: Any) -> tuple[str, Colour | None]:
    header = ElementTree.fromstring(page.description.encode("utf-16"))
    dye, marker, colour = (header.findtext(t, "").strip() for t in ("Name", "Biomarker", "Color"))
    name = f"{marker} ({dye})" if marker and dye not in ("", marker) else marker or dye
    return name, _colour(colour)


def _colour(text: str | None) -> Colour | None:
    """QPTIFF lists red, green and blue, and OME packs RGBA into one number."""
    with suppress(ValueError):
        match [int(part) for part in (text or "").split(",")]:
            case [red, green, blue]:
                return red % 256, green % 256, blue % 256
            case [rgba]:
                return unpack_colour(rgba >> 8)
    return None
