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
    width, height = sizes[0]
    levels = []
    for level_width, level_height in sizes:
        ratio = (width / level_width + height / level_height) / 2
        whole = max(round(ratio), 1)
        fits = abs(width / whole - level_width) < 2 and abs(height / whole - level_height) < 2
        levels.append(Level(float(whole) if fits else ratio, level_width, level_height))
    return tuple(levels)


def best_level(levels: Sequence[Level], downsample: float) -> int:
    """Return the coarsest level that still has the detail of `downsample`."""
    fine = [
        at for at, level in enumerate(levels) if level.downsample <= downsample * SCALE_TOLERANCE
    ]
    return max(fine, key=lambda at: levels[at].downsample, default=0)
