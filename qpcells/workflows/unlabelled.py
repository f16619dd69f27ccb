"""Patches of tissue from a project or a dataset, from which a CycleGAN learns a look."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from qpcells.core.classes import NUCLEUS, class_parts
from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageEntry, ImageType, PixelSize
from qpcells.core.pixels import Rgb
from qpcells.core.raster import cast_rays, label_centres, paint_shapes
from qpcells.core.tables import column_name
from qpcells.datasets.labelled import TEST, LabelledImage
from qpcells.datasets.opening import read_dataset
from qpcells.inference.choosing import choose_pixel_size
from qpcells.inference.looks import generator_input
from qpcells.markers.names import distinct, nuclear_channels
from qpcells.models.compact.layout import USUAL_PIXEL_UM
from qpcells.projects.backends import BackendChoice
from qpcells.projects.project import PathLike, Project
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.overview import tissue_boxes
from qpcells.training.fields import load_field
from qpcells.training.rendering import pieces
from qpcells.workflows.common import log
from qpcells.workflows.opening import open_image
from qpcells.workflows.sources import is_project

_PATCH_PX = 256


@dataclass(frozen=True)
class Patch:
    pixels: NDArray[np.uint8]
    """What a generator takes."""
    picture: Rgb
    """What a detector takes."""
    mucin: tuple[NDArray, NDArray] | None = None
    """The centres and rays of the goblets that the project holds here."""


@dataclass(frozen=True)
class Unlabelled:
    source: str
    patient: str
    metadata: Mapping[str, str]
    channels: tuple[str, ...]
    """Empty for a colour image."""
    patches: Callable[[int, Sequence[str]], Iterator[Patch]]
    """Gives at most so many, with these channels."""


def unlabelled_images(
    source: Path, resources: ExitStack, slides: Sequence[PathLike], pixel_size_um: float | None
) -> list[Unlabelled]:
    """A dataset's test split is left out."""
    if not is_project(source):
        images = (image for image in read_dataset(source, pixel_size_um) if image.split != TEST)
        name = source.absolute().name
        return [
            Unlabelled(name, i.patient, i.metadata, (), partial(_of_picture, i)) for i in images
        ]
    project, found = Project(source), []
    choice = resources.enter_context(BackendChoice("auto", log.warning))
    reader = _ProjectPatches(project, slides, choice, pixel_size_um)
    for image in project.images:
        metadata = {column_name(key): value for key, value in image.metadata.items()}
        patient = metadata.get("patient") or image.name
        found.append(
            Unlabelled(
                project.folder.name,
                patient,
                metadata,
                reader.channels(image),
                partial(reader.of, image),
            )
        )
    return found


def _of_picture(image: LabelledImage, count: int, _: Sequence[str]) -> Iterator[Patch]:
    parts = list(pieces(load_field(image, USUAL_PIXEL_UM, [NUCLEUS], {}), _PATCH_PX))
    return (Patch(part.rgb.copy(), part.rgb) for part in parts[:: -(-len(parts) // count)])


class _ProjectPatches:
    def __init__(
        self,
        project: Project,
        slides: Sequence[PathLike],
        choice: BackendChoice,
        pixel_size_um: float | None,
    ) -> None:
        self._project, self._open = (
            project,
            partial(open_image, finder=project.finder(slides), choice=choice),
        )
        self._given = None if pixel_size_um is None else PixelSize.given(pixel_size_um)

    def channels(self, image: ImageEntry) -> tuple[str, ...]:
        if not (seen := image.description):
            with self._open(image) as slide:
                seen = slide.description
        with self._project.read(image) as data:
            glowing = not seen.is_colour or data.image_type is ImageType.FLUORESCENCE
        return tuple(distinct(seen.channels)) if glowing else ()

    def of(self, image: ImageEntry, count: int, channels: Sequence[str]) -> Iterator[Patch]:
        try:
            yield from self._patches(image, count, channels)
        except QpcellsError as error:
            raise QpcellsError(f"{self._project.label(image)}: {error}") from error

    def _patches(self, image: ImageEntry, count: int, channels: Sequence[str]) -> Iterator[Patch]:
        with self._project.read(image) as data:
            goblet = [("goblet" in class_parts(name.casefold())) for name in data.index.class_names]
            goblets = data.cells_at(np.array(goblet, bool)[data.index.class_index])
        shapes = np.where(
            shapely.is_missing(n := goblets.nuclei.shapes()), goblets.outlines.shapes(), n
        )
        with self._open(image) as slide:
            slide.use_pixel_size(choose_pixel_size(image, slide.description, self._given)[0])
            seen, scale, read = (
                slide.description,
                slide.scale(USUAL_PIXEL_UM),
                generator_input(slide, channels),
            )
            glow = NuclearSignal(slide, nuclear_channels(None, seen.channels)) if channels else None
            for box in tissue_boxes(slide, scale, count, _PATCH_PX, glow.where() if glow else None):
                pixels, mucin = read(scale, seen.default_plane, *box), None
                xy = goblets.index.xy_px / scale.step_px - box[:2]
                if (near := ((xy >= 0) & (xy < box[2:])).all(axis=1)).any():
                    moved = shapely.transform(
                        shapes[near], lambda p, box=box: p / scale.step_px - box[:2]
                    )  # type: ignore[misc]
                    labels, centres, _ = label_centres(paint_shapes(moved, box[3], box[2]))
                    mucin = centres, cast_rays(labels, centres)
                yield Patch(
                    pixels, glow.read(scale, seen.default_plane, *box) if glow else pixels, mucin
                )
