import os
import subprocess
import sys

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import regionprops_table

import qpcells
from qpcells import PartlyFailedError, QpcellsError
from qpcells.analysis.compartments import NAMES, Compartments
from qpcells.analysis.expansion import expand
from qpcells.core.cells import CELL
from qpcells.core.images import PixelSize
from qpcells.core.objects import Plane
from qpcells.core.outlines import Outlines
from qpcells.core.raster import paint_shapes
from qpcells.evaluation.matching import match_points
from qpcells.markers.names import find_marker, nuclear_channels
from qpcells.models.compact.layout import RAY_DIRECTIONS
from qpcells.models.mesmer import environment
from qpcells.slides.opening import open_slide
from qpcells.slides.slide import Scale
from qpcells.slides.tiff import TiffReader
from tests.multiplex import CHANNELS, render_multiplex, write_multiplex
from tests.support import Study, needs_qupath

PLANES, CENTRES, KINDS = render_multiplex(420, 300)
NATIVE = Scale((1.0, 1.0), 0)


def project_of(path, **options):
    return Study(qpcells.new(path.parent / f"{path.name}-study", path, **options).path)


def opened(study):
    return open_slide(study.project.images[0], study.project.finder().find)


@pytest.fixture
def multiplex(tmp_path):
    return project_of(write_multiplex(tmp_path / "core.ome.tif", PLANES))


@pytest.mark.parametrize(
    ("wanted", "channels", "found"),
    [
        ("CD3d", ["CD31", "cd3D", "CD3e"], 1),
        ("CD3d", ["CD31", "CD3 (Opal 570)"], 1),
        ("CD3", ["CD34", "Opal 570 (CD3)"], 1),
        ("CD3 (Opal 570)", ["CD31", "CD3"], 1),
        ("PanCK", ["CK-7", "Pan-CK"], 1),
        ("PanCK", ["CK-7", "CK20", "CK 5"], None),
        ("DAPI", ["DAPI-01", "CD4"], 0),
        ("CD4", ["CD45", "CD44", "CD45RO"], None),
        ("CD45", ["CD45-RO", "CD45RA", "CD4"], None),
        ("CD4", ["CD45", "anti-CD4_AF488_c3"], 1),
        ("CD8", ["CD80", "Dy162_CD8a"], 1),
        ("SMA", ["SMAD4", "\N{GREEK SMALL LETTER ALPHA}-SMA"], 1),
        ("CD11b", ["CD11c", "CD11"], None),
        ("NaKATPase", ["Na/K-ATPase"], 0),
        ("", ["--"], None),
    ],
)
def test_channels_match_as_people_write_them(wanted, channels, found):
    assert find_marker(wanted, channels) == found


@given(
    st.integers(1, 400),
    st.integers(1, 400),
    st.sampled_from(["CD{}", "cd-{}", "CD{} (Opal 520)", "CD{}-01"]),
)
def test_one_cd_number_is_never_another(wanted, present, form):
    assert (find_marker(f"CD{wanted}", [form.format(present)]) == 0) == (wanted == present)


def test_an_ambiguous_channel_is_refused_and_the_first_cycle_is_nuclear():
    channels = ["CD3e", "DAPI-01", "CD3d", "DAPI-02", "Muc-2"]
    for wanted in ("CD3", "dapi"):
        with pytest.raises(QpcellsError, match="could be the channel"):
            find_marker(wanted, channels)
    assert nuclear_channels(None, channels) == [1]
    assert nuclear_channels("dapi02 + MUC2", channels) == [3, 4]
    with pytest.raises(QpcellsError, match="--nuclear"):
        nuclear_channels(None, ["Channel 1", "Channel 2"])


def write_qptiff(path, planes, names):
    def page(kind, name):
        marker = "" if name == "DAPI" else f"<Biomarker>{name}</Biomarker>"
        dye = "DAPI" if name == "DAPI" else "Opal 570"
        return (
            '<?xml version="1.0" encoding="utf-16"?><PerkinElmer-QPI-ImageDescription>'
            f"<ImageType>{kind}</ImageType><Name>{dye}</Name>{marker}</PerkinElmer-QPI-ImageDescription>"
        )

    common = {"software": "PerkinElmer-QPI", "metadata": None, "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        for step, kind in ((1, "FullResolution"), (2, "ReducedResolution")):
            for plane, name in zip(planes, names, strict=True):
                tiff.write(
                    plane[::step, ::step],
                    tile=(128, 128),
                    compression="lzw",
                    description=page(kind, name),
                    resolution=(2e4 / step,) * 2,
                    **common,
                )
            if step == 1:
                tiff.write(
                    np.zeros((20, 28, 3), np.uint8), description=page("Thumbnail", ""), **common
                )
    return path


def test_a_qptiff_has_its_markers_scale_and_levels(tmp_path):
    with opened(project_of(write_qptiff(tmp_path / "a.qptiff", PLANES, CHANNELS))) as slide:
        seen = slide.description
        assert (seen.channels[:2], seen.pixel_size, len(seen.levels)) == (
            ("DAPI", "CD3 (Opal 570)"),
            (0.5, 0.5),
            2,
        )
        assert np.array_equal(slide.read_channel(4, NATIVE, Plane(), 0, 0, 420, 300), PLANES[4])


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "f4"])
@pytest.mark.parametrize(
    "layout",
    [{"tile": (32, 32), "compression": "zlib"}, {}, {"rowsperstrip": 7, "compression": "lzw"}],
)
def test_each_of_64_channels_reads_as_stored(dtype, layout, tmp_path):
    planes = (np.random.default_rng(0).random((64, 50, 70)) * 250).astype(dtype)
    tifffile.imwrite(path := tmp_path / "a.ome.tif", planes, metadata={"axes": "CYX"}, **layout)
    with opened(project_of(path, pixel_size_um=0.5)) as slide:
        read = slide.read_channel(63, NATIVE, Plane(), -2, 0, 72, 50)
        halved = slide.read_channel(40, slide.scale(1), Plane(), 0, 0, 35, 25)
    assert np.array_equal(read, np.pad(planes[63], ((0, 0), (2, 0))))
    assert np.allclose(
        halved, planes[40].reshape(25, 2, 35, 2).mean(axis=(1, 3), dtype=float), atol=1e-3
    )


def test_channels_follow_qupaths_rotation_and_its_names(multiplex):
    def rename(document):
        document["images"][0]["serverBuilder"]["metadata"]["channels"][1]["name"] = "T cells"

    multiplex.rewrite(rename)
    multiplex.wrap(builderType="rotated", rotation="ROTATE_90")
    with opened(multiplex) as slide:
        assert slide.description.channels[1] == "T cells"
        assert np.array_equal(
            slide.read_channel(1, NATIVE, Plane(), 0, 0, 300, 420), np.rot90(PLANES[1], -1)
        )


def test_only_the_channels_needed_are_decoded(multiplex, monkeypatch):
    decoded, part = set(), TiffReader.part
    monkeypatch.setattr(TiffReader, "part", lambda *a: decoded.add(a[-1]) or part(*a))
    multiplex.infer(channels="cd20")
    assert decoded == {0, 3}
    assert [n for n in multiplex.cells().measurements if "Mean" in n] == [
        f"{part}: CD20: Mean" for part in NAMES
    ]


def test_infer_writes_measured_cells_that_do_not_overlap(multiplex, backend):
    result = multiplex.infer(backend=backend)
    cells = multiplex.cells()
    assert result.plans[0].model.card.name == "fluo-nuclei"
    assert match_points(CENTRES, cells.nuclei.centroids(), 2).pairs == len(CENTRES) == len(cells)
    assert (cells.index.kinds == CELL).all()
    assert cells.index.class_counts() == {"": len(cells)}
    outer, inner = cells.outlines.shapes(), cells.nuclei.shapes()
    assert shapely.union_all(outer).area == pytest.approx(shapely.area(outer).sum())
    for part, shapes in (("Cell", outer), ("Nucleus", inner)):
        table = regionprops_table(
            paint_shapes(shapes, 300, 420), np.moveaxis(PLANES, 0, 2), ["intensity_mean"]
        )
        for number, name in enumerate(CHANNELS):
            assert cells.measurements[f"{part}: {name}: Mean"] == pytest.approx(
                table[f"intensity_mean-{number}"], rel=1e-5
            )


def test_tiles_workers_and_exposure_do_not_change_the_cells(multiplex, tmp_path):
    multiplex.infer(precision="fp32", expansion_um=5)
    whole = multiplex.cells()
    multiplex.infer(precision="fp32", expansion_um=5, tile_px=128, workers=3)
    assert np.allclose(multiplex.cells().outlines.vertices, whole.outlines.vertices, atol=0.03)
    dim = project_of(write_multiplex(tmp_path / "float.ome.tif", PLANES / np.float32(65536)))
    dim.infer(precision="fp32", expansion_um=5)
    assert np.allclose(dim.cells().index.xy_px, whole.index.xy_px, atol=0.1)


def test_empty_ground_stays_empty_beside_tissue_and_bright_debris(tmp_path):
    dapi = np.random.default_rng(0).poisson(100, (1, 1200, 1400)).astype(np.uint16)
    dapi[0, :300, :420], dapi[0, 1000:1020, 1200:1220] = PLANES[0], 65535
    study = project_of(write_multiplex(tmp_path / "a.ome.tif", dapi, ["Hoechst"]))
    found = study.infer()
    assert found.images[0].area_mm2 < 0.1
    study.draw((0, 0, 1400, 950), "Region*")
    study.infer(regions="Region*")
    xy = study.index().xy_px
    assert np.count_nonzero(xy[:, 1] < 950) == len(CENTRES)


@pytest.mark.parametrize("level", [0, 100])
def test_a_slide_with_no_nuclei_gets_no_cells(level, tmp_path):
    noise = np.random.default_rng(0).poisson(level, (1, 300, 300)).astype(np.uint16)
    study = project_of(write_multiplex(tmp_path / "a.ome.tif", noise, ["DAPI"]))
    study.draw((0, 0, 300, 300))
    assert study.infer().images[0].counts == {}


def test_a_sum_of_channels_does_not_overflow(tmp_path):
    left = (PLANES[0] // 14).clip(0, 255).astype(np.uint8)
    study = project_of(
        write_multiplex(tmp_path / "a.ome.tif", np.stack([left, left]), ["DAPI", "MUC-2"])
    )
    plan = study.infer(nuclear="dapi+Muc2").plans[0]
    assert plan.brightness.bright > 255
    assert len(study.index()) == len(CENTRES)


def test_autofluorescence_is_subtracted_and_measure_agrees(tmp_path):
    glow = np.linspace(0, 900, 420).astype(np.uint16) * np.ones((300, 1), np.uint16)
    clean = project_of(write_multiplex(tmp_path / "a.ome.tif", PLANES[:2], CHANNELS[:2]))
    planes = np.stack([PLANES[0], PLANES[1] + 2 * glow, glow])
    study = project_of(
        write_multiplex(tmp_path / "b.ome.tif", planes, ["DAPI", "CD3", "Sample AF"])
    )
    clean.infer()
    study.infer(subtract="autofluorescence", subtract_factor=2)
    expected = clean.cells().measurements["Cytoplasm: CD3: Mean"]
    assert study.cells().measurements["Cytoplasm: CD3: Mean"] == pytest.approx(expected, rel=1e-4)
    qpcells.measure(study.path, backend="builtin")
    cells = study.cells().measurements
    assert cells["Cytoplasm: CD3: Mean"] - 2 * cells["Cytoplasm: Sample AF: Mean"] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nuclear": "Hoechst"}, "no channel 'Hoechst'. Use one of: DAPI, CD3"),
        ({"channels": "CD4"}, "no channel 'CD4'"),
        ({"model": "he-nuclei"}, "needs 8-bit colour"),
    ],
)
def test_bad_requests(multiplex, options, message):
    with pytest.raises(PartlyFailedError, match=message):
        multiplex.infer(**options)


def test_a_fluorescence_model_refuses_brightfield(study):
    with pytest.raises(PartlyFailedError, match="glow on black"):
        study.infer(model="fluo-nuclei")


@given(st.integers(0, 10_000), st.sampled_from([0, 2, 10]), st.sampled_from([0, 150_000]))
def test_expanded_cells_are_valid_hold_their_nuclei_and_never_overlap(seed, expansion_um, origin):
    rng = np.random.default_rng(seed)
    centres = (
        origin + 30 + np.mgrid[0:60:12, 0:60:12].reshape(2, -1).T + rng.uniform(-4, 4, (25, 2))
    )
    rays = rng.uniform(2, 9, (25, 1)) * np.exp(rng.normal(0, 0.2, (25, 32)))
    rings = (centres[:, None] + rays[..., None] * RAY_DIRECTIONS).round(2).astype(np.float32)
    cells, nuclei = (
        Outlines.of_rings(r).shapes()
        for r in expand(rings, expansion_um, PixelSize(0.5, 0.4), (10**6, 10**6))
    )
    assert shapely.is_valid([cells, nuclei]).all()
    assert shapely.area(shapely.difference(nuclei, cells)).max() < 0.1
    first, second = shapely.STRtree(cells).query(cells, "intersects")
    assert (first == second).all()


def test_a_lone_nucleus_grows_by_the_distance_asked_and_stops_at_the_images_edge():
    rings = np.array([[50, 50], [195, 50]])[:, None] + 4 * RAY_DIRECTIONS
    cells, nuclei = expand(rings, 3, PixelSize(0.5, 0.5), (200, 200))
    assert np.linalg.norm(cells[0] - 50, axis=1) == pytest.approx(10, abs=0.01)
    assert np.allclose(nuclei, rings, atol=0.01)
    assert cells[1, :, 0].max() == 200


def test_compartments_follow_holes_and_mark_the_outermost_pixels():
    cell = shapely.box(1, 1, 8, 8)
    cells = Outlines.of_shapes([cell, cell.difference(shapely.box(3, 3, 6, 6)), None])
    nuclei = Outlines.of_shapes([shapely.box(3, 3, 6, 6), None, None])
    pixels = np.zeros((10, 10), np.uint8)
    pixels[1:8, 1:8], pixels[2:7, 2:7], pixels[3:6, 3:6] = 1, 10, 100
    means = Compartments(cells, nuclei, np.ones(2), np.zeros(2), (10, 10)).means(pixels)
    ring = (24 + 160) / 40
    assert means[0] == pytest.approx([100, ring, 1, (24 + 160 + 900) / 49])
    assert means[1, [1, 3]] == pytest.approx([ring, ring])
    assert np.isnan(means[2]).all()


@needs_qupath
def test_qupath_reads_the_cells_and_their_means(multiplex):
    multiplex.infer()
    printed = multiplex.in_qupath(
        """def cells = getCellObjects()
        println "RESULT ${cells.count { it.nucleusROI != null }} ${cells.sum { it.measurements['Cell: CD3: Mean'] }}" """
    )
    count, total = printed.split("RESULT")[1].split()[:2]
    assert int(count) == len(CENTRES)
    assert float(total) == pytest.approx(
        multiplex.cells().measurements["Cell: CD3: Mean"].sum(), rel=1e-5
    )


@pytest.fixture
def no_mesmer(monkeypatch, tmp_path):
    for name in (
        environment.PYTHON_VARIABLE,
        environment.MODEL_VARIABLE,
        environment.TOKEN_VARIABLE,
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path)


def test_mesmer_says_what_is_missing(multiplex, no_mesmer, monkeypatch, tmp_path):
    with pytest.raises(QpcellsError, match="qpcells setup mesmer"):
        multiplex.infer(model="mesmer")
    with pytest.raises(QpcellsError, match=r"needs Python 3\.10"):
        qpcells.setup("mesmer", python=sys.executable)
    monkeypatch.setenv(environment.PYTHON_VARIABLE, sys.executable)
    with pytest.raises(QpcellsError, match="DEEPCELL_ACCESS_TOKEN"):
        multiplex.infer(model="Mesmer")
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(PartlyFailedError, match="Mesmer stopped: ModuleNotFoundError"):
        multiplex.infer(model=tmp_path)
    assert not len(multiplex.index())


_LOCAL_MESMER = """
import sys
import numpy as np, tensorflow as tf
image = tf.keras.Input((256, 256, 2))
blur = lambda x, side: tf.keras.layers.AveragePooling2D(side, 1, "same")(x)
inside = tf.sigmoid(30 * (blur(image[..., :1], 3) - 0.45))
heads = [blur(blur(inside, 7), 5), tf.concat([0 * inside, inside, 1 - inside], -1)]
tf.keras.Model(image, [0 * heads[0], 0 * heads[1], *heads]).save(sys.argv[1])
"""


@pytest.mark.skipif(
    not os.environ.get(environment.PYTHON_VARIABLE),
    reason="needs deepcell: set QPCELLS_MESMER_PYTHON",
)
def test_deepcells_own_application_runs_end_to_end(multiplex, tmp_path):
    """The network is made of fixed filters, and has its output only in the nuclear heads."""
    subprocess.run(
        [environment.find_python(), "-c", _LOCAL_MESMER, tmp_path / "model"],
        check=True,
        capture_output=True,
    )
    multiplex.infer(model=tmp_path / "model", tile_px=256)
    cells = multiplex.cells()
    pairs = match_points(CENTRES, cells.nuclei.centroids(), 2).pairs
    assert min(pairs / len(CENTRES), pairs / len(cells)) > 0.95
    assert "Cell: CD3: Mean" in cells.measurements
    assert "Confidence" not in cells.measurements
