"""What a source of pixels has to offer."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qpcells.core.errors import QpcellsError
from qpcells.core.images import Description
from qpcells.core.objects import Plane

Rgb = NDArray[np.uint8]


class UnsupportedSlideError(QpcellsError):
    """We cannot read the image exactly as QuPath does. QuPath's own reader still might."""


class Reader(Protocol):
    """Gives a pyramid in segments on a fixed grid, from any thread.

    A fixed grid keeps pixels the same whichever tile asks for them.
    """

    description: Description
    channels_together: int = 3
    """How many channels one part of a segment holds."""

    def segment_size(self, level: int) -> tuple[int, int]:
        """Return a segment's width and height."""

    def segment(self, level: int, plane: Plane, column: int, row: int) -> Rgb:
        """Return (H, W, 3) pixels. At the image's edge there may be fewer, or padding."""

    def part(self, level: int, plane: Plane, column: int, row: int, number: int) -> NDArray:
        """Return (H, W, `channels_together`) values as they are stored, decoding no others."""
        return self.segment(level, plane, column, row)

    def close(self) -> None: ...
