"""Detection, outline and class scores. A ratio with nothing to count is NaN."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from qpcells.evaluation.matching import Match, match_masks


def f1_score(pairs: float, labels: float, predictions: float) -> float:
    """Return 2TP / (2TP + FP + FN).

    >>> f1_score(pairs=3, labels=3, predictions=5)
    0.75
    """
    return float(2 * pairs / (labels + predictions)) if labels + predictions else float("nan")


def panoptic_quality(labels: NDArray[np.integer], predictions: NDArray[np.integer]) -> float:
    """Return the PQ of one image, ignoring classes: F1 at IoU > 0.5 times the pairs' mean IoU."""
    match, iou = match_masks(labels, predictions)
    return f1_score(iou.sum(), match.labels, match.predictions)


@dataclass
class Tally:
    """Counts pooled over images, for detection F1 and each class's F1."""

    classes: Sequence[str]
    detection: NDArray[np.int64] = field(init=False)
    by_class: NDArray[np.int64] = field(init=False)

    def __post_init__(self) -> None:
        self.detection = np.zeros(3, np.int64)
        self.by_class = np.zeros((len(self.classes), 3), np.int64)

    def add(self, match: Match, true: NDArray[np.integer], predicted: NDArray[np.integer]) -> None:
        """Count one image. A true class of -1 is unknown: its partner is neither right nor wrong.

        A missed or spurious nucleus counts against its class, as a wrong class does.
        """
        self.detection += (match.pairs, match.labels, match.predictions)
        paired_true, paired = true[match.label_index], predicted[match.prediction_index]
        judged = np.delete(predicted, match.prediction_index[paired_true < 0])
        for column, found in enumerate((paired[paired == paired_true], true[true >= 0], judged)):
            self.by_class[:, column] += np.bincount(found, minlength=len(self.classes))

    @property
    def detection_f1(self) -> float:
        return f1_score(*self.detection)

    @property
    def class_f1(self) -> dict[str, float]:
        return {name: f1_score(*row) for name, row in zip(self.classes, self.by_class, strict=True)}
