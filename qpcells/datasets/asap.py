"""A folder of slides or pictures, each with an ASAP XML of dots inside drawn regions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import shapely

from qpcells.core.errors import QpcellsError
from qpcells.core.files import read_limited
from qpcells.core.images import ImageEntry, PixelSize
from qpcells.core.objects import Annotation
from qpcells.core.pixels import Rgb
from qpcells.core.regions import Role, class_words, role_of
from qpcells.datasets.fields import Window, cut_fields
from qpcells.datasets.labelled import MAX_PICTURE_BYTES, TRAIN, LabelledImage, split_named
from qpcells.datasets.marks import drawn_marks
from qpcells.datasets.public import explained, with_pictures
from qpcells.projects.exchange.xml_files import read_xml
from qpcells.slides.opening import SLIDE_SUFFIXES, open_file
from qpcells.slides.scenes import scenes_of
from qpcells.slides.slide import Slide

_WHOLE_UP_TO_PIXELS = 50e6


def is_asap(path: Path) -> bool:
    with explained(path), path.open("rb") as file:
        return b"ASAP_Annotations" in file.read(1000).replace(b"\0", b"")


def _read(opened: Callable[[], Slide], window: Window) -> Rgb:
    with opened() as slide:
        return window.read(slide)


def read_asap(folder: Path, files: list[Path], size_um: float | None) -> Iterator[LabelledImage]:
    """Every drawn region counts as fully labelled; a picture that has none does as a whole."""
    for number, (file, picture) in enumerate(with_pictures(folder, files, SLIDE_SUFFIXES), 1):
        # ASAP counts from the file's corner, where QuPath may crop.
        scene = scenes_of(picture)[0]
        opened = partial(open_file, picture, scene.provider, [*scene.args, "--no-crop"], True)
        with opened() as slide:
            seen = slide.description
        size = PixelSize.given(size_um) if size_um else seen.pixel_size
        if not (size and size.believable):
            raise QpcellsError(f"{picture} has no believable pixel size. Pass --pixel-size.")
        if not seen.is_colour:
            raise QpcellsError(f"{picture} is not 8-bit colour. Import {file.name} into a project.")
        with explained(file):
            features = read_xml(read_limited(file, MAX_PICTURE_BYTES)).features
        annotations = [Annotation(f.shape, f.class_name, f.name) for f in features]
        regions = [a for a in annotations if role_of(a, size) is not Role.LABEL]
        if all("ignore" in class_words(region) for region in regions):
            if seen.width * seen.height > _WHOLE_UP_TO_PIXELS:
                raise QpcellsError(
                    f"{file} has no region. Draw one around each fully labelled part."
                )
            annotations.append(Annotation(shapely.box(0, 0, seen.width, seen.height)))
        name = picture.relative_to(folder).with_suffix("").as_posix()
        entry, split = (
            ImageEntry(number, name, {}),
            split_named(picture.relative_to(folder.parent).parts[:-1]),
        )
        marks, seen = drawn_marks(annotations, size), replace(seen, pixel_size=size)
        for field in cut_fields(entry, seen, marks, partial(_read, opened), ""):
            yield field.image if split == TRAIN else replace(field.image, split=split)
