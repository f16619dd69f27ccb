"""Agreement on counts, in the seven bins of Swiderska-Chadaj et al.'s observer study."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qpcells.evaluation.metrics import mean_defined, ratio
from qpcells.evaluation.statistics import bootstrap

BINS = ("0", "1-5", "6-10", "11-20", "21-50", "51-200", "over 200")
_LEAST_COUNTS = (1, 6, 11, 21, 51, 201)
_APART = np.abs(np.subtract.outer(range(len(BINS)), range(len(BINS))))


def bins_of(counts: ArrayLike) -> NDArray[np.intp]:
    return np.digitize(np.asarray(counts, float), _LEAST_COUNTS)


def joint(first: ArrayLike, second: ArrayLike) -> NDArray[np.int64]:
    """Count how often each bin of `first` (rows) meets each of `second`."""
    codes = np.asarray(first, int) * len(BINS) + np.asarray(second, int)
    return np.bincount(codes, minlength=len(BINS) ** 2).reshape(len(BINS), len(BINS))


def linear_kappa(table: NDArray) -> float:
    """Return Cohen's kappa with linear weights, always over all seven bins."""
    by_chance = np.outer(table.sum(axis=1), table.sum(axis=0))
    return 1 - ratio((_APART * table).sum() * table.sum(), (_APART * by_chance).sum())


def bin_agreement(reference: ArrayLike, other: ArrayLike, groups: ArrayLike) -> dict[str, Any]:
    """Compare two lists of bins. The interval redraws whole `groups`, such as patients."""
    reference, other, (_, group) = (
        np.asarray(reference),
        np.asarray(other),
        np.unique(groups, return_inverse=True),
    )
    tables = np.array([joint(reference[group == g], other[group == g]) for g in np.unique(group)])
    table = tables.sum(axis=0)
    sensitivity = [ratio(row[at], row.sum()) for at, row in enumerate(table)]
    return {
        "kappa": linear_kappa(table),
        "kappa_interval": bootstrap(tables, lambda total: [linear_kappa(total)])[0],
        "bins": BINS,
        "table": table.tolist(),
        "sensitivity": sensitivity,
        "mean_sensitivity": mean_defined(sensitivity),
    }


def false_density(false_cells: int, area_mm2: float) -> dict[str, Any]:
    """Return the cells found per mm² where there are none, with Poisson's exact 95% interval."""
    from scipy.special import gammaincinv  # slow to import

    low = gammaincinv(false_cells, 0.025) if false_cells else 0
    return {
        "area_mm2": area_mm2,
        "false_cells": false_cells,
        "per_mm2": ratio(false_cells, area_mm2),
        "per_mm2_interval": [
            ratio(n, area_mm2) for n in (low, gammaincinv(false_cells + 1, 0.975))
        ],
    }
