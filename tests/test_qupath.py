"""QuPath's own code is the judge. These run wherever PAQUO_QUPATH_DIR is set."""

import json
import shutil

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

import qpcells
from qpcells.core.ids import find_ids, id_strings
from qpcells.core.objects import Plane, is_score
from qpcells.core.regions import is_reviewed
from qpcells.evaluation.matching import match_points
from qpcells.slides.opening import open_slide
from tests.multiplex import write_multiplex
from tests.support import FIXTURES, Study, needs_qupath, write_scn
from tests.test_export import AWKWARD, add_awkward_cells
from tests.test_fluorescence import PLANES, project_of
from tests.test_slides import FULL
from tests.test_tiffs import STACKS, write_ours, write_scenes

pytestmark = needs_qupath

IDENTITY = {"m00": 1, "m10": 0, "m01": 0, "m11": 1, "m02": 0, "m12": 0}
REPORT = """
def report = { println "JSON " + qupath.lib.io.GsonTools.getInstance(false).toJson(it) }
def describe = { object -> [
    id: object.getID().toString(), name: object.getName(), locked: object.isLocked(),
    className: object.getPathClass()?.toString(), parent: object.getParent().getID().toString(),
    points: object.getROI().getAllPoints().collect { [it.x, it.y] }, values: new HashMap(object.getMeasurements()),
] }
"""
DRAW = """
def draw = { x, y, w, h, name ->
    def roi = qupath.lib.roi.ROIs.createRectangleROI(x, y, w, h, qupath.lib.regions.ImagePlane.getDefaultPlane())
    def annotation = qupath.lib.objects.PathObjects.createAnnotationObject(roi, getPathClass(name))
    addObject(annotation)
    annotation
}
"""


def ask(study, script, save=False):
    lines = study.in_qupath(REPORT + DRAW + script, save).splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("JSON ")]


def installed(study, name):
    (path,) = [path for path in qpcells.scripts(study.path) if name in path.name]
    return f"\n{path.read_text(encoding='utf-8')}\n"


def test_qupath_sees_our_cells_and_its_own_annotations_unchanged(study, backend):
    shutil.copytree(FIXTURES / "0.5.1/hierarchy/data/1", study.data_path().parent)
    annotations = "report(getAnnotationObjects().sort { it.getID() }.collect(describe))\n"
    before = ask(study, annotations + "setImageType('BRIGHTFIELD_H_E')", save=True)[0]
    theirs = study.index()
    study.delete(slice(None))
    study.infer(backend=backend)
    script = """
    report(getDetectionObjects().collect(describe))
    def calibration = getCurrentServer().getPixelCalibration()
    getDetectionObjects().each { it.getMeasurementList().clear() }
    qupath.lib.analysis.features.ObjectMeasurements.addShapeMeasurements(getDetectionObjects(), calibration)
    report(getDetectionObjects().collect(describe))"""
    after, seen, measured = ask(study, annotations + script)
    cells = study.cells()
    rows = {text: row for row, text in enumerate(id_strings(cells.index.ids))}
    assert [
        a | {"values": {n: v for n, v in a["values"].items() if not is_score(n)}}
        for a in after
        if not a.get("className", "").startswith("qpcells: ")
    ] == before
    assert len(seen) == len(cells) > 100 > len(theirs)
    for cell, by_qupath in zip(seen, measured, strict=True):
        row = rows[cell["id"]]
        assert cell["className"] == cells.index.class_names[cells.index.class_index[row]]
        assert cell["points"] == cells.outlines.take(np.array([row])).vertices.tolist()
        assert cell["values"] == {name: float(v[row]) for name, v in cells.measurements.items()}
        assert cell["parent"] in {annotation["id"] for annotation in before}
        assert len(by_qupath["values"]) == 6
        assert by_qupath["values"] == pytest.approx(
            {n: cell["values"][n] for n in by_qupath["values"]}, rel=1e-3
        )


def test_corrections_made_in_qupath_survive_a_rerun(study, backend):
    study.infer(backend=backend)
    edit = """
    def cells = getDetectionObjects() as List
    cells[0].setPathClass(getPathClass("Other"))
    getCurrentHierarchy().removeObject(cells[1], true)
    resolveHierarchy()
    report(getAnnotationObjects().collect { getCurrentHierarchy().getObjectsForROI(qupath.lib.objects.PathDetectionObject, it.getROI()).size() })"""
    ((counted,),) = ask(study, edit, save=True)
    result = study.infer(backend=backend).images[0]
    assert (result.kept, result.replaced, len(study.index())) == (2, counted - 1, counted)


def test_qupath_imports_our_geojson(study, tmp_path):
    study.infer()
    add_awkward_cells(study)
    (file,) = qpcells.cells(study.path, tmp_path / "out").files
    script = (
        f"report(qupath.lib.io.PathIO.readObjects(new File({json.dumps(str(file))})).collect "
        f"{{ it.getROI().getGeometry().isValid() && it.getPathClass() != null }})"
    )
    assert ask(study, script) == [[True] * len(study.index())]
    assert len(study.index()) > len(AWKWARD)


@pytest.mark.parametrize("kind", ["scn", "png", "rgba png", "jpg", "tif", "wrapped"])
def test_our_pixels_are_qupaths(section, tmp_path, kind):
    rgb, path = section[0], tmp_path / f"ä b.{kind.split()[-1].replace('wrapped', 'scn')}"
    if path.suffix == ".scn":
        write_scn(path, rgb, (1000, 700))
    else:
        Image.fromarray(rgb).convert("RGBA" if "rgba" in kind else "RGB").save(path)
    study = Study(qpcells.new(tmp_path / "study", path, pixel_size_um=0.5).path)
    if kind == "wrapped":
        study.wrap(
            builderType="cropped",
            region={"x": 30, "y": 50, "width": 500, "height": 420, "z": 0, "t": 0},
        )
        study.wrap(builderType="rotated", rotation="ROTATE_270")
    script = (
        "report(getCurrentServer().readRegion(1.0, 200, 250, 40, 30).getRGB(0, 0, 40, 30, null, "
        "0, 40))"
    )
    theirs = np.array(ask(study, script)[0], ">i4").view(np.uint8).reshape(30, 40, 4)[..., 1:]
    with open_slide(study.project.images[0], study.project.finder().find) as slide:
        ours = slide.read(FULL, Plane(), 200, 250, 40, 30)
    assert np.abs(ours.astype(int) - theirs).mean() <= (1 if kind == "jpg" else 0)


def test_qupath_opens_every_kind_of_tiff_as_we_read_it(tmp_path):
    files = [write(tmp_path) for write in (*(s.write for s in STACKS), write_scenes, write_ours)]
    study = Study(qpcells.new(tmp_path / "study", files).path)
    script = """
    def server = getCurrentServer()
    def planes = [0..<server.nTimepoints(), 0..<server.nZSlices()].combinations()
    report(planes.collect { t, z ->
        def raster = server.readRegion(1.0, 20, 10, 40, 30, z, t).getRaster()
        [z, t, raster.getPixels(0, 0, 40, 30, (double[]) null)]
    })
    report(server.getOriginalMetadata().getPreferredDownsamplesArray())"""
    answers = iter(ask(study, script))
    for image in study.project.images:
        planes, downsamples, stored = next(answers), next(answers), image.description
        assert downsamples == pytest.approx([v.downsample for v in stored.levels], rel=1e-3)
        with open_slide(image, study.project.finder().find) as slide:
            for z, t, values in planes:
                theirs = np.reshape(values, (30, 40, -1))
                for channel in range(len(stored.channels)):
                    ours = slide.read_channel(channel, FULL, Plane(z, t), 20, 10, 40, 30)
                    assert np.array_equal(ours, theirs[..., channel]), image.name
    assert len(study.project.images) > len(files)


def test_bio_formats_gives_colours_that_we_cannot_decode(section, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", section[0], resolution=(2e4, 2e4), resolutionunit=3)
    study = Study(qpcells.new(tmp_path / "study", tmp_path / "a.tif").path)
    Image.fromarray(section[0]).convert("YCbCr").save(tmp_path / "a.tif")
    with pytest.raises(qpcells.QpcellsError, match="YCBCR"):
        study.infer()
    study.infer(backend="paquo")
    assert match_points(section[1], study.index().xy_px, 4).pairs > 0.9 * len(section[1])


def test_qupaths_server_gives_pixels_that_python_cannot(study, section):
    study.wrap(builderType="affine", transform=IDENTITY)
    with pytest.raises(qpcells.QpcellsError, match="'affine'"):
        study.infer()
    study.infer(backend="paquo")
    assert match_points(section[1], study.index().xy_px, 4).pairs > 0.9 * len(section[1])


def test_channels_from_qupaths_server_measure_the_same_as_ours(tmp_path):
    study = project_of(write_multiplex(tmp_path / "a.ome.tif", PLANES))
    study.infer()
    ours = study.cells()
    study.wrap(builderType="affine", transform=IDENTITY)
    study.infer(backend="paquo")
    theirs = study.cells()
    assert len(ours) == len(theirs) > 20
    for name, values in ours.measurements.items():
        assert theirs.measurement(name) == pytest.approx(values, rel=1e-3, nan_ok=True)


@pytest.fixture
def awkward_paths(section, tmp_path):
    folder = tmp_path / "Études à $x"
    folder.mkdir()
    for name in ("côlon 1.tif", "côlon 2.tif"):
        tifffile.imwrite(folder / name, section[0], tile=(256, 256))
    return Study(
        qpcells.new(folder / "mon projet", sorted(folder.glob("*.tif")), pixel_size_um=0.5).path
    )


def test_the_script_analyses_the_selection_and_keeps_unsaved_work(awkward_paths):
    study = awkward_paths
    script = "draw(400, 0, 320, 560, 'Stroma')\nselectObjects([draw(0, 0, 360, 560, 'Tumor')])"
    shown = ask(
        study,
        script + installed(study, "selected") + "report(getDetectionObjects().collect(describe))",
        save=True,
    )
    for image, cells in enumerate(shown):
        index, (stroma, tumour) = study.index(image), study.annotations(image)
        assert sorted(cell["id"] for cell in cells) == sorted(id_strings(index.ids))
        assert {cell["parent"] for cell in cells} == {str(tumour.id)}
        assert (stroma.class_name, len(index) > 50, index.xy_px[:, 0].max() <= 360) == (
            "Stroma",
            True,
            True,
        )
    assert len(shown) == 2
    assert "Epithelial" in study.project.classes()


def test_edits_made_while_the_script_runs_are_kept(study):
    study.infer()
    first = study.index()
    meanwhile = """
    def cells = getDetectionObjects() as List
    class Console {
        Closure onLine
        void println(line) { onLine(line) }
    }
    out = new Console(onLine: { line ->
        if (line.startsWith("Device")) {
            cells[0].setPathClass(getPathClass("Other"))
            getCurrentHierarchy().removeObject(cells[1], true)
            draw(0, 0, 20, 20, "Note")
        }
    })
    """
    study.in_qupath(DRAW + meanwhile + installed(study, "whole image"))
    for _ in range(2):
        assert (len(study.index()), study.index().class_counts()["Other"]) == (len(first) - 1, 1)
        assert (find_ids(study.index().ids, first.ids) >= 0).sum() == 1
        assert [a.class_name for a in study.annotations()] == ["Tissue", "Note"]
        study.infer()


@pytest.mark.parametrize("unsaved", [False, True])
def test_reloading_shows_outside_results_and_keeps_unsaved_edits(study, unsaved):
    study.infer()
    first = study.index()
    qpcells.scripts(study.path)
    outside = """
    def python = QpCells.readJson(getProject().getPath().resolveSibling("scripts/qpcells-settings.json")).pythons[0]
    assert [python, "-m", "qpcells", "infer", getProject().getPath(), "--backend", "builtin"].execute().waitFor() == 0
    """
    edit = (
        "getDetectionObjects()[0].setPathClass(getPathClass('Other')); draw(0, 0, 20, 20, 'Note')\n"
        * unsaved
    )
    (shown,) = ask(
        study,
        edit
        + outside
        + installed(study, "Reload")
        + "report(getAllObjects(false).collect(describe))",
    )
    old = set(id_strings(first.ids))
    assert len(shown) == len(first) + 1 + unsaved
    assert [o["className"] for o in shown if o["id"] in old] == ["Other"] * unsaved


def test_marking_as_reviewed_and_exporting(awkward_paths):
    study = awkward_paths
    study.infer()
    study.in_qupath(
        DRAW + "selectObjects([draw(200, 150, 250, 250, 'Tumor')])" + installed(study, "reviewed")
    )
    (field,) = filter(is_reviewed, study.annotations())
    inside = shapely.contains_xy(field.shape, *study.index().xy_px.T).sum()
    assert study.infer().images[0].kept == inside > 10
    study.in_qupath(installed(study, "Export"))
    files = sorted((study.folder / "annotations").iterdir())
    assert [
        r.already_there for r in qpcells.import_objects(study.path, files, backend="builtin").images
    ] == [2, 2]


def test_a_failed_run_is_an_error_in_qupath(section, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", section[0], tile=(256, 256))
    study = Study(qpcells.new(tmp_path / "study", tmp_path / "a.tif").path)
    with pytest.raises(AssertionError, match=r"(?s)no pixel size.*could not analyse a\.tif"):
        study.in_qupath(installed(study, "whole image"))
