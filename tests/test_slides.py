import cv2
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import qpcells
from qpcells import QpcellsError
from qpcells.core.images import BIOFORMATS, PixelSize
from qpcells.core.objects import Plane
from qpcells.slides.levels import pyramid
from qpcells.slides.opening import open_slide
from qpcells.slides.resampling import resample, taps
from qpcells.slides.slide import Scale
from qpcells.slides.synthetic import write_pyramid
from tests.support import SHARED, Study, needs_shared, write_scn

FULL = Scale((1.0, 1.0), 0)
NOISE = np.random.default_rng(0).integers(0, 256, (300, 420, 3), np.uint8)


def opened(study):
    project = study.project
    return open_slide(project.images[0], project.finder().find)


def whole(study, plane=(0, 0)):
    with opened(study) as slide:
        return slide.read(
            FULL, Plane(*plane), 0, 0, slide.description.width, slide.description.height
        )


def study_of(path, **options):
    return Study(qpcells.new(path.parent / "study", path, **{"pixel_size_um": 0.5, **options}).path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rowsperstrip": 7, "compression": "lzw"},
        {"tile": (64, 128)},
        {"tile": (64, 64), "compression": "zlib", "bigtiff": True},
    ],
    ids=["raw", "strips", "tiles", "bigtiff"],
)
@pytest.mark.parametrize("planar", [False, True])
def test_tiff_layouts(options, planar, tmp_path):
    pixels = NOISE.transpose(2, 0, 1) if planar else NOISE
    tifffile.imwrite(
        tmp_path / "a.tif",
        pixels,
        photometric="rgb",
        planarconfig="separate" if planar else "contig",
        **options,
    )
    assert np.array_equal(whole(study_of(tmp_path / "a.tif")), NOISE)


def test_transparent_parts_of_a_picture_are_glass(tmp_path):
    alpha = np.full((300, 420, 1), 255, np.uint8)
    alpha[:50] = 0
    Image.fromarray(np.dstack([NOISE, alpha])).save(tmp_path / "a.png")
    pixels = whole(study_of(tmp_path / "a.png"))
    assert (pixels[:50] == 255).all()
    assert np.array_equal(pixels[50:], NOISE[50:])


def test_ome_tiff_series_planes_pyramid_and_pixel_size(tmp_path):
    stack = np.stack([NOISE // (n + 1) for n in range(6)]).reshape(2, 3, 300, 420, 3)
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        size = {
            "PhysicalSizeX": 250,
            "PhysicalSizeY": 250,
            "PhysicalSizeXUnit": "nm",
            "PhysicalSizeYUnit": "nm",
        }
        tiff.write(
            stack, photometric="rgb", tile=(128, 128), subifds=1, metadata={"axes": "TZYXS", **size}
        )
        tiff.write(stack[:, :, ::2, ::2], photometric="rgb", tile=(128, 128), subfiletype=1)
        tiff.write(
            NOISE[::-1].transpose(2, 0, 1), photometric="minisblack", metadata={"axes": "CYX"}
        )
    study = study_of(tmp_path / "a.ome.tif", pixel_size_um=None)
    (image,) = study.project.images
    assert image.builder["providerClassName"] == BIOFORMATS
    assert (image.description.size_z, image.description.size_t, image.description.pixel_size) == (
        3,
        2,
        (0.25, 0.25),
    )
    assert np.array_equal(whole(study, (2, 1)), stack[1, 2])
    with opened(study) as slide:
        assert slide.scale(0.5) == Scale((2.0, 2.0), 1)
        assert np.array_equal(
            slide.read(slide.scale(0.5), Plane(1, 0), 0, 0, 210, 150), stack[0, 1, ::2, ::2]
        )

    study.rewrite(lambda d: d["images"][0]["serverBuilder"].update(args=["--series", "1"]))
    assert np.array_equal(whole(study), NOISE[::-1])


@pytest.mark.parametrize("turns", range(4))
def test_crop_then_rotation(turns, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", NOISE, tile=(64, 64))
    study = study_of(tmp_path / "a.tif")
    study.wrap(builderType="pyramidize")
    study.wrap(builderType="cropped", region={"x": 30, "y": 50, "width": 200, "height": 120})
    study.wrap(
        builderType="rotated",
        rotation=["ROTATE_NONE", "ROTATE_90", "ROTATE_180", "ROTATE_270"][turns],
    )
    study.wrap(builderType="swapRedBlue", order="BRG")
    expected = np.ascontiguousarray(np.rot90(NOISE[50:170, 30:230], -turns)[..., [2, 0, 1]])
    assert np.array_equal(whole(study), expected)
    with opened(study) as slide:
        assert (slide.read(FULL, Plane(), -20, -20, 20, 40) == 255).all()
        halved = slide.read(
            Scale((2.0, 2.0), 0), Plane(), 0, 0, expected.shape[1] // 2, expected.shape[0] // 2
        )
    assert np.array_equal(
        halved, cv2.resize(expected, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    )


def test_a_scan_is_cropped_to_its_bounds_unless_qupath_was_told_not_to(tmp_path):
    write_scn(tmp_path / "a.scn", NOISE, (1000, 700))
    study = study_of(tmp_path / "a.scn")
    assert np.array_equal(whole(study), NOISE)

    def uncrop(document):
        builder = document["images"][0]["serverBuilder"]
        builder["args"] = ["--no-crop"]
        builder["metadata"].update(width=1620, height=1200)

    study.rewrite(uncrop)
    pixels = whole(study)
    assert np.array_equal(pixels[700:1000, 1000:1420], NOISE)
    assert (pixels[:700] == 255).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b["metadata"].update(width=999), "999 x 560 pixels"),
        (lambda b: b.update(builderType="sparse"), "'sparse'"),
        (lambda b: b.update(builderType="affine", builder=dict(b)), "'affine'"),
        (lambda b: b.update(providerClassName="qupath.ext.omero.Builder"), "omero"),
        (lambda b: b.update(providerClassName=BIOFORMATS, args=["--dims", "YXTZC"]), "--dims"),
        (lambda b: b.update(providerClassName=BIOFORMATS, args=["--series", "2"]), "series 2"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(study, change, message):
    study.rewrite(lambda document: change(document["images"][0]["serverBuilder"]))
    with pytest.raises(QpcellsError, match=message):
        study.infer()


def test_the_users_pixel_size_wins_and_need_not_be_square(study):
    def calibrate(document):
        sides = document["images"][0]["serverBuilder"]["metadata"]["pixelCalibration"]
        sides["pixelWidth"]["value"], sides["pixelHeight"]["value"] = 0.125, 0.1

    study.rewrite(calibrate)
    with opened(study) as slide:
        assert slide.description.pixel_size == PixelSize(0.125, 0.1)
        assert slide.scale(0.5) == Scale((4.0, 5.0), 1)


def test_rounded_level_sizes_give_whole_downsamples():
    sizes = [(46000, 32914), (11500, 8228), (2875, 2057), (18400, 13166)]
    assert [level.downsample for level in pyramid(sizes)] == pytest.approx(
        [1, 4, 16, 2.5], abs=1e-4
    )


@given(st.floats(0.3, 5), st.integers(1, 19))
def test_resampling_does_not_depend_on_the_tile(step, cut):
    def part(first, end):
        rows, columns = (
            taps((np.arange(8, 12) + 0.5) * step, step),
            taps((np.arange(first, end) + 8.5) * step, step),
        )
        return resample(
            np.ascontiguousarray(NOISE[rows.start : rows.stop, columns.start : columns.stop]),
            rows,
            columns,
        )

    assert np.array_equal(np.hstack([part(0, cut), part(cut, 20)]), part(0, 20))


@pytest.mark.parametrize(("step", "method"), [(1.5, cv2.INTER_AREA), (0.5, cv2.INTER_CUBIC)])
def test_resampling_agrees_with_opencv(step, method):
    axis = taps((np.arange(10, 100) + 0.5) * step, step)
    ours = resample(
        np.ascontiguousarray(NOISE[axis.start : axis.stop, axis.start : axis.stop]), axis, axis
    )
    theirs = cv2.resize(NOISE, None, fx=1 / step, fy=1 / step, interpolation=method)[10:100, 10:100]
    assert np.abs(ours.astype(int) - theirs).max() <= 1


@needs_shared
@pytest.mark.parametrize(
    "name", ["CMU-1-Small-Region.svs", "TCGA-CR-7395-01A-01-TS1.svs", "test3-TRITC.ndpi"]
)
def test_real_slides_read_as_in_openslide(name, tmp_path):
    path = SHARED / "data/slides" / name
    with (
        opened(Study(qpcells.new(tmp_path, path).path)) as slide,
        openslide.OpenSlide(path) as reference,
    ):
        ours = slide.read(FULL, Plane(), 901, 1203, 500, 400)
        theirs = np.asarray(reference.read_region((901, 1203), 0, (500, 400)))[..., :3]
    assert np.abs(ours.astype(int) - theirs).mean() < 0.5


def test_a_tiff_of_jpeg_2000_goes_to_bio_formats(section, tmp_path):
    write_pyramid(tmp_path / "a.tif", section[0], 0.5, compression="jpeg2000")
    study = Study(qpcells.new(tmp_path / "study", tmp_path / "a.tif").path)
    assert "BioFormats" in study.project.images[0].builder["providerClassName"]
    with opened(study) as slide:
        assert np.abs(slide.read(FULL, Plane(), 0, 0, 720, 560) - section[0].astype(int)).mean() < 1


def with_properties(monkeypatch, properties):
    """Have OpenSlide report more than the SCN files that stand in for other formats hold."""
    own = openslide.OpenSlide.properties.fget
    patched = property(lambda slide: {**own(slide), **properties})
    monkeypatch.setattr(openslide.OpenSlide, "properties", patched)


def test_the_files_of_one_dicom_series_are_one_image(tmp_path, monkeypatch):
    files = [tmp_path / "a.scn", tmp_path / "b.scn"]
    for file in files:
        write_scn(file, NOISE, (0, 0))
    assert len(qpcells.new(tmp_path / "two", files).added) == 2
    with_properties(monkeypatch, {"dicom.SeriesInstanceUID": "1.2.3"})
    assert [image.name for image in qpcells.new(tmp_path / "one", files).added] == ["a.scn"]
    assert qpcells.new(tmp_path / "one", files).added == []


def test_a_format_that_qupaths_openslide_lacks_is_named(tmp_path, monkeypatch, caplog):
    write_scn(tmp_path / "a.scn", NOISE, (0, 0))
    with_properties(monkeypatch, {"openslide.vendor": "zeiss"})
    study_of(tmp_path / "a.scn")
    assert "add it to the project in QuPath" in caplog.text


def test_a_folder_is_no_slide(tmp_path):
    with pytest.raises(QpcellsError, match="is a folder"):
        qpcells.new(tmp_path / "study", tmp_path)
