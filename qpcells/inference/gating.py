"""Gate one image's cells: gather their means, settle the thresholds, and apply the rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import GATE_RULE, GATE_UNCONFIRMED, CellIndex
from qpcells.core.errors import QpcellsError
from qpcells.markers.measured import channels_among, names_for
from qpcells.markers.panel import Gate
from qpcells.markers.proposing import propose
from qpcells.markers.rules import Rules, is_positive
from qpcells.markers.thresholds import rounded
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.updating import Update

Columns = Mapping[str, NDArray[np.floating]]


@dataclass(frozen=True)
class SetGate:
    marker: str
    channel: str
    compartment: str
    threshold: float
    confirmed: bool
    source: str
    positive_share: float
    doubtful: bool
    """Whether it is a proposal for cells that show no second population."""


def measured_channels(data: DataFile) -> list[str]:
    """Return the channels whose means the cells carry."""
    return next(filter(None, (channels_among(cells.measurements) for cells in data.batches())), [])


def gather_means(
    batches: Iterator[tuple[int, Columns]], gates: Sequence[Gate]
) -> dict[str, NDArray[np.float32]]:
    """Return a column for each gate, from batches of so many cells' measurements."""
    parts: dict[str, list[NDArray[np.float32]]] = {gate.marker: [] for gate in gates}
    for count, measurements in batches:
        for gate in gates:
            column = np.full(count, np.nan, np.float32)
            for name in names_for(measurements, gate.mean):
                np.copyto(column, measurements[name], where=np.isnan(column))
            parts[gate.marker].append(column)
    return {marker: np.concatenate(columns) for marker, columns in parts.items()}


def set_gate(gate: Gate, means: NDArray[np.float32]) -> SetGate:
    if np.isnan(means).all():
        raise QpcellsError(
            f"Its cells have no {gate.mean.compartment.lower()} mean of {gate.mean.channel}. Run "
            "`qpcells measure`, or pass another --compartment."
        )
    given, confirmed = gate.threshold, bool(gate.threshold and gate.threshold.confirmed)
    proposal = None if confirmed else propose(means)
    value = given.value if given else rounded(proposal.threshold if proposal else 0)
    return SetGate(
        gate.marker,
        *gate.mean,
        threshold=value,
        confirmed=confirmed,
        source=given.source if given and confirmed else "a proposal",
        positive_share=float(np.mean(is_positive(means, value))),
        doubtful=bool(proposal and proposal.doubtful),
    )


def apply_rules(
    cells: CellIndex,
    means: Mapping[str, NDArray[np.float32]],
    gates: Sequence[SetGate],
    rules: Rules,
) -> Update:
    """Class the cells. One that is excluded, or that no rule takes, gets no class."""
    numbers = rules.decide(
        rules.calls(means, {gate.marker: gate.threshold for gate in gates}), len(cells)
    )
    names = ("", *dict.fromkeys(rule.name for rule in rules.classes))
    rows = np.zeros(max((rule.number for rule in rules.classes), default=0) + 1, np.int32)
    rows[[rule.number for rule in rules.classes]] = [
        names.index(rule.name) for rule in rules.classes
    ]
    unconfirmed = np.full(len(cells), not all(gate.confirmed for gate in gates), np.float32)
    return Update(
        replace(cells, class_index=rows[np.maximum(numbers, 0)], class_names=names),
        {GATE_RULE: numbers.astype(np.float32), GATE_UNCONFIRMED: unconfirmed},
        reclassify=True,
        step=(
            "gate",
            {
                "rules": rules.title,
                "classes": names[1:],
                "unconfirmed": not all(g.confirmed for g in gates),
            },
        ),
    )
