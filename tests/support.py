"""Builds projects for tests, and stands in for a person who edits them."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import tifffile

import qpcells
from qpcells.core.cells import CellIndex, Cells
from qpcells.core.objects import ROOT, Annotation, Plane, is_score
from qpcells.core.outlines import Outlines
from qpcells.core.regions import REVIEWED_MEASUREMENT
from qpcells.datasets.folder import FolderWriter
from qpcells.datasets.labelled import LabelledImage, Labels
from qpcells.projects.builtin import BuiltinBackend
from qpcells.projects.edit import Edit
from qpcells.projects.project import Project

FIXTURES = Path(__file__).with_name("fixtures")
SHARED = Path(__file__).parents[2] / "shared"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real data in ../shared")
needs_qupath = pytest.mark.skipif(
    not os.environ.get("PAQUO_QUPATH_DIR"), reason="needs QuPath: set PAQUO_QUPATH_DIR"
)


def unscored(annotations):
    """Return annotations as they are without our scores, and without the regions that we derive."""
    return [
        replace(a, measurements={n: v for n, v in a.measurements.items() if not is_score(n)})
        for a in annotations
        if not a.class_name.startswith("qpcells: ")
    ]


def checksums(folder):
    """Hash every file that QuPath reads."""
    files = (p for p in sorted(folder.rglob("*")) if p.is_file())
    named = {p.relative_to(folder).as_posix(): p for p in files}
    return {
        n: hashlib.sha256(p.read_bytes()).hexdigest()
        for n, p in named.items()
        if not n.startswith("qpcells/")
    }


def discs(xy, classes=("Tumor",), radius=5.0, corners=12, seed=0):
    """Return round detections at `xy`, with the classes in turn and two measurements."""
    xy = np.asarray(xy, float).reshape(-1, 2)
    turn = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    outlines = Outlines.of_rings(
        (xy[:, None] + radius * np.stack([np.cos(turn), np.sin(turn)], 1)).round(2)
    )
    index = CellIndex.new(outlines.centroids(), np.arange(len(xy)) % len(classes), classes, Plane())
    values = np.random.default_rng(seed).random((2, len(xy)), np.float32)
    return Cells(
        index, outlines, Outlines.none(len(xy)), {"Area µm^2": values[0], "Score": values[1]}
    )


def under_root(cells):
    return np.full(len(cells), ROOT)


class Study:
    def __init__(self, path):
        self.path, self.folder = Path(path), Path(path).parent

    @classmethod
    def of_fixture(cls, name, tmp_path):
        return cls(shutil.copytree(FIXTURES / name, tmp_path / "fixture") / "project.qpproj")

    @property
    def project(self):
        return Project(self.path)

    def data_path(self, image=0):
        return self.project.data_path(self.project.images[image])

    def read(self, image=0):
        return self.project.read(self.project.images[image])

    def annotations(self, image=0):
        with self.read(image) as data:
            return data.annotations

    def index(self, image=0):
        with self.read(image) as data:
            return data.index

    def cells(self, image=0):
        """Return all cells, in the order of their places."""
        with self.read(image) as data:
            cells = Cells.join(list(data.batches()))
        return cells.take(np.lexsort(cells.index.xy_px.T))

    def infer(self, **options):
        return qpcells.infer(self.path, **{"backend": "builtin", "device": "cpu", **options})

    def undo(self, backend="builtin"):
        return qpcells.undo(self.path, backend=backend)

    @contextmanager
    def person(self, image=0):
        """Edit and save as QuPath would: with no lock, record or snapshot."""
        path, entry = self.data_path(image), self.project.images[image]
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.read(image) as data, ExitStack() as resources:
            edit = Edit(data, {}, io.BytesIO(), resources)
            yield edit
            BuiltinBackend().write(entry, None, edit, path.with_name("saving"), path.parent)
        path.with_name("saving").replace(path)

    def draw(self, box, class_name="", image=0, **details):
        with self.person(image) as edit:
            edit.add_annotation(Annotation(shapely.box(*box), class_name, **details))
        return edit.added_annotations[0]

    def delete(self, rows):
        with self.person() as edit:
            edit.removed_cells[rows] = True

    def reclassify(self, rows, class_name):
        with self.person() as edit:
            cells = Cells.join(list(edit.data.batches())).take(np.array(rows))
            index = CellIndex(
                **{
                    **vars(cells.index),
                    "class_names": (class_name,),
                    "class_index": np.zeros(len(cells), np.int32),
                }
            )
            edit.removed_cells[rows] = True
            edit.add_cells(
                Cells(index, cells.outlines, cells.nuclei, cells.measurements),
                edit.data.parents()[rows],
            )

    def add(self, cells):
        with self.person() as edit:
            edit.add_cells(cells, under_root(cells))

    def click(self, xy, class_name="", image=0):
        with self.person(image) as edit:
            edit.add_annotation(Annotation(shapely.multipoints(np.array(xy, float)), class_name))

    def mark_reviewed(self, wanted, image=0):
        with self.person(image) as edit:
            for position, annotation in enumerate(edit.data.annotations):
                if wanted(annotation):
                    edit.removed_annotations.add(position)
                    edit.add_annotation(
                        replace(annotation, parent=ROOT, measurements={REVIEWED_MEASUREMENT: 1})
                    )

    def rewrite(self, change):
        """Alter the project file's JSON."""
        document = json.loads(self.path.read_bytes())
        change(document)
        self.path.write_text(json.dumps(document), encoding="utf-8")

    def wrap(self, **wrapper):
        def change(document):
            entry = document["images"][0]
            entry["serverBuilder"] = {**wrapper, "builder": entry["serverBuilder"]}

        self.rewrite(change)

    def in_qupath(self, script, save=False):
        """Run Groovy on each image with QuPath's scripting class; return what it printed."""
        runner = Path(__file__).with_name("run_in_qupath.py")
        command = [sys.executable, runner, self.path, str(save)]
        done = subprocess.run(
            command, input=script, capture_output=True, encoding="utf-8", timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def write_scn(path, rgb, offset_px):
    """Save a Leica slide at 0.5 µm/px whose scanned part lies at an offset, as OpenSlide crops."""
    height, width = rgb.shape[:2]
    x, y = (500 * n for n in offset_px)
    whole = f'sizeX="{x + 500 * width + 100_000}" sizeY="{y + 500 * height + 100_000}"'
    xml = f"""<?xml version="1.0"?>
    <scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection name="c" {whole}>
    <image name="i"><creationDate>2020-01-01T00:00:00Z</creationDate><device model="m" version="1"/>
    <pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
    <view sizeX="{500 * width}" sizeY="{500 * height}" offsetX="{x}" offsetY="{y}" spacingZ="0"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
    <numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image></collection></scn>"""
    options = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "metadata": None}
    tifffile.imwrite(
        path,
        rgb,
        tile=(256, 256),
        photometric="rgb",
        compression="zlib",
        description=xml,
        **options,
    )


def ellipses(seed):
    """Return synthetic H&E at 0.5 µm/px with 25 nuclei, their label image, and their classes."""
    rng, instances, names = np.random.default_rng(seed), np.zeros((160, 160), np.uint16), []
    for number, (x, y) in enumerate(
        np.mgrid[20:160:30, 20:160:30].reshape(2, -1).T + rng.integers(-4, 5, (25, 2)), 1
    ):
        names.append(rng.choice(["Round", "Long"]).item())
        axes = (5, 5) if names[-1] == "Round" else (9, 3)
        cv2.ellipse(instances, (int(x), int(y)), axes, int(rng.integers(180)), 0, 360, number, -1)
    rgb = np.where(instances[..., None], (70, 40, 130), (230, 170, 210)).astype(np.uint8)
    return cv2.GaussianBlur(rgb, (0, 0), 0.7), instances, names


def write_dataset(folder, patients=6, test=1, names=None):
    """Write `ellipses` as a dataset folder, one field a patient, from two sites in turn."""
    folder.mkdir()
    writer = FolderWriter(folder)
    for number in range(patients + test):
        rgb, instances, classes = ellipses(number)
        labels = Labels.of_instances(
            instances, dict(enumerate(names(number, classes) if names else classes, 1))
        )
        split = "train" if number < patients else "test"
        image = LabelledImage(
            f"field-{number}", f"P{number}", 0.5, None, None, split, {"site": "AB"[number % 2]}
        )
        writer.add(image, rgb, labels)
    writer.finish({})
    return folder
