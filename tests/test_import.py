import gzip
import json
import uuid
import zipfile

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import qpcells
from qpcells import QpcellsError
from qpcells.core.cells import KINDS
from qpcells.core.ids import id_strings
from qpcells.projects.exchange import reading
from qpcells.projects.exchange.labels import trace
from tests.support import FIXTURES, SHARED, Study, checksums, needs_shared

GEOJSON = sorted([*FIXTURES.glob("*/geojson/*.geojson"), *SHARED.glob("qupath/public/*/*.geojson")])
GEOJSON = [path for path in GEOJSON if path.with_suffix(".expected.json").exists()]
SQUARE = {"type": "Polygon", "coordinates": [[[10, 10], [50, 10], [50, 50], [10, 50], [10, 10]]]}

ASAP = """<?xml version="1.0"?><ASAP_Annotations><Annotations>
<Annotation Name="Annotation 0" Type="Dot" PartOfGroup="CD3"><Coordinates><Coordinate Order="0" X="15,5" Y="90,25"/></Coordinates></Annotation>
<Annotation Name="Annotation 1" Type="PointSet" PartOfGroup="CD3"><Coordinates><Coordinate Order="0" X="1" Y="2"/></Coordinates></Annotation>
<Annotation Name="Zone" Type="Rectangle" PartOfGroup="None"><Coordinates><Coordinate Order="2" X="9" Y="9"/>
<Coordinate Order="0" X="0" Y="0"/><Coordinate Order="1" X="9" Y="0"/><Coordinate Order="3" X="0" Y="9"/></Coordinates></Annotation>
</Annotations><AnnotationGroups><Group Name="CD3" PartOfGroup="None" Color="#00FF10"/></AnnotationGroups></ASAP_Annotations>"""


def aperio_region(kind, points, negative=0):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    return (
        f'<Region Type="{kind}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'
    )


def imported(study, path, content=None, **options):
    if content is not None:
        path.write_text(
            content if isinstance(content, str) else json.dumps(content), encoding="utf-8"
        )
    return qpcells.import_objects(study.path, path, backend="builtin", **options).images


@pytest.mark.parametrize("path", GEOJSON, ids=lambda p: f"{p.parts[-3]}/{p.stem}")
def test_geojson_of_every_version_imports_as_in_qupath(path, study):
    study.rewrite(lambda document: document["images"][0]["serverBuilder"].pop("metadata"))
    expected = json.loads(path.with_suffix(".expected.json").read_bytes())
    imported(study, path, image="colon")
    if "objects" not in expected or expected["objects"] is None:
        assert len(study.index()) + len(study.annotations()) == sum(
            expected["counts"]["byType"].values()
        )
        return
    objects = [o for o in expected["objects"] if not o.get("missing") and o["type"] != "root"]
    drawn = [o for o in objects if o["type"] not in KINDS]
    for annotation, wanted in zip(study.annotations(), drawn, strict=True):
        assert (annotation.class_name, annotation.name, annotation.locked) == (
            wanted["class"] or "",
            wanted["name"] or "",
            wanted["locked"],
        )
        assert annotation.plane == (wanted["roi"]["plane"]["z"], wanted["roi"]["plane"]["t"])
        assert annotation.shape.hausdorff_distance(shapely.from_wkt(wanted["roi"]["wkt"])) < 1.1
        assert annotation.measurements == {
            name: float(value) for name, value in wanted["measurements"].items()
        }
    detections = [o for o in objects if o["type"] in KINDS]
    assert len(study.index()) == len(detections)
    cells = study.cells() if detections else None
    for wanted in detections:
        matches = np.abs(cells.index.xy_px - wanted["roi"]["centroid"]).max(axis=1) < 0.05
        (row,) = np.flatnonzero(matches & (cells.index.kinds == KINDS.index(wanted["type"])))
        assert cells.index.class_names[cells.index.class_index[row]] == (wanted["class"] or "")
        assert wanted["id"] in (None, id_strings(cells.index.ids)[row]) or "0.3" in path.parts[-3]
        assert (cells.nuclei.corners[row] > 0) == bool(wanted.get("nucleus"))
        values = {name: cells.measurements[name][row] for name in wanted["measurements"]}
        assert values == pytest.approx(
            {n: float(v) for n, v in wanted["measurements"].items()}, nan_ok=True
        )


def test_the_dialect_of_qupath_0_2_and_nested_objects(study, tmp_path):
    child = {
        "type": "Feature",
        "id": "PathDetectionObject",
        "geometry": SQUARE,
        "properties": {"classification": "A:B"},
    }
    properties = {
        "classification": {"name": "Tumor: CD8+", "colorRGB": -16776961},
        "childObjects": [child],
    }
    big = {"type": "Polygon", "coordinates": [[[0, 0], [200, 0], [200, 200], [0, 200]]]}
    imported(
        study,
        tmp_path / "colon.json",
        [
            {
                "type": "Feature",
                "id": "PathAnnotationObject",
                "geometry": big,
                "properties": properties,
            }
        ],
    )
    assert study.project.classes()["Tumor: CD8+"] == (0, 0, 255)
    with study.read() as data:
        assert (data.index.class_counts(), data.parents().tolist()) == ({"A: B": 1}, [0])


def test_archives_second_imports_and_undo(study, tmp_path):
    content, before = json.dumps({"type": "Feature", "geometry": SQUARE}), checksums(study.folder)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("export/COLON.tif.geojson", content)
        archive.writestr("__MACOSX/._COLON.tif.geojson", b"\0\5")
    (tmp_path / "colon_cells.geojson.gz").write_bytes(gzip.compress(content.encode()))
    assert imported(study, tmp_path / "all.zip", dry_run=True)[0].annotations == 1
    assert checksums(study.folder) == before
    results = imported(study, [tmp_path / "all.zip", tmp_path / "colon_cells.geojson.gz"])
    assert [(r.annotations, r.already_there) for r in results] == [(1, 0), (0, 1)]
    study.undo()
    assert checksums(study.folder) == before


def test_two_files_for_one_image_are_one_change(study, tmp_path):
    before = checksums(study.folder)
    (tmp_path / "colon.xml").write_text(ASAP)
    (tmp_path / "colon.csv").write_text("x,y,class\n1,2,New\n")
    imported(study, [tmp_path / "colon.xml", tmp_path / "colon.csv"])
    assert len(study.annotations()) == 3
    study.undo()
    assert checksums(study.folder) == before


def test_asap(study, tmp_path):
    imported(study, tmp_path / "colon.xml", ASAP)
    zone, dots = study.annotations()
    assert (zone.name, zone.class_name, zone.shape.area) == ("Zone", "", 81)
    assert (dots.class_name, dots.shape) == ("CD3", shapely.MultiPoint([(15.5, 90.25), (1, 2)]))
    assert study.project.classes()["CD3"] == (0, 255, 16)


def test_aperio(study, tmp_path, caplog):
    regions = [
        aperio_region(1, [(0, 0), (100, 0), (100, 100), (0, 100)]),
        aperio_region(0, [(10, 10), (30, 10), (30, 30), (10, 30)], negative=1),
        aperio_region(2, [(200, 200), (240, 220)]),
        aperio_region(4, [(0, 0), (9, 9)]),
    ]
    layer = f'<Annotation Id="1" Name="" LineColor="65281"><Attributes><Attribute Name="Description" Value="Necrotic"/></Attributes><Regions>{"".join(regions)}</Regions></Annotation>'
    imported(study, tmp_path / "colon.xml", f"<Annotations>{layer}</Annotations>")
    assert [a.shape.area for a in study.annotations()] == pytest.approx(
        [9600, np.pi * 200], rel=1e-3
    )
    assert study.project.classes()["Necrotic"] == (1, 255, 0)
    assert "1 arrow(s) and ruler(s)" in caplog.text


def test_hovernet_is_scaled_by_its_magnification(study, tmp_path):
    nuclei = {
        "1": {"contour": [[10, 10], [14, 10], [14, 14], [10, 14]], "type": 2, "type_prob": 0.75},
        "2": {"contour": [[30, 30]], "type": None},
    }
    (tmp_path / "types.json").write_text('{"2": ["inflam", [0, 255, 0]]}')
    with pytest.raises(QpcellsError, match=r"at 10x.*--scale"):
        imported(study, tmp_path / "colon.json", {"mag": 10, "nuc": nuclei})
    study.rewrite(lambda d: d["images"][0]["serverBuilder"]["metadata"].update(magnification=20))
    imported(study, tmp_path / "colon.json", type_info=tmp_path / "types.json")
    cells = study.cells()
    assert cells.index.xy_px.tolist() == [[25, 25], [61, 61]]
    assert (cells.index.class_counts(), cells.measurements["Confidence"][0]) == (
        {"": 1, "inflam": 1},
        0.75,
    )


@pytest.mark.parametrize("name", ["colon_labels.png", "colon.inst.tif", "colon.npy"])
def test_label_images(study, tmp_path, name):
    labels = np.zeros((280, 360), np.uint16)
    labels[10:20, 30:40], labels[12:14, 32:34], labels[50, 50] = 7, 0, 60_000
    {
        ".png": lambda p: Image.fromarray(labels).save(p),
        ".tif": lambda p: tifffile.imwrite(p, labels),
        ".npy": lambda p: np.save(p, labels),
    }[name[-4:]](tmp_path / name)
    imported(study, tmp_path / name)
    ring, dot = study.cells().outlines.shapes()
    assert (ring.area, ring.bounds, dot.bounds) == (4 * 96, (60, 20, 80, 40), (100, 100, 102, 102))


@given(arrays(bool, (6, 7)).filter(np.any))
def test_a_traced_mask_is_valid_and_holds_exactly_its_pixels(mask):
    shape, (y, x) = trace(mask, 100, 200), np.indices(mask.shape)
    assert shape.is_valid
    assert shape.area == mask.sum()
    assert np.array_equal(shapely.contains_xy(shape, x + 100.5, y + 200.5), mask)


@pytest.mark.parametrize(
    "content",
    [
        "x,y,class\n10.5,20,CD8\n300,400.25,cd8\n",
        "\ufeffCounts of 3 May\r\n\r\nClass;Y;X;\r\nCD8;20;10,5;\r\n;;;\r\nCD8 ;400,25;300;\r\n",
        "sep=;\nX (px);Y (px);Label\n10,5;20;CD8\n300;400,25;CD8",
        'x,y,class\n"10,5",20,CD8\n300,"400,25",CD8\n',
        "Image\tClassification\tCentroid X µm\tCentroid Y "
        "µm\ncolon.tif\tCD8\t5.25\t10\ncolon\tCD8\t150\t200.125\n",
        "10.5,20,CD8\n300,400.25,CD8\n",
        "10,5;20;CD8\n300;400,25;CD8\n",
    ],
)
def test_point_tables_as_people_save_them(study, tmp_path, content):
    imported(study, tmp_path / "colon.csv", content)
    points = [
        (a.class_name, x, y)
        for a in study.annotations()
        for x, y in shapely.get_coordinates(a.shape).tolist()
    ]
    assert points == [("CD8", 10.5, 20), ("CD8", 300, 400.25)]


def test_points_can_become_detections(study, tmp_path):
    imported(study, tmp_path / "colon.csv", "x,y\n10,20\n30,40\n", as_kind="detections")
    assert (study.index().xy_px.tolist(), study.annotations()) == ([[10, 20], [30, 40]], [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "colon.csv",
            "x;y\n1,234;2\n",
            "line 2: '1,234' could be a fraction or be in the thousands",
        ),
        ("colon.csv", "x,y\n1,2\nthree,4\n", "line 3: 'three' is not a number"),
        ("colon.csv", "x,y\n10,5,20,25\n", "more values than the header"),
        ("colon.csv", "row,col\n1,2\n", "not clear which columns"),
        ("colon.csv", "x,y\n90000,90000\n", "outside the image"),
        ("colon_2.csv", "x,y\n1,2\n", "No image of the project is named like"),
        ("colon.geojson", '{"type": "Feature", "geometry"', "not valid JSON"),
        (
            "colon.geojson",
            '[{"geometry": {"type": "Polygon", "coordinates": [[1]]}}]',
            "Cannot import",
        ),
        (
            "colon.geojson",
            '[{"geometry": {"type": "Point", "coordinates": [NaN, 1e99]}}]',
            "no image can have",
        ),
        (
            "colon.geojson",
            '[{"geometry": {"type": "Point", "coordinates": [5, 5], "plane": {"z": 1e12}}, '
            '"properties": {"objectType": "detection"}}]',
            "planes that the image lacks",
        ),
        pytest.param("colon.geojson", "[" * 100_000, "nested too deeply", id="deep"),
        (
            "colon.xml",
            '<!DOCTYPE a [<!ENTITY e SYSTEM "colon.tif">]><Annotations>&e;</Annotations>',
            "entities",
        ),
        (
            "colon.xml",
            '<!DOCTYPE a [<!ENTITY e "aa"><!ENTITY f "&e;&e;">]><Annotations>&f;</Annotations>',
            "entities",
        ),
        ("colon.xml", "<html/>", "neither ASAP's nor Aperio's"),
        ("colon.zip", "PK", "damaged"),
        ("colon.png", "not a picture", "damaged"),
        ("colon.docx", "", "no format that qpcells imports"),
    ],
)
def test_bad_files_are_named_and_change_nothing(study, tmp_path, name, content, message):
    before = checksums(study.folder)
    with pytest.raises(QpcellsError, match=message) as error:
        imported(study, tmp_path / name, content)
    assert name in str(error.value)
    assert checksums(study.folder) == before


def test_batches_change_nothing_and_a_late_fault_writes_nothing(study, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH", 7)
    corners = np.array([[0, 0], [4, 0], [4, 4], [0, 4], [0, 0]])
    features = [
        {
            "geometry": {"type": "Polygon", "coordinates": [(corners + 5 * (n % 30)).tolist()]},
            "id": str(uuid.UUID(int=n % 30 + 1)),
            "properties": {"objectType": "detection", "measurements": {f"m{n % 2}": n}},
        }
        for n in range(40)
    ]
    before = checksums(study.folder)
    with pytest.raises(QpcellsError, match="not valid JSON"):
        imported(study, tmp_path / "colon.geojson", json.dumps({"features": features})[:-1])
    assert checksums(study.folder) == before
    imported(study, tmp_path / "colon.geojson", json.dumps({"features": features}))
    cells = study.cells()
    values = np.fmax(cells.measurement("m0"), cells.measurement("m1"))
    assert sorted(zip(cells.index.xy_px[:, 0], values, strict=True)) == [
        (5 * n + 2, n) for n in range(30)
    ]


def test_hovernets_magnification_may_follow_its_nuclei(study, tmp_path):
    nuclei = {"1": {"contour": [[0, 0], [8, 0], [8, 8]]}}
    for document in ({"mag": 40, "nuc": nuclei}, {"nuc": nuclei, "mag": 40}):
        with pytest.raises(QpcellsError, match="is at 40x"):
            imported(study, tmp_path / "colon.json", json.dumps(document))


def test_an_archive_that_unpacks_past_the_limit_is_refused(study, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_IMPORT_BYTES", 10_000)
    (tmp_path / "colon.json.gz").write_bytes(gzip.compress(b" " * 1_000_000))
    with pytest.raises(QpcellsError, match="unpacks to over"):
        imported(study, tmp_path / "colon.json.gz")


JSON = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.sampled_from(["Polygon", "Point", "cell", "x", SQUARE]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "type",
                    "features",
                    "geometry",
                    "coordinates",
                    "properties",
                    "classification",
                    "names",
                    "color",
                    "measurements",
                    "nuc",
                    "contour",
                    "mag",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
)


@given(JSON)
def test_any_json_is_read_or_refused_cleanly(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(document))
    try:
        result = [
            feature
            for _, found in reading.read_file(path, {})
            for batch in reading.batches_of(found, path)
            for feature in batch
        ]
    except QpcellsError as error:
        result = str(error)
    assert (
        "any.json" in result
        if isinstance(result, str)
        else all(isinstance(f.shape, shapely.Geometry) for f in result)
    )


@needs_shared
def test_real_asap_files(study):
    study = Study(study.path)
    study.rewrite(lambda document: document["images"][0]["serverBuilder"].pop("metadata"))
    files = sorted((SHARED / "data/ihc/asap_xml").rglob("*.xml"))
    assert files
    assert all(result.annotations for result in imported(study, files, image="colon"))
