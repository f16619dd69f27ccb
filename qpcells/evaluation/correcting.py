"""Estimate a true density from a model's count and a few random fields that a person corrected."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

LEAST_FIELDS = 3
# These three were fitted for he-nuclei on Lizard's `train` split.
_LEAST_ERROR2 = 0.05
"""In cells squared, so that fields which show no error still leave some doubt."""
_ERROR2_PER_CELL = 0.25
"""How the variance of a model's errors grows with the cells that there are."""
_RELATIVE_ERROR2 = 0.25
"""A model's squared relative error in a field that holds half a cell."""


class Estimate(NamedTuple):
    """In cells per mm², with a 95% interval."""

    density: float
    low: float
    high: float
    fields: int
    more_fields: int
    """How many more would halve the interval."""


def corrected_density(
    true: ArrayLike,
    predicted: ArrayLike,
    areas_mm2: ArrayLike,
    model_count: int,
    area_mm2: float,
    model_variance: float,
) -> Estimate:
    """Take fields that were drawn with chances in proportion to their area.

    This is prediction-powered inference: the model's density over the whole area, times a weight,
    plus the mean of what that misses in the fields. The weight is the fields' slope of truth on
    prediction, drawn towards 1, so a useless model costs little and a good one saves much.

    A few fields often miss the places where a class crowds, and the larger errors there.
    `model_variance`, of the predicted density over all squares, shows that and allows for it.
    """
    areas = np.asarray(areas_mm2, float)
    y, x, count = np.divide(true, areas), np.divide(predicted, areas), len(areas)
    one_cell = 1 / areas.mean()
    spread = np.square(x - x.mean()).sum()
    # The pull towards 1 weighs as much as one more field of the usual spread.
    pull = spread / (count - 1) + one_cell**2
    weight = max((np.dot(x - x.mean(), y) + pull) / (spread + pull), 0)
    fitted, shortfall = spread / (spread + pull), model_count / area_mm2 - x.mean()
    residuals = y - weight * x
    freedom = count - 1 - fitted
    variance = (
        np.square(residuals - residuals.mean()).sum() + _LEAST_ERROR2 * one_cell**2
    ) / freedom
    unseen = max(1 - areas.sum() / area_mm2, 0)
    missed = max(model_variance - spread / (count - 1), 0)
    relative_error2 = _RELATIVE_ERROR2 / (model_count / area_mm2 / one_cell + 0.5)
    reach2 = stdtrit(freedom, 0.975) ** 2 * variance + 1.96**2 * relative_error2 * missed
    leverage = unseen / count + shortfall**2 / (spread + pull)
    half = math.sqrt(reach2 * leverage)
    # As in a score interval: were there more cells, there would be more error too.
    lean = 1.96**2 * _ERROR2_PER_CELL * one_cell * leverage / 2
    above = math.hypot(half, lean) + lean
    density = max(y.mean() + weight * shortfall, 0)

    whole = max(round(area_mm2 / areas.mean()), count)

    def expected_half(fields: int) -> float:
        return stdtrit(fields - 1 - fitted, 0.975) * math.sqrt(max(1 - fields / whole, 0) / fields)

    more = (
        next(n for n in range(count, whole + 1) if expected_half(n) <= expected_half(count) / 2)
        - count
    )
    return Estimate(
        float(density), float(max(density - half, 0)), float(density + above), count, more
    )
