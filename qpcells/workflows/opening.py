"""Open a project's image with our own readers, or failing that with QuPath's."""

import numpy as np
from numpy.typing import NDArray

from qpcells.core.errors import QpcellsError
from qpcells.core.images import OPENSLIDE, ImageEntry
from qpcells.core.pixels import UnsupportedSlideError
from qpcells.projects.backends import BackendChoice
from qpcells.projects.locating import SlideFinder
from qpcells.projects.paquo.backend import PaquoBackend
from qpcells.projects.paquo.pixels import QuPathReader
from qpcells.slides.opening import open_slide
from qpcells.slides.slide import Slide

_NEVER_CROPPED = (".svs", ".ndpi", ".png", ".jpg", ".jpeg")


def open_image(image: ImageEntry, finder: SlideFinder, choice: BackendChoice) -> Slide:
    try:
        return open_slide(image, finder.find)
    except UnsupportedSlideError as error:
        if not isinstance(backend := choice.backend, PaquoBackend):
            raise QpcellsError(
                f"{error} With QuPath installed, --backend paquo reads it through QuPath's own "
                "readers."
            ) from error
        try:
            return Slide(QuPathReader(backend.session, image, finder.find), image.name)
        except QpcellsError as second:
            raise QpcellsError(f"{error} {second}") from second


def to_file_pixels(image: ImageEntry, finder: SlideFinder) -> NDArray[np.int_]:
    """Return the 3x3 matrix from QuPath's pixels to the slide file's, which other tools use.

    The slide is opened only if QuPath may show a part of it, since no project stores that offset.
    """
    builder = image.builder
    uncropped = builder.get("providerClassName") != OPENSLIDE or "--no-crop" in (
        builder.get("args") or []
    )
    uri = str(builder.get("uri")).lower()
    if builder.get("builderType") == "uri" and (uncropped or uri.endswith(_NEVER_CROPPED)):
        return np.eye(3, dtype=int)
    with open_slide(image, finder.find) as slide:
        return slide.to_file
