"""Annotations and TMA cores: the few objects that people draw."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from shapely.geometry.base import BaseGeometry

Colour = tuple[int, int, int]

SAME_NUCLEUS_UM = 3
SCORE_PREFIX = "qpcells: "
_NOT_SCORES = {SCORE_PREFIX + name for name in ("Reviewed", "Seed", "Field size µm", "Checksum")}

ROOT = -1
"""The parent of an object that lies under no annotation."""


class Plane(NamedTuple):
    z: int = 0
    t: int = 0


@dataclass(frozen=True)
class Annotation:
    """An annotation or a TMA core, in QuPath's full-resolution pixels."""

    shape: BaseGeometry
    class_name: str = ""
    name: str = ""
    plane: Plane = Plane()
    id: uuid.UUID | None = None
    """Files from before QuPath 0.4 have none."""
    parent: int = ROOT
    """A position in the image's list of annotations."""
    is_core: bool = False
    missing: bool = False
    locked: bool = False
    colour: Colour | None = None
    measurements: Mapping[str, float] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """How a message refers to it, so that a person can find it in QuPath."""
        left, top, _, _ = self.shape.bounds
        return f"'{self.name or self.class_name or 'Annotation'}' at x={left:.0f}, y={top:.0f}"


def unpack_colour(argb: int) -> Colour:
    return argb >> 16 & 255, argb >> 8 & 255, argb & 255


def pack_colour(colour: Colour) -> int:
    """Return opaque ARGB as Java's signed integer."""
    return int.from_bytes(bytes([255, *colour]), signed=True)


def is_score(measurement: str) -> bool:
    """Say whether an annotation's measurement is one of our scores, which we may replace."""
    return measurement.startswith(SCORE_PREFIX) and measurement not in _NOT_SCORES


def with_scores(annotation: Annotation, scores: Mapping[str, float]) -> Annotation:
    kept = {name: value for name, value in annotation.measurements.items() if not is_score(name)}
    return replace(annotation, measurements={**kept, **scores})
