"""What is to change in one image, described so that either backend can carry it out."""

import io
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import CellIndex, Cells
from qpcells.core.images import ImageType
from qpcells.core.objects import ROOT, Annotation, Colour, is_score, with_scores
from qpcells.core.threads import in_order
from qpcells.projects.javastream.records import Deferred
from qpcells.projects.qpdata.building import ObjectBuilder
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.qpdata.objects import PathObject

if TYPE_CHECKING:
    from qpcells.projects.record import Record

Rows = NDArray[np.intp]
_LARGE_SHARE = 0.2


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
        self.added_cells.append(cells.index)
        for parent, child in self._packed(cells, parents, self._scratch):
            self._attach(parent, child)

    def add_stored(
        self,
        index: CellIndex,
        parents: NDArray[np.integer],
        batches: Iterable[Rows],
        load: Callable[[Rows], Cells],
    ) -> None:
        """Do as `add_cells` for cells on disk, which `load` gives until they are written.

        Most go straight from there to the new file. A batch that is spread over many parents is
        packed now, since each of them would have to load it again.
        """
        self.added_cells.append(index)
        large, spread = defaultdict(list), []
        for rows in filter(len, batches):
            own = parents[rows]
            numbers, counts = np.unique(own, return_counts=True)
            main = numbers[counts >= _LARGE_SHARE * len(rows)]
            for parent in main.tolist():
                large[parent].append(rows[own == parent])
            spread.append(rows[~np.isin(own, main)])

        def packed(rows: Rows, file: BinaryIO | None = None) -> list[tuple[int, Any]]:
            return self._packed(load(rows), parents[rows], file or io.BytesIO())

        def children(parts: list[Rows]) -> Iterator[Any]:
            return (child for part in in_order(packed, parts) for _, child in part)

        for parent, parts in large.items():
            self._attach(parent, Deferred(sum(map(len, parts)), partial(children, parts)))
        for part in in_order(partial(packed, file=self._scratch), filter(len, spread)):
            for parent, child in part:
                self._attach(parent, child)

    def _packed(
        self, cells: Cells, parents: NDArray[np.integer], file: BinaryIO
    ) -> list[tuple[int, Any]]:
        special = sorted({*cells.outlines.irregular, *cells.nuclei.irregular, *cells.names})
        with self.builder.lock:
            children: list[tuple[int, Any]] = [
                (int(parents[row]), self.builder.cell(cells, row)) for row in special
            ]
        if special:
            plain = np.delete(np.arange(len(cells)), special)
            cells, parents = cells.take(plain), parents[plain]
        if len(cells):
            records, rows = self.builder.pack(cells, file)
            children += [(int(p), records[parents[rows] == p]) for p in np.unique(parents)]
        return children

    def resulting_cells(self) -> CellIndex:
        """Return those that the image will hold."""
        return CellIndex.join([self.data.index.take(~self.removed_cells), *self.added_cells])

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
