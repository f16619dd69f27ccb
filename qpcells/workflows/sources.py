"""Labelled images from wherever the user points: a project or a dataset folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry, PixelSize
from qpcells.core.pixels import Rgb
from qpcells.datasets.fields import ProjectField, Window, cut_fields
from qpcells.datasets.labelled import LabelledImage
from qpcells.datasets.marks import find_marks
from qpcells.datasets.opening import read_dataset
from qpcells.inference.planning import choose_pixel_size
from qpcells.projects.backends import BackendChoice
from qpcells.projects.project import PathLike, Project
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.record import Record, current_record
from qpcells.slides.levels import SCALE_TOLERANCE, best_level
from qpcells.slides.slide import Scale, Slide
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
    ) -> None:
        self.project, self._finder = project, project.finder(slides)
        self._given = None if pixel_size_um is None else PixelSize.given(pixel_size_um)
        self._with_predictions = with_predictions
        self._choice = resources.enter_context(BackendChoice("auto", log.warning))
        self._current = resources.enter_context(ExitStack())
        self._open: tuple[int, Slide] | None = None

    def _slide(self, image: ImageEntry) -> Slide:
        if not self._open or self._open[0] != image.id:
            self._open = None
            self._current.close()
            self._open = (
                image.id,
                self._current.enter_context(open_image(image, self._finder, self._choice)),
            )
        return self._open[1]

    def _read(self, image: ImageEntry, window: Window) -> Rgb:
        try:
            slide = self._slide(image)
            if not slide.description.is_colour:
                raise QpcellsError(
                    "It is not 8-bit colour, which is all that can be learned from. Leave it out."
                )
        except QpcellsError as error:
            raise QpcellsError(f"{self.project.label(image)}: {error}") from error
        scale = Scale(
            window.step_px,
            best_level(slide.description.levels, min(window.step_px) / SCALE_TOLERANCE),
        )
        return slide.read(scale, window.plane, window.left, window.top, window.width, window.height)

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
            fields = cut_fields(
                image, seen, marks, partial(self._read, image), data.image_type or ""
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
