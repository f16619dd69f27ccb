"""Summaries over regions, strata and patients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qpcells.evaluation.matching import Match, one_to_one
from qpcells.evaluation.metrics import ratio

BOOTSTRAP_DRAWS = 1000
_NAN = float("nan")


def r_squared(true: ArrayLike, predicted: ArrayLike) -> float:
    """Return CoNIC's R² of counts, which is no squared correlation and can be negative."""
    true, predicted = np.asarray(true, float), np.asarray(predicted, float)
    return 1 - ratio(np.square(true - predicted).sum(), np.square(true - true.mean()).sum())


class Agreement(NamedTuple):
    bias: float
    sd: float
    lower: float
    upper: float


def bland_altman(manual: ArrayLike, model: ArrayLike) -> Agreement:
    differences = np.subtract(model, manual, dtype=float)
    bias, sd = (
        float(differences.mean()),
        float(differences.std(ddof=1)) if len(differences) > 1 else _NAN,
    )
    return Agreement(bias, sd, bias - 1.96 * sd, bias + 1.96 * sd)


class Spread(NamedTuple):
    mean: float
    sd: float
    range: float


def spread(values: Sequence[float]) -> Spread:
    """Summarise strata, unweighted and with the population's SD."""
    numbers = np.array([value for value in values if not np.isnan(value)] or [_NAN])
    return Spread(float(numbers.mean()), float(numbers.std()), float(np.ptp(numbers)))


def friedman(blocks: ArrayLike) -> tuple[float, float]:
    """Return χ² and p for one row a block and one column a group; NaN if they cannot be had."""
    from scipy.stats import friedmanchisquare  # slow to import

    values = np.asarray(blocks, float)
    values = values[:, ~np.isnan(values).any(axis=0)]
    if len(values) < 2 or values.shape[1] < 3 or not np.ptp(values, axis=1).any():
        return _NAN, _NAN
    statistic, p = friedmanchisquare(*values.T)
    return float(statistic), float(p)


def froc_counts(
    candidates: Match,
    scores: NDArray[np.floating],
    counted: NDArray[np.bool_],
    thresholds: Sequence[float],
) -> NDArray[np.int64]:
    """Return (hits, false positives) at each threshold, matching anew each time.

    A prediction that is not `counted` lies outside the region: it may hit, but is never false.
    """
    counts = []
    for threshold in thresholds:
        kept = scores >= threshold
        match = one_to_one(candidates.where(kept[candidates.prediction_index]))
        counts.append(
            (
                match.pairs,
                np.count_nonzero(kept & counted)
                - np.count_nonzero(counted[match.prediction_index]),
            )
        )
    return np.array(counts, np.int64).reshape(-1, 2)


def bootstrap(
    by_patient: NDArray, scores: Callable[[NDArray], Sequence[float]]
) -> list[tuple[float, float]]:
    """Return a 95% interval for each score of the summed counts, by redrawing whole patients."""
    count = len(by_patient)
    weights = np.random.default_rng(0).multinomial(count, [1 / count] * count, BOOTSTRAP_DRAWS)
    draws = np.array([scores(total) for total in np.tensordot(weights, by_patient, 1)])
    defined = (column[~np.isnan(column)] for column in draws.T)
    return [
        tuple(np.quantile(c, (0.025, 0.975)).tolist()) if count > 1 and len(c) else (_NAN, _NAN)
        for c in defined
    ]
