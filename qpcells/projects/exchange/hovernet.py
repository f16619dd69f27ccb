"""HoVer-Net's JSON output."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import shapely

from qpcells.core.cells import CONFIDENCE
from qpcells.core.classes import tidy_class
from qpcells.core.shapes import shape_of_ring
from qpcells.projects.exchange.features import Feature, Imported


def is_hovernet(document: Any) -> bool:
    return isinstance(document, dict) and "nuc" in document


def read_hovernet(document: Mapping[str, Any], type_info: Mapping[str, Any]) -> Imported:
    """`type_info` is HoVer-Net's own table: each type's number, as text, to its name and colour."""
    magnification, nuclei = float(document.get("mag") or math.nan), document["nuc"]
    return Imported(
        _features(nuclei if isinstance(nuclei, Iterator) else nuclei.values(), type_info),
        {
            tidy_class(name): (int(red) & 255, int(green) & 255, int(blue) & 255)
            for name, (red, green, blue) in type_info.values()
        },
        of_whole_file=True,
        magnification=magnification if magnification > 0 else None,
    )


def _features(nuclei: Iterable[Any], type_info: Mapping[str, Any]) -> Iterator[Feature]:
    for nucleus in nuclei:
        kind = nucleus.get("type")
        name = (
            nucleus.get("Pred_String")
            or (type_info.get(str(kind)) or [f"Type {kind}" if kind else ""])[0]
        )
        # Contours run through the centres of the nucleus's outermost pixels.
        ring = np.array(nucleus["contour"], float).reshape(-1, 2) + 0.5
        shape = shape_of_ring(ring)
        if shape.is_empty and len(ring):
            shape = shapely.multipoints(ring).convex_hull.buffer(0.5, cap_style="square")
        probability = nucleus.get("type_prob")
        measurements = {} if probability is None else {CONFIDENCE: float(probability)}
        yield Feature(shape, "detection", tidy_class(str(name)), measurements=measurements)
