"""The project's `qpcells/changes`: a snapshot and a description of each file that we replaced.

A step is prepared in `qpcells/staging` and moved into its change once the file is replaced, so
whatever moment a run is killed at, the next one can tell whether the step took place.
"""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qpcells.core.errors import QpcellsError
from qpcells.core.files import digest, exists, explained_write, remove_partial_files, write_whole
from qpcells.projects.arrays import FORMAT_VERSION, require_known_version
from qpcells.projects.qpproj import json_bytes, read_json

CHANGES_KEPT = 5
"""For each image, and for the project file and the class list."""

LOCK_WAIT_S = 1800
SNAPSHOT = "before"
_DESCRIPTION = "step.json"


@dataclass(frozen=True)
class Step:
    """One file replaced by one command. Paths are relative to the project's folder."""

    change: int
    command: str
    time: str
    file: str
    before: str | None
    """SHA-256 of the snapshot; None if there was no file."""
    after: str
    image_id: int | None = None
    record: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    order: int = 0
    """Its place among the steps of its change, which may replace one file twice."""

    @property
    def name(self) -> str:
        return Path(self.file).name if self.image_id is None else f"image-{self.image_id}"


class History:
    def __init__(self, project_folder: Path) -> None:
        self.project_folder = project_folder
        self.folder = project_folder / "qpcells"
        self.staging = self.folder / "staging"
        self._lock = FileLock(self.folder / "lock", timeout=LOCK_WAIT_S)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs of qpcells from writing. The system frees the lock if we die."""
        with explained_write(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                held = self._lock.acquire()
            except Timeout as error:
                raise QpcellsError(
                    f"Another qpcells has been writing to {self.project_folder} for "
                    f"{LOCK_WAIT_S // 60} minutes. Stop it, then try again."
                ) from error
        with held:
            if self._lock.lock_counter == 1:
                with explained_write(self.folder):
                    self._settle(killed=True)
            yield

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield a folder for one step, which joins the history if `describe` was called."""
        with self.locked(), explained_write(self.staging):
            self.staging.mkdir()
            try:
                yield self.staging
            except BaseException:
                with suppress(OSError):
                    self._settle()
                raise
            self._settle(replaced=True)

    def describe(self, step: Step) -> None:
        description = {"format_version": FORMAT_VERSION, **asdict(step)}
        write_whole(self.staging / _DESCRIPTION, json_bytes(description))

    def _settle(self, replaced: bool = False, killed: bool = False) -> None:
        """Keep the staged step if its file was replaced, else drop it."""
        if not exists(self.staging):
            return
        if exists(self.staging / _DESCRIPTION):
            step = _read_step(self.staging)
            file = self.project_folder / step.file
            remove_partial_files(file.parent)
            now = step.after if replaced else digest(file)
            # After a kill, a file that QuPath has saved since may or may not descend from ours.
            if now == step.after or (killed and now not in (step.before, None)):
                self.step_folder(step).parent.mkdir(parents=True, exist_ok=True)
                self.staging.rename(self.step_folder(step))
                self._prune(step.name)
                return
            if step.record:
                (self.project_folder / step.record).unlink(missing_ok=True)
        shutil.rmtree(self.staging)

    def _changes(self) -> list[Path]:
        return sorted((self.folder / "changes").glob("[0-9]" * 6))

    def next_change(self) -> int:
        return max((int(change.name) for change in self._changes()), default=0) + 1

    def step_folder(self, step: Step) -> Path:
        return self.folder / "changes" / f"{step.change:06d}" / f"{step.order:06d}-{step.name}"

    def last_change(self) -> list[Step]:
        """Return the steps of the newest change, or none."""
        for change in reversed(self._changes()):
            if steps := [
                _read_step(path.parent) for path in sorted(change.glob(f"*/{_DESCRIPTION}"))
            ]:
                return steps
        return []

    def forget(self, folder: Path) -> None:
        # Without its description a half-deleted step is never mistaken for a whole one.
        (folder / _DESCRIPTION).unlink(missing_ok=True)
        shutil.rmtree(folder)
        with suppress(OSError):
            folder.parent.rmdir()

    def _prune(self, name: str) -> None:
        steps = sorted((self.folder / "changes").glob(f"*/{'?' * 6}-{glob.escape(name)}"))
        changes = sorted({folder.parent for folder in steps})
        for folder in steps:
            if folder.parent in changes[:-CHANGES_KEPT]:
                self.forget(folder)
                # The classes that a change added are not worth undoing by themselves.
                rest = list(folder.parent.glob("*"))
                for classes in rest if all(p.name.endswith("-classes.json") for p in rest) else []:
                    self.forget(classes)


def _read_step(folder: Path) -> Step:
    path = folder / _DESCRIPTION
    description = read_json(path)
    try:
        require_known_version(description.pop("format_version"), path)
        step = Step(**description)
        paths = [Path(step.file), Path(step.record or "")]
    except (KeyError, TypeError) as error:
        raise QpcellsError(f"{path} is damaged. Delete its folder to go on.") from error
    if any(named.anchor or ".." in named.parts for named in paths):
        raise QpcellsError(f"{path} names a file outside the project. Delete its folder to go on.")
    return step
