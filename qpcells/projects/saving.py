"""Change a project without ever losing what a person did.

Each file is copied to a snapshot, the new one is written beside it from that snapshot and read
back, and only then renamed into place, provided that nobody saved the file in the meantime.
"""

import hashlib
import io
import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from qpcells.core.cells import CellIndex
from qpcells.core.errors import QpcellsError
from qpcells.core.files import (
    digest,
    exists,
    flush,
    remove_partial_files,
    replacing,
    scratch_file,
    write_whole,
)
from qpcells.core.images import ImageEntry
from qpcells.core.memory import release_freed_memory
from qpcells.core.objects import Annotation, Colour, with_scores
from qpcells.projects import qpproj
from qpcells.projects.arrays import save_arrays
from qpcells.projects.checking import Expectation, fingerprint
from qpcells.projects.edit import Edit
from qpcells.projects.history import SNAPSHOT, History, Step
from qpcells.projects.project import Project, open_data
from qpcells.projects.qpdata.document import UnreadableDataError
from qpcells.projects.record import RECORDS_KEPT, next_record_path, record_paths
from qpcells.projects.summary import SUMMARY_NAME, summary_bytes

Digests = tuple[str | None, str | None]
CELLS_NAME, _RECORD_NAME = "cells.npz", "record.npz"
_ATTEMPTS = 4
_MANY_CELLS = 1_000_000
_RETRY_AFTER_S = 0.5


class Backend(Protocol):
    """What turns a data file and an edit into a new data file. It never touches the project."""

    name: str

    def write(
        self, image: ImageEntry, source: Path | None, edit: Edit, target: Path, scratch: Path
    ) -> None: ...

    def close(self) -> None: ...


class ConflictError(QpcellsError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} kept changing while we wrote, so it was left as it is. "
            "Wait until QuPath has finished saving, then run the command again."
        )


class Watch:
    """Notices when another program saves a file, or starts to."""

    def __init__(self, path: Path) -> None:
        self._paths = path, path.with_name(path.name + ".bkp")
        self._seen = self._look()

    def _look(self) -> list[tuple[int, int, int] | None]:
        stats = [os.stat(path) if exists(path) else None for path in self._paths]
        return [stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]

    def check(self) -> None:
        with suppress(FileNotFoundError):
            if self._look() == self._seen:
                return
        raise ConflictError(self._paths[0])


def retried[T](attempt: Callable[[], T]) -> T:
    """Try again from the start if QuPath saved in between."""
    for number in range(1, _ATTEMPTS):
        try:
            return attempt()
        except ConflictError:
            time.sleep(_RETRY_AFTER_S * number)
    return attempt()


def require_writable(path: Path) -> None:
    """Fail now if a file could not be written, not after an hour of work."""
    nearest = next(folder for folder in path.parents if exists(folder))
    for place in (nearest, path):
        # A mode with no write bit is the owner's wish, though it would not stop root or a rename.
        if exists(place) and not (os.access(place, os.W_OK) and place.stat().st_mode & 0o222):
            raise QpcellsError(
                f"{place} is read-only. Make it writable, or work on a copy of the project."
            )


def annotation_mark(annotation: Annotation) -> str:
    """Return a short text that changes whenever anything but the annotation's scores does."""
    return hashlib.sha256(
        f"{annotation.id} {fingerprint(with_scores(annotation, {}))}".encode()
    ).hexdigest()[:32]


class Change:
    """All that one command does to a project, which `undo` takes back as one."""

    def __init__(self, project: Project, command: str, backend: Backend) -> None:
        self.project, self.command, self.backend = project, command, backend
        self.history = History(project.folder)
        self._number: int | None = None
        self._steps = itertools.count()

    def edit_image[T](
        self,
        image: ImageEntry,
        prepare: Callable[[Edit], T],
        colours: Mapping[str, Colour] | None = None,
        undoable: bool = True,
    ) -> T:
        """Re-read the image, let `prepare` fill in an edit, and carry it out."""
        require_writable(self.project.path)
        require_writable(self.project.data_path(image))
        all_colours = {**(colours or {}), **self.project.classes()}
        return retried(lambda: self._edit_image(image, prepare, all_colours, undoable))

    def preview_image[T](
        self, image: ImageEntry, prepare: Callable[[Edit], T], colours: Mapping[str, Colour]
    ) -> T:
        """Let `prepare` fill in an edit, and drop it."""
        with self.project.read(image) as data, ExitStack() as resources:
            return prepare(Edit(data, colours, io.BytesIO(), resources))

    def _edit_image[T](
        self,
        image: ImageEntry,
        prepare: Callable[[Edit], T],
        colours: Mapping[str, Colour],
        undoable: bool,
    ) -> T:
        path = self.project.data_path(image)
        with self.history.staged() as staging, scratch_file(self.history.folder) as scratch:
            remove_partial_files(path.parent)
            remove_partial_files(next_record_path(self.project, image).parent)
            watch = Watch(path)
            with self._saved_meanwhile(watch):
                saved = self.project.saved_path(image)
                snapshot = _snapshot(saved, staging)
                with open_data(image, snapshot, saved or path) as data, ExitStack() as resources:
                    edit = Edit(data, colours, scratch, resources)
                    result = prepare(edit)
                    if not edit:
                        if edit.record:
                            edit.record.save(next_record_path(self.project, image))
                        return result
                    with replacing(path, watch.check) as partial, ThreadPoolExecutor(1) as aside:
                        staged = aside.submit(self._stage_cells, edit, undoable)
                        summary, digests = self._write_checked(image, snapshot, edit, partial)
                        staged.result()
                        self._describe_edit(image, edit, digests, undoable)
            if not undoable and snapshot:
                kept = self.history.folder / "before-undo" / f"{image.id}.qpdata"
                kept.parent.mkdir(exist_ok=True)
                snapshot.replace(kept)
            with suppress(QpcellsError):  # only a courtesy: QuPath never reads it
                write_whole(path.with_name(SUMMARY_NAME), summary)
        for old in record_paths(self.project, image)[:-RECORDS_KEPT]:
            old.unlink(missing_ok=True)
        return result

    @staticmethod
    @contextmanager
    def _saved_meanwhile(watch: Watch) -> Iterator[None]:
        """Report a file that was copied in the middle of a save as a conflict, not as damage."""
        try:
            yield
        except UnreadableDataError:
            time.sleep(_RETRY_AFTER_S)
            watch.check()
            raise

    def _write_checked(
        self, image: ImageEntry, snapshot: Path | None, edit: Edit, partial: Path
    ) -> tuple[bytes, Digests]:
        """Write the new file and read it back. Return its summary, and the old and new digests."""
        expectation = Expectation.of(edit)
        if large := len(expectation.cells) > _MANY_CELLS:
            release_freed_memory()
        self.backend.write(image, snapshot, edit, partial, self.history.staging)
        if large:
            release_freed_memory()
        try:
            with (
                ThreadPoolExecutor(3) as meanwhile,
                open_data(image, partial, edit.data.path) as written,
            ):
                before, after = (meanwhile.submit(digest, file) for file in (snapshot, partial))
                flushed = meanwhile.submit(flush, partial)
                if not (wrong := expectation.unmet_by(written)):
                    flushed.result()  # the system reports a failed write only once
                    return summary_bytes(image, written, partial), (before.result(), after.result())
        except UnreadableDataError:
            wrong = "contents"
        remedy = "Please report this" if self.backend.name == "builtin" else "Try --backend builtin"
        raise QpcellsError(
            f"The new version of {edit.data.path} did not read back with the right {wrong}, "
            f"so the old one was left as it is. {remedy}."
        )

    def _stage_cells(self, edit: Edit, undoable: bool) -> None:
        if undoable:
            added, path = CellIndex.join(edit.added_cells), self.history.staging / CELLS_NAME
            save_arrays(path, {"added": added, "removed": edit.removed_cells})
        if edit.record:
            edit.record.save(self.history.staging / _RECORD_NAME)

    def _describe_edit(
        self, image: ImageEntry, edit: Edit, digests: Digests, undoable: bool
    ) -> None:
        path, staging = self.project.data_path(image), self.history.staging
        record = next_record_path(self.project, image) if edit.record else None
        if undoable:
            with suppress(FileNotFoundError):
                shutil.copyfile(path.with_name(SUMMARY_NAME), staging / SUMMARY_NAME)
            marks = [annotation_mark(annotation) for annotation in edit.added_annotations]
            self._describe(
                path,
                digests,
                image_id=image.id,
                record=record and record.relative_to(self.project.folder).as_posix(),
                details={"annotations": marks, "removed": sorted(edit.removed_annotations)},
            )
        # The record goes first: cells that no record knows would count as another tool's.
        if record:
            record.parent.mkdir(parents=True, exist_ok=True)
            (staging / _RECORD_NAME).replace(record)

    def edit_file(
        self, path: Path, update: Callable[[], tuple[bytes | None, dict[str, Any]]]
    ) -> None:
        """Replace a JSON file with what `update` makes of it, and keep its details for `undo`."""

        def attempt() -> None:
            with self.history.staged() as staging:
                remove_partial_files(path.parent)
                watch = Watch(path)
                content, details = update()
                if content is not None:
                    snapshot = _snapshot(path if exists(path) else None, staging)
                    with replacing(path, watch.check) as partial:
                        partial.write_bytes(content)
                        self._describe(path, (digest(snapshot), digest(partial)), details=details)

        retried(attempt)

    def add_classes(self, classes: Mapping[str, Colour]) -> None:
        """Offer classes in QuPath's list. Those already there keep their colours."""
        path = self.project.classes_path
        if qpproj.with_classes(path, classes) is None:
            return
        self.edit_file(path, lambda: (qpproj.with_classes(path, classes), {}))

    def _describe(self, path: Path, digests: Digests, **rest: Any) -> None:
        self._number = self._number or self.history.next_change()
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        file = path.relative_to(self.project.folder).as_posix()
        before, after = digests
        self.history.describe(
            Step(
                self._number,
                self.command,
                now,
                file,
                before,
                str(after),
                order=next(self._steps),
                **rest,
            )
        )


def _snapshot(path: Path | None, staging: Path) -> Path | None:
    if path is None:
        return None
    try:
        source = path.open("rb")
    except OSError as error:
        raise UnreadableDataError(path, str(error.strerror)) from error
    with source, replacing(staging / SNAPSHOT) as partial, partial.open("wb") as copy:
        shutil.copyfileobj(source, copy, 1 << 20)
    return staging / SNAPSHOT
