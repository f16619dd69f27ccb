import math
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qpcells.evaluation import matching
from qpcells.evaluation.matching import match_masks, match_points, near_pairs
from qpcells.evaluation.metrics import (
    Fourfold,
    class_f1,
    confusion,
    detection_counts,
    f1_score,
    panoptic_quality,
)
from qpcells.evaluation.scoring import Groups, Objects, count_region
from qpcells.evaluation.statistics import (
    bland_altman,
    bootstrap,
    friedman,
    froc_counts,
    r_squared,
    spread,
)
from qpcells.evaluation.summary import Region, summarise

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
    match = match_points(on_a_line(0, 10, 20, 30), on_a_line(0, 10, 20, 50), 1)
    matrix = confusion(match, np.array([0, 0, -1, 1]), np.array([0, 1, 0, 0]), (3, 3))
    assert detection_counts(matrix) == (3, 4, 4)
    assert class_f1(matrix) == pytest.approx([0.5, 0, math.nan], nan_ok=True)


def test_a_crowd_is_matched_the_same_in_parts_as_whole(monkeypatch):
    labels, predictions = np.random.default_rng(0).random((2, 3000, 2)) * 200
    in_parts = match_points(labels, predictions, 3)
    monkeypatch.setattr(matching, "_PAIRS_A_CALL", 10**9)
    whole = match_points(labels, predictions, 3)
    assert (in_parts.pairs, in_parts.quality.sum()) == pytest.approx(
        (whole.pairs, whole.quality.sum())
    )
    assert len(set(in_parts.label_index)) == len(set(in_parts.prediction_index)) == in_parts.pairs


def row_of(*ranges):
    """Return a label image of one row, from inclusive ranges."""
    row = np.zeros((1, 120), int)
    for number, (first, last) in enumerate(ranges, 1):
        row[0, first : last + 1] = number
    return row


def test_outlines_pair_above_a_quarter_and_not_greedily():
    match = match_masks(
        row_of((0, 9), (10, 19), (22, 25)), row_of((4, 14), (0, 2), (22, 22), (27, 29)), 0.25
    )
    assert dict(zip(match.label_index, match.prediction_index, strict=True)) == {0: 1, 1: 0}
    assert (match.pairs / match.predictions, match.pairs / match.labels) == (0.5, 2 / 3)
    assert (
        f1_score(match.pairs, match.labels, match.predictions),
        match.quality.mean(),
    ) == pytest.approx((4 / 7, 0.30625))


def test_ppv_npv_and_prevalence():
    table = Fourfold(tp=6, fp=14, fn=4, tn=176)
    assert (table.ppv, table.npv, table.prevalence, table.normalised_ppv) == pytest.approx(
        (0.3, 0.977778, 0.05, 6)
    )


def summary_of(true, predicted, meanings, classes, **options):
    """Score cells that are all found, with identical outlines."""
    groups, count = Groups.of(classes, meanings), len(true)
    xy, every, instances = (
        on_a_line(*range(0, 10 * count, 10)),
        np.ones(count, bool),
        np.arange(1, count + 1)[None],
    )
    objects = [
        Objects(xy, kinds, every, instances)
        for kinds in (groups.labelled(true), np.array([classes.index(p) for p in predicted]))
    ]
    return summarise(
        [Region("r", "p", {}, 1.0, count_region(*objects, groups, 3))], groups, [], options
    )


PARENTS = {"lymphocyte": ["helper", "killer"], "other": ["other"]}


def test_bounds_when_only_the_parent_is_labelled():
    true = ["lymphocyte"] * 21 + ["other"] * 79
    predicted = ["helper"] * 9 + ["killer"] * 12 + ["helper"] * 11 + ["other"] * 68
    bounds = summary_of(true, predicted, PARENTS, ["helper", "killer", "other"])["bounds"]["helper"]
    assert bounds.pop("parent") == "lymphocyte"
    assert bounds.pop("npv_between") == (0.85, 1)
    assert bounds == pytest.approx(
        {
            "ppv_at_most": 0.45,
            "parent_prevalence": 0.21,
            "normalised_ppv_at_most": 2.142857,
            "dq_plus_at_most": 0.620690,
            "dq_plus_against_parent": 0.439024,
        },
        abs=1e-6,
    )
    tighter = summary_of(true, predicted, PARENTS, ["helper", "killer", "other"], helper=10)[
        "bounds"
    ]["helper"]
    assert tighter["npv_between"] == pytest.approx((0.875, 0.9875))


@given(
    st.lists(
        st.tuples(*[st.sampled_from(["helper", "killer", "other"])] * 2), min_size=1, max_size=25
    )
)
def test_the_hidden_truth_lies_inside_the_bounds(cells):
    true, predicted = zip(*cells, strict=True)
    classes = ["helper", "killer", "other"]
    exact = summary_of(true, predicted, {name: [name] for name in classes}, classes)
    parents = ["other" if name == "other" else "lymphocyte" for name in true]
    for really in ({}, {"helper": true.count("helper")}):
        bounds = summary_of(parents, predicted, PARENTS, classes, **really)["bounds"]["helper"]
        (low, high), truth = bounds["npv_between"], exact["classes"]["helper"]
        assert not truth["ppv"] > bounds["ppv_at_most"] + 1e-9
        assert math.isnan(truth["npv"]) or low - 1e-9 <= truth["npv"] <= high + 1e-9
        assert not truth["f1"] > bounds["dq_plus_at_most"] + 1e-9


def test_mpq_plus_pools_over_images():
    groups = Groups.of(["1", "2"], {"1": ["1"], "2": ["2"]})

    def region(labels, predictions):
        objects = [
            Objects(
                on_a_line(*(first for _, first, _ in cells)),
                np.array([kind - 1 for kind, *_ in cells]),
                np.ones(len(cells), bool),
                row_of(*(c[1:] for c in cells)),
            )
            for cells in (labels, predictions)
        ]
        return Region("r", "p", {}, 1.0, count_region(*objects, groups, 3))

    first = region([(1, 0, 9), (1, 20, 29), (2, 40, 49)], [(1, 0, 7), (1, 20, 25), (1, 60, 69)])
    second = region([(1, 0, 9), (1, 20, 29), (2, 40, 49)], [(1, 0, 6), (2, 40, 48)])
    outlines = summarise([first, second], groups, [], {})["outlines"]
    assert outlines["classes"]["1"] == pytest.approx(
        {"dq_plus": 0.75, "sq_plus": 0.7, "pq_plus": 0.525}
    )
    assert outlines["classes"]["2"] == pytest.approx(
        {"dq_plus": 2 / 3, "sq_plus": 0.9, "pq_plus": 0.6}
    )
    assert outlines["mpq_plus"] == pytest.approx(0.5625)
    assert outlines["pq"] == pytest.approx((1.4 / 3 + 1.6 / 2.5) / 2)


def test_r_squared_of_counts():
    scores = r_squared([2, 4, 6, 8], [3, 4, 5, 10]), r_squared([0, 1, 0, 3], [0, 0, 0, 0])
    assert (*scores, np.mean(scores)) == pytest.approx((0.7, -2 / 3, 1 / 60))


def test_friedman():
    blocks = [(1.2, 1.9, 2.4), (1.1, 2.1, 2.0), (1.4, 1.8, 2.6), (1.0, 1.7, 2.2), (1.3, 2.0, 2.5)]
    assert friedman(blocks) == pytest.approx((8.4, 0.0149956), abs=1e-7)
    assert np.isnan(friedman(blocks[:1])).all()


def test_froc_matches_anew_at_each_threshold():
    thresholds = [0.9, 0.85, 0.8, 0.7, 0.6]
    regions = [
        (on_a_line(0, 6, 30), on_a_line(2.9, -3, 50, 34), [0.9, 0.8, 0.7, 0.6]),
        (np.empty((0, 2)), on_a_line(1), [0.85]),
    ]
    hits, false = sum(
        froc_counts(near_pairs(a, b, 4), np.array(s), np.ones(len(s), bool), thresholds)
        for a, b, s in regions
    ).T
    assert list(zip(false / 2, hits / 3, strict=True)) == [
        (0, 1 / 3),
        (0.5, 1 / 3),
        (0.5, 2 / 3),
        (1, 2 / 3),
        (1, 1),
    ]


def test_bland_altman():
    assert bland_altman([10, 20, 30, 40], [12, 18, 33, 41]) == pytest.approx(
        (1, 2.160247, -3.234084, 5.234084)
    )


def test_the_spread_over_strata():
    assert spread([0.76, 0.66, 0.82, 0.58, 0.74, 0.70, 0.83, 0.81]) == pytest.approx(
        (0.7375, 0.081662, 0.25), abs=1e-6
    )


def test_intervals_redraw_whole_patients():
    by_patient = np.array([[1000, 1000]] * 5 + [[0, 1000]] * 5)
    ((low, high),) = bootstrap(by_patient, lambda total: [total[0] / total[1]])
    assert (low, high) == pytest.approx((0.2, 0.8), abs=0.05)  # by cells it would be 0.49 to 0.51
    assert np.isnan(bootstrap(by_patient[:1], lambda total: [1.0])).all()


def test_what_lies_outside_the_labelled_area_counts_only_if_it_is_paired():
    groups = Groups.of(["a"], {"a": ["a"]})
    labels = Objects(
        on_a_line(0, 10, 20, 60), np.zeros(4, int), np.array([True, True, False, False])
    )
    found = Objects(
        on_a_line(1, 21, 40, 50), np.zeros(4, int), np.array([False, False, False, True])
    )
    assert detection_counts(count_region(labels, found, groups, 3).by_distance) == (2, 3, 3)
