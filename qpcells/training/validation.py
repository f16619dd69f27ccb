"""Score a network that finds cells on whole fields, and choose its detection threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from qpcells.core.objects import SAME_NUCLEUS_UM
from qpcells.core.pixels import Rgb
from qpcells.core.raster import paint_labels
from qpcells.datasets.labelled import LabelledImage, Labels
from qpcells.datasets.vocabulary import Meanings
from qpcells.evaluation.metrics import (
    Fourfold,
    class_f1,
    detection_counts,
    f1_score,
    mean_defined,
    panoptic_quality,
)
from qpcells.evaluation.scoring import Groups, Objects, confirmed, count_region
from qpcells.evaluation.summary import headline
from qpcells.models.devices import Device
from qpcells.models.finding import Finder, Nuclei, find_nuclei
from qpcells.training.fields import load_field
from qpcells.training.loop import Validation

THRESHOLDS = tuple(round(0.15 + 0.05 * step, 2) for step in range(11))


@dataclass(frozen=True)
class _Case:
    rgb: Rgb
    labels: Labels
    pixel_size_um: float


def _best_case(count: int, found: int, groups: Groups) -> NDArray[np.int64]:
    """Return a confusion matrix for a counted field, in which as many pair up as can."""
    matrix = np.zeros((len(groups.names) + 2, len(groups.classes) + 1), np.int64)
    pairs = min(count, found)
    matrix[-2, 0], matrix[-2, -1], matrix[-1, 0] = pairs, count - pairs, found - pairs
    return matrix


class Validator:
    """Holds validation images in memory, so callers bound how many they give it."""

    def __init__(
        self,
        datasets: Mapping[str, tuple[Sequence[LabelledImage], Meanings]],
        classes: Sequence[str],
        pixel_size_um: float,
        radius_um: float = SAME_NUCLEUS_UM,
        pooled: bool = False,
    ) -> None:
        """With `pooled`, each cell has the same say in the threshold; else each dataset has."""
        self._pooled = pooled
        self._pixel_size_um, self._radius_um = pixel_size_um, radius_um
        self._cases: dict[str, list[_Case]] = {}
        self._groups: dict[str, Groups] = {}
        for name, (images, meanings) in datasets.items():
            cases = [
                _Case(
                    load_field(i, pixel_size_um, classes, meanings).rgb, i.labels(), i.pixel_size_um
                )
                for i in images
            ]
            used = {label for case in cases for label in case.labels.names}
            self._cases[name] = cases
            self._groups[name] = Groups.of(
                classes, {label: m for label, m in meanings.items() if label in used}
            )

    def __call__(
        self,
        network: Finder,
        device: Device,
        thresholds: Sequence[float] = THRESHOLDS,
        renamed: NDArray[np.intp] | None = None,
    ) -> Validation:
        """Score the mean of detection F1 and class F1, at the threshold of best detection F1.

        `renamed` turns the classes of another network into ours.
        """
        found = self.find(network, device, min(thresholds))

        def matrix(name: str, threshold: float) -> NDArray[np.int64]:
            pairs = zip(self._cases[name], found[name], strict=True)
            return np.sum(
                [self._count(name, case, nuclei, threshold, renamed) for case, nuclei in pairs],
                axis=0,
            )

        matrices = {t: {name: matrix(name, t) for name in found} for t in thresholds}
        scores = {
            t: [self._headline(name, m) for name, m in matrices[t].items()] for t in thresholds
        }

        def detection(threshold: float) -> float:
            counts = np.array([detection_counts(m) for m in matrices[threshold].values()])
            parts = [counts.sum(axis=0)] if self._pooled else counts
            return float(np.nan_to_num(mean_defined([f1_score(*part) for part in parts])))

        best = max(thresholds, key=detection)
        figures = {
            name: self._figures(
                name, matrices[best][name], found[name] * network.draws_outlines, best
            )
            for name in found
        }
        return Validation(
            float(np.nan_to_num(mean_defined(scores[best]))), {"detection": best}, figures
        )

    def find(self, network: Finder, device: Device, threshold: float) -> dict[str, list[Nuclei]]:
        folded = device.place(network.folded())
        return {
            name: [find_nuclei(folded, case.rgb, threshold, device) for case in cases]
            for name, cases in self._cases.items()
        }

    def panoptic_quality(
        self, name: str, found: Sequence[Nuclei], threshold: float = 0, scale: float = 1
    ) -> float:
        """Return a dataset's mean over its fully outlined fields, with outlines scaled."""
        qualities = []
        for case, nuclei in zip(self._cases[name], found, strict=False):
            if (true := case.labels.instances) is not None and case.labels.known is None:
                rings = nuclei.outline_px[nuclei.score >= threshold]
                rings = rings + (scale - 1) * (rings - rings.mean(axis=1, keepdims=True))
                painted = paint_labels(
                    rings * self._pixel_size_um / case.pixel_size_um, *true.shape
                )
                qualities.append(panoptic_quality(true, painted))
        return mean_defined(qualities)

    def judged_classes(self, name: str, found: Sequence[Nuclei]) -> tuple[NDArray, NDArray]:
        """Return the probabilities of the nuclei that labels can judge, and which are right."""
        parts = []
        for case, nuclei in zip(self._cases[name], found, strict=True):
            sides = self._objects(name, case, nuclei)
            rows, right = confirmed(*sides, self._groups[name], self._radius_um)
            parts.append((nuclei.class_probabilities[rows], right))
        probabilities, right = map(np.concatenate, zip(*parts, strict=True))
        return probabilities, right

    def _headline(self, name: str, matrix: NDArray[np.int64]) -> list[float]:
        """With one class there is nothing to tell apart, so only detection is scored."""
        detection, classes = headline(matrix, groups := self._groups[name])
        return [detection, classes if len(groups.classes) > 1 else np.nan]

    def _objects(self, name: str, case: _Case, nuclei: Nuclei) -> tuple[Objects, Objects]:
        labels, size = case.labels, case.pixel_size_um
        xy_um = nuclei.outline_px.mean(axis=1) * self._pixel_size_um
        named, classes = (
            self._groups[name].labelled(labels.names),
            nuclei.class_probabilities.argmax(axis=1),
        )
        return (
            Objects(labels.xy_px * size, named, labels.is_known(labels.xy_px)),
            Objects(xy_um, classes, labels.is_known(xy_um / size), scores=nuclei.score),
        )

    def _count(
        self,
        name: str,
        case: _Case,
        nuclei: Nuclei,
        threshold: float,
        renamed: NDArray[np.intp] | None,
    ) -> NDArray[np.int64]:
        groups, (true, found) = self._groups[name], self._objects(name, case, nuclei)
        if case.labels.count is not None:
            size_um = np.array(case.rgb.shape[1::-1]) * self._pixel_size_um
            inside = ((found.xy_um >= 0) & (found.xy_um < size_um)).all(axis=1)
            count = np.count_nonzero(found.counted & inside & found.above(threshold))
            return _best_case(case.labels.count, int(count), groups)
        if renamed is not None:
            found = replace(found, classes=renamed[found.classes])
        return count_region(true, found, groups, self._radius_um, threshold).by_distance

    def _figures(
        self, name: str, matrix: NDArray[np.int64], found: Sequence[Nuclei], threshold: float
    ) -> dict[str, float]:
        groups, (detection, mean) = self._groups[name], self._headline(name, matrix)
        figures = {
            "nuclei": detection_counts(matrix)[1],
            "detection F1": detection,
            "mean class F1": mean,
            "PQ": self.panoptic_quality(name, found, threshold),
        }
        scored = zip(
            groups.names, class_f1(groups.merged(matrix)), matrix.sum(axis=1), strict=False
        )
        figures |= {
            f"F1 {group}": f1
            for group, f1, labelled in scored
            if labelled and len(groups.classes) > 1
        }
        for number, group in enumerate(groups.names):
            table = Fourfold.of(groups.merged(matrix), number, number)
            if table.tp + table.fn and len(groups.classes) > 1:
                figures[f"PPV {group}"] = np.nan_to_num(table.ppv)
        return {
            key: round(float(value), 4) for key, value in figures.items() if not np.isnan(value)
        }
