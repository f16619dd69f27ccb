"""What is to change in one image, described so that either backend can carry it out."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import CellIndex, Cells
from qpcells.core.images import ImageType
from qpcells.core.objects import ROOT, Annotation, Colour, is_score, with_scores
from qpcells.core.threads import in_order
from qpcells.projects.qpdata.building import ObjectBuilder
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.qpdata.objects import PathObject

if TYPE_CHECKING:
    from qpcells.projects.record import Record


@dataclass(frozen=True)
class Rearrangement:
    """What happens to the children of one object."""

    holder: PathObject
    path: tuple[int, ...]
    """The child numbers that lead from the root to the holder."""
    removed: list[NDArray[np.bool_]]
    """For each item of `holder.children`, a mask: packed records are many children."""
    added: list[Any]
    scores: Mapping[str, float] | None = None
    """Those that replace the holder's own."""


class Edit:
    """Objects are named by position in `data`. Children of a removed object move up a level."""

    def __init__(
        self, data: DataFile, colours: Mapping[str, Colour], scratch: BinaryIO, resources: ExitStack
    ) -> None:
        self.data = data
        self.resources = resources
        """Holds open whatever the added objects are read from, until they are written."""
        self.image_type: ImageType | None = None
        self.record: Record | None = None
        """The record of our cells that holds once the edit is made."""
        self.removed_cells = np.zeros(len(data.index), bool)
        self.removed_annotations: set[int] = set()
        self.added_annotations: list[Annotation] = []
        self.added_cells: list[CellIndex] = []
        self.scores: dict[int, Mapping[str, float]] = {}
        """New scores for annotations of `data`. Their other measurements stay."""
        self.additions: dict[int, list[Any]] = defaultdict(list)
        """Serialised children, by the position of the annotation in `data` that gains them."""
        self.builder, self._scratch = ObjectBuilder(colours), scratch
        self._new_holders: list[PathObject] = []

    def __bool__(self) -> bool:
        changes = (
            self.additions or self.scores or self.removed_annotations or self.removed_cells.any()
        )
        return bool(changes or self.image_type not in (None, self.data.image_type))

    def add_annotation(self, annotation: Annotation) -> int:
        """Add an annotation; return the position by which it can be given children."""
        annotation = replace(annotation, id=annotation.id or uuid.uuid4())
        node = self.builder.annotation(annotation)
        self._attach(annotation.parent, node)
        self._new_holders.append(PathObject(node))
        self.added_annotations.append(annotation)
        return len(self.data.drawn) + len(self.added_annotations) - 1

    def set_scores(self, position: int, scores: Mapping[str, float]) -> None:
        if (new := position - len(self.data.drawn)) < 0:
            own = self.data.annotations[position].measurements
            if scores != {name: value for name, value in own.items() if is_score(name)}:
                self.scores[position] = scores
        elif scores:
            self.added_annotations[new] = scored = with_scores(self.added_annotations[new], scores)
            self._new_holders[new].set_measurements(
                self.builder.measurements(scored.measurements, double=True)
            )

    def add_cells(self, cells: Cells, parents: NDArray[np.integer]) -> None:
        """Add cells, each under the annotation at its position in `parents`."""
        self._add_packed(*self._packed(cells, parents))

    def add_batches(
        self, load: Callable[[Any], tuple[Cells, NDArray[np.integer]]], batches: Iterable
    ) -> None:
        """Do as `add_cells` with each batch, loading and packing several at once."""
        for packed in in_order(lambda batch: self._packed(*load(batch)), batches):
            self._add_packed(*packed)

    def _packed(
        self, cells: Cells, parents: NDArray[np.integer]
    ) -> tuple[CellIndex, list[tuple[int, Any]]]:
        index = cells.index
        special = sorted({*cells.outlines.irregular, *cells.nuclei.irregular, *cells.names})
        with self.builder.lock:
            children: list[tuple[int, Any]] = [
                (int(parents[row]), self.builder.cell(cells, row)) for row in special
            ]
        if special:
            plain = np.delete(np.arange(len(cells)), special)
            cells, parents = cells.take(plain), parents[plain]
        if len(cells):
            records, rows = self.builder.pack(cells, self._scratch)
            children += [(int(p), records[parents[rows] == p]) for p in np.unique(parents)]
        return index, children

    def _add_packed(self, index: CellIndex, children: list[tuple[int, Any]]) -> None:
        self.added_cells.append(index)
        for parent, child in children:
            self._attach(parent, child)

    def add_node(self, node: Any, parent: int, index: CellIndex) -> None:
        """Add one detection that is serialised already; `index` describes it."""
        self.added_cells.append(index)
        self._attach(parent, node)

    def copy_cells(
        self, source: DataFile, rows: NDArray[np.bool_], parents: NDArray[np.integer]
    ) -> None:
        """Add detections exactly as another file has them; `parents` covers all of its rows."""
        self.added_cells.append(source.index.take(rows))
        for item, span in source.spans():
            for parent in np.unique(parents[span][rows[span]]):
                if isinstance(item, PathObject):
                    item.children = []
                    self._attach(int(parent), item.node)
                else:
                    self._attach(int(parent), item[rows[span] & (parents[span] == parent)])

    def rearrangements(self) -> list[Rearrangement]:
        """Return the changes object by object, children before their parents."""
        views: dict[Any, tuple[PathObject, int | None]] = {}
        gone: dict[Any, NDArray[np.bool_]] = {}
        for position, (view, _) in enumerate(self.data.drawn):
            views[view.node] = view, position
            gone[view.node] = np.array([position in self.removed_annotations])
        for item, rows in self.data.spans():
            gone[item.node if isinstance(item, PathObject) else item] = self.removed_cells[rows]
            if isinstance(item, PathObject):
                views[item.node] = item, None
        steps = []

        def visit(holder: PathObject, position: int | None, path: tuple[int, ...]) -> None:
            removed, number = [], 0
            for child in holder.children:
                removed.append(gone.get(child, np.zeros(1, bool)))
                if child in views:
                    visit(*views.pop(child), (*path, number))
                number += len(removed[-1])
            added = [] if position is None else self.additions.get(position, [])
            scores = None if position is None else self.scores.get(position)
            if added or scores is not None or any(mask.any() for mask in removed):
                steps.append(Rearrangement(holder, path, removed, added, scores))

        visit(self.data.root, ROOT, ())
        return steps

    def _attach(self, parent: int, child: Any) -> None:
        if parent < len(self.data.drawn):
            self.additions[parent].append(child)
        else:
            self._new_holders[parent - len(self.data.drawn)].append(child)
