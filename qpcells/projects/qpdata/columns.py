"""Detections, whether parsed or packed, as columns."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import KINDS, CellIndex, Cells
from qpcells.core.ids import ids_of, parse_ids
from qpcells.core.outlines import Outlines
from qpcells.core.ragged import gather, offsets_of
from qpcells.core.threads import in_order
from qpcells.projects.javastream.kernels import Bytes, Integers
from qpcells.projects.javastream.nodes import DamagedStreamError, Instance, String, class_name
from qpcells.projects.javastream.records import Records
from qpcells.projects.javastream.template import Template
from qpcells.projects.qpdata import classes
from qpcells.projects.qpdata.objects import PathObject
from qpcells.projects.qpdata.rois import checked, roi_plane, roi_shape, roi_vertices

_NO_RING = np.empty((0, 2), np.float32)


def _is_ring(roi: Instance | None) -> bool:
    return roi is None or class_name(roi) == classes.POLYGON.name


def _outlines(rois: Sequence[Instance | None]) -> Outlines:
    rings = [roi_vertices(roi) if roi and _is_ring(roi) else _NO_RING for roi in rois]
    return Outlines(
        np.concatenate(rings).astype(np.float32),
        offsets_of(np.array([len(ring) for ring in rings])),
        {row: roi_shape(roi) for row, roi in enumerate(rois) if not _is_ring(roi)},
    )


def cells_of_objects(objects: Sequence[PathObject]) -> Cells:
    """Decode parsed detections one by one."""
    outlines = _outlines([detection.roi for detection in objects])
    rows: dict[str, int] = {}
    class_index = [rows.setdefault(detection.class_name, len(rows)) for detection in objects]
    index = CellIndex(
        ids=ids_of(detection.id for detection in objects),
        xy_px=outlines.centroids(),
        planes=np.array([roi_plane(detection.roi) for detection in objects], np.int32),
        class_index=np.array(class_index, np.int32),
        class_names=tuple(rows),
        kinds=np.array([KINDS.index(detection.kind) for detection in objects], np.uint8),
        marked=np.array([detection.marked for detection in objects]),
    )
    values = [detection.measurements for detection in objects]
    names = dict.fromkeys(name for measured in values for name in measured)
    return Cells(
        index,
        outlines,
        _outlines([detection.nucleus for detection in objects]),
        {
            name: np.array([measured.get(name, np.nan) for measured in values], float)
            for name in names
        },
        {row: detection.name for row, detection in enumerate(objects) if detection.name},
    )


def cells_of_records(packs: Iterable[Records]) -> Iterator[Cells]:
    """Decode packed detections in batches, in their order."""
    return in_order(lambda chunk: _decode_chunk(*chunk), (c for p in packs for c in p.chunks()))


def _decode_chunk(part: Records, data: Bytes, starts: Integers) -> Cells:
    groups = [np.flatnonzero(part.kinds == kind) for kind in np.unique(part.kinds)]
    cells = Cells.join([_decode(part.templates[part.kinds[g[0]]], data, starts[g]) for g in groups])
    return cells if len(groups) == 1 else cells.take(np.argsort(np.concatenate(groups)))


def _decode(template: Template, data: Bytes, starts: Integers) -> Cells:
    example, gaps = PathObject(template.example), template.gaps(data, starts)
    rois = [roi for roi in (example.roi, example.nucleus) if roi]
    numeric = example.numeric_measurements()
    leaves = [roi.get(axis) for roi in rois if _is_ring(roi) for axis in "xy"]
    leaves += [leaf for leaf in (example.id_node, numeric and numeric[1]) if leaf]
    if not (
        all(_is_ring(roi) for roi in rois)
        and (numeric or not example.measurement_list)
        and all(leaf in template.leaves for leaf in leaves)
    ):
        return cells_of_objects([PathObject(template.unpack(data, row)[0]) for row in gaps])

    def column(leaf: object, dtype: str, count: int | None = None) -> tuple[NDArray, Integers]:
        """Return the leaf's values end to end, or the first `count` of each, and how many."""
        first, length = np.ascontiguousarray(gaps[:, template.leaves[leaf]].T)  # type: ignore[index]
        size = np.dtype(dtype).itemsize
        if count is not None:
            if (length < count * size).any():
                raise DamagedStreamError("an object has fewer values than names")
            length[:] = count * size
        return gather(data, first, length).view(dtype), length // size

    def outlines_of(roi: Instance | None) -> Outlines:
        if roi is None:
            return Outlines.none(len(starts))
        (x, corners), (y, corners_y) = column(roi.get("x"), ">f4"), column(roi.get("y"), ">f4")
        if not np.array_equal(corners, corners_y):
            raise DamagedStreamError("an outline's x and y do not pair up")
        vertices = np.empty((len(x), 2), np.float32)
        vertices[:, 0], vertices[:, 1] = x, y
        checked(vertices)
        return Outlines(vertices, offsets_of(corners))

    outlines = outlines_of(example.roi)
    shared = cells_of_objects([example]).index.take(np.zeros(len(starts), int))
    shared.xy_px[:] = outlines.centroids()
    if isinstance(example.id_node, String):
        shared.ids[:] = parse_ids(column(example.id_node, "u1", 36)[0].reshape(-1, 36))
    measurements = {}
    if numeric and numeric[0]:
        names, array = numeric
        dtype = ">f8" if array.item_size == 8 else ">f4"
        values = column(array, dtype, len(names))[0].astype(dtype[1:]).reshape(-1, len(names))
        measurements = dict(zip(names, values.T, strict=True))
    named = dict.fromkeys(range(len(starts)), example.name) if example.name else {}
    return Cells(shared, outlines, outlines_of(example.nucleus), measurements, named)
