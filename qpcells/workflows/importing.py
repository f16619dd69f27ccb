"""`qpcells import`."""

import gc
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from qpcells.core.classes import class_colour
from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry
from qpcells.core.objects import Colour
from qpcells.core.regions import USUAL_PIXEL
from qpcells.projects.backends import BackendChoice
from qpcells.projects.exchange.adding import Placed, add_placed
from qpcells.projects.exchange.features import Feature, Imported
from qpcells.projects.exchange.reading import batches_of, read_file, read_type_info
from qpcells.projects.locating import SlideFinder
from qpcells.projects.project import PathLike, Project
from qpcells.projects.saving import Change
from qpcells.workflows.common import Failures, listed, log
from qpcells.workflows.opening import to_file_pixels

_KINDS = {"annotations": "annotation", "detections": "detection"}


@dataclass(frozen=True)
class ImageImport:
    name: str
    file: Path
    annotations: int
    detections: int
    already_there: int


@dataclass
class ImportResult:
    images: list[ImageImport] = field(default_factory=list)


def import_objects(
    project: PathLike,
    files: PathLike | Iterable[PathLike],
    *,
    image: str | None = None,
    as_kind: str | None = None,
    scale: float | None = None,
    type_info: PathLike | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    dry_run: bool = False,
    backend: str = "auto",
) -> ImportResult:
    """Add other tools' annotations or detections to the images that the files are named after.

    `as_kind` makes every object one of `annotations` or `detections`. `scale` is how many of
    the image's pixels one of the files' spans. `type_info` is HoVer-Net's table of class names.
    """
    opened, failures, result = Project(project), Failures(), ImportResult()
    finder = opened.finder(listed(slides))
    target = opened.one_named(image) if image else None
    if as_kind and as_kind.lower() not in _KINDS:
        raise QpcellsError(f"Cannot import objects as '{as_kind}'. Use {' or '.join(_KINDS)}.")
    if scale is not None and not 0 < scale < math.inf:
        raise QpcellsError(
            f"--scale {scale:g} is not above zero. Give the files' downsample, such as 2."
        )
    kind = as_kind and _KINDS[as_kind.lower()]
    types = read_type_info(Path(type_info)) if type_info else {}

    with BackendChoice("builtin" if dry_run else backend, log.warning) as choice:
        change = Change(opened, "import", choice.backend)
        for path in (Path(file).expanduser() for file in listed(files)):
            with failures.of(), _no_garbage_collection():
                for names, imported in read_file(path, types):
                    entry = target or _image_for(opened, names, path)
                    matrix = _placement(imported, entry, finder, scale, path)
                    batches = (_as_kind(batch, kind) for batch in batches_of(imported, path))
                    placed = Placed(batches, matrix, entry.description, str(path))
                    if placed.without_extent:
                        imported.notes.append(
                            f"{placed.without_extent} shape(s) with no area were left out."
                        )
                    for note in imported.notes:
                        log.warning("%s: %s", path.name, note)
                    colours = {
                        name: class_colour(name, imported.class_colours)
                        for name in placed.class_names
                    }
                    result.images.append(_add(change, entry, placed, colours, path, dry_run))
    return failures.checked(result)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Python would search the millions of parsed lists for cycles again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _image_for(project: Project, names: Sequence[str], path: Path) -> ImageEntry:
    """Match `a.svs.geojson`, `a.xml` or `a_labels.png` to `a.svs`, by dropping endings."""
    for name in names:
        for end in reversed([*(mark.start() for mark in re.finditer(r"[._ -]", name)), len(name)]):
            # `case_1_2.xml` may be another case than `case_1`, so only words are dropped.
            if re.search(r"\d", name[end:]):
                break
            if project.named(name[:end], by_id=False):
                return project.one_named(name[:end])
    raise QpcellsError(
        f"No image of the project is named like '{names[0]}' in {path}. Name one with --image."
    )


def _placement(
    imported: Imported, image: ImageEntry, finder: SlideFinder, scale: float | None, path: Path
) -> NDArray:
    """Return the 3x3 matrix from the file's coordinates to QuPath's."""
    seen, factors = image.description, (scale or 1.0, scale or 1.0)
    if not scale and imported.in_micrometres:
        if not (seen and seen.pixel_size):
            raise QpcellsError(
                f"{path} is in µm, but {image.name} has no pixel size. Set it in QuPath."
            )
        factors = 1 / seen.pixel_size.width_um, 1 / seen.pixel_size.height_um
    if not scale and imported.magnification:
        if not (seen and seen.magnification):
            raise QpcellsError(
                f"{path} is at {imported.magnification:g}x, but the project has no magnification "
                "for "
                f"{image.name}. Pass --scale: 1 if that is the scan's own, 2 if it is half of it."
            )
        factors = (seen.magnification / imported.magnification,) * 2
    if not scale and imported.size_px and seen:
        (width, height), step = imported.size_px, round(seen.width / imported.size_px[0])
        if not step or abs(seen.width / step - width) >= 1 or abs(seen.height / step - height) >= 1:
            raise QpcellsError(
                f"{path} is {width} x {height} pixels, which is no whole reduction of {image.name} "
                f"({seen.width} x {seen.height}). Check that it covers the whole image, or pass "
                "--scale."
            )
        factors = step, step
    matrix = np.diag([*factors, 1.0])
    if not imported.of_whole_file:
        return matrix
    try:
        return np.asarray(np.linalg.inv(to_file_pixels(image, finder)) @ matrix)
    except QpcellsError as error:
        raise QpcellsError(
            f"{path} counts from the slide file's corner, so {image.name} must be opened. {error}"
        ) from error


def _as_kind(features: list[Feature], kind: str | None) -> list[Feature]:
    if not kind:
        return features
    if kind == "annotation":
        return [replace(feature, kind=kind) for feature in features]
    return [
        replace(feature, shape=shape, kind=kind) if feature.kind == "annotation" else feature
        for feature in features
        for shape in (
            feature.shape.geoms
            if isinstance(feature.shape, shapely.MultiPoint)
            else [feature.shape]
        )
    ]


def _add(
    change: Change,
    image: ImageEntry,
    placed: Placed,
    colours: dict[str, Colour],
    path: Path,
    dry_run: bool,
) -> ImageImport:
    size = (image.description and image.description.pixel_size) or USUAL_PIXEL
    edit_image = change.preview_image if dry_run else change.edit_image
    added = edit_image(image, lambda edit: add_placed(edit, placed, size), colours)
    if colours and not dry_run and (added.annotations or added.detections):
        change.add_classes(colours)
    return ImageImport(
        change.project.label(image), path, added.annotations, added.detections, added.already_there
    )
