"""Find marker means among measurements, as QuPath's versions name them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from qpcells.markers.ihc import COMPARTMENTS

_PART = f"(?P<part>{'|'.join(COMPARTMENTS)})"
_FORMS = [
    re.compile(form)
    for form in (
        rf"{_PART}: (?P<channel>.+): Mean",
        rf"(?P<channel>.+): {_PART}: Mean",
        rf"{_PART}: (?P<channel>.+) mean",
        r"(ROI: .*: )?(?P<channel>.+): Mean(?P<part>)",
    )
]


class Mean(NamedTuple):
    channel: str
    compartment: str
    """Empty for a plain detection, which has only one."""


def mean_named(measurement: str) -> Mean | None:
    """
    >>> mean_named("CD3: Nucleus: Mean") == mean_named("Nucleus: CD3 mean") == ("CD3", "Nucleus")
    True
    """
    found = next(filter(None, (form.fullmatch(measurement) for form in _FORMS)), None)
    return Mean(found["channel"], found["part"]) if found else None


def channels_among(measurements: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(mean.channel for mean in map(mean_named, measurements) if mean))


def names_for(measurements: Iterable[str], wanted: Mean) -> list[str]:
    """Return the measurements that give a mean, the best first."""
    named = {name: mean_named(name) for name in measurements}
    return [n for mean in (wanted, Mean(wanted.channel, "")) for n, m in named.items() if m == mean]
