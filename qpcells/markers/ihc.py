"""Which antibody an IHC slide shows, and how its DAB is called."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from qpcells.core.cells import Cells
from qpcells.core.classes import NUCLEUS, class_parts
from qpcells.core.errors import QpcellsError
from qpcells.core.stains import Stains
from qpcells.core.tables import column_name
from qpcells.markers.names import family, words

COMPARTMENTS = ("Nucleus", "Cytoplasm", "Membrane", "Cell")
USUAL_THRESHOLDS = (0.2, 0.4, 0.6)
"""QuPath's own, in optical density."""
CALL_COLOURS = {
    "Negative": (112, 112, 225),
    "Positive": (250, 62, 62),
    "1+": (255, 215, 0),
    "2+": (225, 150, 50),
    "3+": (200, 50, 50),
}

_LYMPHOCYTE = {"cd3": "CD3", "cd8": "CD8"}
_NUCLEAR = {"ki67": "Ki-67", "er": "ER", "pr": "PR"}
# In a file's name these could be a patient's code or initials.
_OTHER_NUCLEAR = "AR p53 p63 p40 SOX10 FOXP3 TTF1 GATA3 CDX2 PAX8 ERG PHH3 MLH1 MSH2 MSH6 PMS2"
_NUCLEAR_IF_STATED = {name.lower(): name for name in _OTHER_NUCLEAR.split()}
_OTHER_MARKER = re.compile(r"cd\d+[a-z]{0,2}|her2|pdl1|panck|sma|vimentin")
_MARKER_KEYS = ("marker", "antibody", "stain", "stain (image)")


@dataclass(frozen=True)
class Marker:
    name: str
    source: str
    of_lymphocytes: bool = False
    nuclear: bool = False


def _mentioned(text: str, source: str, stated: bool) -> Marker | None:
    """Find markers as whole words. One that is split, as in Ki-67, is put together."""
    parts, nuclear = words(text), _NUCLEAR | (_NUCLEAR_IF_STATED if stated else {})
    joined = [a + b for a, b in pairwise(parts) if a.isalpha() and b[-1].isdigit()]
    names = {family(word) for word in (text, *parts, *joined)}
    found = {n for n in names if n in nuclear or _OTHER_MARKER.fullmatch(n)}
    found = {n for n in found if len(n) > 2} or found  # PR-12_CD3 is a case number and a marker
    label = " and ".join((_LYMPHOCYTE | nuclear).get(n, n.upper()) for n in sorted(found))
    return (
        Marker(label, source, found <= set(_LYMPHOCYTE), found <= set(nuclear)) if found else None
    )


def marker_of(given: str | None, metadata: Mapping[str, str], image_name: str) -> Marker | None:
    """Take the marker from the option, else the metadata, else the image's name."""
    values = {column_name(key): value.strip() for key, value in metadata.items()}
    stated = [(given, "--marker", True)]
    # A `stain` is often just "IHC" or "DAB", so an unknown one names no marker.
    stated += [(values.get(key), "its metadata", "stain" not in key) for key in _MARKER_KEYS]
    for text, source, is_marker in stated:
        if text and ((found := _mentioned(text, source, stated=True)) or is_marker):
            return found or Marker(text, source)
    return _mentioned(image_name, "its name", stated=False)


def parse_compartment(text: str) -> str:
    """Accept `nuclear` for `Nucleus`, and the like."""
    for name in COMPARTMENTS:
        if text.strip().casefold().startswith(name[:4].casefold()):
            return name
    raise QpcellsError(f"There is no compartment '{text}'. Use {', '.join(COMPARTMENTS).lower()}.")


def is_call(class_name: str) -> bool:
    return any(part.capitalize() in CALL_COLOURS for part in class_parts(class_name)[-1:])


def _dab_of(stains: Stains) -> str:
    return next((name for name in stains.names if name.casefold() == "dab"), stains.names[1])


@dataclass(frozen=True)
class Call:
    """Classes from the mean DAB in one compartment: with three thresholds, those of an H-score."""

    compartment: str = "Nucleus"
    thresholds: Sequence[float] = USUAL_THRESHOLDS[:1]

    def __post_init__(self) -> None:
        rising = all(a < b for a, b in pairwise((0, *self.thresholds, 10)))
        if len(self.thresholds) not in (1, 3) or not rising:
            raise QpcellsError(
                "--dab-threshold takes one optical density above zero, or three rising ones. The "
                "usual ones are 0.2, 0.4 and 0.6."
            )

    def above_glass(self, stains: Stains, glass: NDArray[np.floating]) -> Call:
        """Raise the thresholds by the DAB that bare glass seems to have, if it is not white."""
        amounts = stains.amounts(np.log10(np.divide(stains.background, glass)))
        haze = max(round(float(amounts[_dab_of(stains)]), 3), 0)
        return replace(self, thresholds=[round(level + haze, 3) for level in self.thresholds])

    def colours(self, classes: Sequence[str]) -> dict[str, tuple[int, int, int]]:
        """Return the classes that a model's become, in the order that `apply` numbers them."""
        grades = ["Negative", *(["Positive"] if len(self.thresholds) == 1 else ["1+", "2+", "3+"])]
        return {
            grade if name in (NUCLEUS, "") else f"{name}: {grade}": CALL_COLOURS[grade]
            for name in classes
            for grade in grades
        }

    def apply(self, cells: Cells, stains: Stains) -> Cells:
        """A compartment that covers no pixel has no stain, so its cell is negative."""
        dab = _dab_of(stains)
        name = f"{self.compartment}: {dab}: Mean"
        values = cells.measurement(name if name in cells.measurements else f"{dab}: Mean")
        grades = np.searchsorted(
            np.array(self.thresholds, np.float32), np.nan_to_num(values), side="right"
        )
        rows = cells.index.class_index * (len(self.thresholds) + 1) + grades
        names = tuple(self.colours(cells.index.class_names))
        return replace(
            cells, index=replace(cells.index, class_index=rows.astype(np.int32), class_names=names)
        )
