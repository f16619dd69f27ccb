"""QuPath's class names and colours."""

import zlib
from collections.abc import Mapping

from qpcells.core.objects import Colour

DEFAULT_CLASSES: Mapping[str, Colour] = {
    "Tumor": (200, 0, 0),
    "Stroma": (150, 200, 150),
    "Immune cells": (160, 90, 160),
    "Necrosis": (50, 50, 50),
    "Other": (255, 200, 0),
    "Region*": (0, 0, 180),
    "Ignore*": (180, 180, 180),
    "Positive": (250, 62, 62),
    "Negative": (112, 112, 225),
}
"""What QuPath lists in a new project."""

UNCLASSIFIED = "Unclassified"
LYMPHOCYTE = "Immune cells: Lymphocyte"
NUCLEUS = "Nucleus"
"""The only class of a model that finds nuclei but does not tell them apart."""


def class_parts(name: str) -> list[str]:
    """Split a derived class into its names, base first.

    >>> class_parts(" Tumor:CD8+ ")
    ['Tumor', 'CD8+']
    """
    return [" ".join(part.split()) for part in name.split(":") if part.strip()]


def tidy_class(name: str) -> str:
    """Spell a class as QuPath does, which allows no line break and no blank part."""
    return ": ".join(class_parts(name))


def class_colour(name: str, known: Mapping[str, Colour]) -> Colour:
    """Return the class's colour in `known`, else QuPath's, else one derived from its name."""
    red, green, blue, _ = zlib.crc32(name.encode(errors="replace")).to_bytes(4)
    return known.get(name) or DEFAULT_CLASSES.get(name) or (red, green, blue)
