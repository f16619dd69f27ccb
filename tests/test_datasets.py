"""Labels from projects, and the layouts that users bring."""

import json

import numpy as np
import pytest
import scipy.io
import shapely
from PIL import Image

import qpcells
from qpcells import QpcellsError
from qpcells.core.objects import Annotation
from qpcells.core.regions import RANDOM_FIELD, REVIEWED_MEASUREMENT
from qpcells.datasets.labelled import read_picture
from qpcells.datasets.opening import read_dataset
from qpcells.datasets.vocabulary import meanings_of, own_classes
from qpcells.projects.exchange.labels import trace
from tests.support import SHARED, discs, ellipses, needs_shared, write_dataset

REVIEWED = {"measurements": {REVIEWED_MEASUREMENT: 1}}


def exported(study, tmp_path, **options):
    folder = tmp_path / f"export-{len(list(tmp_path.glob('export-*')))}"
    qpcells.export(study.path, folder, **options)
    return read_dataset(folder)


def in_image(image, labels):
    origin = [float(image.metadata[f"origin_{axis}_px"]) for axis in "xy"]
    return dict(
        zip(map(tuple, (labels.xy_px + origin).round(1).tolist()), labels.names, strict=True)
    )


def test_points_outlines_and_masks_land_on_their_pixels(study, section, tmp_path):
    study.rewrite(lambda d: d["images"][0].update(metadata={"Patient": "P7", "Site": "=Bern"}))
    study.draw((100, 100, 300, 260), "Training")
    study.draw((100, 100, 150, 150), "Ignore*")
    study.draw((200, 200, 212, 210), "Tumor")
    study.click([(180.5, 120.5), (120, 120)], "Stroma")
    study.click([(250.5, 130.5)])
    (image,) = exported(study, tmp_path)
    labels = image.labels()
    assert (
        image.patient,
        image.metadata["site"],
        image.metadata["image"],
        image.pixel_size_um,
    ) == ("P7", "=Bern", "colon.tif", 0.5)
    assert in_image(image, labels) == {
        (206, 205): "Tumor",
        (180.5, 120.5): "Stroma",
        (250.5, 130.5): "",
    }
    assert np.array_equal(image.rgb(), section[0][52:308, 52:348])
    assert labels.known.sum() == 200 * 160 - 50 * 50
    assert not labels.known[48:98, 48:98].any()
    assert (labels.instances[148:158, 148:160] == labels.names.index("Tumor") + 1).all()
    assert np.count_nonzero(labels.instances) == 120
    assert json.loads((tmp_path / "export-0/dataset.json").read_bytes())["format_version"] == 1
    assert read_picture(tmp_path / "export-0/contact-sheet.png").shape[0] > 300
    with pytest.raises(QpcellsError, match="an earlier export"):
        qpcells.export(study.path, tmp_path / "export-0")


def test_unreviewed_predictions_never_become_labels_unless_asked_for(study, tmp_path, caplog):
    study.draw((150, 100, 550, 450), "Region*")
    study.infer()
    with pytest.raises(QpcellsError, match="has no labels"):
        exported(study, tmp_path)
    assert not list(tmp_path.glob("*export*"))
    corrected = tuple(study.index().xy_px[3].round(1))
    study.reclassify([3], "Other")
    (lone,) = exported(study, tmp_path)
    assert in_image(lone, lone.labels()) == pytest.approx({corrected: "Other"})
    assert not lone.labels().known.any()
    assert "unreviewed predictions" in caplog.text
    (asked,) = exported(study, tmp_path, with_predictions=True)
    assert len(asked.labels().names) == len(study.index())


def test_a_reviewed_region_gives_its_cells_with_clicks_on_top(study, tmp_path):
    study.add(discs([(200, 200), (230, 200), (260, 200), (600, 500)], ("A",)))
    study.draw((150, 150, 350, 250), "Tumor", **REVIEWED)
    study.click([(231, 201), (300, 200)], "B")
    (image,) = exported(study, tmp_path)
    assert in_image(image, image.labels()) == {
        (200, 200): "A",
        (230, 200): "B",
        (260, 200): "A",
        (300, 200): "B",
    }
    assert len(np.unique(image.labels().instances)) == 1 + 3


def test_splits_and_kinds_follow_the_classes_and_never_overlap(study, tmp_path):
    study.draw((0, 0, 400, 400), "Training")
    study.draw((0, 0, 100, 100), "Artifact")
    study.draw((100, 100, 200, 200), RANDOM_FIELD, **REVIEWED)
    study.draw((200, 200, 300, 300), RANDOM_FIELD)
    study.draw((450, 0, 600, 200), "Validation")
    study.click([(150, 150), (250, 250), (350, 50), (500, 100), (650, 500)], "A")
    images = {(i.split, i.metadata["kind"]): i for i in exported(study, tmp_path)}
    assert {key: list(in_image(image, image.labels())) for key, image in images.items()} == {
        ("test", "regular"): [(150, 150)],
        ("validation", "regular"): [(500, 100)],
        ("train", "artifact"): [],
        ("train", "regular"): [(350, 50)],
        ("train", "lone labels"): [(650, 500)],
    }
    assert images["train", "regular"].labels().known.sum() == 400**2 - 3 * 100**2


def test_a_large_region_is_cut_into_fields_that_share_no_label(study, tmp_path, monkeypatch):
    monkeypatch.setattr("qpcells.datasets.fields._LARGEST_PX", 200)
    with study.person() as edit:
        edit.add_annotation(Annotation(shapely.box(0, 0, 600, 400), "Training"))
    study.click(points := np.mgrid[50:600:50, 50:400:50].reshape(2, -1).T, "A")
    images = exported(study, tmp_path)
    assert len(images) == 6
    assert sum(len(image.labels().names) for image in images) == len(points)
    assert sum(image.labels().known.sum() for image in images) == 600 * 400


RGB, INSTANCES, NAMES = ellipses(0)
KINDS = np.array([0, *(2 if name == "Round" else 6 for name in NAMES)])


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".mat":
        scipy.io.savemat(path, content)
    elif path.suffix == ".npy":
        np.save(path, content)
    elif isinstance(content, str):
        path.write_text(content)
    else:
        Image.fromarray(content).save(path)


def monuseg_xml():
    rings = (shapely.get_coordinates(trace(number == INSTANCES, 0, 0)) for number in range(1, 26))
    regions = "".join(
        "<Region><Vertices>"
        + "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in ring)
        + "</Vertices></Region>"
        for ring in rings
    )
    return f'<Annotations MicronsPerPixel="0.252"><Annotation><Regions>{regions}</Regions></Annotation></Annotations>'


PANNUKE = np.stack(
    [INSTANCES * (KINDS[INSTANCES] == kind) for kind in (2, 1, 6, 1, 1)] + [INSTANCES == 0], axis=2
)
LAYOUTS = {
    "lizard": (
        {
            "Images1/dpath_1.png": RGB,
            "Overlay/dpath_1.jpg": 0 * RGB,
            "Labels/dpath_1.mat": {
                "inst_map": INSTANCES * 3,
                "id": 3 * np.arange(25, 0, -1)[:, None],
                "class": KINDS[:0:-1, None],
            },
            "info.csv": "Filename,Source,Split\ndpath_1,slide-9,1\n",
        },
        ("train", "slide-9", 0.5, "epithelial", "connective"),
    ),
    "consep": (
        {
            "Test/Images/test_1.png": RGB,
            "Test/Labels/test_1.mat": {
                "inst_map": INSTANCES.astype(float),
                "type_map": KINDS[INSTANCES].astype(float),
            },
        },
        ("test", "Test/Images/test_1", 0.25, "inflammatory", "muscle"),
    ),
    "conic": (
        {
            "images.npy": RGB[None],
            "labels.npy": np.dstack([INSTANCES, KINDS[INSTANCES]])[None],
            "patch_info.csv": "patch_info\ncrag_12-0003\n",
        },
        ("train", "crag_12", 0.5, "epithelial", "connective"),
    ),
    "pannuke": (
        {
            "images/fold1/images.npy": RGB[None].astype(float),
            "images/fold1/types.npy": np.array(["Breast"]),
            "masks/fold1/masks.npy": PANNUKE[None].astype(float),
        },
        ("train", "images/fold1/patch_0", 0.25, "neoplastic", "connective"),
    ),
    "monuseg": (
        {
            "Tissue Images/TCGA-18-5592-01Z.tif": RGB,
            "Annotations/TCGA-18-5592-01Z.xml": monuseg_xml(),
        },
        ("train", "TCGA-18-5592", 0.252, "", ""),
    ),
    "masks": (
        {"val/images/a.png": RGB, "val/masks/a_mask.png": (INSTANCES > 0).astype(np.uint8) * 255},
        ("validation", "val/images/a", 0.4, "", ""),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_public_layouts_read_and_evaluate_as_they_are(layout, tmp_path):
    files, (split, patient, size, round_name, long_name) = LAYOUTS[layout]
    for name, content in files.items():
        save(tmp_path / "data" / name, content)
    given = size if layout == "masks" else None
    (image,) = read_dataset(tmp_path / "data", given)
    labels = image.labels()
    assert (image.split, image.patient, image.pixel_size_um) == (split, patient, size)
    assert np.array_equal(image.rgb(), RGB)
    assert np.array_equal(labels.instances > 0, INSTANCES > 0)
    x, y = labels.xy_px.astype(int).T
    assert list(labels.names) == [
        round_name if NAMES[number - 1] == "Round" else long_name for number in INSTANCES[y, x]
    ]
    (model,) = qpcells.evaluate(tmp_path / "data", model="he-nuclei", pixel_size_um=0.5).figures[
        "models"
    ]
    assert (model["detection"]["tp"], model["outlines"]["pq"] > 0.6) == (25, True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": "x"}, "no labels in a layout"),
        ({"images/a.png": RGB, "masks/a.png": INSTANCES}, "--pixel-size"),
        ({"a.mat": {"inst_map": INSTANCES}}, "no picture of the same name"),
        ({"a.png": RGB, "a.mat": {"other": 1}}, "lacks 'inst_map'"),
        ({"images.npy": np.array([{}]), "labels.npy": INSTANCES}, "Cannot read"),
        ({"manifest.csv": "id,split,um_per_px\na,train,0.5"}, "line 2: there is no picture"),
        (
            {"manifest.csv": "id,split,um_per_px\na,train,500", "train/a.png": RGB},
            "cannot be right",
        ),
        ({"manifest.csv": "id,split", "dataset.json": '{"format_version": 2}'}, "newer qpcells"),
    ],
)
def test_bad_datasets(files, message, tmp_path):
    for name, content in files.items():
        save(tmp_path / "data" / name, content)
    with pytest.raises(QpcellsError, match=message):
        qpcells.evaluate(tmp_path / "data", model="he-nuclei")


def test_a_manifest_as_a_spreadsheet_saves_it(tmp_path):
    manifest = write_dataset(tmp_path / "data") / "manifest.csv"
    before = [
        (i.id, i.split, i.patient, i.pixel_size_um, i.metadata)
        for i in read_dataset(manifest.parent)
    ]
    text = (
        manifest.read_text()
        .replace(",", ";")
        .replace("0.5", "0,5")
        .replace("train", "Train")
        .replace("split", "Split")
    )
    manifest.write_text(f"Our fields;;\n\n{text};;;\n", encoding="utf-8-sig")
    assert [
        (i.id, i.split, i.patient, i.pixel_size_um, i.metadata)
        for i in read_dataset(manifest.parent)
    ] == before


def test_labels_find_their_classes():
    classes = [
        "Epithelial",
        "Connective",
        "Immune cells: Lymphocyte",
        "Immune cells: Plasma cell",
        "CD8+",
        "CD8-",
    ]
    found = meanings_of(
        [
            "Tumor",
            "stroma",
            "plasma",
            "Lymphocytes",
            "Immune cells",
            "cd8+",
            "Epithelial: Goblet",
            "dead",
            "",
        ],
        classes,
    )
    assert {label: [classes.index(name) for name in names] for label, names in found.items()} == {
        "Tumor": [0],
        "stroma": [1],
        "plasma": [3],
        "Lymphocytes": [2],
        "Immune cells": [2, 3],
        "cd8+": [4],
        "Epithelial: Goblet": [0],
    }
    assert own_classes(["T", "T: CD4", "T: CD8", "tumor", "Tumor", ""]) == {
        "T": ("T: CD4", "T: CD8"),
        "T: CD4": ("T: CD4",),
        "T: CD8": ("T: CD8",),
        "Tumor": ("Tumor",),
        "tumor": ("Tumor",),
    }


@needs_shared
def test_a_real_dataset():
    images = read_dataset(SHARED / "data/he/tnbc")
    assert (len(images), sum(len(image.labels().names) for image in images)) == (50, 4027)
