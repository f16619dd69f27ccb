"""Take back one step of the history, keeping what a person did since."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qpcells.core.cells import CellIndex
from qpcells.core.errors import QpcellsError
from qpcells.core.files import digest, exists, explained_write, replacing
from qpcells.core.ids import find_ids
from qpcells.core.images import ImageEntry
from qpcells.core.objects import ROOT, Annotation, is_score
from qpcells.core.regions import USUAL_PIXEL, Locator, containers, is_reviewed, same_nuclei
from qpcells.projects import qpproj
from qpcells.projects.arrays import load_arrays
from qpcells.projects.edit import Edit
from qpcells.projects.history import SNAPSHOT, Step
from qpcells.projects.project import Project, open_data
from qpcells.projects.qpdata.document import DataFile
from qpcells.projects.record import Record, compare, current_record
from qpcells.projects.saving import (
    CELLS_NAME,
    Change,
    Watch,
    annotation_mark,
    require_writable,
    retried,
)
from qpcells.projects.summary import SUMMARY_NAME


@dataclass(frozen=True)
class Undone:
    """What happened to one file."""

    what: str
    exactly: bool
    """Whether it is byte for byte as before. If not, it was edited since and was merged."""
    kept: int = 0
    """Objects or values of ours that stay, because a person changed or confirmed them."""


def undo_step(change: Change, step: Step) -> Undone:
    """Call this with the history locked."""
    project, folder = change.project, change.history.step_folder(step)
    path = project.folder / step.file
    image = next((image for image in project.images if image.id == step.image_id), None)
    what = project.label(image) if image else step.file
    if digest(folder / SNAPSHOT) != step.before:
        raise QpcellsError(
            f"The snapshot in {folder} is damaged. Delete that folder to undo older changes."
        )
    require_writable(path)
    untouched_entries = not any(
        _holds_objects(project, entry) for entry in step.details.get("added", [])
    )
    if untouched_entries and retried(lambda: _restore_exactly(step, folder, path)):
        undone = Undone(what, exactly=True)
    elif image:
        kept = change.edit_image(
            image, lambda edit: _reverse(edit, project, image, step, folder), undoable=False
        )
        undone = Undone(what, False, kept)
    elif path.suffix.lower() == ".qpproj":
        undone = Undone(what, False, retried(lambda: _reverse_project_file(Project(path), step)))
    else:  # the class list, or an image that has left the project
        undone = Undone(what, False)
    with explained_write(folder):
        if step.record and (image or undone.exactly):
            (project.folder / step.record).unlink(missing_ok=True)
        change.history.forget(folder)
    return undone


def _restore_exactly(step: Step, folder: Path, path: Path) -> bool:
    watch = Watch(path)
    now = digest(path)
    if now != step.after:
        return now == step.before
    _put_back(folder / SNAPSHOT, path, watch.check)
    if step.image_id is not None:
        _put_back(folder / SUMMARY_NAME, path.with_name(SUMMARY_NAME))
    return True


def _put_back(snapshot: Path, path: Path, last_check: Callable[[], None] = lambda: None) -> None:
    if exists(snapshot):
        with replacing(path, last_check) as partial:
            shutil.copyfile(snapshot, partial)
    else:
        with explained_write(path):
            last_check()
            path.unlink(missing_ok=True)


def _reverse(edit: Edit, project: Project, image: ImageEntry, step: Step, folder: Path) -> int:
    now, annotations = edit.data.index, edit.data.annotations
    size = (image.description and image.description.pixel_size) or USUAL_PIXEL
    added, removed = load_arrays(folder / CELLS_NAME, "added", "removed")
    # The copied records stay in the snapshot until they are written, so it stays open.
    snapshot = folder / SNAPSHOT if step.before else None
    before = edit.resources.enter_context(open_data(image, snapshot, folder / SNAPSHOT))
    was, reviewed = before.index, [a for a in annotations if is_reviewed(a)]
    status = compare(added, now)
    edit.removed_cells = status.untouched & ~Locator(now).in_any(reviewed)
    marks = set(step.details["annotations"])
    edit.removed_annotations = {
        at for at, a in enumerate(annotations) if annotation_mark(a) in marks and not is_reviewed(a)
    }
    holders = {
        at: a
        for at, a in containers(annotations, size).items()
        if at not in edit.removed_annotations
    }

    record, older = (
        current_record(project, image, now),
        current_record(project, image, was, step.record),
    )
    deleted = record.deleted(compare(record.cells, now).present, holders.values())
    ours_deleted = record.cells.take(deleted & _among(record.cells, added))
    since = now.take(~edit.removed_cells & (status.ours | ~_among(now, was)))
    # A cell that was updated, not replaced, goes back only if its update goes.
    updated = _among(was, added)
    back = removed & np.where(updated, _among(was, now.take(edit.removed_cells)), ~_among(was, now))
    replaced = np.flatnonzero(back & ~updated)
    settled = same_nuclei(was.take(replaced), CellIndex.join([since, ours_deleted]), size)
    back[replaced[settled | Locator(was.take(replaced)).in_any(reviewed)]] = False
    edit.copy_cells(before, back, _parents_now(before, holders))
    _restore_scores(edit, before, step)

    if step.record:
        staying, restored = now.take(~edit.removed_cells), was.take(back)
        forgotten = older.deleted(compare(older.cells, was).present, []) & ~_among(
            older.cells, record.cells
        )
        cells = CellIndex.join(
            [
                record.cells.take(deleted | _among(record.cells, staying)),
                older.cells.take(forgotten | _among(older.cells, restored)),
            ]
        )
        classified = [
            r.classified.take(_among(r.classified, kept))
            for r, kept in ((record, staying), (older, restored))
        ]
        edit.record = Record(
            cells,
            Locator(cells).innermost(holders),
            record.withheld,
            CellIndex.join(classified),
            older.runs,
        )
    return (
        int((status.ours & ~edit.removed_cells).sum()) + len(marks) - len(edit.removed_annotations)
    )


def _restore_scores(edit: Edit, before: DataFile, step: Step) -> None:
    """Bring back the scores and the derived regions that the step replaced."""
    earlier = {a.id: a.measurements for a in before.annotations if a.id}
    for position, annotation in enumerate(edit.data.annotations):
        if position not in edit.removed_annotations:
            own = earlier.get(annotation.id, {}) if annotation.id else {}
            edit.set_scores(position, {name: v for name, v in own.items() if is_score(name)})
    present = {annotation.id for annotation in edit.data.annotations}
    for annotation in (before.annotations[at] for at in step.details.get("removed", ())):
        if annotation.id not in present:
            edit.add_annotation(replace(annotation, parent=ROOT))


def _among(cells: CellIndex, others: CellIndex) -> np.ndarray:
    return find_ids(cells.ids, others.ids) >= 0


def _parents_now(before: DataFile, holders: dict[int, Annotation]) -> np.ndarray:
    """Put each cell under its old parent if that is still there, else the innermost region."""
    position_of: dict[object, int] = {
        annotation.id: at for at, annotation in holders.items() if annotation.id
    }
    same = np.array([*(position_of.get(a.id, ROOT) for a in before.annotations), ROOT])[
        before.parents()
    ]
    return np.where(same == ROOT, Locator(before.index).innermost(holders), same)


def _holds_objects(project: Project, entry_id: int) -> bool:
    image = next((image for image in project.images if image.id == entry_id), None)
    if image is None:
        return False
    with project.read(image) as data:
        return bool(data.drawn or data.detections)


def _reverse_project_file(project: Project, step: Step) -> int:
    watch, kept = Watch(project.path), 0
    document = qpproj.read_json(project.path)
    by_id = {entry["entryID"]: entry for entry in document["images"]}
    for entry_id in step.details.get("added", []):
        entry = by_id.get(entry_id)
        if entry and (
            entry.get("metadata") or entry.get("description") or _holds_objects(project, entry_id)
        ):
            kept += 1
        elif entry:
            document["images"].remove(entry)
    for entry_id, key, old, new in step.details.get("metadata", []):
        metadata = by_id.get(entry_id, {}).get("metadata") or {}
        if metadata.get(key) != new:
            kept += 1
        elif old is None:
            del metadata[key]
        else:
            metadata[key] = old
    with replacing(project.path, watch.check) as partial:
        partial.write_bytes(qpproj.json_bytes(document))
    return kept
