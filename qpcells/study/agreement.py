"""How far the readers, the reference and the model agree."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpcells.evaluation.counting import BINS, bin_agreement, bins_of, joint, linear_kappa
from qpcells.evaluation.metrics import mean_defined
from qpcells.evaluation.statistics import bootstrap
from qpcells.study.store import Region, Study

REFERENCE, MODEL = "Reference", "Model"
MISSING = -1
_LEAST_PATIENTS = 8  # with fewer, redrawing them says too little, so regions are redrawn


def bins_by_rater(study: Study, regions: Sequence[Region]) -> dict[str, NDArray[np.intp]]:
    """Return each rater's bin for each region. One who rated none is left out."""
    rated = {}
    for reader in study.tokens:
        chosen = dict(study.turns(reader))
        rated[reader] = np.array(
            [MISSING if chosen[r.id] is None else chosen[r.id] for r in regions]
        )
    for name, counts in (
        (REFERENCE, [r.reference for r in regions]),
        (MODEL, [r.model for r in regions]),
    ):
        rated[name] = np.array([MISSING if n is None else bins_of(n) for n in counts])
    return {name: bins for name, bins in rated.items() if (bins != MISSING).any()}


def analyse(study: Study) -> dict[str, Any]:
    regions = study.regions()
    rated, by_patient = (
        bins_by_rater(study, regions),
        len({r.patient for r in regions}) >= _LEAST_PATIENTS,
    )
    groups = np.unique([r.patient if by_patient else r.id for r in regions], return_inverse=True)[1]
    pairs = []
    for first, second in combinations(rated, 2):
        # The truth goes first, so that sensitivity is of its bins.
        first, second = (second, first) if second == REFERENCE else (first, second)
        if (both := (rated[first] != MISSING) & (rated[second] != MISSING)).any():
            found = bin_agreement(rated[first][both], rated[second][both], groups[both])
            pairs.append({"first": first, "second": second, "regions": int(both.sum()), **found})

    def panel(chosen: list[tuple[str, str]]) -> dict[str, Any]:
        def table(group: int, a: NDArray, b: NDArray) -> NDArray:
            rows = (groups == group) & (a != MISSING) & (b != MISSING)
            return joint(a[rows], b[rows])

        def mean(tables: NDArray) -> list[float]:
            return [mean_defined([linear_kappa(t) for t in tables])]

        tables = np.array(
            [[table(g, rated[a], rated[b]) for a, b in chosen] for g in np.unique(groups)]
        )
        return {
            "pairs": len(chosen),
            "kappa": mean(tables.sum(axis=0))[0],
            "kappa_interval": bootstrap(tables, mean)[0],
        }

    readers = [name for name in study.tokens if name in rated]
    panels = {"Among readers": list(combinations(readers, 2))}
    panels |= {
        f"Readers with the {n.lower()}": [(r, n) for r in readers]
        for n in (REFERENCE, MODEL)
        if n in rated
    }
    return {
        "question": study.question,
        "regions": len(regions),
        "redrawn": "patients" if by_patient else "regions",
        "answered": {
            name: int(np.sum(rated.get(name, MISSING) != MISSING)) for name in study.tokens
        },
        "bins": BINS,
        "pairs": pairs,
        "panels": {name: panel(chosen) for name, chosen in panels.items() if chosen},
    }
