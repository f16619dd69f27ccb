"""Shape and stain measurements, with QuPath's names and definitions."""

import numpy as np
import shapely
from numpy.typing import NDArray

from qpcells.core.compiled import compiled
from qpcells.core.images import PixelSize
from qpcells.core.outlines import Outlines
from qpcells.core.pixels import Rgb
from qpcells.core.raster import covered_runs
from qpcells.core.stains import Stains, optical_density

SHAPE_NAMES = (
    "Area µm^2",
    "Length µm",
    "Circularity",
    "Solidity",
    "Max diameter µm",
    "Min diameter µm",
)

Floats = NDArray[np.float64]


def measure_shapes(outlines: Outlines, pixel_size: PixelSize) -> dict[str, NDArray[np.float32]]:
    """Give NaN to what has no area. Diameters are of the enclosing circle and strip."""
    values = _shapes(outlines.vertices, outlines.offsets, *map(float, pixel_size))
    for row, shape in outlines.irregular.items():
        if shape.area:
            shape = shapely.transform(shape, lambda xy: xy * pixel_size)
            hull = shapely.get_coordinates(shape.convex_hull)[:-1]
            values[row] = _shapes(hull, np.array([0, len(hull)]), 1.0, 1.0)[0]
            # QuPath takes circularity from the outer ring, and has none for several parts.
            outer = shapely.Polygon(shape.exterior) if isinstance(shape, shapely.Polygon) else None
            circularity = 4 * np.pi * outer.area / outer.length**2 if outer else np.nan
            values[row, :4] = shape.area, shape.length, circularity, shape.area / values[row, 0]
    values[~np.isfinite(values)] = np.nan
    return dict(zip(SHAPE_NAMES, values.astype(np.float32).T, strict=True))


def density_tables(stains: Stains) -> Floats:
    """Return the optical density of each byte value of red, green and blue."""
    return np.stack([optical_density(level) for level in stains.background])


def measure_stains(
    vertices: Floats, offsets: NDArray[np.int64], rgb: Rgb, stains: Stains
) -> dict[str, NDArray[np.floating]]:
    """Return each stain's mean optical density inside rings, given in the picture's pixels."""
    sums = _density_sums(vertices, offsets, rgb, density_tables(stains))
    means = sums[:, :3] / np.where(sums[:, 3:] > 0, sums[:, 3:], np.nan)
    return {f"{name}: Mean": values for name, values in stains.amounts(means).items()}


@compiled
def _density_sums(vertices: Floats, offsets: NDArray[np.int64], rgb: Rgb, tables: Floats) -> Floats:
    """Return each ring's summed red, green and blue density, and its number of pixels."""
    sums = np.zeros((len(offsets) - 1, 4))
    for index in range(len(sums)):
        red = green = blue = count = 0.0
        ring = vertices[offsets[index] : offsets[index + 1]]
        for row, first, end in covered_runs(ring, rgb.shape[0], rgb.shape[1]):
            count += end - first
            pixels = rgb[row, first:end]
            for column in range(len(pixels)):
                red += tables[0, pixels[column, 0]]
                green += tables[1, pixels[column, 1]]
                blue += tables[2, pixels[column, 2]]
        sums[index, 0], sums[index, 1], sums[index, 2], sums[index, 3] = red, green, blue, count
    return sums


@compiled
def _shapes(vertices: NDArray, offsets: NDArray[np.int64], across: float, down: float) -> Floats:
    values = np.full((len(offsets) - 1, 6), np.nan)
    for index in range(len(values)):
        ring = vertices[offsets[index] : offsets[index + 1]].astype(np.float64)
        if len(ring) < 3:
            continue
        for i in range(len(ring)):
            ring[i, 0], ring[i, 1] = ring[i, 0] * across, ring[i, 1] * down
        hull = _convex_hull(ring)
        area, length = _area_and_length(ring)
        values[index, 0], values[index, 1] = area, length
        values[index, 2] = 4 * np.pi * area / length**2
        values[index, 3] = area / _area_and_length(hull)[0]
        values[index, 4] = 2 * _enclosing_radius(hull)
        values[index, 5] = _least_width(hull)
    return values


@compiled
def _turn(points: Floats, a: int, b: int, c: int) -> float:
    """Return twice the signed area of a triangle."""
    ax, ay = points[a, 0], points[a, 1]
    turn: float = (points[b, 0] - ax) * (points[c, 1] - ay) - (points[b, 1] - ay) * (
        points[c, 0] - ax
    )
    return turn


@compiled
def _distance2(points: Floats, a: int, x: float, y: float) -> float:
    squared: float = (points[a, 0] - x) ** 2 + (points[a, 1] - y) ** 2
    return squared


@compiled
def _area_and_length(ring: Floats) -> tuple[float, float]:
    area = length = 0.0
    for i in range(len(ring)):
        area += _turn(ring, 0, i - 1, i) / 2
        length += np.sqrt(_distance2(ring, i, ring[i - 1, 0], ring[i - 1, 1]))
    return abs(area), length


@compiled
def _convex_hull(ring: Floats) -> Floats:
    """Return its corners anticlockwise, by Graham's scan around the mean vertex."""
    count, start, x, y = len(ring), 0, 0.0, 0.0
    for i in range(count):
        x, y = x + ring[i, 0], y + ring[i, 1]
        if (ring[i, 0], ring[i, 1]) > (ring[start, 0], ring[start, 1]):
            start = i
    x, y = x / count, y / count
    along_x, along_y = ring[start, 0] - x, ring[start, 1] - y
    points = np.empty((count + 1, 3))
    # Most rings are in this order already, so inserting is quicker than a general sort.
    for at in range(count):
        i = start + at - count
        dx, dy = ring[i, 0] - x, ring[i, 1] - y
        ahead, aside = dx * along_x + dy * along_y, dy * along_x - dx * along_y
        share = ahead / (abs(ahead) + abs(aside) + 1e-300)
        angle = 1 - share if aside >= 0 or at == 0 else 3 + share
        while at > 1 and points[at - 1, 2] > angle:
            for column in range(3):
                points[at, column] = points[at - 1, column]
            at -= 1
        points[at, 0], points[at, 1], points[at, 2] = ring[i, 0], ring[i, 1], angle
    points[count, 0], points[count, 1] = ring[start, 0], ring[start, 1]
    end = 1
    for i in range(1, count + 1):
        while end >= 2 and _turn(points, end - 2, end - 1, i) < 1e-9:
            end -= 1
        points[end, 0], points[end, 1] = points[i, 0], points[i, 1]
        end += 1
    return points[: end - 1]


@compiled
def _least_width(hull: Floats) -> float:
    """The corner that is furthest from an edge goes round with the edges."""
    least, far = np.inf, -len(hull)
    for i in range(len(hull)):
        far = max(far, i - len(hull))
        while far < i - 1 and _turn(hull, i - 1, i, far + 1) >= _turn(hull, i - 1, i, far):
            far += 1
        edge = np.sqrt(_distance2(hull, i, hull[i - 1, 0], hull[i - 1, 1]))
        least = min(least, _turn(hull, i - 1, i, far) / edge)
    return least


@compiled
def _enclosing_radius(hull: Floats) -> float:
    """Find the smallest enclosing circle by moving a chord across the hull (Chrystal's method)."""
    a, b = 0, len(hull) - 1
    for _ in range(len(hull)):
        # The vertex that sees the chord under the smallest angle has the largest cosine.
        c, cosine = -1, 0.0
        ab = _distance2(hull, a, hull[b, 0], hull[b, 1])
        for i in range(len(hull)):
            if i != a and i != b:
                ia = _distance2(hull, i, hull[a, 0], hull[a, 1])
                ib = _distance2(hull, i, hull[b, 0], hull[b, 1])
                seen = (ia + ib - ab) * abs(ia + ib - ab) / (ia * ib)  # in the cosine's order
                if seen > cosine:
                    c, cosine = i, seen
        if c < 0:
            break
        ca = _distance2(hull, c, hull[a, 0], hull[a, 1])
        cb = _distance2(hull, c, hull[b, 0], hull[b, 1])
        if cb > (ab + ca) * (1 + 1e-12):
            a = c
        elif ca > (ab + cb) * (1 + 1e-12):
            b = c
        else:
            return float(np.sqrt(ab * ca * cb) / (2 * abs(_turn(hull, a, b, c))))
    return float(np.sqrt(_distance2(hull, a, hull[b, 0], hull[b, 1])) / 2)
