"""Labelled images from wherever the user points: a project or a dataset folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry, ImageType, PixelSize
from qpcells.core.pixels import Rgb
from qpcells.datasets.fields import ProjectField, Window, cut_fields
from qpcells.datasets.labelled import LabelledImage
from qpcells.datasets.marks import find_marks
from qpcells.datasets.opening import read_dataset
from qpcells.inference.choosing import choose_pixel_size, choose_stains
from qpcells.markers.names import nuclear_channels
from qpcells.projects.backends import BackendChoice
from qpcells.projects.project import PathLike, Project
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.record import Record, current_record
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.slide import Slide
from qpcells.workflows.common import log
from qpcells.workflows.opening import open_image


def is_project(source: Path) -> bool:
    return source.suffix.lower() == ".qpproj" or any(source.glob("*.qpproj"))


@dataclass(frozen=True)
class ImageFields:
    fields: list[ProjectField]
    data: DataFile
    record: Record


class ProjectLabels:
    """Reads a project's labels. One slide at a time stays open, until `resources` closes."""

    def __init__(
        self,
        project: Project,
        resources: ExitStack,
        slides: Sequence[PathLike] = (),
        pixel_size_um: float | None = None,
        with_predictions: bool = False,
        nuclear: str | None = None,
    ) -> None:
        self.project, self._finder = project, project.finder(slides)
        self._given = None if pixel_size_um is None else PixelSize.given(pixel_size_um)
        self._with_predictions, self._nuclear = with_predictions, nuclear
        self._choice = resources.enter_context(BackendChoice("auto", log.warning))
        self._current = resources.enter_context(ExitStack())
        self._open: tuple[int, Slide] | None = None
        self._signal: NuclearSignal | None = None

    def _slide(self, image: ImageEntry) -> Slide:
        if not self._open or self._open[0] != image.id:
            self._open = self._signal = None
            self._current.close()
            self._open = (
                image.id,
                self._current.enter_context(open_image(image, self._finder, self._choice)),
            )
        return self._open[1]

    def _read(self, image: ImageEntry, fluorescent: bool, window: Window) -> Rgb:
        try:
            slide = self._slide(image)
            if fluorescent and not self._signal:
                slide.use_pixel_size(choose_pixel_size(image, slide.description, self._given)[0])
                self._signal = NuclearSignal(
                    slide, nuclear_channels(self._nuclear, slide.description.channels)
                )
            return window.read(slide, self._signal)
        except QpcellsError as error:
            raise QpcellsError(f"{self.project.label(image)}: {error}") from error

    def of(self, image: ImageEntry) -> Iterator[ImageFields]:
        """Yield once, while the image's data file is open; not at all if it has no objects."""
        with self.project.read(image) as data:
            if not (data.drawn or data.detections):
                return
            stored = image.description
            seen = stored if stored and stored.pixel_size else self._slide(image).description
            seen = replace(
                seen, pixel_size=(size := choose_pixel_size(image, seen, self._given)[0])
            )
            record = current_record(self.project, image, data.index)
            marks = find_marks(data, record, size, self._with_predictions)
            for note in marks.notes:
                log.warning("%s: %s", self.project.label(image), note)
            stain = data.image_type if seen.is_colour else ImageType.FLUORESCENCE
            read = partial(self._read, image, stain is ImageType.FLUORESCENCE)
            fields = cut_fields(
                image, seen, marks, read, stain or "", choose_stains(data, stain) if stain else None
            )
            yield ImageFields(list(fields), data, record)

    def all(self) -> Iterator[ImageFields]:
        for image in self.project.images:
            try:
                yield from self.of(image)
            except QpcellsError as error:
                raise QpcellsError(f"{self.project.label(image)}: {error}") from error


def labelled_images(
    source: Path, resources: ExitStack, slides: Sequence[PathLike], pixel_size_um: float | None
) -> list[LabelledImage]:
    if not is_project(source):
        return read_dataset(source, pixel_size_um)
    labels = ProjectLabels(Project(source), resources, slides, pixel_size_um)
    return [field.image for image in labels.all() for field in image.fields]


NO_LABELS = (
    "has no labels. In QuPath, click every cell in a region of class Training, or correct the "
    "cells "
    "in a region and mark it as reviewed; then save."
)
