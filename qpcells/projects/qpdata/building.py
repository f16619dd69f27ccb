"""Make the nodes of new objects."""

import json
import threading
import uuid
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from qpcells.core.cells import KINDS, Cells
from qpcells.core.classes import class_colour, class_parts
from qpcells.core.ids import format_ids, id_strings
from qpcells.core.objects import Annotation, Colour, Plane, pack_colour
from qpcells.core.outlines import Outlines
from qpcells.core.ragged import offsets_of
from qpcells.projects.javastream.nodes import (
    PRIMITIVES,
    Block,
    Descriptor,
    EnumConstant,
    Instance,
    Leaf,
    Node,
    ObjectArray,
    PrimitiveArray,
    String,
)
from qpcells.projects.javastream.nodes import class_name as class_name_of
from qpcells.projects.javastream.records import Records
from qpcells.projects.javastream.template import Template
from qpcells.projects.qpdata import classes
from qpcells.projects.qpdata.classes import instance
from qpcells.projects.qpdata.objects import ID_KEY, PathObject
from qpcells.projects.qpdata.rois import ring_node, roi_node

_NO_PROBABILITY = PRIMITIVES["D"].pack(float("nan"))


def image_type_node(constant: str) -> EnumConstant:
    return EnumConstant(classes.IMAGE_TYPE, String.of(constant))


def empty_stream(builder: Mapping[str, Any]) -> list[Any]:
    """Return the top-level items of a data file with no objects and no image type."""
    header = b"Data file version 3"
    root = instance(
        classes.PATH_OBJECTS["root"],
        None,
        None,
        ObjectBuilder({}).metadata(None, {}),
        None,
        Block(bytes(4)),
    )
    return [
        Block(len(header).to_bytes(2) + header),
        String.of(json.dumps({"dataVersion": 3, "qupathVersion": "0.5.1", "server": builder})),
        image_type_node("UNSET"),
        instance(classes.HIERARCHY, rootObject=root),
        String.of("EOF"),
    ]


class ObjectBuilder:
    """Makes objects that share their classes, measurement names and constants."""

    def __init__(self, colours: Mapping[str, Colour]) -> None:
        self._colours, self.lock = colours, threading.Lock()
        self._one = instance(classes.INTEGER, value=1)
        self._locks = [instance(classes.BOOLEAN, value=value) for value in (False, True)]
        self._id_key = ObjectArray(classes.OBJECTS, [String.of(ID_KEY)])
        self._classes: dict[str, Instance] = {}
        self._name_lists: dict[tuple[str, ...], Instance] = {}
        self._shared: set[Node] = {self._one, *self._locks, self._id_key}
        self._templates: list[Template] = []
        self._template_of: dict[tuple[Any, ...], int] = {}

    def metadata(self, object_id: object, metadata: Mapping[str, str]) -> Instance:
        keys = self._id_key
        if metadata:
            keys = ObjectArray(classes.OBJECTS, [*keys.items, *map(String.of, metadata)])
        values = [String.of(text) for text in (str(object_id or uuid.uuid4()), *metadata.values())]
        return instance(classes.METADATA_MAP, self._one, keys, ObjectArray(classes.OBJECTS, values))

    def annotation(self, annotation: Annotation) -> Instance:
        return instance(
            classes.PATH_OBJECTS["annotation"],
            String.of(annotation.name) if annotation.name else None,
            annotation.colour and instance(classes.INTEGER, value=pack_colour(annotation.colour)),
            self.metadata(annotation.id, annotation.metadata),
            self.measurements(annotation.measurements, double=True),
            Block(bytes(4)),
            self._locks[annotation.locked],
            self._class(annotation.class_name),
            roi_node(annotation.shape, annotation.plane),
            Block(_NO_PROBABILITY),
        )

    def cell(self, cells: Cells, row: int) -> Instance:
        index = cells.index
        kind, plane = KINDS[index.kinds[row]], Plane(*index.planes[row].tolist())
        return instance(
            classes.PATH_OBJECTS[kind],
            String.of(cells.names[row]) if row in cells.names else None,
            None,
            self.metadata(id_strings(index.ids[row : row + 1])[0], {}),
            self.measurements({name: v[row] for name, v in cells.measurements.items()}),
            Block(bytes(4)),
            self._locks[False],
            self._class(index.class_names[index.class_index[row]]),
            _outline_node(cells.outlines, row, plane),
            Block(_NO_PROBABILITY),
            *([_outline_node(cells.nuclei, row, plane)] if kind == "cell" else []),
        )

    def updated(
        self, detection: PathObject, class_name: str | None, values: Mapping[str, float]
    ) -> Instance:
        """Return a copy of a detection with more measurements, and a new class if one is given."""
        double = class_name_of(detection.measurement_list) not in ("", classes.FLOAT_LIST.name)
        measurements = self.measurements({**detection.measurements, **values}, double)
        return detection.copied(
            detection.class_node if class_name is None else self._class(class_name), measurements
        )

    def pack(self, cells: Cells, file: BinaryIO) -> tuple[Records, np.ndarray]:
        """Append unnamed cells with plain outlines to `file`, from any thread.

        Returns them and their rows.
        """
        index = cells.index
        columns = (index.kinds, cells.nuclei.corners > 0, *index.planes.T, index.class_index)
        rows = np.lexsort(columns)
        changes = np.flatnonzero(np.any([np.diff(column[rows]) for column in columns], axis=0))
        parts, kinds, lengths = [], [], []
        for group in np.split(rows, changes + 1):
            alike = cells.take(group)
            with self.lock:
                kind = self._template(alike)
            data, group_lengths = self._fill(self._templates[kind], alike)
            parts.append(data.data)
            kinds.append(np.full(len(group), kind, np.int16))
            lengths.append(group_lengths.astype(np.int32))
        with self.lock:
            start = file.seek(0, 2)
            file.writelines(parts)
        length = np.concatenate(lengths)
        starts = start + offsets_of(length)[:-1]
        return Records(file, self._templates, np.concatenate(kinds), starts, length), rows

    def _template(self, cells: Cells) -> int:
        index = cells.index
        name = index.class_names[index.class_index[0]]
        key = (
            index.kinds[0],
            cells.nuclei.corners[0] > 0,
            *index.planes[0],
            name,
            *cells.measurements,
        )
        if key not in self._template_of:
            self._template_of[key] = len(self._templates)
            self._templates.append(Template(self.cell(cells, 0), self._is_shared))
        return self._template_of[key]

    def _is_shared(self, node: Node) -> bool:
        return isinstance(node, Descriptor) or node in self._shared

    @staticmethod
    def _fill(template: Template, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        example, count = PathObject(template.example), len(cells)
        probability = next(leaf for leaf in template.leaves if isinstance(leaf, Block))
        columns: dict[Leaf, tuple[np.ndarray, Any]] = {
            example.id_node: (format_ids(cells.index.ids), 36),
            probability: (np.frombuffer(_NO_PROBABILITY * count, np.uint8), 8),
        }
        if numeric := example.numeric_measurements():
            values = np.stack(list(cells.measurements.values()), axis=1).astype(">f4")
            columns[numeric[1]] = (values, 4 * len(cells.measurements))
        for roi, outlines in ((example.roi, cells.outlines), (example.nucleus, cells.nuclei)):
            for axis, name in enumerate("xy" if roi else ""):
                assert roi
                values = outlines.vertices[:, axis].astype(">f4")
                columns[roi.get(name)] = (values, 4 * outlines.corners)
        return template.fill(count, columns)

    def _class(self, name: str) -> Instance | None:
        parts = class_parts(name)
        if parts and name not in self._classes:
            colour = instance(classes.INTEGER, value=pack_colour(class_colour(name, self._colours)))
            self._classes[name] = instance(
                classes.PATH_CLASS,
                colorRGB=colour,
                name=String.of(parts[-1]),
                parentClass=self._class(": ".join(parts[:-1])),
            )
            self._shared.add(self._classes[name])
        return self._classes.get(name)

    def measurements(self, values: Mapping[str, Any], double: bool = False) -> Instance | None:
        if not values:
            return None
        names = tuple(values)
        if names not in self._name_lists:
            self._name_lists[names] = instance(
                classes.ARRAY_LIST,
                Block(len(names).to_bytes(4)),
                *map(String.of, names),
                size=len(names),
            )
            self._shared.add(self._name_lists[names])
        data = np.array(list(values.values()), ">f8" if double else ">f4").tobytes()
        # QuPath copies the shared names when it closes the list on loading.
        return instance(
            classes.DOUBLE_LIST if double else classes.FLOAT_LIST,
            isClosed=False,
            names=self._name_lists[names],
            values=PrimitiveArray(classes.DOUBLES if double else classes.FLOATS, data),
        )


def _outline_node(outlines: Outlines, row: int, plane: Plane) -> Instance | None:
    if row in outlines.irregular:
        return roi_node(outlines.irregular[row], plane)
    ring = outlines.vertices[outlines.offsets[row] : outlines.offsets[row + 1]]
    return ring_node(ring, plane) if len(ring) else None
