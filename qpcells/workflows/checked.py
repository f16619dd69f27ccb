"""What the model said and what a person settled, in regions that were gone through."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from qpcells.analysis.scores import ALL, class_groups
from qpcells.core.cells import CellIndex
from qpcells.core.images import PixelSize
from qpcells.core.objects import Annotation
from qpcells.core.regions import FIELD_SIZE, RANDOM_FIELD, Locator, has_class, is_reviewed
from qpcells.datasets.marks import settled_cells
from qpcells.evaluation.correcting import LEAST_FIELDS, Estimate, corrected_density
from qpcells.inference.scoring import ImageScores
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.record import Record


@dataclass(frozen=True)
class Tally:
    """Counts by class over some area."""

    area_mm2: float
    predicted: dict[str, int]
    true: dict[str, int]


@dataclass(frozen=True)
class Checked:
    whole: Tally
    fields: list[Tally]
    """The random fields that a person reviewed."""
    waiting: int
    """Those that nobody has yet."""
    square_mm2: float
    squares: dict[str, NDArray[np.int64]]
    """By class, the model's count in each square of a field's size that has any cell."""


def predictions(record: Record, annotations: Sequence[Annotation]) -> CellIndex:
    """Return the model's cells as it gave them, before any correction."""
    again = [a for a in filter(is_reviewed, annotations) if len(Locator(record.withheld).inside(a))]
    current = record.cells.take(~Locator(record.cells).in_any(again)) if again else record.cells
    return CellIndex.join([current, record.withheld, record.classified])


def checked_fields(data: DataFile, record: Record, scores: ImageScores, size: PixelSize) -> Checked:
    model = predictions(record, data.annotations)
    here = Locator(model)
    ground = [Annotation(area, plane=plane) for plane, area in scores.ground.items()]
    analysed = here.in_any(ground)
    whole = Tally(sum(map(scores.area_mm2, ground)), model.take(analysed).class_counts(), {})
    drawn = [a for a in data.annotations if has_class(a, RANDOM_FIELD) and scores.area_mm2(a)]
    reviewed = [a for a in drawn if is_reviewed(a)]
    settled = settled_cells(data, reviewed, size)
    there = Locator(settled)
    counted = there.in_any(ground)
    fields = [
        Tally(
            scores.area_mm2(a),
            model.take((rows := here.inside(a))[analysed[rows]]).class_counts(),
            settled.take((rows := there.inside(a))[counted[rows]]).class_counts(),
        )
        for a in reviewed
    ]
    side_um = next(
        (a.measurements[FIELD_SIZE] for a in drawn if a.measurements.get(FIELD_SIZE)), 100
    )
    cells = model.take(analysed)
    x, y = (cells.xy_px * size // side_um).astype(np.int64).T
    used, square = np.unique((y << 32) + x, return_inverse=True)
    squares = {
        name: np.bincount(square[cells.class_index == at], minlength=len(used))
        for at, name in enumerate(cells.class_names)
    }
    return Checked(whole, fields, len(drawn) - len(reviewed), side_um**2 / 1e6, squares)


def corrected(images: Sequence[Checked]) -> Iterator[tuple[str, float, Estimate]]:
    """Yield each class's density by the model and as corrected, if enough fields were reviewed."""
    fields, area = (
        [f for image in images for f in image.fields],
        sum(i.whole.area_mm2 for i in images),
    )
    if len(fields) < LEAST_FIELDS:
        return
    tallies = [*fields, *(image.whole for image in images)]
    names = sorted({name for tally in tallies for name in (*tally.predicted, *tally.true)})
    true, predicted = (
        np.array([[getattr(t, side).get(n, 0) for n in names] for t in tallies])
        for side in ("true", "predicted")
    )
    for name, members in {ALL: np.ones(len(names), bool), **class_groups(names)}.items():
        y, x = (
            table.reshape(len(tallies), -1)[:, members].sum(axis=1) for table in (true, predicted)
        )
        count, total = len(fields), int(x[len(fields) :].sum())
        own = set(compress(names, members))
        squared = sum(
            np.sum(np.square(sum(c for n, c in i.squares.items() if n in own))) / i.square_mm2
            for i in images
        )
        variance = squared / area - (total / area) ** 2
        yield (
            name,
            total / area,
            corrected_density(
                y[:count], x[:count], [f.area_mm2 for f in fields], total, area, variance
            ),
        )
