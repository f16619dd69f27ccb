"""Every figure of an evaluation, as plain data for JSON and for the page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpcells.evaluation.counting import bin_agreement, bins_of, false_density
from qpcells.evaluation.metrics import (
    Fourfold,
    class_f1,
    detection_counts,
    f1_score,
    mean_defined,
    ratio,
)
from qpcells.evaluation.scoring import FROC_THRESHOLDS, Counts, Groups
from qpcells.evaluation.statistics import bland_altman, bootstrap, friedman, r_squared, spread

Figures = dict[str, Any]


@dataclass(frozen=True)
class Region:
    id: str
    patient: str
    metadata: Mapping[str, str]
    area_mm2: float
    counts: Counts


def headline(matrix: NDArray, groups: Groups) -> list[float]:
    """Return detection F1, and mean F1 over the classes that have labels."""
    labelled = matrix[:-2].sum(axis=1) > 0
    return [
        f1_score(*detection_counts(matrix)),
        mean_defined(np.array(class_f1(groups.merged(matrix)))[labelled]),
    ]


def summarise(
    regions: Sequence[Region],
    groups: Groups,
    keys: Sequence[str],
    parent_counts: Mapping[str, int],
    at_labels: bool = False,
) -> Figures:
    """`parent_counts` says, for some classes, how many of their parent's cells really are of them.

    With `at_labels`, the predictions are the labelled nuclei, so detection is not scored.
    """
    matrix = np.sum([region.counts.by_distance for region in regions], axis=0)
    patients = _grouped(regions, lambda region: region.patient)

    def scores(total: NDArray) -> list[float]:
        return [*headline(total, groups), *class_f1(groups.merged(total))]

    by_patient = np.array(
        [np.sum([r.counts.by_distance for r in own], axis=0) for own in patients.values()]
    )
    detection_interval, mean_interval, *intervals = bootstrap(by_patient, scores)
    per_region = np.array([groups.merged(region.counts.by_distance) for region in regions])
    true, found = per_region[:, :-2].sum(axis=2), per_region[:, :, :-1].sum(axis=1)
    classes = _classes(matrix, groups)
    for number, figures in enumerate(classes.values()):
        figures |= {
            "f1_interval": intervals[number],
            "r2": r_squared(true[:, number], found[:, number]),
        }
    whole = [region for region in regions if region.area_mm2 and not at_labels]
    outlined = [region for region in regions if region.counts.panoptic is not None]
    return {
        "regions": len(regions),
        "patients": len(patients),
        "area_mm2": sum(region.area_mm2 for region in regions),
        "detection": _detection(matrix) | {"f1_interval": detection_interval}
        if _placed(whole)
        else None,
        "mean_class_f1": headline(matrix, groups)[1],
        "mean_class_f1_interval": mean_interval,
        "mean_r2": mean_defined([figures["r2"] for figures in classes.values()]),
        "classes": classes,
        "confusion": {
            "true": [*groups.names, "unknown class", "nothing"],
            "predicted": [*groups.classes, "missed"],
            "counts": matrix.tolist(),
        },
        "bounds": _bounds(matrix, outlined, groups, parent_counts),
        "outlines": _outlines(outlined, groups) if outlined else None,
        **_by_region(whole),
        "strata": {key: _strata(regions, groups, key, bool(whole)) for key in keys},
    }


def _placed(regions: Sequence[Region]) -> list[Region]:
    return [region for region in regions if region.counts.unplaced is None]


def _by_region(whole: Sequence[Region]) -> Figures:
    """Return the figures that need fully labelled or counted regions."""
    if not whole:
        return dict.fromkeys(("froc", "bland_altman", "count_bins", "empty_regions"))
    true, found = np.array([region.counts.totals for region in whole]).T
    empty = true == 0
    area = sum(region.area_mm2 for region, none in zip(whole, empty, strict=True) if none)
    pairs = {"regions": [r.id for r in whole], "manual": true.tolist(), "model": found.tolist()}
    left_empty = {"regions": int(empty.sum()), "left_empty": int(np.sum(found[empty] == 0))}
    return {
        "froc": _froc(_placed(whole)),
        "bland_altman": bland_altman(true, found)._asdict() | pairs,
        "count_bins": bin_agreement(bins_of(true), bins_of(found), [r.patient for r in whole]),
        "empty_regions": left_empty | false_density(int(found[empty].sum()), area)
        if area
        else None,
    }


def _grouped(regions: Sequence[Region], key: Any) -> dict[str, list[Region]]:
    grouped = defaultdict(list)
    for region in regions:
        grouped[key(region)].append(region)
    return dict(sorted(grouped.items()))


def _detection(matrix: NDArray) -> Figures:
    pairs, labels, predictions = detection_counts(matrix)
    rates = {
        "precision": ratio(pairs, predictions),
        "recall": ratio(pairs, labels),
        "f1": f1_score(pairs, labels, predictions),
    }
    return {"tp": pairs, "fp": predictions - pairs, "fn": labels - pairs, **rates}


def _classes(matrix: NDArray, groups: Groups) -> dict[str, Figures]:
    merged, classes = groups.merged(matrix), {}
    for number, (name, f1) in enumerate(zip(groups.names, class_f1(merged), strict=True)):
        table = Fourfold.of(merged, number, number)
        classes[name] = {
            "labels": int(merged[number].sum()),
            "missed": int(merged[number, -1]),
            "spurious": int(merged[-1, number]),
            "f1": f1,
            **{key: getattr(table, key) for key in ("ppv", "npv", "prevalence", "normalised_ppv")},
        }
    return classes


def _bounds(
    matrix: NDArray, outlined: Sequence[Region], groups: Groups, parent_counts: Mapping[str, int]
) -> dict[str, Figures]:
    """Bound each class of which the labels name only a parent."""
    strict = (
        np.array([region.counts.panoptic for region in outlined]).sum(axis=0) if outlined else None
    )
    bounds = {}
    for column, (name, parent) in enumerate(zip(groups.classes, groups.of_class, strict=True)):
        if np.count_nonzero(groups.of_class == parent) == 1:
            continue
        table = Fourfold.of(matrix, parent, column)
        really = (
            min(parent_counts[name], int(table.tp + table.fn)) if name in parent_counts else None
        )
        bounds[name] = {
            "parent": groups.names[parent],
            "ppv_at_most": table.ppv
            if really is None
            else ratio(min(table.tp, really), table.tp + table.fp),
            "npv_between": (table.npv, 1.0) if really is None else table.npv_range(really),
            "parent_prevalence": table.prevalence,
            "normalised_ppv_at_most": table.normalised_ppv,
        }
        if strict is not None:
            table = Fourfold.of(strict, parent, column)
            table = table._replace(
                fp=table.fp + strict[-1, column], fn=table.fn + strict[parent, -1]
            )
            bounds[name] |= {
                "dq_plus_at_most": table.dq_bound,
                "dq_plus_against_parent": table.dq_against_parent,
            }
    return bounds


def _outlines(regions: Sequence[Region], groups: Groups) -> Figures:
    lenient, strict, iou = (
        np.array([getattr(r.counts, name) for r in regions])
        for name in ("by_iou", "panoptic", "panoptic_iou")
    )
    pairs, labels, predictions = np.array([detection_counts(matrix) for matrix in strict]).T
    quality = np.array(
        [f1_score(*counts) for counts in zip(iou[:, -1], labels, predictions, strict=True)]
    )
    sums = np.column_stack([np.nan_to_num(quality), ~np.isnan(quality)])
    patients = np.array([region.patient for region in regions])
    by_patient = np.array(
        [sums[patients == patient].sum(axis=0) for patient in np.unique(patients)]
    )
    pooled, classes = groups.merged(strict.sum(axis=0)), {}
    for number, (name, dq) in enumerate(zip(groups.names, class_f1(pooled), strict=True)):
        if pooled[number].any():
            sq = ratio(iou[:, number].sum(), pooled[number, number])
            classes[name] = {"dq_plus": dq, "sq_plus": sq, "pq_plus": dq * sq if dq else 0.0}
    found = _detection(lenient.sum(axis=0))
    return {
        "regions": len(regions),
        "lenient": found
        | {
            "mean_iou": ratio(sum(r.counts.iou_sum for r in regions), found["tp"]),
            "classes": _classes(lenient.sum(axis=0), groups),
        },
        "dq": mean_defined(
            [f1_score(*counts) for counts in zip(pairs, labels, predictions, strict=True)]
        ),
        "sq": mean_defined([ratio(*counts) for counts in zip(iou[:, -1], pairs, strict=True)]),
        "pq": mean_defined(quality),
        "pq_interval": bootstrap(by_patient, lambda total: [ratio(*total)])[0],
        "classes": classes,
        "mpq_plus": mean_defined([figures["pq_plus"] for figures in classes.values()]),
    }


def _froc(regions: Sequence[Region]) -> list[Figures] | None:
    if not regions or any(region.counts.froc is None for region in regions):
        return None
    labels = sum(detection_counts(region.counts.by_distance)[1] for region in regions)
    area, totals = (
        sum(region.area_mm2 for region in regions),
        np.array([r.counts.froc for r in regions]).sum(axis=0),
    )
    return [
        {
            "threshold": threshold,
            "recall": ratio(hits, labels),
            "fp_per_region": ratio(false, len(regions)),
            "fp_per_mm2": ratio(false, area),
        }
        for threshold, (hits, false) in zip(FROC_THRESHOLDS, totals, strict=True)
    ]


def _strata(regions: Sequence[Region], groups: Groups, key: str, detects: bool) -> Figures:
    values: dict[str, Figures] = {}
    for value, own in _grouped(
        regions, lambda region: region.metadata.get(key) or "(none)"
    ).items():
        matrix = np.sum([region.counts.by_distance for region in own], axis=0)
        detection, mean = headline(matrix, groups)
        tables = {
            name: Fourfold.of(matrix, parent, column)
            for column, (name, parent) in enumerate(
                zip(groups.classes, groups.of_class, strict=True)
            )
        }
        values[value] = {
            "regions": len(own),
            "labels": sum(region.counts.totals[0] for region in own),
            **{
                rate: _detection(matrix)[rate] if detects else np.nan
                for rate in ("precision", "recall")
            },
            **_by_region([region for region in own if region.area_mm2 and detects]),
            "detection_f1": detection if detects else np.nan,
            "mean_class_f1": mean,
            "ppv": {name: table.ppv for name, table in tables.items()},
            "normalised_ppv": {name: table.normalised_ppv for name, table in tables.items()},
        }
    spreads = {
        name: spread([v[name] for v in values.values()])._asdict()
        for name in ("detection_f1", "mean_class_f1")
    }
    return {"values": values, **spreads}


def compare_strata(summaries: Sequence[Figures]) -> dict[str, dict[str, Figures]]:
    """Run Friedman's test of each class's normalised PPV across strata; models are the blocks."""
    tests: dict[str, dict[str, Figures]] = {}
    for key, strata in summaries[0]["strata"].items():
        for name in next(iter(strata["values"].values()))["normalised_ppv"]:
            blocks = [
                [v["normalised_ppv"].get(name, np.nan) for v in s["strata"][key]["values"].values()]
                for s in summaries
            ]
            statistic, p = friedman(blocks)
            if not np.isnan(p):
                tests.setdefault(key, {})[name] = {"chi2": statistic, "p": p}
    return tests
