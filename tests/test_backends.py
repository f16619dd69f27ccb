"""The contract that both backends keep."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import shapely

import qpcells
from qpcells import QpcellsError
from qpcells.core.cells import Cells
from qpcells.core.ids import find_ids
from qpcells.core.images import ImageType
from qpcells.core.objects import Annotation
from qpcells.core.outlines import Outlines
from qpcells.projects.backends import BackendChoice
from qpcells.projects.builtin import BuiltinBackend
from qpcells.projects.checking import fingerprint
from qpcells.projects.paquo import session
from qpcells.projects.saving import Change
from tests.support import Study, checksums, discs, needs_qupath, under_root

CASES = [
    "0.2.3/cells",
    "0.3.2/hierarchy",
    "0.4.4/tma",
    "0.5.1/roi-types",
    "0.5.1/state",
    "0.6.0/uuid-layout",
    "0.7.0/cells",
    "0.7.0/state",
]


@contextmanager
def changing(study, backend):
    with BackendChoice(backend, pytest.fail) as choice:
        change = Change(study.project, "test", choice.backend)
        assert change.backend.name == backend
        yield lambda prepare, image=0: change.edit_image(study.project.images[image], prepare)


@pytest.mark.parametrize("case", CASES)
def test_cells_are_added_and_all_else_is_kept_with_no_slide_at_hand(case, backend, tmp_path):
    study = Study.of_fixture(case, tmp_path)
    cells = discs([(10, 10), (30, 10), (50, 10)], ("Tumor: CD8+", "Zelle ü 🔬", ""))
    with study.read() as data:
        annotations, index, stains, properties = (
            data.annotations,
            data.index,
            data.stains,
            data.property_names,
        )
    project_file = study.path.read_bytes()
    with changing(study, backend) as edit_image:
        edit_image(
            lambda edit: edit.add_cells(
                cells, np.array([0, 0, -1]) if annotations else under_root(cells)
            )
        )
    with study.read() as data:
        assert [fingerprint(a) for a in data.annotations] == [fingerprint(a) for a in annotations]
        assert [a.parent for a in data.annotations] == [a.parent for a in annotations]
        assert sorted(data.property_names) == sorted(properties)
        assert data.stains is stains is None or data.stains.same_as(stains)
        assert len(data.index) == len(index) + 3
        rows = find_ids(cells.index.ids, data.index.ids)
        read = Cells.join(list(data.batches())).take(rows)
        assert data.parents()[rows].tolist() == ([0, 0, -1] if annotations else [-1] * 3)
    assert read.index.class_counts() == {"Tumor: CD8+": 1, "Zelle ü 🔬": 1, "": 1}
    assert np.array_equal(read.outlines.vertices, cells.outlines.vertices)
    assert np.array_equal(read.measurements["Area µm^2"], cells.measurements["Area µm^2"])
    assert study.path.read_bytes() == project_file


def test_removal_keeps_the_children(backend, tmp_path):
    study = Study.of_fixture("0.7.0/cells", tmp_path)
    before = study.index()

    def prepare(edit):
        edit.removed_cells[::3] = True
        edit.removed_annotations = {0}

    with changing(study, backend) as edit_image:
        edit_image(prepare)
    assert sorted(study.index().ids.tolist()) == sorted(
        np.delete(before.ids, slice(None, None, 3), 0).tolist()
    )
    assert len(study.annotations()) == 1


def test_an_entry_that_was_never_opened_gets_a_type_annotations_and_cells_with_nuclei(
    backend, study
):
    holed = shapely.box(0, 0, 40, 40).difference(shapely.box(10, 10, 20, 20))
    outer, inner = discs([(5, 5), (25, 25)], radius=8), discs([(5, 5), (25, 25)], radius=3)
    cells = replace(
        outer, index=replace(outer.index, kinds=np.ones(2, np.uint8)), nuclei=inner.outlines
    )
    odd = discs([(0, 0)])
    outline = Outlines.of_shapes([holed])
    odd = replace(odd, outlines=outline, index=replace(odd.index, xy_px=outline.centroids()))

    def prepare(edit):
        edit.image_type = ImageType.IHC
        parent = edit.add_annotation(
            Annotation(holed, "Region*", "näme", locked=True, measurements={"m": 0.1})
        )
        edit.add_cells(cells, np.full(2, parent))
        edit.add_cells(odd, under_root(odd))

    with changing(study, backend) as edit_image:
        edit_image(prepare)
    with study.read() as data:
        (annotation,) = data.annotations
        read = Cells.join(list(data.batches()))
        assert (data.image_type, data.parents().tolist()) == (ImageType.IHC, [0, 0, -1])
    assert annotation.shape.equals(holed)
    assert (annotation.name, annotation.locked, annotation.measurements) == (
        "näme",
        True,
        {"m": 0.1},
    )
    assert np.array_equal(read.nuclei.vertices, inner.outlines.vertices)
    assert read.outlines.shapes()[2].equals(holed)
    summary = json.loads(study.data_path().with_name("summary.json").read_bytes())
    assert summary["hierarchy"]["objectTypeCounts"] == {
        "Root objects": 1,
        "Annotations": 1,
        "Cells": 2,
        "Detections": 1,
    }


def add_one(edit):
    edit.add_cells(cells := discs([(1, 1)]), under_root(cells))


def test_an_exception_saves_nothing(backend, tmp_path):
    study = Study.of_fixture("0.5.1/hierarchy", tmp_path)
    before = checksums(study.folder)

    def prepare(edit):
        add_one(edit)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), changing(study, backend) as edit_image:
        edit_image(prepare)
    assert checksums(study.folder) == before


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file_is_never_opened_as_empty(backend, kept, tmp_path):
    study = Study.of_fixture("0.5.1/hierarchy", tmp_path)
    content = study.data_path().read_bytes()
    study.data_path().write_bytes(content[: int(kept * len(content))])
    before = checksums(study.folder)
    with (
        pytest.raises(QpcellsError, match=r"Cannot read .*data\.qpdata"),
        changing(study, backend) as edit_image,
    ):
        edit_image(add_one)
    assert checksums(study.folder) == before


def test_a_lone_backup_is_the_users_data(backend, tmp_path):
    study = Study.of_fixture("0.5.1/hierarchy", tmp_path)
    annotations = study.annotations()
    study.data_path().rename(study.data_path().with_name("data.qpdata.bkp"))
    with changing(study, backend) as edit_image:
        edit_image(add_one)
    assert study.data_path().exists()
    assert study.annotations() == annotations


def test_infer_rerun_and_undo(backend, study):
    study.draw((50, 50, 600, 500), "Tumor")
    before = checksums(study.folder)
    first = study.infer(backend=backend)
    assert first.backend == backend
    study.reclassify([3], "Other")
    second = study.infer(backend=backend).images[0]
    assert (second.kept, second.replaced) == (1, sum(first.images[0].counts.values()) - 1)
    study.draw((0, 0, 80, 80), "Stroma")
    study.undo(backend)
    assert len(study.index()) == second.replaced + 1
    assert [a.class_name for a in study.annotations()] == ["Tumor", "Stroma"]
    assert checksums(study.folder) != before


def test_a_backend_that_loses_an_annotation_is_caught(tmp_path):
    class Careless(BuiltinBackend):
        def write(self, image, source, edit, target, scratch):
            edit.removed_annotations = {1}
            super().write(image, source, edit, target, scratch)

    study = Study.of_fixture("0.7.0/hierarchy", tmp_path)
    before = checksums(study.folder)
    with pytest.raises(QpcellsError, match="did not read back with the right annotations"):
        Change(study.project, "test", Careless()).edit_image(study.project.images[0], add_one)
    assert checksums(study.folder) == before


def test_a_jvm_that_does_not_start_costs_one_line(study, tmp_path, monkeypatch, caplog):
    for part in ("lib/app", "lib/runtime/lib/server"):
        (tmp_path / "QuPath" / part).mkdir(parents=True)
    (tmp_path / "QuPath/lib/runtime/lib/server/libjvm.so").write_text("not a library")
    monkeypatch.setenv("PAQUO_QUPATH_DIR", str(tmp_path / "QuPath"))
    result = study.infer(backend="auto")
    assert result.backend == "builtin"
    assert len(study.index()) > 100
    (line,) = caplog.messages
    assert line.startswith("QuPath did not start")
    assert "\n" not in line
    with pytest.raises(QpcellsError, match="PAQUO_QUPATH_DIR"):
        study.infer(backend="paquo")
    (finding,) = [finding for finding in qpcells.doctor() if finding.subject == "QuPath"]
    assert not finding.ok
    assert "python.org" in finding.detail


def test_a_bridge_that_crashes_on_import_does_not_take_the_run_with_it(
    study, tmp_path, monkeypatch, caplog
):
    (tmp_path / "jpype.py").write_text("import os; os._exit(139)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert study.infer(backend="auto").backend == "builtin"
    assert "ended with status 139" in caplog.text
    assert "jpype" not in sys.modules


@needs_qupath
def test_paquo_is_the_default_and_outlives_its_jvm(study):
    with BackendChoice("auto", pytest.fail) as choice:
        change = Change(study.project, "test", choice.backend)
        choice.backend.session._process.kill()
        with pytest.raises(session.JvmError):
            choice.backend._session.call("close_server", 0)
        change.edit_image(study.project.images[0], add_one)
    assert len(study.index()) == 1
