import socket

import cv2
import numpy as np
import pytest
import shapely
import tifffile

import qpcells
from qpcells.core.ids import find_ids
from qpcells.core.objects import Annotation, Plane
from qpcells.evaluation.matching import match_points
from qpcells.inference import detector, tiling
from qpcells.inference.batching import BatchingDetector
from qpcells.models.devices import choose_device, cpu_has_bf16
from qpcells.slides.synthetic import write_pyramid
from tests.support import FIXTURES, SHARED, Study, checksums, discs, needs_shared, unscored


def f1(true_xy, found_xy, radius_px):
    match = match_points(true_xy, found_xy, radius_px)
    return 2 * match.pairs / (match.labels + match.predictions)


def sparse_tiles(patch, places, width, height):
    """Yield `patch` at each (column, row), and leave the other tiles out of the file."""
    yield np.full_like(patch, 255)  # tifffile needs a first tile
    for row, column in list(np.ndindex(-(-height // len(patch)), -(-width // len(patch))))[1:]:
        yield patch if (column, row) in places else None


def test_a_new_project_gets_tissue_and_classified_measured_cells(study, section):
    result = study.infer()
    (tissue,), cells = study.annotations(), study.cells()
    assert tissue.class_name == "Tissue"
    assert f1(section[1], cells.index.xy_px, 4) > 0.93
    assert result.images[0].counts == cells.index.class_counts()
    assert {"Epithelial", "Connective", "Immune cells: Lymphocyte"} <= set(
        cells.index.class_counts()
    )
    assert set(cells.index.class_counts()) <= set(study.project.classes())
    assert cells.measurements["Area µm^2"] == pytest.approx(
        shapely.area(cells.outlines.shapes()) / 4, rel=1e-4
    )
    assert np.median(cells.measurements["Hematoxylin: Mean"]) > 0.5
    assert (
        (cells.measurements["Confidence"] > 1 / 6) & (cells.measurements["Confidence"] <= 1)
    ).all()
    with study.read() as data:
        assert (data.parents() == 0).all()
        assert data.type_constant == "BRIGHTFIELD_H_E"


def test_a_colour_that_the_project_has_is_kept(study):
    study.project.classes_path.write_text(
        '{"pathClasses": [{"name": "Epithelial", "color": -16777215}]}'
    )
    study.infer()
    assert study.project.classes()["Epithelial"] == (0, 0, 1)
    assert "Connective" in study.project.classes()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("pixel_um", [0.5, 0.37])
def test_tile_size_and_workers_do_not_change_the_cells(slide_file, tmp_path, precision, pixel_um):
    if precision == "bf16" and not cpu_has_bf16():
        pytest.skip("this CPU has no bf16")
    study = Study(qpcells.new(tmp_path, slide_file, pixel_size_um=pixel_um).path)
    runs = []
    for tile_px, workers in ((2048, 1), (128, 3), (320, 2)):
        study.infer(tile_px=tile_px, workers=workers, precision=precision)
        runs.append(study.cells())
    for run in runs[1:]:
        assert len(run) == len(runs[0]) > 100
        assert np.array_equal(
            run.index.classes_among(runs[0].index.class_names), runs[0].index.class_index
        )
        assert np.abs(run.outlines.vertices - runs[0].outlines.vertices).max() < 0.011


def test_the_batched_path_of_gpus_finds_the_same_cells(study, monkeypatch):
    study.infer(precision="fp32")
    plain = study.cells()
    monkeypatch.setattr(detector, "make_detector", BatchingDetector)
    monkeypatch.setattr(
        "qpcells.inference.analysing.cover",
        lambda *args, trim, cover=tiling.cover: cover(*args, trim=False),
    )
    study.infer(precision="fp32", tile_px=192, workers=6)
    assert np.abs(study.cells().outlines.vertices - plain.outlines.vertices).max() < 0.011


@pytest.mark.parametrize("name", ["cuda", "mps"])
def test_a_gpu_finds_the_cells_that_the_cpu_finds(study, name):
    if choose_device().where.type != name:
        pytest.skip(f"there is no {name} device")
    study.infer(precision="fp32")
    on_cpu = study.index()
    assert "fp16" in study.infer(device="auto").device
    assert f1(on_cpu.xy_px, study.index().xy_px, 1) > 0.99


# At 40x half a pixel is 0.13 µm. That holds for the mean; single nuclei are as noisy as the network.
@pytest.mark.parametrize(("pixel_um", "each_px"), [(0.34, 0.5), (0.73, 0.5), (0.2634, 1)])
def test_nuclei_planted_far_from_the_origin_come_back_in_place(tmp_path, pixel_um, each_px):
    corner, side, size = np.array([98_304, 73_728]), 1024, (100_000, 75_000)
    rng = np.random.default_rng(0)
    planted = np.mgrid[160:900:140, 160:900:140].reshape(2, -1).T + rng.random((36, 2)) * 16
    y, x = np.mgrid[:side, :side] + 0.5
    inside = np.clip(
        3.2 / pixel_um + 0.5 - np.min([np.hypot(x - cx, y - cy) for cx, cy in planted], 0), 0, 1
    )
    patch = np.array([232, 170, 210]) + inside[..., None] * np.array([-162, -125, -85])
    patch = cv2.GaussianBlur(patch, (0, 0), 0.4 / pixel_um).round().astype(np.uint8)
    tiles = sparse_tiles(patch, {tuple(corner // side)}, *size)
    with tifffile.TiffWriter(tmp_path / "far.ome.tif") as tiff:
        tiff.write(
            tiles,
            shape=(*size[::-1], 3),
            dtype="uint8",
            tile=(side, side),
            photometric="rgb",
            compression="zlib",
        )
    study = Study(
        qpcells.new(
            tmp_path / "study", tmp_path / "far.ome.tif", type="he", pixel_size_um=pixel_um
        ).path
    )
    study.draw((*corner + 60, *corner + side - 60))
    study.infer()
    cells = study.cells()
    match = match_points(planted + corner, cells.index.xy_px, each_px)
    assert match.pairs == len(planted) == len(cells)
    assert np.hypot(*cells.index.xy_px.mean(axis=0) - (planted + corner).mean(axis=0)) < 0.5
    assert shapely.is_valid(
        shapely.transform(cells.outlines.shapes(), lambda xy: xy.round(2))
    ).all()


def test_what_annotations_mean(study):
    study.infer()
    everywhere = study.index().xy_px
    study.undo()
    outer, inner, ignored, artifact = (
        (40, 40, 520, 520),
        (100, 100, 300, 300),
        (150, 150, 220, 400),
        (400, 60, 500, 300),
    )
    for box, name in (
        (inner, "Stroma"),
        (outer, "Tumor"),
        (ignored, "Ignore*"),
        (artifact, "Artifact"),
        ((540, 100, 700, 400), "Training"),
        ((560, 420, 590, 450), "Tumor"),
    ):
        study.draw(box, name)
    with study.person() as edit:
        edit.add_annotation(Annotation(shapely.MultiPoint([(600, 300)]), "Tumor"))
    before = study.annotations()
    study.infer()

    def within(box, xy):
        return shapely.contains_xy(shapely.box(*box), *xy.T)

    with study.read() as data:
        assert unscored(data.annotations) == before
        xy, parents = data.index.xy_px, data.parents()
    wanted = everywhere[
        within(outer, everywhere) & ~within(ignored, everywhere) & ~within(artifact, everywhere)
    ]
    assert match_points(wanted, xy, 0.02).pairs == len(wanted) == len(xy) > 50
    assert np.array_equal(parents, np.where(within(inner, xy), 0, 1))


def test_one_class_or_one_annotation_can_be_chosen(study):
    left, right = (
        study.draw((0, 0, 350, 560), "Tumor: Positive"),
        study.draw((370, 0, 720, 560), "Stroma"),
    )
    study.infer(regions="tumor")
    first = study.index()
    assert shapely.contains_xy(left.shape, *first.xy_px.T).all()
    study.infer(annotation_ids=str(right.id))
    assert (find_ids(first.ids, study.index().ids) >= 0).all()
    assert len(study.index()) > len(first) > 0
    with pytest.raises(qpcells.QpcellsError, match="'Tumour'"):
        study.infer(regions="Tumour")


def test_whole_image_finds_tissue_beside_the_regions_once(study):
    study.draw((300, 200, 420, 320), "Tumor")
    counts = [
        sum(study.infer(whole_image=whole).images[0].counts.values())
        for whole in (False, True, True)
    ]
    assert counts[0] < counts[1] / 4
    assert counts[1] == counts[2] == len(study.index())
    assert [a.class_name for a in study.annotations()] == ["Tumor", "Tissue"]


def test_tma_cores_are_regions_unless_missing(section, tmp_path):
    study = Study.of_fixture("0.7.0/tma", tmp_path)
    (image,), before = study.project.images, study.annotations()
    cores = {at: a for at, a in enumerate(before) if a.is_core}
    side, patch = 512, np.ascontiguousarray(section[0][24:536, 104:616])
    centres = {
        (int(a.shape.centroid.x) // side, int(a.shape.centroid.y) // side + 2)
        for a in cores.values()
    }
    width, height = image.description.width, image.description.height
    tiles = sparse_tiles(patch, centres, width, height)
    tifffile.imwrite(
        tmp_path / "tma.tif",
        tiles,
        shape=(height, width, 3),
        dtype="uint8",
        tile=(side, side),
        photometric="rgb",
    )

    def point_at_slide(document):
        builder = document["images"][0]["serverBuilder"]
        builder["uri"] = (tmp_path / "tma.tif").as_uri()
        for name in ("pixelWidth", "pixelHeight"):
            builder["metadata"]["pixelCalibration"][name]["value"] = 0.25

    study.rewrite(point_at_slide)
    theirs = study.index()
    study.infer(model="he-nuclei")
    with study.read() as data:
        assert unscored(data.annotations) == before
        assert data.hierarchy.get("tmaGrid").get("gridWidth") == 3
        parents = set(data.parents()[find_ids(data.index.ids, theirs.ids) < 0].tolist())
    occupied = {
        at for at, a in cores.items() if shapely.contains_xy(a.shape, *theirs.xy_px.T).any()
    }
    assert parents == {at for at, a in cores.items() if not a.missing} - occupied
    assert len(parents) >= 3


def test_each_region_is_analysed_in_its_own_plane(section, tmp_path):
    stack = np.full((2, 3, *section[0].shape), 243, np.uint8)
    stack[1, 2] = section[0]
    tifffile.imwrite(
        tmp_path / "stack.ome.tif", stack, photometric="rgb", metadata={"axes": "TZYXS"}
    )
    study = Study(
        qpcells.new(
            tmp_path / "study", tmp_path / "stack.ome.tif", type="he", pixel_size_um=0.5
        ).path
    )
    for plane in (Plane(0, 0), Plane(2, 1)):
        study.draw((0, 0, 720, 560), plane=plane)
    study.infer()
    with study.read() as data:
        assert np.unique(data.index.planes, axis=0).tolist() == [[2, 1]]
        assert (data.parents() == 1).all()


def test_cells_of_a_rotated_image_are_in_its_coordinates(study, section):
    study.wrap(builderType="rotated", rotation="ROTATE_90")
    study.infer()
    x, y = section[1].T
    assert f1(np.column_stack([560 - y, x]), study.index().xy_px, 4) > 0.93


def test_a_region_with_another_tools_cells_is_skipped(study, caplog):
    study.draw((0, 0, 350, 560), "Tumor")
    free = study.draw((370, 0, 720, 560), "Stroma")
    study.add(theirs := discs([(100, 300), (200, 300)]))
    study.infer()
    ours = study.index().take(find_ids(study.index().ids, theirs.index.ids) < 0)
    assert len(ours) == len(study.index()) - 2 > 0
    assert shapely.contains_xy(free.shape, *ours.xy_px.T).all()
    assert "counted twice" in caplog.text


def test_a_dry_run_writes_nothing(study):
    before = sorted(study.folder.rglob("*")), checksums(study.folder)
    (plan,) = study.infer(dry_run=True).plans
    assert 0.055 < plan.area_mm2 < 0.085
    assert (sorted(study.folder.rglob("*")), checksums(study.folder)) == before


def test_glass_ink_and_dust_hold_no_cells(tmp_path):
    rng = np.random.default_rng(0)
    rgb = np.clip(rng.normal(240, 2, (600, 800, 3)), 0, 255).astype(np.uint8)
    for place, colour in enumerate([(30, 60, 160), (30, 130, 90), (25, 25, 25)]):
        cv2.line(rgb, (100 + 170 * place, 0), (150 + 170 * place, 600), colour, 90)
    for x, y in rng.integers((600, 20), (780, 580), (25, 2)):
        cv2.ellipse(rgb, (int(x), int(y)), (5, 3), int(x), 0, 360, (70, 68, 60), -1)
    write_pyramid(tmp_path / "dirty.tif", cv2.GaussianBlur(rgb, (0, 0), 1), 0.5)
    study = Study(qpcells.new(tmp_path / "study", tmp_path / "dirty.tif", type="he").path)
    study.draw((0, 0, 800, 600))
    assert sum(study.infer().images[0].counts.values()) <= 1


def test_the_demo_needs_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("a socket was opened"))
    for _ in range(2):
        result = qpcells.demo(tmp_path / "demo")
    assert cv2.imread(str(result.overlay)).std() > 20
    assert qpcells.info(result.project).images[0].objects["detection"] > 1500
    with pytest.raises(qpcells.QpcellsError, match="project of yours"):
        qpcells.demo(FIXTURES / "0.7.0/basic")


@needs_shared
def test_a_real_slide(tmp_path):
    study = Study(qpcells.new(tmp_path, SHARED / "data/slides/CMU-1-Small-Region.svs").path)
    study.infer()
    cells = study.cells()
    assert 1500 < len(cells) < 4500
    assert shapely.is_valid(cells.outlines.shapes()).all()
    assert 10 < np.median(cells.measurements["Area µm^2"]) < 50


def test_the_large_model_finds_the_true_nuclei_in_tiles_of_any_size(study, section):
    runs = []
    for tile_px in (512, None):
        study.infer(model="he-nuclei-large", precision="fp32", tile_px=tile_px)
        runs.append(study.cells())
    assert f1(section[1], runs[0].index.xy_px, 6) > 0.9
    assert np.abs(runs[0].outlines.vertices - runs[1].outlines.vertices).max() < 0.011
