"""Regions that follow from others: hotspots, and a tumour's centre and invasive margin."""

from collections.abc import Iterator

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from qpcells.analysis.densest import Windows

_LEAST_ANALYSED, _LEAST_CELLS, _MOST_TRIES = 0.75, 10, 200
_HOST_UM = 60  # of tissue beyond a tumour's edge, for that to be a front and not a cut


def hotspots(
    xy_um: NDArray[np.float64], analysed_um: BaseGeometry, radius_um: float, most: int
) -> Iterator[BaseGeometry]:
    """Yield the fullest circles that do not overlap, and that lie mostly on analysed ground."""
    if len(xy_um) < _LEAST_CELLS:
        return
    windows, taken = Windows(xy_um, radius_um), list[NDArray]()
    for _ in range(_MOST_TRIES):
        if len(taken) == most or (rough := windows.pop(2 * windows.step)) is None:
            return
        count, centre = windows.refined(rough)
        circle = shapely.Point(centre).buffer(radius_um, quad_segs=32)
        apart = all(np.hypot(*(centre - other)) >= 2 * radius_um for other in taken)
        nearby = shapely.clip_by_rect(analysed_um, *circle.bounds)
        if (
            apart
            and count >= _LEAST_CELLS
            and circle.intersection(shapely.make_valid(nearby)).area
            >= _LEAST_ANALYSED * circle.area
        ):
            taken.append(centre)
            windows.clear(centre, 2 * radius_um)
            yield circle


def centre_and_margin(
    tumour: BaseGeometry, tissue: BaseGeometry, half_width_um: float
) -> tuple[BaseGeometry, BaseGeometry]:
    """Split a tumour, in µm, at a band to both sides of where it meets other tissue.

    Where it ends at glass or at the image's edge, it was cut, and has no margin.
    """
    # A sliver between an outline and the glass is the slack of drawing, and no host tissue.
    host = (
        tissue.difference(tumour).buffer(-_HOST_UM / 2).buffer(_HOST_UM / 2 + 1, join_style="mitre")
    )
    front = tumour.boundary.intersection(host)
    margin = (
        front.buffer(half_width_um).intersection(tissue.union(tumour))
        if front.length
        else shapely.Polygon()
    )
    return tumour.difference(margin), margin
