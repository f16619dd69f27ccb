"""Cells as columns of arrays, in QuPath's full-resolution pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpcells.core.ids import Ids, new_ids
from qpcells.core.objects import Plane
from qpcells.core.outlines import Outlines

KINDS = ("detection", "cell", "tile")
DETECTION, CELL, TILE = range(3)
CONFIDENCE, DETECTION_SCORE = "Confidence", "Detection score"
GATE_RULE, GATE_UNCONFIRMED = "Gate: Rule", "Gate: Unconfirmed"


@dataclass(frozen=True)
class CellIndex:
    """Who and where each cell is. At about 50 bytes a cell, a whole slide's fits in memory."""

    ids: Ids
    xy_px: NDArray[np.float64]
    planes: NDArray[np.int32]
    """(N, 2): z and t."""
    class_index: NDArray[np.int32]
    """Rows of `class_names`."""
    class_names: tuple[str, ...]
    """An unclassified cell has the empty name."""
    kinds: NDArray[np.uint8]
    """Rows of `KINDS`."""
    marked: NDArray[np.bool_]
    """Whether it has a name, colour, lock, metadata or children, as no prediction has."""

    @classmethod
    def new(
        cls,
        xy_px: NDArray[np.float64],
        class_index: NDArray[np.integer],
        class_names: Sequence[str],
        plane: Plane,
    ) -> CellIndex:
        """Describe plain detections, with new IDs. Classes of one name become one."""
        count, names = len(xy_px), tuple(dict.fromkeys(class_names))
        if len(names) < len(class_names):
            class_index = np.array([names.index(name) for name in class_names])[class_index]
        return cls(
            ids=new_ids(count),
            xy_px=xy_px,
            planes=np.tile(np.array(plane, np.int32), (count, 1)),
            class_index=class_index.astype(np.int32),
            class_names=names,
            kinds=np.zeros(count, np.uint8),
            marked=np.zeros(count, bool),
        )

    @classmethod
    def join(cls, parts: Sequence[CellIndex]) -> CellIndex:
        if not parts:
            return cls.new(np.empty((0, 2)), np.empty(0, int), (), Plane())
        names = tuple(dict.fromkeys(name for part in parts for name in part.class_names))
        if len(filled := [part for part in parts if len(part)]) == 1:  # spare a copy of a slide
            return replace(filled[0], class_index=filled[0].classes_among(names), class_names=names)
        columns = {name: np.concatenate([getattr(p, name) for p in parts]) for name in _ARRAYS}
        columns["class_index"] = np.concatenate([part.classes_among(names) for part in parts])
        return cls(**columns, class_names=names)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: NDArray[Any]) -> CellIndex:
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        columns = {name: getattr(self, name).take(rows, axis=0) for name in _ARRAYS}
        return CellIndex(**columns, class_names=self.class_names)

    def classes_among(self, names: Sequence[str]) -> NDArray[np.int32]:
        """Return each cell's class as a row of `names`, or -1."""
        rows = {name: row for row, name in enumerate(names)}
        return np.array([rows.get(n, -1) for n in self.class_names], np.int32)[self.class_index]

    def class_counts(self) -> dict[str, int]:
        counts = np.bincount(self.class_index, minlength=len(self.class_names))
        return {name: int(n) for name, n in zip(self.class_names, counts, strict=True) if n}


_ARRAYS = [column.name for column in fields(CellIndex) if column.name != "class_names"]


@dataclass(frozen=True)
class Cells:
    """A batch of whole cells. A measurement that a cell lacks is NaN."""

    index: CellIndex
    outlines: Outlines
    nuclei: Outlines
    """Only cell objects have these. A detected nucleus is its own outline."""
    measurements: Mapping[str, NDArray[np.floating]] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)
    """The few rows that a person named."""

    @classmethod
    def join(cls, parts: Sequence[Cells]) -> Cells:
        if len(parts) < 2:
            return (
                parts[0] if parts else cls(CellIndex.join([]), Outlines.none(0), Outlines.none(0))
            )
        columns = dict.fromkeys(name for part in parts for name in part.measurements)
        firsts = np.cumsum([0, *map(len, parts)]).tolist()
        return cls(
            CellIndex.join([part.index for part in parts]),
            Outlines.join([part.outlines for part in parts]),
            Outlines.join([part.nuclei for part in parts]),
            {name: np.concatenate([part.measurement(name) for part in parts]) for name in columns},
            {
                first + row: name
                for first, part in zip(firsts, parts, strict=False)
                for row, name in part.names.items()
            },
        )

    def __len__(self) -> int:
        return len(self.index)

    def measurement(self, name: str) -> NDArray[np.floating]:
        values = self.measurements.get(name)
        return np.full(len(self), np.nan, np.float32) if values is None else values

    def take(self, rows: NDArray[Any]) -> Cells:
        """Select rows, by number or by mask."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        kept = enumerate(rows.tolist()) if self.names else ()
        return Cells(
            self.index.take(rows),
            self.outlines.take(rows),
            self.nuclei.take(rows),
            {name: values[rows] for name, values in self.measurements.items()},
            {new: self.names[old] for new, old in kept if old in self.names},
        )
