"""Work out what `infer` will do with one image, and refuse what would go wrong."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shapely.geometry.base import BaseGeometry

from qpcells.core.classes import NUCLEUS, class_colour
from qpcells.core.errors import QpcellsError
from qpcells.core.fluorescence import Brightness
from qpcells.core.images import Description, ImageEntry, ImageType, PixelSize
from qpcells.core.objects import Annotation, Colour, Plane
from qpcells.core.regions import TISSUE_CLASS
from qpcells.inference.choosing import (
    Request,
    choose_call,
    choose_model,
    choose_pixel_size,
    choose_stains,
    choose_type,
)
from qpcells.inference.looks import Translation
from qpcells.inference.scope import Scope, Selection
from qpcells.inference.signals import Channels, Signals
from qpcells.markers.ihc import Call, Marker, marker_of
from qpcells.models.store import LYMPHOCYTES, Model
from qpcells.projects.project import Project
from qpcells.projects.record import current_record
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.overview import Looks
from qpcells.slides.slide import Slide
from qpcells.slides.tissue import find_tissue

_COARSE_PIXEL_UM = 0.8
_SKIPS_NAMED = 5
_DENSE_PER_MM2, _HEAVY_GB = 8000, 2
_CELL_BYTES, _CHANNEL_BYTES = 860, 22  # of QuPath 0.7's heap, before it draws anything
_EXPANSION_UM = {ImageType.FLUORESCENCE: 2.0, ImageType.IHC: 3.0}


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
    signals: Signals
    brightness: Brightness | None
    """Of a fluorescence image's nuclear signal."""
    marker: Marker | None
    call: Call | None
    least_ppv: float
    translation: Translation | None
    expansion_um: float | None
    """How far nuclei grow into cell objects; None if they stay plain detections."""
    selection: Selection
    tissue: Annotation | None
    """The annotation to add, if the image has no regions."""
    regions: int
    areas: dict[Plane, BaseGeometry]
    notes: list[str]

    @property
    def model_classes(self) -> tuple[str, ...]:
        """Fluorescent cells stay unclassified until they are gated."""
        classes = tuple(self.model.card.reported(self.least_ppv))
        return ("",) if self.brightness and classes == (NUCLEUS,) else classes

    @property
    def colours(self) -> dict[str, Colour]:
        """The classes that its cells can get."""
        names = list(dict.fromkeys(self.model_classes))
        if self.call:
            return self.call.colours(names)
        return {name: class_colour(name, self.model.card.colours) for name in names if name}

    def about(self) -> dict[str, Any]:
        """Return what a report needs to say how the cells were made."""
        settings = {
            "pixel size µm": round(self.pixel_size.mean_um, 4),
            "marker": self.marker and self.marker.name,
            "DAB": self.call
            and f"{self.call.compartment.lower()} from {', '.join(map(str, self.call.thresholds))}",
            "expansion µm": self.expansion_um,
            "translation": self.translation and self.translation.name,
            "least PPV": self.least_ppv if self.model.card.ppv else None,
        }
        given = {name: value for name, value in settings.items() if value is not None}
        return {**given, "classes": list(self.colours), "card": self.model.card.summary()}

    @cached_property
    def area_mm2(self) -> float:
        return sum(area.area for area in self.areas.values()) * math.prod(self.pixel_size) / 1e6


def plan_image(project: Project, image: ImageEntry, slide: Slide, request: Request) -> ImagePlan:
    with project.read(image) as data:
        annotations, cells = list(data.annotations), data.index
    record = current_record(project, image, cells)
    size, size_source = choose_pixel_size(image, slide.description, request.pixel_size)
    slide.use_pixel_size(size)
    seen, notes = slide.description, []
    plane = seen.default_plane
    looks = Looks(slide, request.workers)

    marker = marker_of(request.marker, image.metadata, image.name)
    image_type, type_source = choose_type(request, data, seen, looks, marker)
    model = choose_model(request, image_type, type_source, seen, looks, marker)
    trained_on, call, glow = ImageType.parse(model.card.stain), None, None
    stain, expansion_um = image_type or trained_on, request.expansion_um
    signals: Signals = choose_stains(data, stain)
    if trained_on is ImageType.FLUORESCENCE:
        signals = Channels.of(seen.channels, request.channels)
        glow, stain = NuclearSignal(slide, signals.nuclear, request.workers), trained_on
        if glow.brightness.bright <= glow.brightness.dark:
            notes.append("Its nuclear channel is blank. Choose another with --nuclear.")
    elif stain is ImageType.IHC:
        call, why_not = choose_call(request, model, marker)
        notes += filter(None, [why_not])
        if call and not request.dab_thresholds:
            call = call.above_glass(choose_stains(data, stain), looks.glass())
    if request.translation:
        own = request.translation.model_for(image.metadata)
        if stain is not ImageType.HE or (own and own.card.channels):
            raise QpcellsError(
                "--translate takes H&E to another H&E look. For fluorescence, use `qpcells stain`."
            )
    if expansion_um is None and (glow or (call and call.compartment != "Nucleus")):
        expansion_um = _EXPANSION_UM[stain]
    if image_type not in (None, trained_on):
        notes.append(f"{model.card.name} learned from {trained_on.label}, so expect missed nuclei.")
    if request.pixel_size not in (None, size):
        notes.append(f"--pixel-size was not used, since {size_source} has one.")
    if size.mean_um > _COARSE_PIXEL_UM:
        notes.append(f"At {size.mean_um:.2g} µm a pixel, small nuclei will be missed.")

    tissue = None
    if request.selection.needs_tissue(annotations, size):
        outline = glow.tissue() if glow else find_tissue(looks.overview, seen.width, seen.height)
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
    plan = ImagePlan(
        image=image,
        label=project.label(image),
        description=seen,
        pixel_size=size,
        pixel_size_source=size_source,
        image_type=image_type,
        type_source=type_source,
        model=model,
        signals=signals,
        brightness=glow.brightness if glow else None,
        marker=marker if stain is ImageType.IHC else None,
        call=call,
        least_ppv=request.least_ppv,
        translation=request.translation,
        expansion_um=expansion_um,
        selection=request.selection,
        tissue=tissue,
        regions=len(scope.chosen) + len(scope.skipped),
        areas=areas,
        notes=notes,
    )
    notes += _memory_notes(plan)
    return plan


def _memory_notes(plan: ImagePlan) -> list[str]:
    channels = len(plan.signals.measured) if isinstance(plan.signals, Channels) else 0
    cells = plan.area_mm2 * _DENSE_PER_MM2 / (4 if plan.model.card.finds == LYMPHOCYTES else 1)
    if (gigabytes := cells * (_CELL_BYTES + channels * _CHANNEL_BYTES) / 1e9) < _HEAVY_GB:
        return []
    return [
        f"If its tissue is dense, it has {cells / 1e6:.1f} million cells, and QuPath needs over "
        f"{gigabytes:.0f} GB to open it. To restrict that, draw regions"
        f"{', or measure fewer channels with --channel' * bool(channels)}."
    ]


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
