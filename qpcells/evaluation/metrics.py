"""Scores from counts. A ratio with nothing to count is NaN."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qpcells.evaluation.matching import Match, match_masks

UNKNOWN = -1
"""The class of a nucleus whose label names none."""


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else float("nan")


def mean_defined(values: ArrayLike) -> float:
    numbers = np.asarray(values, float)
    return ratio(np.nansum(numbers), int(np.count_nonzero(~np.isnan(numbers))))


def f1_score(pairs: float, labels: float, predictions: float) -> float:
    """Return 2TP / (2TP + FP + FN). With the pairs' total IoU for `pairs`, this is PQ.

    >>> f1_score(pairs=3, labels=3, predictions=5)
    0.75
    """
    return ratio(2 * pairs, labels + predictions)


def panoptic_quality(labels: NDArray[np.integer], predictions: NDArray[np.integer]) -> float:
    """Return the PQ of one image, ignoring classes: F1 at IoU > 0.5 times the pairs' mean IoU."""
    match = match_masks(labels, predictions)
    return f1_score(match.quality.sum(), match.labels, match.predictions)


def calibration_error(confidence: NDArray[np.floating], right: NDArray[np.bool_]) -> float:
    """Return the mean gap between confidence and the share that is right, over 15 equal bins.

    >>> calibration_error(np.array([0.75, 0.75, 1, 1]), np.array([True, False, True, True]))
    0.125
    """
    bins = np.minimum(confidence * 15, 14).astype(int)
    return ratio(np.abs(np.bincount(bins, confidence - right)).sum(), len(right))


def confusion(
    match: Match, true: NDArray[np.integer], predicted: NDArray[np.integer], shape: tuple[int, int]
) -> NDArray[np.int64]:
    """Count true classes (rows) against predicted ones (columns).

    There is one more column, for missed nuclei, and two more rows: for nuclei of unknown class,
    and last for predictions of nothing.
    """
    rows, columns = shape
    true = np.where(true == UNKNOWN, rows, true)
    partner = np.full(len(true), columns)
    partner[match.label_index] = predicted[match.prediction_index]
    spurious = np.delete(predicted, match.prediction_index)
    codes = np.append(true * (columns + 1) + partner, (rows + 1) * (columns + 1) + spurious).astype(
        int
    )
    return np.bincount(codes, minlength=(rows + 2) * (columns + 1)).reshape(rows + 2, columns + 1)


def detection_counts(matrix: NDArray[np.integer]) -> tuple[int, int, int]:
    """Return the pairs, labels and predictions of a `confusion` matrix."""
    return int(matrix[:-1, :-1].sum()), int(matrix[:-1].sum()), int(matrix[:, :-1].sum())


def class_f1(matrix: NDArray[np.integer]) -> list[float]:
    """Return each class's F1 from a `confusion` matrix whose rows and columns are the same classes.

    A missed or spurious nucleus counts against its class, as a wrong class does. The partner of
    a nucleus of unknown class is neither right nor wrong.
    """
    predicted = matrix.sum(axis=0) - matrix[-2]
    return [f1_score(matrix[k, k], matrix[k].sum(), predicted[k]) for k in range(len(matrix) - 2)]


class Fourfold(NamedTuple):
    """One predicted class against one true class or its parent, over matched pairs."""

    tp: float
    fp: float
    fn: float
    tn: float

    @classmethod
    def of(cls, matrix: NDArray[np.integer], true: int, predicted: int) -> Fourfold:
        pairs = matrix[:-2, :-1]
        tp, row, column = pairs[true, predicted], pairs[true].sum(), pairs[:, predicted].sum()
        return cls(tp, column - tp, row - tp, pairs.sum() - row - column + tp)

    @property
    def ppv(self) -> float:
        """If the truth is only the parent class, this is an upper bound."""
        return ratio(self.tp, self.tp + self.fp)

    @property
    def npv(self) -> float:
        """If the truth is only the parent class, this is a lower bound; the upper one is 1."""
        return ratio(self.tn, self.tn + self.fn)

    @property
    def prevalence(self) -> float:
        return ratio(self.tp + self.fn, sum(self))

    @property
    def normalised_ppv(self) -> float:
        """Chance is 1."""
        return ratio(self.ppv, self.prevalence)

    def npv_range(self, really: int) -> tuple[float, float]:
        """Bound NPV, given that `really` of the parent's cells are of the predicted class."""
        missed = really - max(0, really - self.fn), really - min(self.tp, really)
        low, high = (1 - ratio(n, self.tn + self.fn) for n in missed)
        return low, high

    @property
    def dq_bound(self) -> float:
        """An upper bound on DQ+, once `fp` includes the class's unmatched predictions."""
        return ratio(self.tp, self.tp + self.fp / 2)

    @property
    def dq_against_parent(self) -> float:
        """DQ+ if every cell of the parent counted as this class. It is not a bound."""
        return ratio(self.tp, self.tp + self.fp / 2 + self.fn / 2)
