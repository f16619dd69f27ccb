import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
from pyarrow import parquet

import qpcells
from qpcells.core.outlines import Outlines
from tests.support import Study, discs, write_scn


def strict_json(path):
    return json.loads(path.read_bytes().decode("utf-8"), parse_constant=pytest.fail)


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_table_has_a_row_a_cell_and_units_in_its_names(tmp_path):
    study = Study.of_fixture("0.7.0/cells", tmp_path)
    expected = json.loads((study.folder / "expected.json").read_bytes())["images"][0]["data"]
    first = expected["root"]["children"][0]["children"][0]
    assert qpcells.cells(study.path, tmp_path / "a.csv").cells == 31
    qpcells.cells(study.path, tmp_path / "a.parquet")
    rows, columns = (
        rows_of(tmp_path / "a.csv"),
        parquet.read_table(tmp_path / "a.parquet").to_pydict(),
    )
    assert (tmp_path / "a.csv").read_bytes().startswith(b"image,id,class,x_px,y_px,")
    assert list(rows[0]) == list(columns)
    assert [row["id"] for row in rows] == columns["id"]
    x, y = first["roi"]["centroid"]
    assert [rows[0][key] for key in ("image", "id", "class", "region")] == [
        "ki67.svs",
        first["id"],
        first["class"],
        "Tumor",
    ]
    assert [float(rows[0][key]) for key in ("x_px", "y_px", "x_um")] == pytest.approx(
        [x, y, x / 4], abs=0.006
    )
    assert {name: columns[name][0] for name in first["measurements"]} == first["measurements"]
    assert len(rows) == 31


def test_users_text_stays_text(study, tmp_path):
    study.add(discs([(5, 5)], ('=cmd|"x",<b>',)))
    study.rewrite(
        lambda d: d["images"][0].update(imageName="../@a/b", metadata={"class": "+1", "=x": "y"})
    )
    qpcells.cells(study.path, tmp_path / "a.csv")
    (row,) = rows_of(tmp_path / "a.csv")
    assert (row["class"], row["class (image)"], row["'=x"]) == ('\'=cmd|"x",<b>', "'+1", "y")
    (file,) = qpcells.cells(study.path, tmp_path / "out", format="asap", slides=tmp_path).files
    assert (file.parent, file.name) == (tmp_path / "out", "_._@a_b.xml")
    qpcells.import_objects(study.path, file, image="../@a/b", backend="builtin")
    assert study.annotations()[0].class_name == '=cmd|"x",<b>'


def test_geojson_is_strict_and_states_its_coordinates(tmp_path):
    study = Study.of_fixture("0.7.0/cells", tmp_path)
    (file,) = qpcells.cells(study.path, tmp_path / "out").files
    ours = strict_json(file)
    theirs = json.loads(
        (study.folder.parents[0] / "fixture").joinpath("expected.json").read_bytes()
    )
    assert file.name == "ki67.svs.geojson"
    assert ours["qpcells"]["pixel_size_um"] == [0.25, 0.25]
    assert ours["qpcells"]["to_slide_file_px"] == [[1, 0, 0], [0, 1, 0]]
    cell, expected = (
        ours["features"][0],
        theirs["images"][0]["data"]["root"]["children"][0]["children"][0],
    )
    assert cell["properties"]["classification"] == {
        "names": ["Tumor", "Positive"],
        "color": [200, 50, 50],
    }
    assert shapely.geometry.shape(cell["nucleusGeometry"]).equals(
        shapely.from_wkt(expected["nucleus"]["wkt"])
    )
    values = [v for f in ours["features"] for v in f["properties"]["measurements"].values()]
    assert np.isfinite(values).all()


AWKWARD = [
    shapely.box(10, 10, 11, 11),
    shapely.MultiPolygon([shapely.box(20, 20, 21, 21), shapely.box(21, 21, 22, 22)]),
    shapely.box(30, 30, 39, 39).difference(shapely.box(33, 33, 35, 35)),
    shapely.Polygon([(50, 50), (60, 60), (60, 50), (50, 61)]),
    shapely.Polygon([(70, 70), (80, 70), (80, 80), (75, 70.004), (70, 80)]),  # valid until rounded
]


def add_awkward_cells(study):
    cells, outlines = discs(np.zeros((len(AWKWARD), 2))), Outlines.of_shapes(AWKWARD)
    study.add(
        replace(cells, outlines=outlines, index=replace(cells.index, xy_px=outlines.centroids()))
    )


def test_every_exported_outline_is_valid_after_rounding(study, tmp_path):
    add_awkward_cells(study)
    (file,) = qpcells.cells(study.path, tmp_path / "out").files
    shapes = [
        shapely.geometry.shape(feature["geometry"]) for feature in strict_json(file)["features"]
    ]
    xy = shapely.get_coordinates(shapes)
    assert len(shapes) == len(AWKWARD)
    assert shapely.is_valid(shapes).all()
    assert np.array_equal(xy, xy.round(2))


def test_asap_counts_from_the_files_corner_and_comes_back(section, tmp_path):
    write_scn(tmp_path / "a.scn", section[0], (1000, 700))
    study = Study(qpcells.new(tmp_path / "study", tmp_path / "a.scn").path)
    study.add(discs([(100, 50)]))
    qpcells.cells(study.path, tmp_path / "a.xml", format="asap-dots")
    assert 'X="1100.0" Y="750.0"' in (tmp_path / "a.xml").read_text()
    qpcells.import_objects(study.path, tmp_path / "a.xml", backend="builtin")
    assert study.annotations()[0].shape == shapely.Point(100, 50)
    qpcells.cells(study.path, tmp_path / "a.geojson")
    assert strict_json(tmp_path / "a.geojson")["qpcells"]["to_slide_file_px"] == [
        [1, 0, 1000],
        [0, 1, 700],
    ]


def test_point_csvs(study, tmp_path):
    (file,) = qpcells.cells(study.path, tmp_path / "out", format="points").files
    assert file.read_bytes() == b""
    study.add(discs([(100, 50.25)]))
    qpcells.cells(study.path, tmp_path / "out", format="points")
    assert file.read_text() == "100.0,50.25\n"
    qpcells.cells(
        study.path, tmp_path / "out", format="points", columns="y, x, class, score", header=True
    )
    assert file.read_text() == "y,x,class,score\n50.25,100.0,Tumor,\n"
