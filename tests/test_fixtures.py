"""Files that QuPath wrote read as QuPath reads them, and rewrite unchanged."""

import io
import json
import math
from collections import Counter

import numpy as np
import pytest
import shapely

import qpcells
from qpcells.core.cells import Cells
from qpcells.core.classes import DEFAULT_CLASSES
from qpcells.core.ids import id_strings
from qpcells.projects.javastream.writer import write_stream
from qpcells.projects.project import Project
from qpcells.projects.qpdata import document
from qpcells.projects.qpdata.objects import PathObject, members
from qpcells.projects.qpdata.rois import roi_plane, roi_shape, roi_type, roi_vertices
from tests.support import FIXTURES, SHARED

PROJECTS = sorted(
    [*FIXTURES.glob("*/*/project.qpproj"), *SHARED.glob("qupath/public/*/project.qpproj")]
)
projects = pytest.mark.parametrize("path", PROJECTS, ids=lambda p: "/".join(p.parts[-3:-1]))


def expected_of(path):
    return json.loads(path.with_name("expected.json").read_bytes())


def saved_images(path):
    project = Project(path)
    for image, expected in zip(project.images, expected_of(path)["images"], strict=True):
        if expected["hasImageData"]:
            with project.read(image) as data:
                yield data, expected["data"]


def numbers(values):
    return pytest.approx(
        {name: float(value) for name, value in values.items()}, nan_ok=True, rel=0, abs=0
    )


def descendants(expected):
    for child in expected["children"]:
        yield child
        yield from descendants(child)


def check_roi(roi, expected):
    assert (roi is None) == (expected is None)
    if roi is None:
        return
    shape, reference = roi_shape(roi), shapely.from_wkt(expected["wkt"])
    assert roi_type(roi) == expected["type"]
    assert (roi.get("c"), *roi_plane(roi)) == tuple(expected["plane"][axis] for axis in "czt")
    assert shape.is_valid
    assert shape.hausdorff_distance(reference) < (0.02 if expected["type"] != "EllipseROI" else 1.1)
    assert shape.area == pytest.approx(expected["area"], rel=1e-3)
    if "points" in expected and expected["type"] != "LineROI":
        assert roi_vertices(roi).tolist() == expected["points"]


def check_object(view, expected, colours):
    assert view.kind == expected["type"].replace("tmaCore", "tma_core")
    assert (view.id and str(view.id), view.name) == (expected["id"], expected["name"] or "")
    assert (view.colour and list(view.colour)) == expected["color"]
    assert view.measurements == numbers(expected["measurements"])
    assert view.metadata == expected["metadata"]
    if view.kind != "root":
        assert (view.class_name or None, view.locked) == (expected["class"], expected["locked"])
        assert view.missing == expected.get("missing", False)
        assert view.probability == pytest.approx(float(expected["classProbability"]), nan_ok=True)
        colour = colours.get(view.class_name) or view.class_colour
        assert (colour and list(colour)) == expected["classColor"]
        check_roi(view.roi, expected["roi"])
        check_roi(view.nucleus, expected.get("nucleus"))
    for child, expected_child in zip(view.children, expected["children"], strict=True):
        check_object(PathObject(child), expected_child, colours)


def test_the_fixtures_are_found():
    assert len(PROJECTS) >= 46


@projects
def test_project_file(path):
    project, expected = Project(path), expected_of(path)
    assert [{"name": n, "color": list(c)} for n, c in project.classes().items()] == [
        c for c in expected["classes"] if c["name"]
    ]
    for image, wanted in zip(project.images, expected["images"], strict=True):
        assert (str(image.id), image.name, image.metadata) == (
            wanted["id"],
            wanted["name"],
            wanted["metadata"],
        )
        assert [image.builders()[-1]["uri"]] == wanted["uris"]
        assert (project.saved_path(image) is not None) == wanted["hasImageData"]
        if (seen := image.description) is None:
            assert wanted["width"] is None
            continue
        found = (seen.width, seen.height, seen.size_z, seen.size_t, len(seen.channels), seen.is_rgb)
        assert found == tuple(
            wanted[key] for key in ("width", "height", "sizeZ", "sizeT", "sizeC", "isRGB")
        )
        assert tuple(seen.pixel_size or (None, None)) == (
            wanted["pixelWidthMicrons"],
            wanted["pixelHeightMicrons"],
        )


@projects
def test_objects_and_state(path, monkeypatch):
    monkeypatch.setattr(document, "PACK_FROM_BYTES", math.inf)
    colours = {**DEFAULT_CLASSES, **Project(path).classes()}
    for data, expected in saved_images(path):
        assert data.type_constant == expected["imageType"]
        assert len(data.workflow) == len(expected["workflow"])
        assert sorted(data.property_names) == sorted(expected["properties"])
        assert (data.stains is None) == (expected["stains"] is None)
        if data.stains:
            vectors = [stain["rgb"] for stain in expected["stains"]["stains"]]
            assert data.stains.matrix() == pytest.approx(np.array(vectors), abs=1e-6)
            assert list(data.stains.background) == expected["stains"]["background"]
        if grid := data.hierarchy.get("tmaGrid"):
            assert [PathObject(core).name for core in members(grid.get("cores"))] == expected[
                "tmaGrid"
            ]["cores"]
        check_object(data.root, expected["root"], colours)


@projects
@pytest.mark.parametrize("packed", [False, True])
def test_columns_and_rewriting(path, packed, monkeypatch):
    monkeypatch.setattr(document, "PACK_FROM_BYTES", 0 if packed else math.inf)
    for data, expected in saved_images(path):
        written = io.BytesIO()
        write_stream(written, data.items)
        assert written.getvalue() == data.path.read_bytes()
        counts = {
            f"{kind.replace('tma_core', 'tmaCore')}/{name}": n
            for (kind, name), n in data.counts().items()
        }
        assert counts == expected["counts"]["byTypeAndClass"]

        wanted = [
            o for o in descendants(expected["root"]) if o["type"] in ("detection", "cell", "tile")
        ]
        if not wanted:
            continue
        cells = Cells.join(list(data.batches()))
        assert id_strings(cells.index.ids) == [o["id"] for o in wanted]
        assert [cells.index.class_names[row] or None for row in cells.index.class_index] == [
            o["class"] for o in wanted
        ]
        assert cells.index.xy_px == pytest.approx(
            np.array([o["roi"]["centroid"] for o in wanted]), abs=0.02
        )
        assert [shape is not None for shape in cells.nuclei.shapes()] == [
            bool(o.get("nucleus")) for o in wanted
        ]
        for row, detection in enumerate(wanted):
            assert {
                name: cells.measurements[name][row] for name in detection["measurements"]
            } == numbers(detection["measurements"])


@projects
def test_info_counts_as_qupath_does(path):
    for image, expected in zip(qpcells.info(path).images, expected_of(path)["images"], strict=True):
        by_type = Counter(expected["data"]["counts"]["byType"] if expected["hasImageData"] else {})
        assert image.objects == {
            kind: by_type[kind.replace("tma_core", "tmaCore")] for kind in image.objects
        }
