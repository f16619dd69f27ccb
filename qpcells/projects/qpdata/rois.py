"""QuPath's regions of interest to and from shapely."""

import struct

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from qpcells.core.objects import Plane
from qpcells.core.shapes import MAX_COORDINATE_PX, ellipse, repaired, shape_of_ring
from qpcells.projects.javastream.nodes import (
    DamagedStreamError,
    Instance,
    ObjectArray,
    PrimitiveArray,
    expect,
)
from qpcells.projects.qpdata import classes
from qpcells.projects.qpdata.objects import number

_MAX_WKB_DEPTH = 8


def roi_type(roi: Instance) -> str:
    """Return QuPath's name for the kind, such as `PolygonROI`."""
    return roi.descriptor.name.removeprefix("qupath.lib.roi.").partition("$")[0]


def roi_plane(roi: object) -> Plane:
    if roi is None:
        return Plane()
    z, t = (number(roi, axis, "a plane") for axis in "zt")
    if not (isinstance(z, int) and isinstance(t, int) and max(abs(z), abs(t)) < 2**31):
        raise DamagedStreamError("a plane is not a whole number")
    return Plane(z, t)


def checked(coordinates: NDArray[np.floating]) -> NDArray[np.floating]:
    with np.errstate(invalid="ignore"):
        low, high = coordinates.min(initial=0), coordinates.max(initial=0)
    if not -MAX_COORDINATE_PX <= low <= high <= MAX_COORDINATE_PX:
        raise DamagedStreamError("an outline has coordinates that no image can have")
    return coordinates


def _vertices(x: object, y: object) -> NDArray[np.floating]:
    columns = [expect(axis, PrimitiveArray, "an outline") for axis in (x, y)]
    if {(c.descriptor.name, len(c.data)) for c in columns} != {("[F", len(columns[0].data))}:
        raise DamagedStreamError("an outline's x and y do not pair up")
    return checked(np.stack([np.frombuffer(column.data, ">f4") for column in columns], axis=1))


def roi_vertices(roi: Instance) -> NDArray[np.floating]:
    """Return the (V, 2) points of a polygon, polyline or point set."""
    return _vertices(roi.get("x"), roi.get("y"))


def roi_shape(node: object) -> BaseGeometry:
    """Return a valid geometry; a self-crossing outline is repaired, as QuPath does."""
    if node is None:
        return shapely.Polygon()
    roi = expect(node, Instance, "an outline")
    kind = roi_type(roi)
    if kind in ("RectangleROI", "EllipseROI", "LineROI"):
        corners = [number(roi, name, "a corner") for name in ("x", "y", "x2", "y2")]
        x, y, x2, y2 = checked(np.array(corners, float))
        if kind == "LineROI":
            return shapely.LineString([(x, y), (x2, y2)])
        return repaired(
            shapely.box(x, y, x2, y2) if kind == "RectangleROI" else ellipse(x, y, x2, y2)
        )
    if kind == "PolygonROI":
        return shape_of_ring(roi_vertices(roi))
    if kind in ("PolylineROI", "PointsROI"):
        points = roi_vertices(roi)
        if len(points) == 1:
            return shapely.Point(points[0])
        return shapely.LineString(points) if kind == "PolylineROI" else shapely.MultiPoint(points)
    if kind == "AreaROI":
        return _legacy_area(roi)
    if roi.descriptor.name == classes.GEOMETRY.name:
        return _from_wkb(expect(roi.get("wkb"), PrimitiveArray, "an outline").data)
    raise DamagedStreamError(f"it holds an outline of the unknown kind {roi.descriptor.name!r}")


def _wkb_end(wkb: bytes, at: int, depth: int) -> int:
    """Step over one plain 2-D geometry. GEOS recurses without limit, so it must not go first."""
    order = "<I" if wkb[at] else ">I"
    (kind,), at = struct.unpack_from(order, wkb, at + 1), at + 5
    if wkb[at - 5] > 1 or not 1 <= kind <= 7 or depth > _MAX_WKB_DEPTH:
        raise DamagedStreamError("an outline is not plain WKB")
    if kind == 1:
        return at + 16
    (count,), at = struct.unpack_from(order, wkb, at), at + 4
    if kind == 2:
        return at + 16 * count
    for _ in range(count):
        at = (
            _wkb_end(wkb, at, depth + 1)
            if kind > 3
            else at + 4 + 16 * struct.unpack_from(order, wkb, at)[0]
        )
    return at


def _from_wkb(wkb: bytes) -> BaseGeometry:
    with np.errstate(invalid="ignore"):
        try:
            shape = shapely.from_wkb(wkb[: _wkb_end(wkb, 0, 0)])
        except (shapely.errors.GEOSException, struct.error, IndexError) as error:
            raise DamagedStreamError("an outline is not valid WKB") from error
    checked(shapely.get_coordinates(shape))
    return repaired(shape)


def _legacy_area(roi: Instance) -> BaseGeometry:
    """Fill rings by winding: those that run against the largest one are holes."""
    xs, ys = (expect(roi.get(axis), ObjectArray, "an outline").items for axis in "xy")
    rings = [ring for x, y in zip(xs, ys, strict=False) if len(ring := _vertices(x, y)) >= 3]
    rings.sort(key=lambda ring: -shapely.Polygon(ring).area)
    shape: BaseGeometry = shapely.Polygon()
    for ring in rings:
        filled = shapely.LinearRing(ring).is_ccw == shapely.LinearRing(rings[0]).is_ccw
        shape = (shape.union if filled else shape.difference)(shape_of_ring(ring))
    return shape


def ring_node(vertices: NDArray[np.floating], plane: Plane, kind: str = "polygon") -> Instance:
    descriptor = {"polygon": classes.POLYGON, "points": classes.POINTS, "line": classes.POLYLINE}
    x, y = (PrimitiveArray(classes.FLOATS, axis.astype(">f4").tobytes()) for axis in vertices.T)
    return classes.instance(descriptor[kind], c=-1, z=plane.z, t=plane.t, x=x, y=y)


def roi_node(shape: BaseGeometry, plane: Plane) -> Instance:
    """Return the simplest ROI that holds a geometry."""
    vertices = shapely.get_coordinates(shape)
    if isinstance(shape, shapely.Point | shapely.MultiPoint):
        return ring_node(vertices, plane, "points")
    if isinstance(shape, shapely.LineString):
        return ring_node(vertices, plane, "line")
    if isinstance(shape, shapely.Polygon) and not shape.interiors:
        return ring_node(vertices[:-1], plane)
    wkb = PrimitiveArray(classes.BYTES, shapely.to_wkb(shape, output_dimension=2, byte_order=0))
    return classes.instance(classes.GEOMETRY, c=-1, z=plane.z, t=plane.t, wkb=wkb)
