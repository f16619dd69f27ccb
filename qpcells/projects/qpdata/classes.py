"""The Java classes of a data file. Their descriptors are the same from QuPath 0.2 to 0.7."""

from typing import Any

from qpcells.projects.javastream.nodes import (
    BLOCK_DATA,
    ENUMERATION,
    EXTERNALIZABLE,
    PRIMITIVES,
    SERIALIZABLE,
    WRITES_EXTRA,
    Descriptor,
    Field,
    Instance,
    Primitive,
    String,
)

_EXTERNAL = EXTERNALIZABLE | BLOCK_DATA
_STRING = "Ljava/lang/String;"
_PLANE = {"c": "I", "t": "I", "z": "I"}


def _describe(
    name: str,
    fields: dict[str, str] | None = None,
    parent: Descriptor | None = None,
    flags: int = SERIALIZABLE,
    uid: int = 1,
) -> Descriptor:
    described = tuple(
        Field(kind[0], field, None if kind in PRIMITIVES else String.of(kind))
        for field, kind in (fields or {}).items()
    )
    return Descriptor(name, uid, flags, described, parent).complete()


def instance(descriptor: Descriptor, *extra: Any, **values: Any) -> Instance:
    """Make an object from its fields' values, null where none is given, and its extra items."""
    levels: list[list[Any]] = [
        [
            Primitive(field, PRIMITIVES[field.code].pack(values[field.name]))
            if field.code in PRIMITIVES
            else values.get(field.name)
            for field in owner.fields
        ]
        for owner in descriptor.chain
    ]
    levels[-1].extend(extra)
    return Instance(descriptor, levels)


_NUMBER = _describe("java.lang.Number", uid=-8742448824652078965)
INTEGER = _describe("java.lang.Integer", {"value": "I"}, _NUMBER, uid=1360826667806852920)
BOOLEAN = _describe("java.lang.Boolean", {"value": "Z"}, uid=-3665804199014368530)
ARRAY_LIST = _describe(
    "java.util.ArrayList", {"size": "I"}, flags=SERIALIZABLE | WRITES_EXTRA, uid=8683452581122892189
)
FLOATS = _describe("[F", uid=836686056779680834)
DOUBLES = _describe("[D", uid=4514449696888150558)
BYTES = _describe("[B", uid=-5984413125824719648)
OBJECTS = _describe("[Ljava.lang.Object;", uid=-8012369246846506644)
_ENUM = _describe("java.lang.Enum", flags=SERIALIZABLE | ENUMERATION, uid=0)
IMAGE_TYPE = _describe("qupath.lib.images.ImageData$ImageType", None, _ENUM, _ENUM.flags, uid=0)

HIERARCHY = _describe(
    "qupath.lib.objects.hierarchy.PathObjectHierarchy",
    {
        "rootObject": "Lqupath/lib/objects/PathObject;",
        "tmaGrid": "Lqupath/lib/objects/hierarchy/TMAGrid;",
    },
)


def _path_object(name: str, parent: Descriptor | None) -> Descriptor:
    return _describe(f"qupath.lib.objects.{name}", None, parent, _EXTERNAL)


_OBJECT = _path_object("PathObject", None)
_ROI_OBJECT = _path_object("PathROIObject", _OBJECT)
_DETECTION = _path_object("PathDetectionObject", _ROI_OBJECT)
PATH_OBJECTS = {
    "root": _path_object("PathRootObject", _OBJECT),
    "annotation": _path_object("PathAnnotationObject", _ROI_OBJECT),
    "detection": _DETECTION,
    "cell": _path_object("PathCellObject", _DETECTION),
    "tile": _path_object("PathTileObject", _DETECTION),
    "tma_core": _path_object("TMACoreObject", _ROI_OBJECT),
}
METADATA_MAP = _path_object("MetadataMap", None)
PATH_CLASS = _describe(
    "qupath.lib.objects.classes.PathClass",
    {
        "colorRGB": "Ljava/lang/Integer;",
        "name": _STRING,
        "parentClass": "Lqupath/lib/objects/classes/PathClass;",
    },
)

_NUMERIC_LIST = _describe(
    "qupath.lib.measurements.NumericMeasurementList$AbstractNumericMeasurementList",
    {"isClosed": "Z", "map": "Ljava/util/Map;", "names": "Ljava/util/List;"},
)
FLOAT_LIST = _describe(
    "qupath.lib.measurements.NumericMeasurementList$FloatList", {"values": "[F"}, _NUMERIC_LIST
)
DOUBLE_LIST = _describe(
    "qupath.lib.measurements.NumericMeasurementList$DoubleList", {"values": "[D"}, _NUMERIC_LIST
)

POLYGON = _describe(
    "qupath.lib.roi.PolygonROI$SerializationProxy",
    _PLANE
    | {"name": _STRING, "stats": "Lqupath/lib/roi/ClosedShapeStatistics;", "x": "[F", "y": "[F"},
)
POINTS = _describe(
    "qupath.lib.roi.PointsROI$SerializationProxy", _PLANE | {"name": _STRING, "x": "[F", "y": "[F"}
)
POLYLINE = _describe(
    "qupath.lib.roi.PolylineROI$SerializationProxy", _PLANE | {"x": "[F", "y": "[F"}
)
GEOMETRY = _describe(
    "qupath.lib.roi.GeometryROI$WKBSerializationProxy",
    _PLANE | {"stats": "Lqupath/lib/roi/GeometryROI$GeometryStats;", "wkb": "[B"},
)

STAINS_NAME = "qupath.lib.color.ColorDeconvolutionStains"
WORKFLOW_NAME = "qupath.lib.plugins.workflow.Workflow"
