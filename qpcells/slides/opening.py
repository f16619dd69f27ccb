"""Choose the reader that sees a file as QuPath does."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.core.images import BIOFORMATS, IMAGEJ, OPENSLIDE, Description, ImageEntry
from qpcells.core.pixels import UnsupportedSlideError
from qpcells.slides.picture import PICTURE_SUFFIXES, PictureReader, read_picture
from qpcells.slides.scanner import OpenSlideReader, scanner_format
from qpcells.slides.slide import Slide
from qpcells.slides.tiff import TiffReader

_TIFF_SUFFIXES = (".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")
SLIDE_SUFFIXES = (*PICTURE_SUFFIXES, *_TIFF_SUFFIXES, ".ndpi", ".mrxs", ".scn")
_PLAIN_TIFF = ("aperio", "generic-tiff")  # OpenSlide adds nothing to these
_SAME_IN_BIOFORMATS = "hamamatsu"
_HARMLESS_ARGS = ("--no-crop", "--background", "--bfOptions", "--checkBioformats")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except QpcellsError, MemoryError:
        raise
    except Exception as error:  # each format's library has errors of its own
        cause = getattr(error, "strerror", None) or str(error) or "it is damaged"
        if isinstance(error, IndexError):
            cause = "it is cut short"
        raise QpcellsError(
            f"Cannot read the slide {path}: {cause.rstrip('.')}. Check that the file is whole "
            "and readable, and copy it again from the scanner if not."
        ) from error


def _options(args: Sequence[str]) -> tuple[int, str | None]:
    """Return the series, and the axis that a bare stack's pages were given."""
    words = [word for arg in args for word in str(arg).split("=", 1)]
    series, pages_as = 0, None
    for word, value in zip(words, [*words[1:], ""], strict=False):
        if word in ("--series", "-s") and value.isdigit():
            series = int(value)
        elif word == "--dims" and re.fullmatch("XY[CZT]{3}", value.upper()):
            pages_as = value[-1].upper()
        elif word.startswith("-") and not word.startswith(_HARMLESS_ARGS):
            raise UnsupportedSlideError(
                f"QuPath opens it with '{word}', which qpcells cannot reproduce."
            )
    return series, pages_as


def is_plain_tiff(path: Path, vendor: str | None) -> bool:
    return vendor in _PLAIN_TIFF or (vendor is None and path.suffix.lower() in _TIFF_SUFFIXES)


def first_plane_only(seen: Description) -> Description:
    return replace(seen, size_z=1, size_t=1)


def open_file(path: Path, provider: str, args: Sequence[str], read_scale: bool) -> Slide:
    if provider not in (OPENSLIDE, BIOFORMATS, IMAGEJ):
        raise UnsupportedSlideError(
            f"QuPath opens it with {provider}, which qpcells cannot reproduce."
        )
    (series, pages_as), vendor = _options(args), scanner_format(path)
    if is_plain_tiff(path, vendor):
        return Slide(TiffReader(path, series, pages_as, read_scale), str(path))
    if provider == OPENSLIDE and vendor:
        reader = OpenSlideReader(path)
        slide = Slide(reader, str(path))
        if reader.bounds and "--no-crop" not in args:
            region = dict(zip(("x", "y", "width", "height"), reader.bounds, strict=True))
            slide.wrap({"builderType": "cropped", "region": region})
        return slide
    as_stored = not (series or pages_as)
    if vendor == _SAME_IN_BIOFORMATS and as_stored:
        return Slide(OpenSlideReader(path), str(path))
    if path.suffix.lower() in PICTURE_SUFFIXES and as_stored:
        return Slide(PictureReader(read_picture(path)), str(path))
    if provider == OPENSLIDE:
        raise ValueError("OpenSlide does not recognise it")
    raise UnsupportedSlideError(f"qpcells cannot read {path.name} as Bio-Formats does.")


def open_slide(image: ImageEntry, find: Callable[[str], Path]) -> Slide:
    """Open an image of a project. `find` turns a stored URI into a file."""
    *wrappers, inner = image.builders()
    if inner.get("builderType") != "uri":
        raise UnsupportedSlideError(
            f"QuPath shows it through a server of the kind '{inner.get('builderType')}', "
            "which qpcells cannot reproduce."
        )
    uri = str(inner.get("uri"))
    if not uri.lower().startswith("file:"):
        raise UnsupportedSlideError(f"Its slide is not a file, but {uri}.")
    path, stored = find(uri), image.description
    provider = inner.get("providerClassName") or OPENSLIDE
    with explained(path):
        slide = open_file(
            path, provider, inner.get("args") or [], not (stored and stored.pixel_size)
        )
    try:
        with explained(path):
            _require_size(slide, inner.get("metadata"), path)
            _match_planes(slide, stored, path)
            for wrapper in reversed(wrappers):
                slide.wrap(wrapper)
                _require_size(slide, wrapper.get("metadata"), path)
    except BaseException:
        slide.close()
        raise
    if stored and stored.pixel_size:
        slide.use_pixel_size(stored.pixel_size)
    if stored:
        slide.use_channel_names(stored.channels)
    return slide


def _require_size(slide: Slide, stored: dict[str, int] | None, path: Path) -> None:
    seen = slide.description
    if stored and (stored["width"], stored["height"]) != (seen.width, seen.height):
        raise UnsupportedSlideError(
            f"The project says that it is {stored['width']} x {stored['height']} pixels, but "
            f"{path} reads as {seen.width} x {seen.height}, so cells could land in the wrong "
            "place. Check that this is the right file."
        )


def _match_planes(slide: Slide, stored: Description | None, path: Path) -> None:
    """Readers differ on a stack's axes, and cells on a plane that QuPath lacks would not show."""
    if not stored:
        return
    ours, theirs = ((seen.size_z, seen.size_t) for seen in (slide.description, stored))
    if theirs == (1, 1):
        slide.description = first_plane_only(slide.description)
    elif ours not in ((1, 1), theirs):
        raise UnsupportedSlideError(
            f"The project gives it {theirs[0]} slices and {theirs[1]} time points, but {path} "
            f"reads as {ours[0]} and {ours[1]}, so cells could land on the wrong plane. Make a "
            "project for it with `qpcells new`."
        )
