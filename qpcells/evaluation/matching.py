"""Pair predicted nuclei with labelled ones, one to one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree


@dataclass(frozen=True)
class Match:
    """Pairs as parallel indices into the labels and the predictions, and how many there were."""

    label_index: NDArray[np.intp]
    prediction_index: NDArray[np.intp]
    labels: int
    predictions: int

    @property
    def pairs(self) -> int:
        return len(self.label_index)


def match_points(
    labels_xy: NDArray[np.floating], predictions_xy: NDArray[np.floating], radius: float
) -> Match:
    """Make as many pairs no further apart than `radius` as possible, then the closest ones."""
    labels, predictions = len(labels_xy), len(predictions_xy)
    near = KDTree(labels_xy).sparse_distance_matrix(
        KDTree(predictions_xy), radius, output_type="ndarray"
    )
    # Each label may stay unpaired, at a price that no saving in distance can make up for.
    unpaired = np.arange(labels)
    cost = np.concatenate([1 + near["v"] / radius, np.full(labels, 2.0 * labels + 3)])
    rows = np.concatenate([near["i"], unpaired])
    columns = np.concatenate([near["j"], predictions + unpaired])
    graph = sparse.csr_matrix((cost, (rows, columns)), shape=(labels, predictions + labels))
    rows, columns = min_weight_full_bipartite_matching(graph)
    paired = columns < predictions
    return Match(rows[paired], columns[paired], labels, predictions)


def match_masks(
    labels: NDArray[np.integer], predictions: NDArray[np.integer]
) -> tuple[Match, NDArray[np.float64]]:
    """Pair the instances of two label images at IoU strictly above 0.5; also return the IoUs.

    Instance `n` has index `n - 1`. Numbers that no pixel carries are not counted.
    """
    label_area, prediction_area = np.bincount(labels.ravel()), np.bincount(predictions.ravel())
    both = (labels > 0) & (predictions > 0)
    codes = labels[both].astype(np.int64) * len(prediction_area) + predictions[both]
    codes, shared = np.unique(codes, return_counts=True)
    label, prediction = np.divmod(codes, len(prediction_area))
    iou = shared / (label_area[label] + prediction_area[prediction] - shared)
    paired = iou > 0.5
    counts = int(np.count_nonzero(label_area[1:])), int(np.count_nonzero(prediction_area[1:]))
    return Match(label[paired] - 1, prediction[paired] - 1, *counts), iou[paired]
