"""Choose between the two backends."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Self

from qpcells.core.errors import QpcellsError
from qpcells.projects.paquo.session import JvmError, Session

if TYPE_CHECKING:
    from qpcells.projects.saving import Backend

BACKENDS = ("auto", "paquo", "builtin")


class BackendChoice:
    """Looks for QuPath in the background, so that its start overlaps other work."""

    def __init__(self, name: str, note: Callable[[str], None]) -> None:
        self._name, self._note = name.lower(), note
        if self._name not in BACKENDS:
            raise QpcellsError(f"There is no backend '{name}'. Use {', '.join(BACKENDS)}.")
        self._session = None if self._name == "builtin" else Session()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "backend" in vars(self):
            self.backend.close()
        if self._session:
            self._session.close()

    @cached_property
    def backend(self) -> Backend:
        from qpcells.projects.builtin import BuiltinBackend
        from qpcells.projects.paquo.backend import PaquoBackend

        problem = None
        try:
            if self._session and self._session.installation:
                return PaquoBackend(self._session)
        except JvmError as error:
            problem = f"QuPath did not start ({error})"
        if self._name == "paquo":
            raise QpcellsError(
                f"{problem or 'QuPath was not found'}. Set PAQUO_QUPATH_DIR to QuPath's folder, "
                "or use --backend builtin. `qpcells doctor` says more."
            )
        if problem:
            self._note(f"{problem}, so the builtin backend is used.")
        return BuiltinBackend()
