"""ASAP's and Aperio ImageScope's XML. Entities are never resolved."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import BinaryIO
from xml.etree.ElementTree import Element
from xml.sax.saxutils import quoteattr

import numpy as np
import shapely
from defusedxml import DefusedXmlException, ElementTree
from numpy.typing import NDArray

from qpcells.core.cells import Cells
from qpcells.core.classes import class_colour, tidy_class
from qpcells.core.ids import id_strings
from qpcells.core.objects import Colour
from qpcells.core.shapes import ellipse, shape_of_ring
from qpcells.projects.exchange.features import Feature, Imported, point_sets

_APERIO_POLYGON, _APERIO_RECTANGLE, _APERIO_ELLIPSE, _APERIO_DOT = "0", "1", "2", "5"


def read_xml(data: bytes) -> Imported:
    try:
        root = ElementTree.fromstring(data)
    except DefusedXmlException:
        raise ValueError("it declares XML entities, which no annotation file needs") from None
    except ElementTree.ParseError as error:
        raise ValueError(f"it is not well-formed XML ({error})") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    if root.tag == "ASAP_Annotations":
        return _read_asap(root)
    if root.tag == "Annotations":
        return _read_aperio(root)
    raise ValueError(f"its top element is <{root.tag}>, which is neither ASAP's nor Aperio's")


def _xy(points: Iterable[Element]) -> NDArray[np.float64]:
    # Both programs write numbers in the computer's own locale.
    pairs = [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points]
    return np.array(pairs).reshape(-1, 2)


def _read_asap(root: Element) -> Imported:
    drawn: list[Feature] = []
    imported, dots = Imported(drawn, of_whole_file=True), []
    for listed in root.iterfind("AnnotationGroups/Group"):
        with suppress(ValueError):
            red, green, blue = bytes.fromhex(listed.get("Color", "").lstrip("#"))
            imported.class_colours[tidy_class(listed.get("Name", ""))] = (red, green, blue)
    for annotation in root.iterfind("Annotations/Annotation"):
        points = annotation.iterfind("Coordinates/Coordinate")
        xy = _xy(sorted(points, key=lambda point: int(point.get("Order", 0))))
        group, kind = (
            annotation.get("PartOfGroup", "None").strip(),
            annotation.get("Type", "").strip().lower(),
        )
        class_name = "" if group == "None" else tidy_class(group)
        name = re.sub(r"^Annotation ?\d*$", "", annotation.get("Name", "").strip())
        if kind in ("dot", "pointset"):
            dots += [(class_name, x, y) for x, y in xy]
        elif kind == "measurement":
            drawn.append(Feature(shapely.LineString(xy), class_name=class_name, name=name))
        else:
            drawn.append(Feature(shape_of_ring(xy), class_name=class_name, name=name))
    drawn += point_sets(dots)
    return imported


def _layer_class(layer: Element) -> str:
    attribute = layer.find("Attributes/Attribute")
    named = {} if attribute is None else attribute.attrib
    names = [layer.get("Name", ""), named.get("Name", ""), named.get("Value", "")]
    return next((tidy_class(name) for name in names if name.strip() not in ("", "Description")), "")


def _read_aperio(root: Element) -> Imported:
    drawn: list[Feature] = []
    imported, dots, skipped = Imported(drawn, of_whole_file=True), [], 0
    layers = root.findall("Annotation")
    for layer in layers:
        # Unnamed layers differ only in colour, and would be lost in one another with no class.
        class_name = _layer_class(layer) or (
            f"Layer {layer.get('Id', '')}".strip() if len(layers) > 1 else ""
        )
        if class_name and layer.get("LineColor", "").isdigit():
            blue, green, red = (int(layer.attrib["LineColor"]) & 0xFFFFFF).to_bytes(3)
            imported.class_colours[class_name] = (red, green, blue)
        features, holes = [], []
        for region in layer.iterfind("Regions/Region"):
            xy, kind = (
                _xy(region.iterfind("Vertices/Vertex")),
                region.get("Type", _APERIO_POLYGON).strip(),
            )
            if len(xy) == 1 and kind in (_APERIO_POLYGON, _APERIO_DOT):
                dots.append((class_name, xy[0, 0], xy[0, 1]))
                continue
            if kind == _APERIO_ELLIPSE or (kind == _APERIO_RECTANGLE and len(xy) == 2):
                draw = ellipse if kind == _APERIO_ELLIPSE else shapely.box
                shape = draw(*xy.min(axis=0), *xy.max(axis=0))
            elif kind in (_APERIO_POLYGON, _APERIO_RECTANGLE):
                shape = shape_of_ring(xy)
            else:
                skipped += 1
                continue
            if region.get("NegativeROA", "0").strip() == "1":
                holes.append(shape)
            else:
                features.append(
                    Feature(shape, class_name=class_name, name=region.get("Text", "").strip())
                )
        if holes:
            tree = shapely.STRtree(holes)
            for feature in features:
                cuts = tree.geometries[tree.query(feature.shape, "intersects")]
                # A region drawn inside a hole is an island.
                feature.shape = feature.shape.difference(
                    shapely.union_all(cuts[~shapely.contains(cuts, feature.shape)])
                )
        drawn += features
    drawn += point_sets(dots)
    if skipped:
        imported.notes.append(f"{skipped} arrow(s) and ruler(s) were left out.")
    return imported


def _attribute(text: str) -> str:
    """Quote text for XML, which cannot hold most control characters even when escaped."""
    return quoteattr(re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", " ", text))


def write_asap(
    file: BinaryIO,
    batches: Iterable[Cells],
    colours: Mapping[str, Colour],
    to_file: NDArray,
    dots: bool,
) -> None:
    """Write cells in the slide file's own pixels, as outlines or as dots."""
    file.write(b'<?xml version="1.0" encoding="UTF-8"?>\n<ASAP_Annotations>\n<Annotations>\n')
    groups: dict[str, str] = {}
    for cells in batches:
        index, outlines = cells.index, cells.outlines
        for name in index.class_counts():
            groups[name] = "#" + bytes(class_colour(name, colours)).hex().upper()
        vertices, centres = (
            (xy @ to_file[:2, :2].T + to_file[:2, 2]).round(2).tolist()
            for xy in (outlines.vertices, index.xy_px)
        )
        lines = []
        for row, cell_id in enumerate(id_strings(index.ids)):
            # ASAP has no holes or multi-part shapes, so those become dots.
            ring = [] if dots else vertices[outlines.offsets[row] : outlines.offsets[row + 1]]
            name = index.class_names[index.class_index[row]]
            lines.append(
                f'<Annotation Name="{cell_id or "Annotation"}" '
                f'Type="{"Polygon" if ring else "Dot"}" '
                f'PartOfGroup={_attribute(name or "None")} Color="{groups[name]}"><Coordinates>'
            )
            lines += [
                f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>'
                for n, (x, y) in enumerate(ring or [centres[row]])
            ]
            lines.append("</Coordinates></Annotation>\n")
        file.write("".join(lines).encode())
    file.write(b"</Annotations>\n<AnnotationGroups>\n")
    for name, colour in groups.items():
        if name:
            group = f'<Group Name={_attribute(name)} PartOfGroup="None" Color="{colour}">'
            file.write(f"{group}<Attributes/></Group>\n".encode())
    file.write(b"</AnnotationGroups>\n</ASAP_Annotations>\n")
