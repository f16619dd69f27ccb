"""`qpcells undo`."""

from dataclasses import dataclass, field

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists
from qpcells.projects.backends import BackendChoice
from qpcells.projects.history import History
from qpcells.projects.project import PathLike, Project
from qpcells.projects.saving import Change, require_writable
from qpcells.projects.undoing import Undone, undo_step
from qpcells.workflows.common import Failures, log


@dataclass(frozen=True)
class UndoResult:
    command: str
    time: str
    files: list[Undone] = field(default_factory=list)


def undo(project: PathLike, *, backend: str = "auto") -> UndoResult:
    """Take back the last change that qpcells made, keeping what a person did since."""
    opened, failures = Project(project), Failures()
    nothing = QpcellsError(f"There is nothing to undo in {opened.path}.")
    if not exists(History(opened.folder).folder):
        raise nothing
    require_writable(opened.path)
    with BackendChoice(backend, log.warning) as choice:
        change = Change(opened, "undo", choice.backend)
        with change.history.locked():
            if not (steps := change.history.last_change()):
                raise nothing
            result = UndoResult(steps[0].command, steps[0].time)
            # Images go first: whether an added image may leave depends on what it then holds.
            for step in sorted(steps, key=lambda step: (step.image_id is None, -step.order)):
                in_use = failures.messages or any(file.kept for file in result.files)
                with failures.of():
                    if (
                        in_use
                        and step.file == opened.classes_path.relative_to(opened.folder).as_posix()
                    ):
                        change.history.forget(change.history.step_folder(step))
                    else:
                        result.files.append(undo_step(change, step))
    return failures.checked(result)
