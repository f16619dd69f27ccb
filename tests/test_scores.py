import csv
import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist

import qpcells
from qpcells import QpcellsError
from qpcells.analysis.densest import fullest
from qpcells.analysis.quality import class_flags, picture_flags
from qpcells.analysis.zones import centre_and_margin
from qpcells.core.objects import Annotation
from qpcells.core.regions import HOTSPOT, RANDOM_FIELD
from qpcells.evaluation.correcting import corrected_density
from qpcells.projects.arrays import load_arrays, save_arrays
from qpcells.projects.record import record_paths
from tests.support import Study, checksums, discs, needs_qupath
from tests.test_cli import run

LYMPHOCYTE, PLASMA = "Immune cells: Lymphocyte", "Immune cells: Plasma cell"


def grid(left, top, columns, rows, step=20):
    return np.mgrid[:columns, :rows].reshape(2, -1).T * step + (left, top)


def scores(study, name):
    (annotation,) = (a for a in study.annotations() if name in (a.name, a.class_name))
    return {key.removeprefix("qpcells: "): v for key, v in annotation.measurements.items()}


def measure(study, **options):
    return qpcells.measure(study.path, **{"backend": "builtin", **options})


@pytest.fixture
def planted(tmp_path):
    """Pixels of 0.5 x 1 µm. A region of 0.5 mm² less a hole and Ignore*, with another inside."""
    Image.new("RGB", (1200, 1100), (230, 170, 210)).save(tmp_path / "a.png")
    study = Study(
        qpcells.new(tmp_path / "study", tmp_path / "a.png", type="he", pixel_size_um=0.5).path
    )
    study.rewrite(
        lambda d: d["images"][0]["serverBuilder"]["metadata"]["pixelCalibration"][
            "pixelHeight"
        ].update(value=1.0)
    )
    with study.person() as edit:
        shape = shapely.box(0, 0, 1000, 1000).difference(shapely.box(700, 700, 900, 900))
        edit.add_annotation(Annotation(shape, name="Outer", measurements={"Mine": 0.1}))
    study.draw((100, 100, 500, 300), "Tumor")
    study.draw((100, 500, 500, 600), "Epithelium")
    study.draw((900, 0, 1200, 200), "Ignore*")
    for xy, name in (
        (grid(110, 110, 10, 6), "Epithelial"),
        (grid(110, 240, 10, 2), LYMPHOCYTE),
        (grid(110, 510, 10, 4), "Epithelial"),
        (grid(400, 510, 5, 1), LYMPHOCYTE),
        (grid(600, 400, 5, 1), PLASMA),
        (grid(600, 100, 5, 4), "Connective"),
        (grid(950, 50, 1, 3), LYMPHOCYTE),
        (grid(750, 750, 2, 2), LYMPHOCYTE),
    ):
        study.add(discs(xy, [name]))
    return study


def test_scores_agree_with_hand_calculation(planted, backend):
    before = planted.annotations()
    measure(planted, backend=backend, field_mm2=0.01)
    outer, area = scores(planted, "Outer"), 0.5 - 0.02 - 0.01
    expected = {
        "Mine": 0.1,
        "Area analysed mm^2": area,
        "Share analysed %": 100 * area / 0.48,
        "Num Cells": 153,
        "Num outside the area analysed": 3,
        "Num Epithelial": 100,
        f"Num {LYMPHOCYTE}": 28,
        "Num Immune cells (base)": 33,
        "Cells per mm^2": 150 / area,
        f"{LYMPHOCYTE} per mm^2": 25 / area,
        "Num tumor cells": 60,
        "TILs % of all cells (etTILs)": 100 * 30 / 150,
        "TILs % of TILs and tumor cells (eTILs)": 100 * 30 / 90,
        "Num TILs and tumor cells": 90,
        "TILs % of non-tumor cells (esTILs)": 100 * 30 / 90,
        "Intraepithelial lymphocytes per 100 epithelial cells": 12.5,
        "Num epithelial cells in epithelium": 40,
        f"{LYMPHOCYTE} in the fullest field": 20,
        "Field area mm^2": 0.01,
        f"Median distance from {PLASMA} to {LYMPHOCYTE} µm": math.hypot((640 - 480) / 2, 110),
    }
    assert {name: outer[name] for name in expected} == pytest.approx(expected)
    assert outer["Mine"] == 0.1
    tumour = scores(planted, "Tumor")
    assert (tumour["Cells per mm^2"], tumour["TILs % of all cells (etTILs)"]) == pytest.approx(
        (80 / 0.04, 25)
    )
    assert scores(planted, "Ignore*") == {}
    now = {a.id: a for a in planted.annotations()}
    assert all(replace(now[a.id], measurements={}) == replace(a, measurements={}) for a in before)


@needs_qupath
def test_counts_agree_with_qupaths_own(planted):
    measure(planted)
    printed = planted.in_qupath(
        """def table = getCurrentHierarchy()
        getAnnotationObjects().findAll { it.measurements.containsKey('qpcells: Num Cells') }.each { a ->
            def inside = table.metaClass.respondsTo(table, 'getAllDetectionsForROI') ? table.getAllDetectionsForROI(a.ROI)
                : table.getObjectsForROI(qupath.lib.objects.PathDetectionObject, a.ROI)
            def lymphocytes = inside.count { it.pathClass.name == 'Lymphocyte' }
            println "RESULT ${inside.size() - a.measurements['qpcells: Num Cells']} ${lymphocytes - a.measurements['qpcells: Num Immune cells: Lymphocyte']}"
        }"""
    )
    rows = [line.split()[-2:] for line in printed.splitlines() if "RESULT" in line]
    assert np.array(rows, float).tolist() == [[0, 0]] * len(rows)
    assert len(rows) >= 3


def test_infer_writes_scores_over_only_the_ground_that_it_analysed(study, backend):
    study.draw((100, 100, 400, 400), name="First")
    found = study.infer(backend=backend).images[0].counts
    first = scores(study, "First")
    assert (first["Num Cells"], first["Area analysed mm^2"]) == pytest.approx(
        (sum(found.values()), 0.0225)
    )
    assert first["Num Immune cells: Eosinophil"] == found.get("Immune cells: Eosinophil", 0)

    study.draw((100, 100, 700, 400), name="Drawn later")
    study.draw((0, 450, 100, 550), name="Elsewhere")
    study.delete([0, 1])
    measure(study, backend=backend)
    later = scores(study, "Drawn later")
    assert (later["Num Cells"], later["Share analysed %"]) == (first["Num Cells"] - 2, 50)
    assert later["Cells per mm^2"] == scores(study, "First")["Cells per mm^2"]
    assert scores(study, "Elsewhere") == {}

    study.draw((0, 0, 90, 90), name="Unrelated")
    study.undo(backend)
    assert (scores(study, "First"), scores(study, "Drawn later")) == (first, {})
    study.delete(slice(None))
    measure(study, backend=backend)
    assert scores(study, "First") == {}


def test_a_record_from_before_scores_still_gives_them(study):
    study.draw((100, 100, 400, 400), name="First")
    study.infer()
    expected, (path,) = scores(study, "First"), record_paths(study.project, study.project.images[0])
    names = ("cells", "groups", "withheld", "classified")
    save_arrays(path, dict(zip(names, load_arrays(path, *names), strict=True)))
    measure(study)
    assert scores(study, "First")["Cells per mm^2"] == expected["Cells per mm^2"]
    assert study.infer().images[0].replaced == expected["Num Cells"]


def hotspots(study):
    return sorted((a for a in study.annotations() if a.class_name == HOTSPOT), key=lambda a: a.name)


def test_hotspots_are_annotations_that_are_renewed_unless_a_person_changed_them(planted, backend):
    planted.add(discs(grid(300, 800, 6, 5, 10), [LYMPHOCYTE]))
    measure(planted, field_mm2=0.01, backend=backend)
    first, second = hotspots(planted)
    assert [a.measurements[f"qpcells: Num {LYMPHOCYTE}"] for a in (first, second)] == [30, 20]
    assert first.measurements["qpcells: Area analysed mm^2"] == pytest.approx(0.01, rel=0.01)
    measure(planted, backend=backend)
    assert [a.id for a in hotspots(planted)] == [first.id, second.id]
    assert planted.infer(dry_run=True).plans[0].regions == 3

    with planted.person() as edit:
        edit.removed_annotations.add([a.id for a in edit.data.annotations].index(second.id))
        edit.add_annotation(replace(second, name="Mine now", parent=-1))
    measure(planted, hotspots=0, backend=backend)
    assert [a.name for a in hotspots(planted)] == ["Mine now"]
    planted.draw((0, 0, 90, 90), "Ignore*")
    planted.undo(backend)
    assert [a.name for a in hotspots(planted)] == ["Hotspot 1", "Mine now"]
    with pytest.raises(QpcellsError, match="--field-area goes from"):
        measure(planted, field_mm2=0)


@given(st.integers(0, 10_000))
def test_the_fullest_field_is_a_real_one_and_nearly_the_best(seed):
    rng = np.random.default_rng(seed)
    xy = np.vstack([rng.uniform(0, 900, (150, 2)), rng.normal(rng.uniform(0, 900, 2), 70, (50, 2))])
    # The best circle can be moved until two points lie on it.
    first, second = (xy[rows] for rows in np.nonzero(np.triu(cdist(xy, xy) < 200, 1)))
    middle, half = (first + second) / 2, (second - first) / 2
    across = half[:, ::-1] * (1, -1) * np.sqrt(100**2 / np.square(half).sum(1) - 1)[:, None]
    best = (cdist(np.vstack([middle + across, middle - across]), xy) <= 100 + 1e-6).sum(1).max()
    assert 0.93 * best <= fullest(xy, 100) <= best


def test_a_cut_edge_is_no_margin():
    tissue, tumour = shapely.box(0, 0, 6000, 2000), shapely.box(20, -100, 3000, 1980)
    centre, margin = centre_and_margin(tumour, tissue, 500)
    assert margin.intersection(tissue).area == pytest.approx(1000 * 2000, rel=0.01)
    assert centre.intersection(tissue).area == pytest.approx(2480 * 1980, rel=0.01)
    assert centre_and_margin(tissue.buffer(-10), tissue, 500)[1].is_empty


def test_a_tumours_margin_comes_from_the_slides_tissue(study):
    study.draw((0, 0, 360, 560), "Tumor")
    measure_first = study.infer().images[0].counts
    measure(study, margin_um=30)
    margin, centre = scores(study, "Invasive margin"), scores(study, "Tumor centre")
    (shape,) = (a.shape for a in study.annotations() if a.name == "Invasive margin")
    assert (shape.bounds[0], shape.bounds[2]) == pytest.approx((300, 420), abs=2)
    assert margin["Share analysed %"] == pytest.approx(50, abs=10)
    assert margin["Num Cells"] + centre["Num Cells"] == sum(measure_first.values())
    study.infer(whole_image=True)
    assert "Share analysed %" not in scores(study, "Invasive margin")


def test_corrected_densities_cover_the_truth_and_beat_counting_by_hand():
    rng = np.random.default_rng(0)
    true = rng.poisson(rng.gamma(3, 15, 3000))
    predicted = rng.binomial(true, 0.75) + rng.poisson(3, len(true))
    draws = [rng.choice(len(true), 10, replace=False) for _ in range(600)]
    found = [
        corrected_density(
            true[d], predicted[d], [0.01] * 10, predicted.sum(), 30, predicted.var() * 1e4
        )
        for d in draws
    ]
    assert 0.92 <= np.mean([e.low <= true.sum() / 30 <= e.high for e in found]) <= 0.98
    by_hand = np.mean([2 * 2.262 * true[d].std(ddof=1) / 10**0.5 * 100 for d in draws])
    assert np.mean([e.high - e.low for e in found]) < by_hand / 3
    more = [rng.choice(len(true), 10 + found[0].more_fields, replace=False) for _ in range(200)]
    wider = [
        corrected_density(
            true[d], predicted[d], [0.01] * len(d), predicted.sum(), 30, predicted.var() * 1e4
        )
        for d in more
    ]
    assert np.mean([e.high - e.low for e in wider]) == pytest.approx(
        np.mean([e.high - e.low for e in found]) / 2, rel=0.15
    )


def test_a_class_with_no_cell_anywhere_still_has_an_interval():
    estimate = corrected_density([0] * 5, [0] * 5, [0.01] * 5, 0, 10, 0)
    assert (estimate.density, estimate.low) == (0, 0)
    assert estimate.high > 10


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_the_report_corrects_counts_by_reviewed_fields(study, tmp_path):
    study.infer()
    assert "unchecked" in run("report", study.path, "--out", tmp_path / "r.html")
    assert "These counts are unchecked" in (tmp_path / "r.html").read_text(encoding="utf-8")
    qpcells.review(study.path, uncertain=0, random=12, size_um=40, backend="builtin")
    fields, index = (
        [a.shape for a in study.annotations() if a.class_name == RANDOM_FIELD],
        study.index(),
    )
    inside = np.flatnonzero(shapely.contains_xy(shapely.union_all(fields), *index.xy_px.T))
    study.delete(inside[::2])
    study.mark_reviewed(lambda a: a.class_name == RANDOM_FIELD)
    before = checksums(study.folder)
    for _ in range(2):  # a rerun leaves reviewed fields, and must not take them for predictions
        name, model, estimate = qpcells.report(study.path, tmp_path / "r.html").corrected[0]
        assert (name, estimate.fields) == ("Cells", 12)
        assert model * scores(study, "Tissue")["Area analysed mm^2"] == pytest.approx(
            len(index), abs=1
        )
        assert estimate.low < model / 2 < estimate.high < model
        assert before is None or checksums(study.folder) == before
        before = None
        study.infer()
    (row,) = (r for r in rows_of(tmp_path / "r.csv") if r["score"] == "Cells per mm^2, corrected")
    assert [float(row[key]) for key in ("low", "value", "high")] == pytest.approx(
        [estimate.low, estimate.density, estimate.high]
    )
    assert "unchecked" not in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_the_report_works_offline_and_keeps_names_as_text(study, tmp_path, browser):
    name = '=<img src=x onerror="document.title=1">'
    study.draw((0, 0, 720, 560), name=name)
    study.rewrite(lambda d: d["images"][0].update(imageName=name, metadata={"@site": "-1+1"}))
    study.infer()
    study.reclassify([0], "+<b>Mine</b>")
    measure(study, field_mm2=0.008)
    result = qpcells.report(study.path, tmp_path / "r.html")
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(result.page.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [result.page.as_uri()]
    assert page.title() == "Cell counts: study"
    text = page.inner_text("body")
    assert all(
        part in text
        for part in (
            name,
            "+<b>Mine</b>",
            "not for diagnosis",
            "Hotspot 1",
            "least sure",
            "Lizard",
            "qpcells 0.",
        )
    )
    assert (
        page.evaluate(
            "[...document.images].every(i => i.naturalWidth > 0) && document.images.length"
        )
        > 8
    )
    assert page.pdf().startswith(b"%PDF")
    rows = rows_of(result.table)
    assert not any(
        cell.startswith(("=", "+", "-", "@")) for row in rows for cell in (*row, *row.values())
    )
    own = {
        row["score"].lstrip("'"): float(row["value"]) for row in rows if row["region"] == f"'{name}"
    }
    assert own == pytest.approx({key: scores(study, name)[key] for key in own}, rel=1e-5)


def test_the_report_needs_no_slide_and_spares_other_tables(study, tmp_path):
    with pytest.raises(QpcellsError, match="Run `qpcells infer` first"):
        qpcells.report(study.path, tmp_path / "r.html")
    study.infer()
    (tmp_path / "colon.tif").unlink()
    assert "could not be opened" in qpcells.report(study.path, tmp_path / "r").images[0].flags[0]
    (tmp_path / "mine.csv").write_text("patient,age\n")
    with pytest.raises(QpcellsError, match="would replace"):
        qpcells.report(study.path, tmp_path / "mine.html")


def test_quality_flags(section):
    patch = section[0][150:350, 250:450]

    def flags(rgb, ink=0):
        return [flag.partition(":")[0] for flag in picture_flags([rgb], ink)]

    assert flags(patch) == []
    assert flags(cv2.GaussianBlur(patch, (0, 0), 2.5)) == ["Blur"]
    assert flags(patch, 0.02) == ["Ink"]
    assert flags(255 - (255 - patch) // 5) == flags(patch // 5) == ["Odd stain"]
    assert len(list(class_flags({"A": 990, "B": 10}))) == 1
    assert list(class_flags({"A": 990})) == list(class_flags({"A": 800, "B": 200})) == []
