"""Each gets one clear message, the other images go on, and the bad one is left as it was."""

import re
import shutil

import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

import qpcells
from qpcells.cli import app
from qpcells.models.store import open_model
from tests.support import SHARED, Study, checksums, needs_shared


def calibrate(study, value, unit):
    def change(document):
        for side in ("pixelWidth", "pixelHeight"):
            document["images"][0]["serverBuilder"]["metadata"]["pixelCalibration"][side] = {
                "value": value,
                "unit": unit,
            }

    study.rewrite(change)


def cut(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def spoil_a_tile(study, slide):
    with tifffile.TiffFile(slide) as tiff:
        offset = tiff.pages[0].dataoffsets[4]
    with slide.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(200))


def replace_pixels(slide, pixels):
    tifffile.imwrite(
        slide, pixels, tile=(256, 256), photometric="rgb" if pixels.ndim == 3 else "minisblack"
    )


FAULTS = {
    "missing": (lambda study, slide: slide.unlink(), r"colon\.tif was not found.*--slides"),
    "truncated": (
        lambda study, slide: cut(slide),
        r"Cannot read the slide .*colon\.tif: it is cut short",
    ),
    "empty": (lambda study, slide: cut(slide, 0), r"Cannot read the slide .*colon\.tif"),
    "bad tile": (spoil_a_tile, r"colon\.tif near its pixel x=256, y=256"),
    "no pixel size": (
        lambda study, slide: (
            calibrate(study, 1, "px"),
            replace_pixels(slide, tifffile.imread(slide)),
        ),
        "no pixel size.*--pixel-size",
    ),
    "72 dpi": (lambda study, slide: calibrate(study, 352.8, "µm"), "352.8 µm, cannot be right"),
    "fluorescent": (
        lambda study, slide: replace_pixels(slide, 255 - tifffile.imread(slide)),
        "fluorescence",
    ),
    "16-bit": (
        lambda study, slide: replace_pixels(slide, np.zeros((560, 720), np.uint16)),
        "uint16",
    ),
    "damaged data": (
        lambda study, slide: cut(study.data_path()),
        r"Cannot read .*data\.qpdata: it is cut short",
    ),
    "read-only": (lambda study, slide: study.data_path().parent.chmod(0o555), "is read-only"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_image_does_not_stop_the_others(fault, study, slide_file, tmp_path):
    qpcells.new(study.path, shutil.copy(slide_file, tmp_path / "good.tif"))
    study.draw((50, 50, 600, 500), "Tumor")
    damage, message = FAULTS[fault]
    damage(study, tmp_path / "colon.tif")
    before = checksums(study.data_path().parent)
    result = CliRunner().invoke(
        app, ["infer", str(study.path), "--model", "he-nuclei", "--backend", "builtin"]
    )
    (error,) = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert error.startswith("Error: colon.tif: ")
    assert re.search(message, error)
    assert "memory" not in error
    assert checksums(study.data_path().parent) == before
    assert len(study.index(1)) > 100


def test_a_read_only_project_is_refused_before_any_work(study):
    study.folder.chmod(0o555)
    before = checksums(study.folder)
    with pytest.raises(qpcells.QpcellsError, match="study is read-only"):
        study.infer()
    assert study.infer(dry_run=True).plans
    assert checksums(study.folder) == before


def test_the_api_raises_after_the_others_are_done(study, slide_file, tmp_path):
    qpcells.new(study.path, shutil.copy(slide_file, tmp_path / "good.tif"))
    (tmp_path / "colon.tif").unlink()
    with pytest.raises(qpcells.PartlyFailedError) as failure:
        study.infer()
    assert [image.name for image in failure.value.result.images] == ["good.tif"]


def test_a_pixel_size_can_be_given_for_an_image_that_has_none(section, tmp_path, caplog):
    tifffile.imwrite(tmp_path / "a.tif", section[0], resolution=(72, 72), resolutionunit="INCH")
    study = Study(qpcells.new(tmp_path / "study", tmp_path / "a.tif").path)
    assert "no believable pixel size" in caplog.text
    with pytest.raises(qpcells.QpcellsError, match="cannot be right"):
        study.infer()
    assert study.infer(pixel_size_um=0.5).images[0].counts


def test_ihc_gets_no_he_model_unless_asked_for(slide_file, tmp_path, caplog):
    study = Study(qpcells.new(tmp_path, slide_file, type="ihc").path)
    assert study.infer(dry_run=True).plans[0].model.card.name == "ihc-nuclei"
    study.infer(model="he-nuclei")
    assert "learned from H&E" in caplog.text
    assert "DAB: Mean" in study.cells().measurements


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("infer {tmp}/nowhere", "There is no project"),
        ("infer {tmp}/colon.tif", "is not a QuPath project"),
        ("infer {project} --image colno.tif", "Did you mean 'colon.tif'"),
        ("infer {project} --model nothing", "There is no model 'nothing'"),
        ("infer {project} --model {tmp}/colon.tif", "not a usable qpcells model"),
        ("infer {project} --device cuda:99", "no device 'cuda:99'"),
        ("infer {project} --type pas", "no image type 'pas'"),
        ("infer {project} --backend java", "no backend 'java'"),
        ("infer {project} --workers 0", "--workers 0"),
        ("infer {project} --tile-size 5", "--tile-size 5"),
        ("infer {project} --slides {tmp}/nowhere", "is not a folder"),
        ("new {tmp}/other {tmp}/nothing.svs", "There is no file"),
        ("new {tmp}/other {project}", "no format that qpcells reads"),
        ("new {tmp}/other {tmp}/colon.tif --pixel-size 250", "in micrometres"),
        ("cells {project} {tmp}/out.xlsx", "Give a .csv or .parquet"),
        ("cells {project} {tmp}/colon.tif/out.csv", "Cannot write"),
        ("undo {project}", "nothing to undo"),
    ],
)
def test_a_wrong_argument_gets_a_message_and_changes_nothing(study, tmp_path, arguments, message):
    before = checksums(study.folder)
    result = CliRunner().invoke(
        app, [word.format(tmp=tmp_path, project=study.path) for word in arguments.split()]
    )
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert message in result.stderr
    assert checksums(study.folder) == before
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"[" * 100_000, b'{"lastID": 1, "images": [{}]}', b'{"images": []}'],
    ids=range(6),
)
def test_a_damaged_project_file(study, content):
    study.path.write_bytes(content)
    with pytest.raises(qpcells.QpcellsError, match=r"project\.qpproj"):
        qpcells.info(study.path)


def test_a_local_model_file_works_unless_it_is_cut_short(study, tmp_path):
    model = shutil.copy(open_model("he-nuclei").path, tmp_path / "mine.safetensors")
    assert study.infer(model=model).images[0].counts
    cut(model)
    with pytest.raises(qpcells.QpcellsError, match="cut short"):
        study.infer(model=model)


@needs_shared
def test_real_slides_that_cannot_be_analysed(tmp_path):
    slides = [
        SHARED / "data/slides" / name
        for name in ("TCGA-CR-7395-01A-01-TS1.svs", "test3-TRITC.ndpi")
    ]
    with pytest.raises(qpcells.PartlyFailedError) as failure:
        Study(qpcells.new(tmp_path, slides, type="he").path).infer()
    assert "no pixel size" in failure.value.errors[0]
    assert "a fluorescence image" in failure.value.errors[1]


def test_another_brightfield_stain_is_not_taken_for_he(study):
    study.draw((0, 0, 99, 99))
    with study.person() as edit:
        edit.data.items[2].name.data = b"BRIGHTFIELD_OTHER"
    with pytest.raises(qpcells.QpcellsError, match="pass --type"):
        study.infer()
