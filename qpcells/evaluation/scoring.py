"""Compare predictions with labels, one region at a time, keeping only counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qpcells.evaluation.matching import Match, near_pairs, one_to_one, overlapping_pairs
from qpcells.evaluation.metrics import UNKNOWN, confusion, detection_counts
from qpcells.evaluation.statistics import froc_counts

LENIENT_IOU, STRICT_IOU = 0.25, 0.5
FROC_THRESHOLDS = tuple(round(0.95 - 0.05 * step, 2) for step in range(18))


@dataclass(frozen=True)
class Groups:
    """The classes that can be judged: the model's, merged wherever a label covers several."""

    names: list[str]
    classes: Sequence[str]
    of_class: NDArray[np.intp]
    of_label: Mapping[str, int]

    @classmethod
    def of(cls, classes: Sequence[str], meanings: Mapping[str, Sequence[str]]) -> Groups:
        group = np.arange(len(classes))
        for allowed in filter(None, meanings.values()):
            joined = group[[classes.index(name) for name in allowed]]
            group[np.isin(group, joined)] = joined.min()
        _, of_class = np.unique(group, return_inverse=True)
        of_label = {label: int(of_class[classes.index(a[0])]) for label, a in meanings.items() if a}
        names = []
        for number in range(of_class.max() + 1):
            members = [name for name, at in zip(classes, of_class, strict=True) if at == number]
            widest = max(
                (label for label in of_label if of_label[label] == number),
                key=lambda label: len(meanings[label]),
                default="",
            )
            names.append(members[0] if len(members) == 1 else widest)
        return cls(names, classes, of_class, of_label)

    def labelled(self, labels: Sequence[str]) -> NDArray[np.intp]:
        return np.array([self.of_label.get(label, UNKNOWN) for label in labels], np.intp)

    def merged(self, matrix: NDArray) -> NDArray:
        """Merge the columns of a confusion matrix from classes to groups."""
        return (
            matrix
            @ np.eye(len(self.names) + 1, dtype=int)[np.append(self.of_class, len(self.names))]
        )


@dataclass(frozen=True)
class Objects:
    """The labels or the predictions of one region."""

    xy_um: NDArray[np.float64]
    classes: NDArray[np.integer]
    """Rows of `Groups.names` for labels, and of `Groups.classes` for predictions."""
    counted: NDArray[np.bool_]
    """Whether each lies where all nuclei are labelled. The others count only if they are paired."""
    instances: NDArray[np.integer] | None = None
    scores: NDArray[np.floating] | None = None

    def above(self, threshold: float) -> NDArray[np.bool_]:
        return np.ones(len(self.xy_um), bool) if self.scores is None else self.scores >= threshold


@dataclass(frozen=True)
class Counts:
    """Confusion matrices of groups against classes, as `confusion` lays them out."""

    by_distance: NDArray[np.int64]
    by_iou: NDArray[np.int64] | None = None
    """At the lenient IoU."""
    iou_sum: float = 0
    panoptic: NDArray[np.int64] | None = None
    """At the strict IoU."""
    panoptic_iou: NDArray[np.float64] | None = None
    """The total IoU of right pairs in each group, and last of all pairs."""
    froc: NDArray[np.int64] | None = None
    unplaced: NDArray[np.int64] | None = None
    """The true and the found number of cells, in a region whose cells were only counted."""

    @property
    def totals(self) -> tuple[int, int]:
        true, found = (
            detection_counts(self.by_distance)[1:] if self.unplaced is None else self.unplaced
        )
        return int(true), int(found)

    @classmethod
    def sum(cls, parts: Sequence[Counts]) -> Counts:
        """Add up the fields of one region. What any of them lacks, the whole lacks."""
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(None if any(v is None for v in c) else sum(c) for c in columns))  # type: ignore[arg-type]

    @classmethod
    def of_count(cls, count: int, predictions: Objects, groups: Groups, threshold: float) -> Counts:
        found = np.count_nonzero(predictions.counted & predictions.above(threshold))
        nothing = np.zeros((len(groups.names) + 2, len(groups.classes) + 1), np.int64)
        return cls(nothing, unplaced=np.array([count, found]))


def judged(
    match: Match, labels: Objects, predictions: Objects, active: NDArray[np.bool_], groups: Groups
) -> NDArray[np.int64]:
    """Return the confusion matrix of `active` predictions, less unpaired objects not counted."""
    shape = len(groups.names), len(groups.classes)
    matrix = confusion(match, labels.classes, predictions.classes, shape)
    spared = np.delete(
        np.where(labels.classes == UNKNOWN, shape[0], labels.classes),
        np.append(match.label_index, np.flatnonzero(labels.counted)),
    )
    matrix[:-1, -1] -= np.bincount(spared, minlength=shape[0] + 1)
    spared = np.delete(
        predictions.classes,
        np.append(match.prediction_index, np.flatnonzero(predictions.counted & active)),
    )
    matrix[-1, :-1] -= np.bincount(spared, minlength=shape[1])
    return matrix


def confirmed(
    labels: Objects, predictions: Objects, groups: Groups, radius_um: float
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the predictions whose class a label can confirm or deny, and which of them are right.

    A coarse label such as `inflammatory` cannot confirm a lymphocyte, so it judges none.
    """
    match = one_to_one(near_pairs(labels.xy_um, predictions.xy_um, radius_um))
    true = labels.classes[match.label_index]
    group = groups.of_class[predictions.classes[match.prediction_index]]
    clear = (true != UNKNOWN) & (np.bincount(groups.of_class)[group] == 1)
    return match.prediction_index[clear], (true == group)[clear]


def count_region(
    labels: Objects,
    predictions: Objects,
    groups: Groups,
    radius_um: float,
    threshold: float = 0,
    froc: bool = False,
) -> Counts:
    """Predictions that score below `threshold` count only in the FROC curve.

    Their `instances` must leave those out.
    """
    active = predictions.above(threshold)
    near = near_pairs(labels.xy_um, predictions.xy_um, radius_um)
    by_distance = judged(
        one_to_one(near.where(active[near.prediction_index])), labels, predictions, active, groups
    )
    curve = None
    if froc and predictions.scores is not None:
        curve = froc_counts(
            near.where(labels.counted[near.label_index]),
            predictions.scores,
            predictions.counted,
            FROC_THRESHOLDS,
        )
    if labels.instances is None or predictions.instances is None:
        return Counts(by_distance, froc=curve)
    overlaps = overlapping_pairs(labels.instances, predictions.instances)
    lenient, strict = (
        one_to_one(overlaps.where(overlaps.quality > limit)) for limit in (LENIENT_IOU, STRICT_IOU)
    )
    true = labels.classes[strict.label_index]
    right = true == groups.of_class[predictions.classes[strict.prediction_index]]
    return Counts(
        by_distance,
        by_iou=judged(lenient, labels, predictions, active, groups),
        iou_sum=float(lenient.quality.sum()),
        panoptic=judged(strict, labels, predictions, active, groups),
        panoptic_iou=np.append(
            np.bincount(true[right], strict.quality[right], len(groups.names)), strict.quality.sum()
        ),
        froc=curve,
    )
