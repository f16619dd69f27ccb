import uuid

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from qpcells.analysis.measurements import measure_shapes, measure_stains
from qpcells.core.cells import CellIndex
from qpcells.core.ids import find_ids, format_ids, id_strings, ids_of, new_ids, parse_ids
from qpcells.core.images import PixelSize
from qpcells.core.objects import Annotation, Plane
from qpcells.core.outlines import Outlines
from qpcells.core.raster import paint_labels
from qpcells.core.regions import Locator
from qpcells.core.stains import H_DAB
from qpcells.inference.tiling import cover
from qpcells.models.compact.layout import RAY_DIRECTIONS, RAYS
from qpcells.slides.slide import Scale

stars = arrays(float, RAYS, elements=st.floats(1, 60)).map(
    lambda rays: rays[:, None] * RAY_DIRECTIONS
)


@given(stars, st.floats(0, 130_000), st.floats(0.2, 10))
def test_any_outline_that_the_network_can_give_is_valid_as_stored(star, origin, step):
    (shape,) = Outlines.of_rings((star[None] * step + origin).round(2)).shapes()
    assert shape.is_valid
    assert shapely.transform(shape, lambda xy: xy.round(2)).is_valid


@given(stars)
def test_measurements_agree_with_geos(star):
    outlines = Outlines.of_rings((star[None] + 5000).round(2))
    assert outlines.centroids()[0] == pytest.approx(outlines.shapes()[0].centroid.coords[0])
    shape = shapely.transform(outlines.shapes()[0], lambda xy: xy * (0.5, 0.25))
    hull = np.array(shape.convex_hull.exterior.coords)
    edges = np.diff(hull, axis=0)
    widths = np.ptp(hull @ (edges[:, ::-1] * (1, -1)).T, axis=0) / np.hypot(*edges.T)
    expected = [
        shape.area,
        shape.length,
        4 * np.pi * shape.area / shape.length**2,
        shape.area / shape.convex_hull.area,
        2 * shapely.minimum_bounding_radius(shape),
        widths.min(),
    ]
    assert np.concatenate(
        list(measure_shapes(outlines, PixelSize(0.5, 0.25)).values())
    ) == pytest.approx(expected, rel=1e-4)


@given(stars, st.floats(0, 1))
def test_a_pixel_is_covered_if_its_centre_is(star, shift):
    ring = star + 30.123 + shift
    y, x = np.indices((64, 80)) + 0.5
    on_edge = shapely.dwithin(shapely.LinearRing(ring), shapely.points(x, y), 1e-9)
    assert (
        (paint_labels(ring[None], 64, 80) == shapely.contains_xy(shapely.Polygon(ring), x, y))
        | on_edge
    ).all()


def test_stain_means_undo_the_mixing():
    colour = 255 * 10 ** -(np.array([0.6, 0.3]) @ H_DAB.matrix()[:2])
    rgb = np.full((20, 20, 3), 255, np.uint8)
    rgb[4:16, 4:16] = colour.round()
    means = measure_stains(10 + 5 * RAY_DIRECTIONS, np.array([0, RAYS]), rgb, H_DAB)
    assert {name: v[0] for name, v in means.items()} == pytest.approx(
        {"Hematoxylin: Mean": 0.6, "DAB: Mean": 0.3}, abs=0.01
    )


@given(
    st.lists(
        st.tuples(st.integers(0, 4000), st.integers(0, 4000), st.integers(5, 700)),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([64, 500, 1536]),
)
def test_tiles_cover_an_area_exactly_once(circles, tile_px):
    area = shapely.union_all([shapely.Point(x, y).buffer(radius) for x, y, radius in circles])
    tiles = list(cover(area, Plane(), Scale((2.0, 2.0), 0), tile_px, trim=True))
    boxes = [
        shapely.box(*(2 * n for n in (t.left, t.top, t.left + t.width, t.top + t.height)))
        for t in tiles
    ]
    assert shapely.union_all(boxes).covers(area.buffer(24))
    assert shapely.union_all(boxes).area == sum(box.area for box in boxes)
    assert all(n % 16 == 0 for tile in tiles for n in tile[1:])


@given(st.lists(st.uuids(version=4), max_size=9, unique=True))
def test_ids_go_to_text_and_back(values):
    ids = ids_of(values)
    assert id_strings(ids) == [str(value) for value in values]
    assert np.array_equal(parse_ids(format_ids(ids)), ids)
    assert find_ids(np.vstack([ids[::-1], new_ids(1), ids_of([None])]), ids).tolist() == [
        *reversed(range(len(ids))),
        -1,
        -1,
    ]
    assert uuid.UUID(id_strings(new_ids(1))[0]).version == 4


HALVES = st.sampled_from([0, 1, 2, 2**63, 2**64 - 1])


@given(*[st.lists(st.tuples(HALVES, HALVES), max_size=30)] * 2)
def test_an_id_is_found_at_its_first_row(wanted, among):
    found = find_ids(*(np.array(ids, np.uint64).reshape(-1, 2) for ids in (wanted, among)))
    assert found.tolist() == [among.index(i) if i in among and any(i) else -1 for i in wanted]


def test_text_that_is_no_uuid_gives_no_id():
    good = b"ABCDEF01-2345-4789-abcd-ef0123456789"
    text = np.frombuffer(good + b"g" + good[1:] + good[:-1] + b" ", np.uint8).reshape(3, 36)
    assert id_strings(parse_ids(text)) == [good.decode().lower(), None, None]


@pytest.mark.parametrize("seed", range(3))
def test_many_cells_are_located_as_shapely_locates_each(seed):
    rng = np.random.default_rng(seed)
    blobs = shapely.buffer(shapely.points(rng.uniform(0, 630, (40, 2))), rng.uniform(1, 120, 40))
    shape = shapely.union_all([*blobs[:30], shapely.box(0, 0, 630, 10)]).difference(
        shapely.union_all(blobs[30:])
    )
    xy = np.vstack([rng.uniform(-100, 730, (150_000, 2)).round(), shapely.get_coordinates(shape)])
    rows = Locator(CellIndex.new(xy, np.zeros(len(xy), int), [""], Plane())).inside(
        Annotation(shape)
    )
    assert np.array_equal(np.sort(rows), np.flatnonzero(shapely.intersects_xy(shape, *xy.T)))


@pytest.mark.parametrize("seed", range(5))
def test_tiles_cover_scattered_regions_once(seed):
    centres = np.random.default_rng(seed).uniform(0, 4000, (40, 2))
    area = shapely.union_all(shapely.buffer(shapely.points(centres), 50))
    tiles = np.array([t[1:] for t in cover(area, Plane(), Scale((1, 1), 0), 1792, trim=True)])
    boxes = shapely.box(*tiles[:, :2].T, *(tiles[:, :2] + tiles[:, 2:]).T)
    assert shapely.union_all(boxes).contains(area.buffer(12))
    assert shapely.union_all(boxes).area == shapely.area(boxes).sum()
