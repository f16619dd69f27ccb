"""`qpcells classify` and `qpcells measure`, which work on detections that are there already."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import CONFIDENCE, TILE, CellIndex
from qpcells.core.errors import QpcellsError
from qpcells.core.files import explained_write, scratch_file
from qpcells.core.ids import find_ids
from qpcells.core.images import ImageEntry, ImageType, PixelSize
from qpcells.core.objects import Colour, Plane, is_score
from qpcells.core.regions import Locator, Role, has_class, is_reviewed, role_of
from qpcells.core.threads import usable_cores
from qpcells.inference.choosing import (
    Request,
    choose_model,
    choose_pixel_size,
    choose_stains,
    choose_type,
)
from qpcells.inference.measuring import measure_cells
from qpcells.inference.scoring import COLOURS as SCORE_COLOURS
from qpcells.inference.signals import ChannelRequest, Channels, Signals
from qpcells.markers.names import nuclear_channels
from qpcells.models.store import LEAST_PPV, open_model, require_classifier
from qpcells.projects.backends import BackendChoice
from qpcells.projects.edit import Edit
from qpcells.projects.project import PathLike, Project
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.record import Record, current_record
from qpcells.projects.saving import Change, require_writable
from qpcells.projects.updating import Update, apply_update
from qpcells.slides.fluorescence import NuclearSignal
from qpcells.slides.overview import Looks
from qpcells.slides.slide import Slide
from qpcells.workflows.common import Failures, listed, log
from qpcells.workflows.opening import open_image
from qpcells.workflows.scores import refresh_scores, score_settings


@dataclass(frozen=True)
class ImageUpdate:
    name: str
    counts: dict[str, int]
    """The updated cells, by their class now."""
    kept: int
    """Cells that a person corrected or reviewed, which `classify` left so."""


@dataclass
class UpdateResult:
    images: list[ImageUpdate] = field(default_factory=list)


def classify(
    project: PathLike,
    *,
    model: PathLike,
    images: str | Iterable[str] | None = None,
    regions: str | Iterable[str] | None = None,
    balanced: bool = False,
    min_ppv: float = LEAST_PPV,
    slides: PathLike | Iterable[PathLike] | None = None,
    pixel_size_um: float | None = None,
    device: str = "auto",
    backend: str = "auto",
) -> UpdateResult:
    """Give existing detections a model's classes. IDs, outlines and a person's corrections stay."""
    from qpcells.inference.classifying import Classifier  # `measure` needs no PyTorch
    from qpcells.models.devices import choose_device

    chosen, wanted = open_model(model), listed(regions)
    require_classifier(chosen)
    for note in chosen.card.fallbacks(min_ppv):
        log.warning(note)
    classifier, request = (
        Classifier(chosen, choose_device(device), balanced),
        Request(model=chosen),
    )

    def work(data: DataFile, slide: Slide) -> Update:
        seen, looks = slide.description, Looks(slide)
        image_type, source = choose_type(request, data, seen, looks)
        choose_model(request, image_type, source, seen, looks)
        if image_type not in (None, ImageType.parse(chosen.card.stain)):
            log.warning(
                "%s learned from another stain than that of %s.", chosen.card.name, slide.source
            )
        index = data.index
        assert seen.pixel_size
        inside = ((index.xy_px >= 0) & (index.xy_px <= (seen.width, seen.height))).all(axis=1)
        usable = inside & chosen_cells(data, seen.pixel_size, wanted)
        glow = None
        if chosen.card.stain == ImageType.FLUORESCENCE:
            glow = NuclearSignal(slide, nuclear_channels(None, seen.channels))
        classes, confidence = classifier.classify(
            slide, index.take(usable), usable_cores(), glow.read if glow else None
        )
        named = CellIndex.new(index.xy_px[usable], classes, chosen.card.reported(min_ppv), Plane())
        cells = replace(
            index.take(usable), class_index=named.class_index, class_names=named.class_names
        )
        about = {"classes": list(cells.class_names), "card": chosen.card.summary()}
        return Update(cells, {CONFIDENCE: confidence}, reclassify=True, step=("classify", about))

    return _update_images(
        "classify",
        Project(project),
        work,
        chosen.card.colours,
        images,
        slides,
        pixel_size_um,
        backend,
    )


def measure(
    project: PathLike,
    *,
    channels: str | Iterable[str] | None = None,
    subtract: str | None = None,
    subtract_factor: float = 1.0,
    field_mm2: float | None = None,
    margin_um: float | None = None,
    hotspots: int | None = None,
    hotspot_class: str | None = None,
    images: str | Iterable[str] | None = None,
    slides: PathLike | Iterable[PathLike] | None = None,
    pixel_size_um: float | None = None,
    backend: str = "auto",
) -> UpdateResult:
    """Add or refresh the measurements of existing detections, and their annotations' scores.

    The settings of the scores are kept in the project, for all later commands.
    """
    opened = Project(project)
    score_settings(
        opened,
        field_mm2=field_mm2,
        margin_um=margin_um,
        hotspots=hotspots,
        hotspot_class=hotspot_class,
    )
    folder, wanted = (
        opened.folder,
        ChannelRequest(None, listed(channels), subtract, subtract_factor),
    )

    def work(data: DataFile, slide: Slide) -> Update:
        image_type, _ = choose_type(Request(), data, slide.description, Looks(slide))
        signals: Signals | None = None
        if image_type is ImageType.FLUORESCENCE or not slide.description.is_colour:
            signals = Channels.of(slide.description.channels, wanted, need_nuclear=False)
        elif image_type or data.stains:
            signals = choose_stains(data, image_type)
        else:
            log.warning(
                "%s has no known brightfield stains, so only shapes are measured.", slide.source
            )
        with explained_write(folder), scratch_file(folder) as scratch:
            columns = measure_cells(
                data.batches(), len(data.index), slide, signals, usable_cores(), scratch
            )
        measured = data.index.kinds != TILE
        return Update(
            data.index.take(measured), {name: values[measured] for name, values in columns.items()}
        )

    return _update_images("measure", opened, work, {}, images, slides, pixel_size_um, backend)


def chosen_cells(data: DataFile, size: PixelSize, regions: Sequence[str]) -> NDArray[np.bool_]:
    """Mark the cells outside `Ignore*` that lie in regions of these classes, if any are given."""
    here = Locator(data.index)
    ignored = [a for a in data.annotations if role_of(a, size) is Role.EXCLUDED]
    usable = (
        (data.index.kinds != TILE) & np.isfinite(data.index.xy_px[:, 0]) & ~here.in_any(ignored)
    )
    if regions:
        usable &= here.in_any(a for a in data.annotations if any(has_class(a, n) for n in regions))
    return usable


def _update_images(
    command: str,
    opened: Project,
    work: Callable[[DataFile, Slide], Update],
    colours: Mapping[str, Colour],
    images: object,
    slides: object,
    pixel_size_um: float | None,
    backend: str,
) -> UpdateResult:
    failures, result = Failures(), UpdateResult()
    given = None if pixel_size_um is None else PixelSize.given(pixel_size_um)
    chosen, finder = opened.select(listed(images)), opened.finder(listed(slides))
    require_writable(opened.path)
    with BackendChoice(backend, log.warning) as choice:
        change = Change(opened, command, choice.backend)
        for image in chosen:
            with failures.of(opened.label(image)), ExitStack() as resources:
                with opened.read(image) as data:
                    scored = any(
                        is_score(name) for a in data.annotations for name in a.measurements
                    )
                    if not (data.detections or (scored and command == "measure")):
                        continue
                    slide = resources.enter_context(open_image(image, finder, choice))
                    slide.use_pixel_size(choose_pixel_size(image, slide.description, given)[0])
                    update = work(data, slide)
                if len(update.cells) or command == "measure":
                    write = partial(write_update, opened, image, update, slide=slide)
                    result.images.append(
                        change.edit_image(image, write, {**SCORE_COLOURS, **colours})
                    )
                    change.add_classes(colours)
    if not (result.images or failures.messages):
        raise QpcellsError(
            f"{opened.path} has no detections to {command} in the chosen images and regions. Run "
            "`qpcells infer` or `qpcells import` first."
        )
    return failures.checked(result)


def write_update(
    project: Project, image: ImageEntry, update: Update, edit: Edit, slide: Slide | None = None
) -> ImageUpdate:
    now, label = edit.data.index, project.label(image)
    rows, kept = update.rows_for(now), 0
    if update.reclassify:
        record = current_record(project, image, now)
        settled = record.corrected(now) | Locator(now).in_any(
            filter(is_reviewed, edit.data.annotations)
        )
        kept = int(np.count_nonzero(settled & (rows >= 0)))
        rows[settled] = -1
    done = apply_update(edit, update, rows)
    if left := np.count_nonzero(rows >= 0) - np.count_nonzero(done):
        log.warning(
            "%s: %d detections that hold others, or lie under one, were left as they are.",
            label,
            left,
        )
    updated = update.cells.take(rows[done]) if update.reclassify else now.take(done)
    if update.reclassify and len(updated):
        runs = record.runs.with_step(*update.step) if update.step else record.runs
        edit.record = replace(_with_classes(record, updated), runs=runs)
    refresh_scores(project, image, edit, slide)
    return ImageUpdate(label, updated.class_counts(), kept)


def _with_classes(record: Record, updated: CellIndex) -> Record:
    """Note the new classes as predictions, or they would pass for a person's corrections."""
    rows = find_ids(updated.ids, record.cells.ids)
    others = np.delete(np.arange(len(record.cells)), rows[rows >= 0])
    return replace(
        record,
        cells=CellIndex.join([record.cells.take(others), updated.take(rows >= 0)]),
        groups=record.groups[np.append(others, rows[rows >= 0])],
        classified=CellIndex.join(
            [
                record.classified.take(find_ids(record.classified.ids, updated.ids) < 0),
                updated.take(rows < 0),
            ]
        ),
    )
