"""What a person did survives reruns and undo."""

import shutil

import numpy as np
import pytest
import shapely

import qpcells
from qpcells.core.ids import find_ids
from qpcells.core.regions import REVIEWED_MEASUREMENT
from qpcells.projects.arrays import load_arrays, save_arrays
from qpcells.projects.history import CHANGES_KEPT
from qpcells.projects.record import current_record, record_paths
from tests.support import checksums, discs


def near(index, xy):
    return np.flatnonzero(np.hypot(*(index.xy_px - xy).T) < 1)


def classes_near(index, xy):
    return [index.class_names[index.class_index[row]] for row in near(index, xy)]


@pytest.fixture
def corrected(study):
    """One cell each is reclassified, deleted and added. Returns their places and the count."""
    study.infer()
    first = study.index()
    study.reclassify([5], "Other")
    study.delete(near(study.index(), first.xy_px[9]))
    study.add(discs([(8, 8), (360.5, 280.5)], ("Added",)).take(np.array([1])))
    return first.xy_px[5], first.xy_px[9], np.array([360.5, 280.5]), len(study.index())


def assert_corrections_hold(study, corrected):
    reclassified, deleted, added, count = corrected
    index = study.index()
    assert classes_near(index, reclassified) == ["Other"]
    assert classes_near(index, deleted) == []
    assert classes_near(index, added) == ["Added"]
    assert count - 1 <= len(index) <= count  # the added cell may stand for a predicted one


def test_reruns_keep_what_was_reclassified_deleted_and_added(study, corrected):
    for _ in range(3):
        assert study.infer().images[0].kept == 3
        assert_corrections_hold(study, corrected)
    assert len(study.annotations()) == 1


def test_fresh_starts_over_and_can_be_undone(study, corrected):
    study.infer(fresh=True)
    index = study.index()
    assert classes_near(index, corrected[0]) not in ([], ["Other"])
    assert len(near(index, corrected[1])) == 1
    study.undo()
    study.infer()
    assert_corrections_hold(study, corrected)


def test_a_region_emptied_of_our_cells_is_reset(study):
    left = study.draw((0, 0, 360, 560))
    study.draw((360, 0, 720, 560))
    study.infer()
    first = study.index()
    gone = shapely.contains_xy(left.shape, *first.xy_px.T)
    gone[np.flatnonzero(~gone)[0]] = True
    study.delete(gone)
    study.infer()
    assert len(study.index()) == len(first) - 1


@pytest.mark.parametrize(
    "mark",
    [{"measurements": {REVIEWED_MEASUREMENT: 1}}, {"class_name": "Reviewed"}, {"name": "reviewed"}],
)
def test_a_reviewed_region_is_frozen_whole(study, mark):
    study.infer()
    field = study.draw((200, 150, 450, 400), **mark)

    def inside():
        index = study.index()
        return index.take(shapely.contains_xy(field.shape, *index.xy_px.T))

    predicted = len(inside())
    study.delete(find_ids(inside().ids[:4], study.index().ids))
    confirmed = sorted(inside().ids.tolist())
    for fresh in (False, True):
        study.infer(fresh=fresh)
        assert sorted(inside().ids.tolist()) == confirmed
    assert (
        len(current_record(study.project, study.project.images[0], study.index()).withheld)
        == predicted
        > 10
    )


def test_cells_under_a_new_ignore_region_go(study):
    study.infer()
    ignored = study.draw((200, 150, 450, 400), "Ignore*")
    assert shapely.contains_xy(ignored.shape, *study.index().xy_px.T).any()
    study.infer()
    assert not shapely.contains_xy(ignored.shape, *study.index().xy_px.T).any()


def test_older_cells_that_qupath_saved_over_ours_are_still_ours(study, corrected):
    open_in_qupath = study.data_path().read_bytes()
    study.infer()
    study.data_path().write_bytes(open_in_qupath)
    study.infer()
    assert_corrections_hold(study, corrected)


def test_another_tools_run_on_top_of_ours_is_not_taken_for_corrections(study, caplog):
    study.infer()
    study.add(discs(study.index().xy_px + 1))
    before = checksums(study.folder)
    study.infer()
    assert "another tool" in caplog.text
    assert checksums(study.folder) == before


def test_undo_restores_every_byte(study):
    states = [checksums(study.folder)]
    for _ in range(2):
        study.infer()
        states.append(checksums(study.folder))
    for state in states[1::-1]:
        assert all(file.exactly for file in study.undo().files)
        assert checksums(study.folder) == state
    with pytest.raises(qpcells.QpcellsError, match="nothing to undo"):
        study.undo()


def test_undo_keeps_what_was_done_since(study, corrected):
    study.draw((10, 10, 90, 90), "Stroma")
    study.undo()
    assert [a.class_name for a in study.annotations()] == ["Stroma"]
    assert study.index().class_counts() == {"Other": 1, "Added": 1}
    study.infer(whole_image=True)
    assert_corrections_hold(study, corrected)


def test_undoing_a_rerun_brings_back_the_older_cells_around_later_edits(study, corrected):
    older = study.index()
    study.infer()
    newer = study.index()
    rows = np.flatnonzero(find_ids(newer.ids, older.ids) < 0)
    reclassified, deleted = newer.xy_px[rows[[20, 30]]]
    study.reclassify([rows[20]], "Necrosis")
    study.delete(near(study.index(), deleted))
    study.undo()
    assert (find_ids(study.index().ids, older.ids) >= 0).sum() == len(older) - 2
    for _ in range(2):
        index = study.index()
        assert (classes_near(index, reclassified), classes_near(index, deleted)) == (
            ["Necrosis"],
            [],
        )
        assert (classes_near(index, corrected[0]), classes_near(index, corrected[1])) == (
            ["Other"],
            [],
        )
        assert study.infer().images[0].kept == 5


def test_undo_leaves_a_region_that_was_reviewed_since(study):
    study.infer()
    field = study.draw((200, 150, 450, 400), "Reviewed")
    confirmed = shapely.contains_xy(field.shape, *study.index().xy_px.T).sum()
    study.undo()
    assert len(study.index()) == confirmed > 10


def test_undo_removes_added_images_unless_they_were_worked_on(study, slide_file, tmp_path):
    slides = [shutil.copy(slide_file, tmp_path / name) for name in ("b.tif", "c.tif")]
    before = checksums(study.folder)
    qpcells.new(study.path, slides, type="he")
    study.undo()
    assert checksums(study.folder) == before

    qpcells.new(study.path, slides)
    study.draw((0, 0, 99, 99), image=2)
    study.undo()
    assert [image.name for image in study.project.images] == ["colon.tif", "c.tif"]


def test_only_the_last_few_snapshots_of_an_image_are_kept(study):
    study.draw((300, 200, 420, 320))
    for _ in range(CHANGES_KEPT + 2):
        study.infer()
    assert len(list(study.folder.glob("qpcells/changes/*/*image-1/before"))) == CHANGES_KEPT
    for _ in range(CHANGES_KEPT):
        study.undo()
    with pytest.raises(qpcells.QpcellsError, match="nothing to undo"):
        study.undo()
    count = len(study.index())
    assert study.infer().images[0].replaced == count > 0


def test_cells_outside_the_regions_stay_unless_a_shrunken_region_holds_them(study):
    study.draw((0, 0, 360, 560), "Tumor")
    study.draw((360, 0, 720, 560), "Stroma")
    study.infer()
    first = study.index()
    with study.person() as edit:
        edit.removed_annotations = {1}
        edit.data.drawn[0][0].roi.get("y").data = np.array([0, 280, 280, 0], ">f4").tobytes()
    study.infer()
    x, y = first.xy_px.T
    assert len(study.index()) == ((x > 360) | (y < 280)).sum() < len(first)


def test_a_record_with_only_its_first_three_parts_still_opens(study):
    (first,) = study.infer().images
    (path,) = record_paths(study.project, study.project.images[0])
    names = ("cells", "groups", "withheld")
    save_arrays(path, dict(zip(names, load_arrays(path, *names), strict=True)))
    assert study.infer().images[0].replaced == sum(first.counts.values())
