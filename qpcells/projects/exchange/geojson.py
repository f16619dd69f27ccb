"""QuPath's GeoJSON: every dialect in, the current one out."""

import math
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched, chain
from typing import Any, BinaryIO

import numpy as np
import orjson
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from qpcells.core.cells import KINDS, Cells
from qpcells.core.classes import class_colour, class_parts, tidy_class
from qpcells.core.ids import id_strings
from qpcells.core.objects import Colour, Plane, unpack_colour
from qpcells.core.outlines import Outlines
from qpcells.core.shapes import ellipse, storable
from qpcells.projects.exchange.features import Feature, Imported

MAX_DEPTH = 64
_PARSED_TOGETHER = 64  # more would not stay in the processor's cache
_OLD_KINDS = {
    "PathDetectionObject": "detection",
    "PathCellObject": "cell",
    "PathTileObject": "tile",
}


def read_geojson(document: Any) -> Imported:
    """Read a feature collection, list of features, feature or bare geometry."""
    imported = Imported(())
    imported.features = _read_features(document, imported)
    return imported


def _read_features(document: Any, imported: Imported) -> Iterator[Feature]:
    cores = 0
    for items in batched(_flattened(document, 0), _PARSED_TOGETHER, strict=False):
        kinds = [_kind(item) for item in items]
        cores += sum(kind in ("tmacore", "tma_core") for kind in kinds)
        kept = [
            (item, kind)
            for item, kind in zip(items, kinds, strict=True)
            if item.get("geometry") and kind != "root" and not _properties(item).get("isMissing")
        ]
        shapes, nuclei = (
            _shapes([item.get(key) for item, _ in kept]) for key in ("geometry", "nucleusGeometry")
        )
        for (item, kind), shape, nucleus in zip(kept, shapes, nuclei, strict=True):
            yield _feature(item, kind, shape, nucleus, imported.class_colours)
    if cores:
        imported.notes.append(
            "TMA cores became annotations, less the missing ones: the file has no grid."
        )


def _properties(item: Mapping[str, Any]) -> Mapping[str, Any]:
    return item.get("properties") or {}


def _kind(item: Mapping[str, Any]) -> str:
    named = _properties(item).get("objectType") or _properties(item).get("object_type")
    return str(named or _OLD_KINDS.get(str(item.get("id")), "")).lower()


def _flattened(item: Any, depth: int) -> Iterator[dict[str, Any]]:
    if depth > MAX_DEPTH:
        raise ValueError(f"its objects are nested over {MAX_DEPTH} deep")
    if isinstance(item, list | Iterator):
        children = item
    elif "features" in item:
        children = item["features"]
    elif "geometry" in item or "properties" in item:
        yield item
        children = _properties(item).get("childObjects") or []
    else:
        yield {"geometry": item}
        return
    for child in children:
        yield from _flattened(child, depth + 1)


def _feature(
    item: Mapping[str, Any],
    kind: str,
    shape: BaseGeometry,
    nucleus: BaseGeometry | None,
    colours: dict[str, Colour],
) -> Feature:
    properties = _properties(item)
    classification = properties.get("classification")
    name = tidy_class(_class_name(classification))
    if isinstance(classification, dict) and name and (colour := _colour(classification)):
        colours.setdefault(name, colour)
    measurements = properties.get("measurements") or {}
    if isinstance(measurements, list):
        measurements = {pair["name"]: pair.get("value") for pair in measurements}
    plane = item["geometry"].get("plane") or {}
    feature = Feature(
        shape=shape,
        kind=kind if kind in KINDS else "annotation",
        class_name=name,
        name=str(properties.get("name") or ""),
        nucleus=nucleus,
        plane=Plane(int(plane.get("z", 0)), int(plane.get("t", 0))),
        locked=bool(properties.get("isLocked")),
        colour=_colour(properties),
        measurements={str(k): math.nan if v is None else float(v) for k, v in measurements.items()},
        metadata={
            str(key): str(value) for key, value in (properties.get("metadata") or {}).items()
        },
    )
    with suppress(ValueError):
        feature.id = uuid.UUID(str(item.get("id")))
    return feature


def _class_name(classification: Any) -> str:
    if not isinstance(classification, dict):
        return (
            ": ".join(classification)
            if isinstance(classification, list)
            else str(classification or "")
        )
    if "names" in classification:
        return ": ".join(classification["names"])
    name, parent = (
        str(classification.get("name") or ""),
        _class_name(classification.get("parentClass")),
    )
    return name if ":" in name else f"{parent}: {name}"


def _colour(owner: Mapping[str, Any]) -> Colour | None:
    colour = owner.get("color", owner.get("colorRGB"))
    if isinstance(colour, list):
        red, green, blue = (int(value) & 255 for value in colour[:3])
        return red, green, blue
    return unpack_colour(colour) if isinstance(colour, int) else None


def _shapes(geometries: Sequence[Any]) -> NDArray[np.object_]:
    """Nearly all are plain rings, which are made together in a fraction of the time."""
    shapes, rings = np.full(len(geometries), None, object), {}
    for row, geometry in enumerate(geometries):
        if geometry and _is_plain_ring(geometry):
            rings[row] = geometry["coordinates"][0]
        elif geometry:
            shapes[row] = _shape(geometry)
    xy = np.fromiter(chain.from_iterable(chain.from_iterable(rings.values())), float).reshape(-1, 2)
    owners = np.arange(len(rings)).repeat([len(ring) for ring in rings.values()])
    shapes[list(rings)] = shapely.polygons(shapely.linearrings(xy, indices=owners))
    return shapes


def _is_plain_ring(geometry: Mapping[str, Any]) -> bool:
    rings = geometry.get("coordinates") or []
    single = geometry["type"] == "Polygon" and len(rings) == 1 and not geometry.get("isEllipse")
    return single and len(rings[0]) >= 3 and set(map(len, rings[0])) == {2}


def _shape(geometry: Mapping[str, Any]) -> BaseGeometry:
    rings = geometry.get("coordinates") or []
    single = geometry["type"] == "Polygon" and len(rings) == 1
    if single and len(np.asarray(rings[0], float)[:, :2]) < 3:
        return shapely.Polygon()
    shape = shapely.force_2d(shapely.geometry.shape(dict(geometry)))
    return ellipse(*shape.bounds) if geometry.get("isEllipse") else shape


def write_geojson(
    file: BinaryIO,
    batches: Iterable[Cells],
    colours: Mapping[str, Colour],
    about: Mapping[str, Any],
) -> None:
    """Write strict JSON that QuPath 0.4 and later import: valid outlines, no undefined values."""
    file.write(b'{"type":"FeatureCollection","qpcells":%s,"features":[' % orjson.dumps(about))
    separator = b"\n"
    for cells in batches:
        if features := list(_features(cells, colours)):
            file.write(separator + orjson.dumps(features, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1])
            separator = b",\n"
    file.write(b"\n]}\n")


def _features(cells: Cells, colours: Mapping[str, Colour]) -> Iterator[dict[str, Any]]:
    index = cells.index
    # QuPath fails a whole import on a class that has no colour.
    classes = [
        {"name": name, "color": class_colour(name, colours)}
        if len(parts := class_parts(name)) == 1
        else parts and {"names": parts, "color": class_colour(name, colours)}
        for name in index.class_names
    ]
    names = list(cells.measurements)
    values = np.stack([*cells.measurements.values(), np.zeros(len(cells), np.float32)], axis=1)
    defined = np.isfinite(values)
    whole = np.asarray(defined.all(axis=1)).tolist()
    columns = zip(
        id_strings(index.ids),
        _geometries(cells.outlines),
        _geometries(cells.nuclei),
        index.kinds.tolist(),
        index.class_index.tolist(),
        index.planes.tolist(),
        strict=True,
    )
    for row, (cell_id, geometry, nucleus, kind, class_row, (z, t)) in enumerate(columns):
        if geometry is None:
            continue
        properties: dict[str, Any] = {"objectType": KINDS[kind]}
        if row in cells.names:
            properties["name"] = cells.names[row]
        if classes[class_row]:
            properties["classification"] = classes[class_row]
        pairs = zip(names, values[row], strict=False)
        properties["measurements"] = (
            dict(pairs) if whole[row] else {k: v for k, v in pairs if np.isfinite(v)}
        )
        feature = {
            "type": "Feature",
            "id": cell_id,
            "geometry": geometry,
            "nucleusGeometry": nucleus,
        }
        for part in (geometry, nucleus) if z or t else ():
            if part:
                part["plane"] = {"c": -1, "z": z, "t": t}
        yield {key: value for key, value in feature.items() if value} | {"properties": properties}


def _geometries(outlines: Outlines) -> list[dict[str, Any] | None]:
    if not len(outlines.vertices) and not outlines.irregular:
        return [None] * len(outlines)
    shapes = storable(outlines.shapes())
    plain = (shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON) & (
        shapely.get_num_interior_rings(shapes) == 0
    )
    xy, ends = (
        shapely.get_coordinates(shapes),
        np.cumsum(shapely.get_num_coordinates(shapes)).tolist(),
    )
    return [
        None
        if first == end
        else {"type": "Polygon", "coordinates": [xy[first:end]]}
        if is_plain
        else dict(shape.__geo_interface__)
        for shape, is_plain, first, end in zip(
            shapes, plain.tolist(), [0, *ends], ends, strict=False
        )
    ]
