"""What every importer gives."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from qpcells.core.objects import Colour, Plane

MAX_IMPORT_BYTES = 2_000_000_000
MAX_STREAMED_BYTES = 50_000_000_000


@dataclass(slots=True)
class Feature:
    """One object of another tool, in that tool's coordinates."""

    shape: BaseGeometry
    kind: str = "annotation"
    class_name: str = ""
    name: str = ""
    nucleus: BaseGeometry | None = None
    id: uuid.UUID | None = None
    plane: Plane = field(default_factory=Plane)
    locked: bool = False
    colour: Colour | None = None
    measurements: Mapping[str, float] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Imported:
    features: Iterable[Feature]
    """They may be read only as they are asked for, and then the colours and notes follow them."""
    class_colours: dict[str, Colour] = field(default_factory=dict)
    of_whole_file: bool = False
    """Whether coordinates count from the slide file's corner, which QuPath may have cropped."""
    magnification: float | None = None
    """The magnification that coordinates are at, if they are not at full resolution."""
    size_px: tuple[int, int] | None = None
    """The width and height of the picture that coordinates are in, if that is known."""
    in_micrometres: bool = False
    notes: list[str] = field(default_factory=list)


def point_sets(points: Iterable[tuple[str, float, float]]) -> list[Feature]:
    """Gather (class, x, y) into one annotation a class, as QuPath's counting tool does."""
    by_class: dict[str, list[tuple[float, float]]] = {}
    for name, x, y in points:
        by_class.setdefault(name, []).append((x, y))
    return [
        Feature(shapely.multipoints(np.array(xy)), class_name=name) for name, xy in by_class.items()
    ]
