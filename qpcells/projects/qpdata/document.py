"""One image's data file: its type, stains, annotations and detections."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import batched, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from qpcells.core.errors import QpcellsError
from qpcells.core.images import ImageType
from qpcells.core.objects import ROOT, Annotation
from qpcells.projects.javastream.nodes import (
    Block,
    DamagedStreamError,
    EnumConstant,
    Instance,
    String,
    class_name,
    expect,
)
from qpcells.projects.javastream.reader import MAX_NESTING, read_stream
from qpcells.projects.qpdata import classes
from qpcells.projects.qpdata.objects import DETECTION_KINDS, PathObject, is_detection, members

# `info` has to start fast, so numpy, shapely and numba load only when they are needed.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from qpcells.core.cells import CellIndex, Cells
    from qpcells.core.stains import Stains
    from qpcells.projects.javastream.records import Records

IMAGE_TYPES = {
    ImageType.HE: "BRIGHTFIELD_H_E",
    ImageType.IHC: "BRIGHTFIELD_H_DAB",
    ImageType.FLUORESCENCE: "FLUORESCENCE",
}
PACK_FROM_BYTES = 500_000
"""A smaller file parses faster than the compiled loops load. Once loaded, they win from a tenth."""

_PARSED_BATCH = 4096


class UnreadableDataError(QpcellsError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"Cannot read {path}: {cause}. It was left as it is. If QuPath was saving it, try "
            "again. Otherwise restore it from a data.qpdata.bkp beside it, from the project's "
            "qpcells/changes folder, or from your backup, before QuPath saves over it."
        )


class DataFile:
    """The graph of a data file. Detections are numbered in the order of the hierarchy."""

    def __init__(self, items: list[Any], path: Path) -> None:
        self.items, self.path = items, path
        with self._explained():
            header = expect(items[0] if items else None, Block, "its header").data
            if not header[2:].startswith(b"Data file version"):
                raise DamagedStreamError("it is not a QuPath data file")
            self.hierarchy = self._item(classes.HIERARCHY.name)
            if self.hierarchy is None:
                raise DamagedStreamError("it ends before its objects")
            self.root = PathObject(self.hierarchy.get("rootObject"))
            self.drawn: list[tuple[PathObject, int]] = []
            """Annotations and cores, each with its parent's position in this list."""
            self.detections: list[tuple[PathObject | Records, int]] = []
            self._walk(self.root, ROOT, {self.root.node}, 0)

    @classmethod
    def parse(cls, file: BinaryIO, path: Path) -> DataFile:
        """Read from an open file, which must stay open while detections are used."""
        large = file.seek(0, os.SEEK_END) >= PACK_FROM_BYTES / (10 if "numba" in sys.modules else 1)
        try:
            return cls(read_stream(file, is_detection if large else None), path)
        except DamagedStreamError as error:
            raise UnreadableDataError(path, str(error)) from error

    @classmethod
    def empty(cls, builder: Mapping[str, Any], path: Path) -> DataFile:
        """Stand in for an image that was never saved."""
        from qpcells.projects.qpdata.building import empty_stream

        return cls(empty_stream(builder), path)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DamagedStreamError as error:
            raise UnreadableDataError(self.path, str(error)) from error

    def _item(self, name: str) -> Any:
        return next((item for item in reversed(self.items) if class_name(item) == name), None)

    def _walk(self, holder: PathObject, parent: int, seen: set[Instance], depth: int) -> None:
        if depth > MAX_NESTING:
            raise DamagedStreamError(f"its objects are nested more than {MAX_NESTING} deep")
        for child in holder.children:
            if hasattr(child, "census"):
                self.detections.append((child, parent))
            elif child not in seen:
                view = PathObject(child)
                seen.add(view.node)
                if view.kind in DETECTION_KINDS:
                    self.detections.append((view, parent))
                    self._walk(view, parent, seen, depth + 1)
                else:
                    self.drawn.append((view, parent))
                    self._walk(view, len(self.drawn) - 1, seen, depth + 1)

    @property
    def type_constant(self) -> str:
        """QuPath's name for the image type."""
        constant = self._item(classes.IMAGE_TYPE.name)
        with self._explained():
            return expect(constant, EnumConstant, "its type").name.text if constant else "UNSET"

    @property
    def image_type(self) -> ImageType | None:
        return next((k for k, name in IMAGE_TYPES.items() if name == self.type_constant), None)

    @cached_property
    def stains(self) -> Stains | None:
        from qpcells.core.stains import Stains

        if (node := self._item(classes.STAINS_NAME)) is None:
            return None

        def vector(text: str) -> tuple[float, float, float]:
            red, green, blue = map(float, text.replace(",", ".").split())
            return red, green, blue

        try:
            fields = json.loads(node.extra()[1].text)
            numbers = [n for n in "123" if f"Stain {n}" in fields or n != "3"]
            return Stains(
                tuple(str(fields[f"Stain {n}"]) for n in numbers),
                tuple(vector(fields[f"Values {n}"]) for n in numbers),
                vector(fields["Background"]),
            )
        except (
            DamagedStreamError,
            LookupError,
            ValueError,
            AttributeError,
            TypeError,
            RecursionError,
        ):
            raise UnreadableDataError(self.path, "its stain vectors are not numbers") from None

    @property
    def workflow(self) -> list[Instance]:
        node = self._item(classes.WORKFLOW_NAME)
        with self._explained():
            return members(node) if node else []

    @property
    def property_names(self) -> list[str]:
        node = self._item("java.util.HashMap") or self._item("java.util.LinkedHashMap")
        with self._explained():
            return (
                [key.text for key in members(node)[::2] if isinstance(key, String)] if node else []
            )

    def counts(self) -> Counter[tuple[str, str]]:
        """Count the objects by kind and class."""
        counts: Counter[tuple[str, str]] = Counter()
        with self._explained():
            for item, _ in [*self.drawn, *self.detections]:
                for example, count in _census(item):
                    counts[example.kind, example.class_name] += count
        return counts

    @cached_property
    def annotations(self) -> list[Annotation]:
        """Annotations and TMA cores, parents before their children."""
        from qpcells.projects.qpdata.rois import roi_plane, roi_shape

        with self._explained():
            return [
                Annotation(
                    shape=roi_shape(view.roi),
                    class_name=view.class_name,
                    name=view.name,
                    plane=roi_plane(view.roi),
                    id=view.id,
                    parent=parent,
                    is_core=view.kind == "tma_core",
                    missing=view.missing,
                    locked=view.locked,
                    colour=view.colour,
                    measurements=view.measurements,
                    metadata=view.metadata,
                )
                for view, parent in self.drawn
            ]

    def batches(self) -> Iterator[Cells]:
        """Yield every detection, cell and tile, a few thousand at a time."""
        from qpcells.projects.qpdata.columns import cells_of_objects, cells_of_records

        items: Any
        with self._explained():
            detections = (item for item, _ in self.detections)
            for parsed, items in groupby(detections, lambda item: isinstance(item, PathObject)):
                if parsed:
                    yield from map(cells_of_objects, batched(items, _PARSED_BATCH, strict=False))
                else:
                    yield from cells_of_records(items)

    def cells_at(self, wanted: NDArray[np.bool_], measurements: Sequence[str] = ()) -> Cells:
        """Return the detections that a mask chooses, with only the measurements that are named."""
        from qpcells.core.cells import Cells

        parts, first = [], 0
        for cells in self.batches() if wanted.any() else ():
            kept = {name: cells.measurement(name) for name in measurements}
            parts.append(replace(cells, measurements=kept).take(wanted[first : first + len(cells)]))
            first += len(cells)
        return Cells.join(parts)

    @cached_property
    def index(self) -> CellIndex:
        from qpcells.core.cells import CellIndex

        return CellIndex.join([cells.index for cells in self.batches()])

    def spans(self) -> Iterator[tuple[PathObject | Records, slice]]:
        """Yield each parsed detection or pack of records, with its rows in `index`."""
        first = 0
        for item, _ in self.detections:
            rows = slice(first, first + (1 if isinstance(item, PathObject) else len(item)))
            yield item, rows
            first = rows.stop

    def parents(self) -> NDArray[np.int_]:
        """Return, for each detection, the position of the annotation that it is stored under."""
        import numpy as np

        counts = np.array([rows.stop - rows.start for _, rows in self.spans()], int)
        return np.repeat(np.array([parent for _, parent in self.detections], int), counts)

    def measurement_names(self) -> list[str]:
        """Return the names of the detections' measurements, without decoding every one."""
        with self._explained():
            examples = (example for item, _ in self.detections for example, _ in _census(item))
            return list(
                dict.fromkeys(name for example in examples for name in example.measurements)
            )


def _census(item: PathObject | Records) -> Iterable[tuple[PathObject, int]]:
    if isinstance(item, PathObject):
        return [(item, 1)]
    return ((PathObject(template.example), count) for template, count in item.census())
