"""Find the circles of a given area that hold the most cells. All places are in µm."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]

_STEPS_A_RADIUS, _MOST_STEPS = 8, 3000
_CANDIDATES, _ZOOMS = 6, 4
_AROUND = np.mgrid[-2:3, -2:3].reshape(2, -1).T / 2


def radius_of(area_mm2: float) -> float:
    return 1000 * math.sqrt(area_mm2 / math.pi)


class Windows:
    """How many cells a circle holds around each node of a grid, roughly."""

    def __init__(self, xy: Points, radius_um: float) -> None:
        self._xy, self._radius, self._low = (
            xy,
            radius_um,
            np.array([xy[:, 0].min(), xy[:, 1].min()]),
        )
        span = np.array([xy[:, 0].max(), xy[:, 1].max()]) - self._low
        self.step = max(radius_um / _STEPS_A_RADIUS, span.max() / _MOST_STEPS)
        width, height = np.rint(span / self.step).astype(int) + 1
        x, y = np.rint((xy - self._low) / self.step).astype(int).T
        counts = np.bincount(y * width + x, minlength=width * height).reshape(height, width)
        reach = math.ceil(radius_um / self.step)
        distance = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1])
        disc = np.clip(radius_um / self.step + 0.5 - distance, 0, 1).astype(np.float32)
        self._counts = np.asarray(
            cv2.filter2D(counts.astype(np.float32), -1, disc, borderType=cv2.BORDER_CONSTANT)
        )

    def pop(self, clear_um: float) -> Points | None:
        """Return the best node that is left, and rule out those within `clear_um` of it."""
        row, column = np.unravel_index(self._counts.argmax(), self._counts.shape)
        if self._counts[row, column] < 0.25:
            return None
        self.clear(centre := self._low + self.step * np.array([column, row]), clear_um)
        return centre

    def clear(self, centre: Points, radius_um: float) -> None:
        x, y = np.rint((centre - self._low) / self.step).astype(int).tolist()
        cv2.circle(self._counts, (x, y), math.ceil(radius_um / self.step), (0,), -1)

    def refined(self, centre: Points) -> tuple[int, Points]:
        """Move a circle on ever finer grids, counting exactly. Return its count and its centre."""
        reach = self._radius + 3 * self.step
        near = self._xy[np.abs(self._xy[:, 0] - centre[0]) < reach]
        near = near[np.abs(near[:, 1] - centre[1]) < reach]
        count, step = 0, self.step
        for _ in range(_ZOOMS):
            trials = centre + step * _AROUND
            dx, dy = (near[:, axis] - trials[:, axis, None] for axis in (0, 1))
            counts = np.count_nonzero(dx * dx + dy * dy <= self._radius**2, axis=1)
            best = np.lexsort((np.abs(_AROUND).sum(axis=1), -counts))[0]
            count, centre, step = int(counts[best]), trials[best], step / 2
        return count, centre


def fullest(xy: Points, radius_um: float) -> int:
    """Return the count of a real circle, which the search can leave a little under the best."""
    if not len(xy) or math.hypot(np.ptp(xy[:, 0]), np.ptp(xy[:, 1])) <= 2 * radius_um:
        return len(xy)
    windows = Windows(xy, radius_um)
    centres = (windows.pop(2 * windows.step) for _ in range(_CANDIDATES))
    return max((windows.refined(c)[0] for c in centres if c is not None), default=1)
