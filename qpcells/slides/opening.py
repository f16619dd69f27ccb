"""Choose the reader that sees a file as QuPath does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.core.images import BIOFORMATS, IMAGEJ, OPENSLIDE, Description, ImageEntry, Level
from qpcells.core.pixels import UnsupportedSlideError
from qpcells.slides.picture import PICTURE_SUFFIXES, PictureReader, read_picture
from qpcells.slides.scanner import OpenSlideReader, openslide_opens, scanner_format
from qpcells.slides.slide import Slide
from qpcells.slides.tiff import TiffReader

_TIFF_SUFFIXES = (".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")
SLIDE_SUFFIXES = (*PICTURE_SUFFIXES, *_TIFF_SUFFIXES, ".ndpi", ".mrxs", ".scn")
_PLAIN_TIFF = ("aperio", "generic-tiff")  # OpenSlide adds nothing to these
_SAME_IN_BIOFORMATS = "hamamatsu"
_HARMLESS_ARGS = ("--no-crop", "--background", "--bfOptions", "--checkBioformats")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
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


def _series(args: Sequence[str]) -> int:
    words = [word for arg in args for word in str(arg).split("=", 1)]
    series = 0
    for word, value in zip(words, [*words[1:], ""], strict=False):
        if word in ("--series", "-s") and value.isdigit():
            series = int(value)
        elif word.startswith("-") and not word.startswith(_HARMLESS_ARGS):
            raise UnsupportedSlideError(
                f"QuPath opens it with '{word}', which qpcells cannot reproduce."
            )
    return series


def open_file(path: Path, provider: str, args: Sequence[str], read_scale: bool) -> Slide:
    if provider not in (OPENSLIDE, BIOFORMATS, IMAGEJ):
        raise UnsupportedSlideError(
            f"QuPath opens it with {provider}, which qpcells cannot reproduce."
        )
    series, vendor, suffix = _series(args), scanner_format(path), path.suffix.lower()
    if provider == OPENSLIDE and vendor not in (None, *_PLAIN_TIFF):
        reader = OpenSlideReader(path)
        slide = Slide(reader, str(path))
        if reader.bounds and "--no-crop" not in args:
            region = dict(zip(("x", "y", "width", "height"), reader.bounds, strict=True))
            slide.wrap({"builderType": "cropped", "region": region})
        return slide
    if vendor == _SAME_IN_BIOFORMATS and not series:
        return Slide(OpenSlideReader(path), str(path))
    if vendor in _PLAIN_TIFF or (vendor is None and suffix in _TIFF_SUFFIXES):
        return Slide(TiffReader(path, series, read_scale), str(path))
    if suffix in PICTURE_SUFFIXES and not series:
        return Slide(PictureReader(read_picture(path)), str(path))
    if provider == OPENSLIDE:
        raise ValueError("OpenSlide does not recognise it")
    raise UnsupportedSlideError(f"qpcells cannot read {path.name} as Bio-Formats does.")


def describe_file(path: Path) -> tuple[str, Description]:
    """Return the QuPath reader that suits a file, and how that reader will see it."""
    if not path.is_file():
        raise QpcellsError(f"There is no file {path}. Check the path.")
    with _explained(path):
        vendor, suffix = scanner_format(path), path.suffix.lower()
        if vendor is None and suffix not in SLIDE_SUFFIXES:
            raise QpcellsError(
                f"{path} is in no format that qpcells reads by itself. If QuPath can open it, "
                "add it to the project there."
            )
        provider = IMAGEJ if suffix in PICTURE_SUFFIXES else OPENSLIDE
        if suffix in _TIFF_SUFFIXES and vendor in (None, *_PLAIN_TIFF):
            tiff = TiffReader(path, read_scale=False)
            tiff.close()
            if tiff.is_ome or not tiff.description.is_rgb or not openslide_opens(path):
                provider = BIOFORMATS
        with open_file(path, provider, [], read_scale=True) as slide:
            seen = slide.description
        if provider != OPENSLIDE:
            return provider, seen
        # The stored levels must be the ones that QuPath's OpenSlide will offer.
        scanner = OpenSlideReader(path)
        scanner.close()
        levels = scanner.description.levels
        if (seen.width, seen.height) != levels[0][1:]:
            steps = [level.downsample for level in levels]
            levels = tuple(
                Level(s, max(int(seen.width / s), 1), max(int(seen.height / s), 1)) for s in steps
            )
        return provider, replace(seen, levels=levels)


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
    with _explained(path):
        slide = open_file(
            path, provider, inner.get("args") or [], not (stored and stored.pixel_size)
        )
    try:
        with _explained(path):
            _require_size(slide, inner.get("metadata"), path)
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
