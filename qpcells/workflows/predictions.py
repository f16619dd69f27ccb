"""What `evaluate` scores: a model's predictions, or those that a project holds."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import shapely

from qpcells.core.cells import DETECTION_SCORE, TILE, CellIndex, Cells
from qpcells.core.classes import NUCLEUS, UNCLASSIFIED
from qpcells.core.ids import find_ids
from qpcells.core.images import ImageType, PixelSize
from qpcells.core.objects import Annotation, Plane
from qpcells.core.outlines import Outlines
from qpcells.core.raster import paint_labels, paint_shapes
from qpcells.core.regions import Locator
from qpcells.core.stains import H_DAB
from qpcells.core.threads import usable_cores
from qpcells.datasets.fields import ProjectField
from qpcells.datasets.labelled import LabelledImage, Labels
from qpcells.datasets.marks import detections_at
from qpcells.evaluation.scoring import FROC_THRESHOLDS, Objects
from qpcells.inference.looks import Translation
from qpcells.inference.scanning import Scanner
from qpcells.inference.tiling import cover
from qpcells.markers.ihc import USUAL_THRESHOLDS, Call, is_call
from qpcells.models.compact.layout import RAYS
from qpcells.models.store import Model, require_classifier
from qpcells.slides.overview import Looks
from qpcells.slides.picture import PictureReader
from qpcells.slides.slide import Slide
from qpcells.workflows.common import log
from qpcells.workflows.sources import ImageFields, ProjectLabels

if TYPE_CHECKING:
    from qpcells.inference.classifying import Classifier
    from qpcells.inference.detector import Detector


class ModelPredictions:
    """Runs a model by the same code as `infer` and `classify`."""

    def __init__(
        self,
        model: Model,
        device: str,
        at_labels: bool,
        balanced: bool,
        labels: Iterable[str],
        classifier: Model | None,
        translation: Translation | None,
    ) -> None:
        """If the `labels` are calls such as Positive, a model of plain nuclei calls their DAB."""
        from qpcells.models.devices import choose_device  # scoring stored cells needs no PyTorch

        self._model, self._device, self._balanced = model, choose_device(device), balanced
        self._naming, self._translation = classifier or model, translation
        self.name = " with ".join(m.card.name for m in (model, classifier) if m)
        self.classes = list(self._naming.card.classes)
        self.at_labels = at_labels or not model.finds_cells
        self._call, calls = None, {name.casefold() for name in labels if is_call(name)}
        if self.at_labels or classifier:
            require_classifier(self._naming)
        elif calls and self.classes == [NUCLEUS] and model.card.stain == ImageType.IHC:
            graded = any(name.endswith("+") for name in calls)
            self._call = Call(thresholds=USUAL_THRESHOLDS[: 3 if graded else 1])
            self.classes = list(self._call.colours(self.classes))
        self.threshold = model.card.thresholds.get("detection", 0)

    @cached_property
    def _detector(self) -> Detector:
        from qpcells.inference.detector import Detector

        return Detector(self._model, self._device, min(*FROC_THRESHOLDS, self.threshold))

    @cached_property
    def _classifier(self) -> Classifier:
        from qpcells.inference.classifying import Classifier

        return Classifier(self._naming, self._device, self._balanced)

    def of(self, image: LabelledImage, labels: Labels, outlines: bool) -> Objects:
        rgb, size = image.rgb(), image.pixel_size_um
        with Slide(PictureReader(rgb), image.id) as slide:
            slide.use_pixel_size(PixelSize(size, size))
            read = (
                self._translation.of(slide, image.metadata, self._device)
                if self._translation
                else slide.read
            )
            if self.at_labels:
                index = CellIndex.new(labels.xy_px, np.zeros(len(labels.names), int), [""], Plane())
                classes, _ = self._classifier.classify(slide, index, usable_cores(), read)
                return Objects(labels.xy_px * size, classes, np.ones(len(classes), bool))
            scale, whole = (
                slide.scale(self._model.card.pixel_size_um),
                shapely.box(0, 0, *rgb.shape[1::-1]),
            )
            stains, detector = image.stains or H_DAB, self._detector
            names, measured = tuple(self._model.card.classes), stains if self._call else None
            scanner = Scanner(
                read, scale, PixelSize(size, size), detector, names, measured, slide.read
            )
            tile_px = min(1024, detector.largest_tile_px or 1024)
            tiles = list(
                cover(whole, Plane(), scale, tile_px, trim=True, reach_px=detector.reach_px)
            )
            cells = Cells.join(list(scanner.scan(tiles, usable_cores())))
            if self._naming is not self._model:
                classes, _ = self._classifier.classify(slide, cells.index, usable_cores(), read)
                cells = replace(
                    cells,
                    index=replace(
                        cells.index, class_index=classes, class_names=tuple(self.classes)
                    ),
                )
            if self._call:
                cells = self._call.above_glass(stains, Looks(slide).glass()).apply(cells, stains)
        cells = cells.take(shapely.intersects_xy(whole, *cells.index.xy_px.T))
        # The best come first, so that those above the threshold keep their numbers when painted.
        cells = cells.take(np.argsort(-cells.measurements[DETECTION_SCORE], kind="stable"))
        scores, xy = cells.measurements[DETECTION_SCORE], cells.index.xy_px
        rings = cells.outlines.vertices.reshape(-1, RAYS, 2)[scores >= self.threshold].astype(float)
        instances = (
            paint_labels(rings, *rgb.shape[:2]) if outlines and detector.draws_outlines else None
        )
        return Objects(xy * size, cells.index.class_index, labels.is_known(xy), instances, scores)


class StoredPredictions:
    """A project's detections, as they were before a person corrected them."""

    name, threshold, at_labels = "the project's detections", 0.0, False

    def __init__(self, project: ProjectLabels) -> None:
        self.images: list[LabelledImage] = []
        self._cells: dict[str, tuple[ProjectField, Cells]] = {}
        unscorable = 0
        for image in project.all():
            for field, cells in _predicted(image):
                unscorable += cells is None
                if cells is not None:
                    self.images.append(field.image)
                    self._cells[field.image.id] = field, cells
        if unscorable:
            log.warning(
                "%d reviewed field(s) are left out: what another tool predicted there before "
                "review is not known.",
                unscorable,
            )
        names = [
            name or UNCLASSIFIED
            for _, cells in self._cells.values()
            for name in cells.index.class_counts()
        ]
        self.classes = sorted(set(names)) or [UNCLASSIFIED]

    def of(self, image: LabelledImage, labels: Labels, outlines: bool) -> Objects:
        field, cells = self._cells[image.id]
        window, shapes = field.window, cells.outlines.shapes()
        xy, scores = window.to_field(cells.index.xy_px), cells.measurement(DETECTION_SCORE)
        outlines = outlines and not shapely.is_missing(shapes).any()
        return Objects(
            xy_um=xy * image.pixel_size_um,
            classes=cells.index.classes_among(
                ["" if name == UNCLASSIFIED else name for name in self.classes]
            ),
            counted=labels.is_known(xy),
            instances=paint_shapes(window.shapes(shapes), window.height, window.width)
            if outlines
            else None,
            scores=None if np.isnan(scores).any() else scores,
        )


def _predicted(image: ImageFields) -> list[tuple[ProjectField, Cells | None]]:
    """Return the predictions in each field's window; None if the labels are all that is known."""
    now, record, windows = image.data.index, image.record, []
    for field in image.fields:
        w = field.window
        corners = np.array([[w.left, w.top], [w.left + w.width, w.top + w.height]]) * w.step_px
        windows.append(Annotation(shapely.box(*corners.ravel()), plane=w.plane))
    present = detections_at(image.data, Locator(now).in_any(windows) & (now.kinds != TILE))
    here, ours, withheld = (
        Locator(index) for index in (present.index, record.cells, record.withheld)
    )
    predicted: list[tuple[ProjectField, Cells | None]] = []
    for field, window in zip(image.fields, windows, strict=True):
        cells, reviewed = (
            present.take(here.inside(window)),
            bool(field.region and field.region.reviewed),
        )
        latest, written = (
            record.withheld.take(withheld.inside(window)),
            record.cells.take(ours.inside(window)),
        )
        classified = find_ids(cells.index.ids, record.classified.ids)
        index = None
        if reviewed and len(latest):
            index = latest
        elif len(written) and (
            reviewed
            or (find_ids(written.ids, cells.index.ids) < 0).any()
            or record.corrected(cells.index).any()
        ):
            index = written
        elif len(cells) and (classified >= 0).all():
            index = record.classified.take(classified)
        elif reviewed and len(cells):
            predicted.append((field, None))
            continue
        # The record has no outlines, and a reviewed outline compared with itself would say nothing.
        predicted.append(
            (
                field,
                cells
                if index is None
                else Cells(index, Outlines.none(len(index)), Outlines.none(len(index))),
            )
        )
    return predicted
