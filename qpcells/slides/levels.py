"""Pyramid levels."""

from collections.abc import Sequence

from qpcells.core.images import Level

SCALE_TOLERANCE = 1.06
"""Scales this close count as equal: models learn from far larger changes of scale."""


def pyramid(sizes: Sequence[tuple[int, int]]) -> tuple[Level, ...]:
    """Work out each level's downsample from its (width, height).

    Scanners round a level's size, so a ratio of 4.0003 means 4. Taking it literally would put
    cells several pixels off at the far side of a slide.

    >>> [level.downsample for level in pyramid([(4443, 3567), (2221, 1783), (1777, 1427)])]
    [1.0, 2.0, 2.49996...]
    """
    levels = []
    for width, height in sizes:
        ratio = (sizes[0][0] / width + sizes[0][1] / height) / 2
        levels.append(Level(float(whole_shrink(sizes[0], (width, height)) or ratio), width, height))
    return tuple(levels)


def whole_shrink(larger: tuple[int, int], smaller: tuple[int, int]) -> int | None:
    """Return the whole number that divides one size into the other, but for rounding, if any."""
    pairs = list(zip(larger, smaller, strict=True))
    whole = max(round(sum(large / small for large, small in pairs) / 2), 1)
    return whole if all(abs(large / whole - small) < 2 for large, small in pairs) else None


def best_level(levels: Sequence[Level], downsample: float) -> int:
    """Return the coarsest level that still has the detail of `downsample`."""
    fine = [
        at for at, level in enumerate(levels) if level.downsample <= downsample * SCALE_TOLERANCE
    ]
    return max(fine, key=lambda at: levels[at].downsample, default=0)
