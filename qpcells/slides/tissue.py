"""Find the tissue on a slide.

In brightfield it is told by hue, not darkness: fat is barely darker than glass but is pinker,
while dust, shadows and the coverslip's edge are dark but grey.
"""

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from qpcells.core.shapes import GRID_PX, repaired, shape_of_ring
from qpcells.slides.overview import Overview

Mask = NDArray[np.bool_]

_FAINT_CHROMA, _CLEAR_CHROMA = 0.012, 0.04  # in optical density
_PEN_WIDTH_UM = 60  # a stroke is wider; blood vessels and pigment mostly are not
_PEN_HALO_UM = 30
_BRIDGED_GAP_UM = 70
_RIM_UM = 8
_FAINT_GLOW, _BETWEEN_NUCLEI_UM = 0.04, 25
_SPECK_UM2, _FAINT_PIECE_UM2, _HOLE_UM2 = 2_500, 100_000, 40_000


def find_tissue(overview: Overview, width_px: int, height_px: int) -> BaseGeometry:
    """Return the tissue's outline in QuPath's pixels, which is empty if there is none."""
    return outline_of(tissue_mask(overview), overview.step_px, width_px, height_px)


def outline_of(
    mask: Mask, step_px: tuple[float, float], width_px: int, height_px: int
) -> BaseGeometry:
    # Contours run through pixel centres, so the mask is extended to reach the image's edge.
    padded = np.pad(mask, 3, mode="edge").astype(np.uint8)
    contours, links = cv2.findContours(padded, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    pieces: dict[int, list[BaseGeometry]] = {}
    for number, contour in enumerate(contours):
        outer = links[0, number, 3]
        shape = shape_of_ring(contour[:, 0] - 2.5)
        pieces.setdefault(number if outer < 0 else outer, []).append(shape)
    filled = [
        outer.difference(shapely.union_all(holes)) if holes else outer
        for outer, *holes in pieces.values()
    ]
    outline = shapely.union_all(filled).simplify(0.8)
    outline = repaired(shapely.transform(outline, lambda xy: xy * step_px))
    clipped = shapely.intersection(outline, shapely.box(0, 0, width_px, height_px), grid_size=1)
    return shapely.MultiPolygon(
        [part for part in shapely.get_parts(clipped) if part.area > GRID_PX]
    )


def tissue_mask(overview: Overview) -> Mask:
    def px(length_um: float) -> float:
        return length_um / overview.sample_um

    def area_px(area_um2: float) -> float:
        return area_um2 / overview.sample_um**2

    red, green, blue = overview.density(overview.rgb)
    pen = _dilate(_pen_marks(red, green, blue, px(_PEN_WIDTH_UM) / 2), px(_PEN_HALO_UM))
    # Haematoxylin and eosin absorb green most, and DAB absorbs green more than red.
    chroma = green - np.minimum(red, blue)
    chroma[pen] = 0
    smooth = np.asarray(cv2.GaussianBlur(chroma, (0, 0), max(px(4), 0.5)))
    mask = _close(smooth > _FAINT_CHROMA, px(_BRIDGED_GAP_UM) / 2)

    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    areas = stats[:, cv2.CC_STAT_AREA]
    clear = np.bincount(labels[chroma > _CLEAR_CHROMA].astype(int), minlength=len(areas))
    # On a small picture, a few lone cells are all the tissue there is.
    speck = min(area_px(_SPECK_UM2), mask.size / 2000)
    kept = (areas >= area_px(_FAINT_PIECE_UM2)) | ((areas >= speck) & (clear > 0.02 * areas))
    kept[0] = False
    mask = _dilate(kept[np.asarray(labels, np.int32)], px(_RIM_UM))
    return _filled(mask, overview.sample_um) & ~pen


def inked_share(overview: Overview) -> float:
    """Return how much of the slide lies under pen strokes."""
    red, green, blue = overview.density(overview.rgb)
    return float(_pen_marks(red, green, blue, _PEN_WIDTH_UM / overview.sample_um / 2).mean())


def glowing_mask(shares: NDArray[np.float32], sample_um: float) -> Mask:
    """Keep all that lies near any nuclear signal, since the stroma between nuclei may be dark."""
    mask = _dilate(shares > _FAINT_GLOW, _BETWEEN_NUCLEI_UM / sample_um)
    return _filled(_close(mask, _BRIDGED_GAP_UM / 2 / sample_um), sample_um)


def _filled(mask: Mask, sample_um: float) -> Mask:
    # The frame joins the glass around the tissue into one piece, which is no hole.
    glass = np.pad(~mask, 1, constant_values=True).astype(np.uint8)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(glass, connectivity=4)
    small = stats[:, cv2.CC_STAT_AREA] < _HOLE_UM2 / sample_um**2
    small[labels[0, 0]] = False
    return mask | small[np.asarray(labels[1:-1, 1:-1], np.int32)]


def _pen_marks(red: NDArray, green: NDArray, blue: NDArray, radius_px: float) -> Mask:
    """Find wide strokes in hues that no stain has."""
    darkest, lightest = (
        np.maximum(np.maximum(red, green), blue),
        np.minimum(np.minimum(red, green), blue),
    )
    blue_or_green = (red > 1.3 * green) & (red > 0.3)
    black = (lightest > 0.6) & (lightest > 0.8 * darkest)
    scarlet = (green > 0.5) & (blue > 0.85 * green) & (blue < 1.2 * green) & (red < 0.3 * green)
    ink = blue_or_green | black | scarlet
    return _dilate(~_dilate(~ink, radius_px), 2 * radius_px) & ink


def _dilate(mask: Mask, radius_px: float) -> Mask:
    side = 2 * max(round(radius_px), 1) + 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    return np.asarray(cv2.dilate(mask.view(np.uint8), disc)).view(bool)


def _close(mask: Mask, radius_px: float) -> Mask:
    return ~_dilate(~_dilate(mask, radius_px), radius_px)
