"""The images in a slide file, and how QuPath is to open each."""

import logging
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from PIL import Image
from tifffile import COMPRESSION

from qpcells.core.errors import QpcellsError
from qpcells.core.images import BIOFORMATS, IMAGEJ, OPENSLIDE, Description, Level, Scene
from qpcells.slides.levels import whole_shrink
from qpcells.slides.opening import (
    SLIDE_SUFFIXES,
    explained,
    first_plane_only,
    is_plain_tiff,
    open_file,
)
from qpcells.slides.picture import PICTURE_SUFFIXES
from qpcells.slides.scanner import OpenSlideReader, openslide_opens, scanner_format
from qpcells.slides.tiff import require_whole
from qpcells.slides.tiff_header import TiffHeader

_NOT_TISSUE = re.compile(r"(label|macro( mask)?|overview|thumbnail)( image)?", re.IGNORECASE)
_BIOFORMATS_CODECS = {1, 5, 6, 7, 8, 22610, 32773, 32946, 33003, 33004, 33005, 33007, 34712, 50000}
_QUPATH_DTYPES = ("uint8", "int8", "uint16", "int16", "int32", "float32", "float64")
_NEWER_THAN_QUPATHS = ("argos", "huron", "zeiss")  # QuPath 0.7 has OpenSlide 4.0.0
_SAVE_AGAIN = "To review it, save it as an ordinary OME-TIFF and add that"
_DIMS = {"C": "XYTZC", "Z": "XYCTZ"}  # Bio-Formats has the pages last, in XYCZT


def scenes_of(path: Path) -> list[Scene]:
    """Return at least one. Only an OME-TIFF can have more."""
    if path.is_dir():
        raise QpcellsError(f"{path} is a folder. Name the slides in it, as in {path / '*.svs'}.")
    if not path.is_file():
        raise QpcellsError(f"There is no file {path}. Check the path.")
    with explained(path):
        vendor, suffix = scanner_format(path), path.suffix.lower()
        partly_known = vendor in _NEWER_THAN_QUPATHS and not openslide_opens(path)
        if partly_known or (vendor is None and suffix not in SLIDE_SUFFIXES):
            raise QpcellsError(
                f"{path} is in no format that qpcells reads by itself. If QuPath can open it, "
                "add it to the project there."
            )
        if is_plain_tiff(path, vendor):
            with closing(TiffHeader(path)) as header:
                return _in_tiff(path, header)
        provider = IMAGEJ if suffix in PICTURE_SUFFIXES else OPENSLIDE
        with open_file(path, provider, [], read_scale=True) as slide:
            seen = slide.description
        return [_in_picture(path, seen) if provider == IMAGEJ else _in_openslide(path, seen)]


def _in_picture(path: Path, seen: Description) -> Scene:
    with Image.open(path) as picture:
        obstacle = f"its colours are in a palette. {_SAVE_AGAIN}" if picture.mode == "P" else None
    return Scene(path, path.name, IMAGEJ, (), seen, obstacle)


def _in_openslide(path: Path, seen: Description) -> Scene:
    """The stored levels must be the ones that QuPath's OpenSlide will offer."""
    with closing(OpenSlideReader(path)) as scanner:
        theirs = scanner.description
    levels = tuple(dict.fromkeys(theirs.levels))  # it lists each focal plane as a level
    if (seen.width, seen.height) != levels[0][1:]:
        steps = [level.downsample for level in levels]
        levels = tuple(
            Level(s, max(int(seen.width / s), 1), max(int(seen.height / s), 1)) for s in steps
        )
    seen = replace(seen, levels=levels, pixel_size=seen.pixel_size or theirs.pixel_size)
    scene = Scene(path, path.name, OPENSLIDE, (), first_plane_only(seen))
    if scanner.vendor in _NEWER_THAN_QUPATHS:
        remedy = "To review it, add it to the project in QuPath"
        return replace(scene, obstacle=f"its OpenSlide lacks this format. {remedy}")
    return replace(scene, whole=scanner.dicom_series)


def _in_tiff(path: Path, header: TiffHeader) -> list[Scene]:
    every = [header.describe(series) for series in range(header.series_count)]
    chosen = _scans(header, every)
    for series in chosen:
        require_whole(header.file.series[series])
    if not header.file.is_ome and every[0].is_rgb and openslide_opens(path):
        return [_in_openslide(path, every[0])]
    return [_in_bioformats(path, header, n, every[n], len(chosen) == 1) for n in chosen]


def _in_bioformats(
    path: Path, header: TiffHeader, series: int, seen: Description, alone: bool
) -> Scene:
    args, axes = ["--series", str(series)], "".join(header.axes(series))
    if header.is_bare and axes in _DIMS:
        args += ["--dims", _DIMS[axes]]
    stack, cause = header.file.series[series], _obstacle(header, series, seen)
    return Scene(
        path,
        path.name if alone else f"{path.name} - {stack.name or f'Series {series}'}",
        BIOFORMATS,
        tuple(args),
        seen,
        obstacle=cause and f"{cause}. {_SAVE_AGAIN}",
        whole=(stack.pages[0] or stack.keyframe).parent.filehandle.path,
    )


def _scans(header: TiffHeader, every: list[Description]) -> list[int]:
    """Leave out labels, overviews, and the levels of a pyramid that was flattened into series."""
    kept = []
    for series, seen in enumerate(every):
        name, before = header.file.series[series].name.strip(), every[max(series - 1, 0)]
        if _NOT_TISSUE.fullmatch(name):
            continue
        if whole_shrink((before.width, before.height), (seen.width, seen.height)) in (None, 1):
            kept.append(series)
        elif seen.pixel_size and seen.pixel_size == before.pixel_size:
            logging.getLogger("qpcells").warning(
                "Series %d of %s was left out, as a smaller copy of the one before. If it is a "
                "scene of its own, add it in QuPath.",
                series,
                header.file.filename,
            )
    fine = [series for series in kept if (size := every[series].pixel_size) and size.believable]
    return fine or kept or [0]


def _obstacle(header: TiffHeader, series: int, seen: Description) -> str | None:
    stack, axes = header.file.series[series], header.axes(series)
    page, irregular = stack.keyframe, stack.is_truncated or len(header.file.series) > 1
    if page.compression not in _BIOFORMATS_CODECS:
        return f"it is compressed as {COMPRESSION(page.compression).name}"
    if seen.dtype not in _QUPATH_DTYPES:
        return f"its pixels are {seen.dtype}"
    if header.is_bare and axes and (irregular or len(axes) > 1):
        return "only an OME or ImageJ header would tell it the order of the pages"
    if page.samplesperpixel > 1 and "C" in axes:
        return "each of its channels has several samples"
    if page.samplesperpixel == 4 and seen.dtype == "uint8" and not seen.is_rgb:
        return "its four channels share a page, like RGB with transparency"
    return None
