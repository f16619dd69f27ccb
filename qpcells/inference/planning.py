"""Work out what `infer` will do with one image, and refuse what would go wrong."""

import math
from dataclasses import dataclass

from shapely.geometry.base import BaseGeometry

from qpcells.core.errors import QpcellsError
from qpcells.core.images import Description, ImageEntry, ImageType, PixelSize
from qpcells.core.objects import Annotation, Plane
from qpcells.core.regions import TISSUE_CLASS
from qpcells.core.stains import H_AND_E, H_DAB, Stains
from qpcells.inference.scope import Scope, Selection
from qpcells.models.store import Model, list_models
from qpcells.projects.project import Project
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.record import current_record
from qpcells.slides.overview import Looks
from qpcells.slides.slide import Slide
from qpcells.slides.tissue import find_tissue

_COARSE_PIXEL_UM = 0.8
_SKIPS_NAMED = 5


@dataclass(frozen=True)
class Request:
    """What the user asked for. None means that it is chosen for each image."""

    selection: Selection
    model: Model | None = None
    image_type: ImageType | None = None
    pixel_size: PixelSize | None = None
    workers: int = 1


@dataclass(frozen=True)
class ImagePlan:
    image: ImageEntry
    label: str
    description: Description
    pixel_size: PixelSize
    pixel_size_source: str
    image_type: ImageType | None
    type_source: str
    model: Model
    stains: Stains
    selection: Selection
    tissue: Annotation | None
    """The annotation to add, if the image has no regions."""
    regions: int
    areas: dict[Plane, BaseGeometry]
    notes: list[str]

    @property
    def area_mm2(self) -> float:
        return sum(area.area for area in self.areas.values()) * math.prod(self.pixel_size) / 1e6


def choose_pixel_size(
    image: ImageEntry, seen: Description, given: PixelSize | None
) -> tuple[PixelSize, str]:
    """Return the pixel size and where it came from."""
    size = seen.pixel_size
    source = "the project" if image.description and image.description.pixel_size else "the slide"
    if size and size.believable:
        return size, source
    if given:
        return given, "--pixel-size"
    fault = (
        f"Its pixel size in {source}, {size.mean_um:.4g} µm, cannot be right"
        if size
        else "It has no pixel size"
    )
    raise QpcellsError(f"{fault}. Set it in QuPath's Image tab, or pass --pixel-size.")


def choose_type(
    request: Request, data: DataFile, seen: Description, looks: Looks
) -> tuple[ImageType | None, str]:
    """Return the image type, None if unsure, and where it came from."""
    if request.image_type:
        return request.image_type, "--type"
    if data.type_constant != "UNSET":
        return data.image_type, "the project"
    if not seen.is_colour:
        return ImageType.FLUORESCENCE, "its channels"
    return looks.image_type(), "its colours"


def choose_model(
    request: Request,
    image_type: ImageType | None,
    source: str,
    seen: Description,
    looks: Looks,
) -> Model:
    model = request.model or next((m for m in list_models() if m.card.stain == image_type), None)
    if model is None and image_type is None:
        raise QpcellsError(
            f"Going by {source}, it is not clearly H&E, IHC or fluorescence. Set the image type "
            "in QuPath, or pass --type he, ihc or fluorescence."
        )
    if model is None:
        assert image_type
        raise QpcellsError(
            f"It is {image_type.label}, going by {source}, and no shipped model is made for that. "
            "Pass --model with one that is, or --type he if it is really H&E."
        )
    if not seen.is_colour or image_type is ImageType.FLUORESCENCE or looks.fluorescent():
        what = (
            "a fluorescence image"
            if seen.is_colour
            else f"{len(seen.channels)} channel(s) of {seen.dtype}, as in fluorescence"
        )
        raise QpcellsError(
            f"It is {what}, but {model.card.name} needs 8-bit colour on bright glass. "
            "Leave it out with --image, or pass a --model that is made for it."
        )
    return model


def choose_stains(data: DataFile, image_type: ImageType | None) -> Stains:
    """Take the image's own stain vectors, unless they are for another type."""
    if data.stains and data.stains.usable and data.image_type in (None, image_type):
        return data.stains
    return H_DAB if image_type is ImageType.IHC else H_AND_E


def plan_image(project: Project, image: ImageEntry, slide: Slide, request: Request) -> ImagePlan:
    with project.read(image) as data:
        annotations, cells = list(data.annotations), data.index
    record = current_record(project, image, cells)
    size, size_source = choose_pixel_size(image, slide.description, request.pixel_size)
    slide.use_pixel_size(size)
    seen, notes = slide.description, []
    plane = seen.default_plane
    looks = Looks(slide, request.workers)

    image_type, type_source = choose_type(request, data, seen, looks)
    model = choose_model(request, image_type, type_source, seen, looks)
    trained_on = ImageType.parse(model.card.stain)
    if image_type not in (None, trained_on):
        notes.append(f"{model.card.name} learned from {trained_on.label}, so expect missed nuclei.")
    if request.pixel_size not in (None, size):
        notes.append(f"--pixel-size was not used, since {size_source} has one.")
    if size.mean_um > _COARSE_PIXEL_UM:
        notes.append(f"At {size.mean_um:.2g} µm a pixel, small nuclei will be missed.")

    tissue = None
    if request.selection.needs_tissue(annotations, size):
        outline = find_tissue(looks.overview, seen.width, seen.height)
        if outline.is_empty:
            notes.append("No tissue was found. Draw an annotation around what should be analysed.")
        else:
            tissue = Annotation(outline, TISSUE_CLASS, plane=plane, locked=True)
            annotations.append(tissue)
            if seen.size_z * seen.size_t > 1:
                notes.append(
                    f"Only z={plane.z}, t=0 is analysed. Draw regions to choose other planes."
                )
    scope = Scope.of(annotations, cells, record, request.selection, size)
    for region in scope.chosen:
        if not (0 <= region.plane.z < seen.size_z and 0 <= region.plane.t < seen.size_t):
            raise QpcellsError(
                f"The annotation {region.label} lies in a plane that the slide lacks. Remove it."
            )
    areas = scope.areas(seen.width, seen.height)
    notes += _scope_notes(scope, request.selection, bool(areas))
    return ImagePlan(
        image=image,
        label=project.label(image),
        description=seen,
        pixel_size=size,
        pixel_size_source=size_source,
        image_type=image_type,
        type_source=type_source,
        model=model,
        stains=choose_stains(data, image_type),
        selection=request.selection,
        tissue=tissue,
        regions=len(scope.chosen) + len(scope.skipped),
        areas=areas,
        notes=notes,
    )


def _scope_notes(scope: Scope, selection: Selection, has_area: bool) -> list[str]:
    notes = [
        f"{region.label} is skipped: it holds {count:,} detections from another tool, so cells "
        "would be counted twice. Delete those to analyse it."
        for region, count in scope.skipped[:_SKIPS_NAMED]
    ]
    if len(scope.skipped) > _SKIPS_NAMED:
        notes.append(
            f"{len(scope.skipped) - _SKIPS_NAMED:,} more regions are skipped for that reason."
        )
    if scope.reviewed:
        notes.append(f"{len(scope.reviewed)} reviewed region(s) stay as they are.")
    if scope.chosen and not has_area:
        notes.append("Its regions lie outside the image or inside Ignore* and Artifact.")
    if selection.restricted and not (scope.chosen or scope.skipped):
        notes.append("It has none of the chosen regions.")
    return notes
