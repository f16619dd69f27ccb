import math
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qpcells.evaluation.matching import match_points
from qpcells.evaluation.metrics import Tally, f1_score, panoptic_quality

points = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=5).map(
    lambda p: np.array(p, float).reshape(-1, 2)
)


def on_a_line(*xs):
    return np.array([(x, 0.0) for x in xs])


def test_matching_makes_more_pairs_than_nearest_first_would():
    match = match_points(on_a_line(0, 6, 30), on_a_line(2.9, -3, 50, 34), 4)
    assert dict(zip(match.label_index, match.prediction_index, strict=True)) == {0: 1, 1: 0, 2: 3}
    assert f1_score(match.pairs, match.labels, match.predictions) == pytest.approx(6 / 7)


@given(points, points)
def test_matching_is_as_good_as_trying_every_pairing(labels, predictions):
    few, many = sorted((labels, predictions), key=len)
    best = max(
        sum(math.dist(a, b) <= 3 for a, b in zip(few, order, strict=False))
        for order in permutations(many)
    )
    assert match_points(labels, predictions, 3).pairs == best


def test_panoptic_quality_by_hand():
    labels, predictions = np.zeros((2, 1, 30), int)
    labels[0, 0:10], labels[0, 10:20], labels[0, 22:26] = 1, 2, 5
    predictions[0, 0:8], predictions[0, 10:15] = 2, 1
    # One pair at 0.8; an IoU of exactly 0.5 is none. So 2 misses and 1 false call.
    assert panoptic_quality(labels, predictions) == pytest.approx(0.8 / (1 + 1 / 2 + 2 / 2))
    assert panoptic_quality(labels, labels) == 1
    assert math.isnan(panoptic_quality(labels * 0, labels * 0))


def test_class_f1_counts_misses_and_spares_the_partners_of_unknown_labels():
    tally = Tally(["a", "b", "c"])
    match = match_points(on_a_line(0, 10, 20, 30), on_a_line(0, 10, 20, 50), 1)
    tally.add(match, np.array([0, 0, -1, 1]), np.array([0, 1, 0, 0]))
    assert tally.detection_f1 == 0.75
    assert tally.class_f1 == pytest.approx({"a": 0.5, "b": 0, "c": math.nan}, nan_ok=True)
