"""Pair predicted nuclei with labelled ones, one to one."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components, min_weight_full_bipartite_matching
from scipy.spatial import KDTree

_PAIRS_A_CALL = 1500  # the solver's time grows faster than its input


@dataclass(frozen=True)
class Match:
    """Pairs as parallel indices into the labels and the predictions, and how many there were."""

    label_index: NDArray[np.intp]
    prediction_index: NDArray[np.intp]
    quality: NDArray[np.float64]
    """From 0 to 1: the IoU, or how much nearer than the radius."""
    labels: int
    predictions: int

    @property
    def pairs(self) -> int:
        return len(self.label_index)

    def where(self, kept: NDArray) -> Match:
        """Return some of the pairs."""
        return replace(
            self,
            label_index=self.label_index[kept],
            prediction_index=self.prediction_index[kept],
            quality=self.quality[kept],
        )


def near_pairs(
    labels_xy: NDArray[np.floating], predictions_xy: NDArray[np.floating], radius: float
) -> Match:
    """Return every pair no further apart than `radius`, not yet one to one."""
    trees = [
        KDTree(xy, balanced_tree=False, compact_nodes=False) for xy in (labels_xy, predictions_xy)
    ]
    near = trees[0].sparse_distance_matrix(trees[1], radius, output_type="ndarray")
    return Match(near["i"], near["j"], 1 - near["v"] / radius, len(labels_xy), len(predictions_xy))


def overlapping_pairs(labels: NDArray[np.integer], predictions: NDArray[np.integer]) -> Match:
    """Return every pair of two label images that shares a pixel. Instance `n` has index `n - 1`.

    Numbers that no pixel carries are not counted.
    """
    label_area, prediction_area = np.bincount(labels.ravel()), np.bincount(predictions.ravel())
    both = (labels > 0) & (predictions > 0)
    codes = labels[both].astype(np.int64) * len(prediction_area) + predictions[both]
    codes, shared = np.unique(codes, return_counts=True)
    label, prediction = np.divmod(codes, len(prediction_area))
    iou = shared / (label_area[label] + prediction_area[prediction] - shared)
    counts = int(np.count_nonzero(label_area[1:])), int(np.count_nonzero(prediction_area[1:]))
    return Match(label - 1, prediction - 1, iou, *counts)


def one_to_one(candidates: Match) -> Match:
    """Keep as many pairs as possible, and of such choices the one of greatest total quality."""
    labels, predictions = candidates.label_index, candidates.prediction_index
    alone = (np.bincount(labels)[labels] == 1) & (np.bincount(predictions)[predictions] == 1)
    kept, contested = [np.flatnonzero(alone)], np.flatnonzero(~alone)
    if len(contested):
        left, right = labels[contested], predictions[contested] + labels.max() + 1
        graph = sparse.coo_matrix((np.ones(len(left)), (left, right)), shape=(right.max() + 1,) * 2)
        groups = connected_components(graph, directed=False)[1][left]
        order = np.argsort(groups, kind="stable")
        starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        cuts = starts[np.unique(starts // _PAIRS_A_CALL, return_index=True)[1]]
        kept += [
            part[_solve(candidates.where(part))] for part in np.split(contested[order], cuts[1:])
        ]
    return candidates.where(np.sort(np.concatenate(kept)))


def _solve(candidates: Match) -> NDArray[np.intp]:
    rows, columns = (
        np.unique(index, return_inverse=True)[1]
        for index in (candidates.label_index, candidates.prediction_index)
    )
    labels, predictions = rows.max() + 1, columns.max() + 1
    # Each label may stay unpaired, at a price that no gain in quality can make up for. Costs are
    # whole numbers because rounding errors can send the solver round in circles.
    unpaired = np.arange(labels)
    cost = np.concatenate(
        [np.round((2 - candidates.quality) * 1e5), np.full(labels, (labels + 3) * 1e5)]
    )
    places = np.append(rows, unpaired), np.append(columns, predictions + unpaired)
    graph = sparse.csr_matrix((cost, places), shape=(labels, predictions + labels))
    partner = min_weight_full_bipartite_matching(graph)[1]
    return np.flatnonzero(partner[rows] == columns)


def match_points(
    labels_xy: NDArray[np.floating], predictions_xy: NDArray[np.floating], radius: float
) -> Match:
    """Make as many pairs no further apart than `radius` as possible, then the closest ones."""
    return one_to_one(near_pairs(labels_xy, predictions_xy, radius))


def match_masks(
    labels: NDArray[np.integer], predictions: NDArray[np.integer], above: float = 0.5
) -> Match:
    """Pair the instances of two label images whose IoU is strictly above a limit."""
    candidates = overlapping_pairs(labels, predictions)
    return one_to_one(candidates.where(candidates.quality > above))
