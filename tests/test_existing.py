"""`classify` and `measure` on detections that are there already."""

import math

import numpy as np
import pytest
import shapely

import qpcells
from qpcells.core.cells import TILE
from qpcells.core.ids import find_ids
from qpcells.projects.qpdata import document
from qpcells.projects.qpdata.objects import PathObject
from tests.support import Study, checksums, discs
from tests.test_export import AWKWARD, add_awkward_cells


@pytest.fixture(params=["parsed", "packed"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(document, "PACK_FROM_BYTES", 0 if request.param == "packed" else math.inf)


def classify(study, backend="builtin", **options):
    return qpcells.classify(study.path, model="he-nuclei", backend=backend, **options).images[0]


def test_another_tools_cells_get_what_infer_would_give_and_keep_their_ids(
    study, either_way, backend
):
    study.infer()
    ours = study.cells()
    study.undo()
    theirs = discs(ours.index.xy_px, ("",))
    study.add(
        type(ours)(
            theirs.index.__class__(**{**vars(theirs.index), "xy_px": ours.index.xy_px}),
            ours.outlines,
            ours.nuclei,
            theirs.measurements,
        )
    )
    classify(study, backend)
    qpcells.measure(study.path, backend=backend)
    cells = study.cells()
    assert np.array_equal(cells.index.ids, theirs.index.ids)
    assert np.array_equal(cells.outlines.vertices, ours.outlines.vertices)
    assert np.array_equal(cells.measurements["Score"], theirs.measurements["Score"])
    assert (
        np.mean(cells.index.classes_among(ours.index.class_names) == ours.index.class_index) > 0.95
    )
    for name in ("Area µm^2", "Min diameter µm", "Hematoxylin: Mean"):
        assert cells.measurements[name] == pytest.approx(ours.measurements[name], abs=0.02)


@pytest.mark.parametrize("case", ["0.3.2/cells", "0.7.0/cells", "0.7.0/uuid-layout"])
def test_all_else_about_a_detection_stays(case, either_way, slide_file, tmp_path):
    study = Study.of_fixture(case, tmp_path)
    builder = qpcells.new(tmp_path / "other", slide_file).added[0].builder
    study.rewrite(lambda d: d["images"][0].update(serverBuilder=builder))

    def described():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(document, "PACK_FROM_BYTES", math.inf)
            with study.read() as data:
                views = [(v, parent) for v, parent in data.detections if isinstance(v, PathObject)]
                rest = [
                    (
                        v.kind,
                        str(v.id),
                        v.name,
                        v.class_name,
                        v.colour,
                        v.locked,
                        v.metadata,
                        v.roi.descriptor.name,
                        len(v.children),
                        parent,
                    )
                    for v, parent in views
                ]
                return sorted(map(repr, rest)), {name for v, _ in views for name in v.measurements}

    before, names = described()
    qpcells.measure(study.path, backend="builtin")
    after, more_names = described()
    assert after == before
    assert more_names > names
    cells = study.cells()
    wanted = (cells.index.kinds != TILE) & ~np.isnan(cells.measurement("Cell: Area µm^2"))
    assert wanted.any()
    assert cells.measurements["Cell: Area µm^2"][wanted] == pytest.approx(
        shapely.area(cells.outlines.shapes()[wanted]) / 4, rel=1e-5
    )


def test_outlines_with_holes_and_parts_are_measured(study):
    add_awkward_cells(study)
    qpcells.measure(study.path, backend="builtin")
    cells = study.cells()
    assert cells.measurements["Area µm^2"][:3].tolist() == [shape.area / 4 for shape in AWKWARD[:3]]
    assert cells.measurements["Solidity"][2] == pytest.approx(77 / 81)
    assert not np.isnan(cells.measurements["Eosin: Mean"][:3]).any()


@pytest.mark.parametrize("whose", ["ours", "theirs"])
def test_classifying_again_keeps_corrections_and_is_no_correction_itself(study, section, whose):
    if whose == "ours":
        study.infer()
    else:
        study.add(discs(section[1]))
    classify(study)
    study.reclassify([7], "Other")
    assert classify(study).kept == 1
    assert study.index().class_counts()["Other"] == 1
    rerun = study.infer().images
    assert [image.kept for image in rerun] == ([1] if whose == "ours" else [])


def test_undo_restores_the_old_classes_around_later_edits(study, section, either_way):
    study.add(theirs := discs(section[1], ("Old",)))
    before = checksums(study.folder)
    classify(study)
    study.undo()
    assert checksums(study.folder) == before
    classify(study)
    study.reclassify([0], "Other")
    study.delete([5])
    study.undo()
    assert study.index().class_counts() == {"Old": len(theirs) - 2, "Other": 1}
    assert (find_ids(study.index().ids, theirs.index.ids) >= 0).all()


def test_with_no_detections(study):
    with pytest.raises(qpcells.QpcellsError, match="no detections to measure"):
        qpcells.measure(study.path)
